// The benchmarks' arithmetic ceiling: the bf16 dot-product instruction, with no memory behind it.
#include "cpu/runtime.h"

namespace minbert {

// Returns the floating-point operations that it did.
MINBERT_EXPORT int64_t minbert_spin_dot_products(int64_t tasks) {
  constexpr int kSums = 20, kRepeats = 1000;  // Enough sums to hide the instruction's latency.
  parallel_for(tasks, 4, [](int64_t) {
    Vec sums[kSums];
#pragma GCC unroll 20
    for (int i = 0; i < kSums; ++i) sums[i] = splat(i);
    const auto pairs = (__m512bh)splat(0.3f);
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 20
      for (Vec& sum : sums) sum = _mm512_dpbf16_ps(sum, pairs, pairs);
    }
#pragma GCC unroll 20
    for (Vec sum : sums) asm volatile("" : : "v"(sum));
  });
  return tasks * kSums * kRepeats * kWidth * 4;
}

}  // namespace minbert
