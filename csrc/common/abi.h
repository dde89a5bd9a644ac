// Types that cross the C ABI. minbert_fast/ops/native.py mirrors them, and checks every shape,
// type and stride before a call: nothing is checked on this side.
#pragma once

#include <cstdint>

#define MINBERT_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef __CUDACC__
#define MINBERT_INLINE __host__ __device__ __forceinline__
#else
#define MINBERT_INLINE inline __attribute__((always_inline))
#endif

namespace minbert {

enum class Dtype : int32_t { kFloat32, kBFloat16, kFloat16 };

// A contiguous tensor. A null `data` stands for an absent argument.
struct Array {
  void* data;
  Dtype dtype;
};

MINBERT_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace minbert
