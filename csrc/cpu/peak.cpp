// The benchmarks' arithmetic ceiling: the product kernel's instruction, with no memory behind it.
#include "cpu/runtime.h"
#include "cpu/words.h"

namespace minbert {

// Returns the floating-point operations that it did.
MINBERT_EXPORT int64_t minbert_spin_dot_products(int64_t tasks) {
  // Enough sums to hide the instruction's latency.
  constexpr int kSums = kWidth * 3 / 2, kRepeats = 1000;
  parallel_for(tasks, 4, [](int64_t) {
    Vec sums[kSums], words = splat(0.3f);
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = splat(i);
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      asm volatile("" : "+v"(words));  // Or the compiler multiplies once.
#pragma GCC unroll 24
      for (Vec& sum : sums) sum = add_product(sum, words, words);
    }
#pragma GCC unroll 24
    for (Vec sum : sums) asm volatile("" : : "v"(sum));
  });
  return tasks * kSums * kRepeats * kWidth * kPerWord * 2;
}

}  // namespace minbert
