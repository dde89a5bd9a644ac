// The CUDA optimizer's launches, with every block and thread run in turn on the host.
#include "cuda/adamw.cuh"

using namespace minbert;

MINBERT_EXPORT int run_launches(const AdamWTensor* tensors, int64_t count, const float* scale) {
  int launches = 0;
  for_each_launch(tensors, count, scale, [&](const AdamWLaunch& launch, int64_t blocks) {
    ++launches;
    for (int64_t block = 0; block < blocks; ++block) {
      for (int thread = 0; thread < kBlockThreads; ++thread) adamw_thread(launch, block, thread);
    }
  });
  return launches;
}
