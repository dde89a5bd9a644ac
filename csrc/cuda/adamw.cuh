// What one CUDA thread does, and how tensors are shared out among launches. Both also compile for
// the host, where the tests run them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>

#include "common/adamw.h"
#include "common/chunks.h"

namespace minbert {

constexpr int kBlockThreads = 256;
constexpr int kLaunchTensors = 35;

// Travels as the kernel's argument, so a step copies no table to the device.
struct AdamWLaunch {
  AdamWTensor tensors[kLaunchTensors];
  int64_t first_chunk[kLaunchTensors + 1];
  int64_t count;
  const float* grad_scale;  // On the device, or null for 1.
};
static_assert(sizeof(AdamWLaunch) <= 4096, "a kernel's arguments must fit in 4 KiB");

struct Element {
  int64_t index;

  MINBERT_INLINE float load(const float* data) const { return data[index]; }
  MINBERT_INLINE void store(float* data, float value) const { data[index] = value; }

  MINBERT_INLINE float load(Array array) const {
    if (array.dtype == Dtype::kFloat32) return load(static_cast<float*>(array.data));
    if (array.dtype == Dtype::kFloat16) return __half2float(at<__half>(array));
    return __bfloat162float(at<__nv_bfloat16>(array));
  }

  MINBERT_INLINE void store(Array array, float value) const {
    if (array.dtype == Dtype::kFloat32) {
      at<float>(array) = value;
    } else if (array.dtype == Dtype::kFloat16) {
      at<__half>(array) = __float2half_rn(value);
    } else {
      at<__nv_bfloat16>(array) = __float2bfloat16_rn(value);
    }
  }

  MINBERT_INLINE static float round_to(Dtype dtype, float value) {
    return dtype == Dtype::kFloat16 ? __half2float(__float2half_rn(value))
                                    : __bfloat162float(__float2bfloat16_rn(value));
  }

  MINBERT_INLINE static float sqrt(float value) { return sqrtf(value); }

  template <class T>
  MINBERT_INLINE T& at(Array array) const {
    return static_cast<T*>(array.data)[index];
  }
};

MINBERT_INLINE void adamw_thread(const AdamWLaunch& launch, int64_t block, int thread) {
  const Chunk chunk = find_chunk(launch.tensors, launch.count, launch.first_chunk, block);
  const AdamWTensor tensor = launch.tensors[chunk.tensor];
  const float grad_scale = launch.grad_scale ? *launch.grad_scale : 1.0f;
  for (int64_t i = chunk.begin + thread; i < chunk.end; i += kBlockThreads) {
    adamw_update(tensor, grad_scale, Element{i});
  }
}

// Calls start(launch, blocks) until every tensor is covered.
template <class Start>
void for_each_launch(const AdamWTensor* tensors, int64_t count, const float* grad_scale,
                     Start start) {
  for (int64_t first = 0; first < count; first += kLaunchTensors) {
    AdamWLaunch launch{};
    launch.count = std::min<int64_t>(kLaunchTensors, count - first);
    launch.grad_scale = grad_scale;
    std::copy_n(tensors + first, launch.count, launch.tensors);
    number_chunks(launch.tensors, launch.count, launch.first_chunk);
    if (const int64_t blocks = launch.first_chunk[launch.count]) start(launch, blocks);
  }
}

}  // namespace minbert
