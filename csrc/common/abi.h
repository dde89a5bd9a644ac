// Types that cross the C ABI. minbert_fast/ops/abi.py mirrors them. Python checks every shape,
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

// Raise it, here and in abi.py, whenever an exported function or its types change.
constexpr int32_t kAbiVersion = 4;

enum class Dtype : int32_t { kFloat32, kBFloat16, kFloat16 };

MINBERT_INLINE constexpr int64_t size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32:
      return 4;
    case Dtype::kBFloat16:
    case Dtype::kFloat16:
      return 2;
  }
  __builtin_unreachable();
}

// A contiguous tensor. A null `data` stands for an absent argument.
struct Array {
  void* data;
  Dtype dtype;
};

MINBERT_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace minbert
