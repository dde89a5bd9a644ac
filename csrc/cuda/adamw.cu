// Multi-tensor AdamW. Each entry point returns null, or CUDA's description of its error.
#include <cuda_runtime.h>

#include "cuda/adamw.cuh"

namespace minbert {
namespace {

__global__ void __launch_bounds__(kBlockThreads) adamw_kernel(const AdamWLaunch launch) {
  adamw_thread(launch, blockIdx.x, threadIdx.x);
}

const char* describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

MINBERT_EXPORT int32_t minbert_abi_version() { return kAbiVersion; }

// Fails when the driver is older than the toolkit, or the build has no code for the current card.
MINBERT_EXPORT const char* minbert_cuda_probe() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, adamw_kernel);
  return describe(cudaGetLastError());
}

MINBERT_EXPORT const char* minbert_cuda_adamw(const AdamWTensor* tensors, int64_t count,
                                              const float* grad_scale, cudaStream_t stream) {
  for_each_launch(tensors, count, grad_scale, [&](const AdamWLaunch& launch, int64_t blocks) {
    adamw_kernel<<<static_cast<unsigned>(blocks), kBlockThreads, 0, stream>>>(launch);
  });
  return describe(cudaGetLastError());
}

}  // namespace minbert
