// A tile's sums in vector registers. Include it through tile.h.
#pragma once

#if defined(MINBERT_NARROW) && !defined(__AVX512F__)
#include "product/run_avx2.h"
#endif

namespace minbert {

// The sums take three quarters of the registers.
#ifdef __aarch64__
constexpr int kTileRows = 4, kTileStrips = 6;
#else
constexpr int kTileRows = kWidth / 2, kTileStrips = 3;
#endif
constexpr int64_t kSlabLines = 96;
#if defined(MINBERT_INT8) && defined(__AVX512F__)
constexpr int64_t kWordsPerPrefetch = 2;  // A slab has the fewest words for its source's size.
#else
constexpr int64_t kWordsPerPrefetch = 4;
#endif
constexpr int64_t kLeftLookahead = 32;  // In words: the left operand comes from the shared cache.

struct UnitInUse {};

using Sums = Sum[kTileRows][kTileStrips];

template <int kRows = kTileRows, class Body>
MINBERT_INLINE void for_each_sum(Body body) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 6
    for (int s = 0; s < kTileStrips; ++s) body(r, s);
  }
}

template <int kRows>
MINBERT_INLINE void add_word(Sums& sums, const int32_t* left, Tile right, int64_t w) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    int32_t bits;
    std::memcpy(&bits, left + (kHeaderVectors + w) * kWidth + r, sizeof bits);
    const Vec word = (Vec)(Ints{} + bits);
#pragma GCC unroll 6
    for (int s = 0; s < kTileStrips; ++s) {
      Sum sum = add_product(sums[r][s], word, right[s][kHeaderVectors + w]);
#ifdef MINBERT_INT8
      pin(sum);  // Or GCC reorders integer sums, and runs out of registers.
#endif
      sums[r][s] = sum;
    }
  }
}

// Calls use(row, strip, sum) for the tile's first kRows rows. Frozen weights' narrow words are
// followed by a vector for each run, which multiplies the halves of its sums.
template <int kRows = kTileRows, bool kIsFrozen = false, class Use>
MINBERT_INLINE void sum_tile(Tile left, int64_t line, Tile right, int64_t words,
                             Prefetches& prefetches, Use use) {
  const auto* lines = reinterpret_cast<const int32_t*>(left.data) + line;
  [[maybe_unused]] const auto look_ahead = [&](int64_t w) MINBERT_LAMBDA {
    __builtin_prefetch(lines + (kHeaderVectors + w + kLeftLookahead) * kWidth);
  };
  [[maybe_unused]] Sums sums;
#ifdef MINBERT_NARROW
  Ints wide_sums[kTileRows][kTileStrips], (*wide)[kTileStrips] = wide_sums, zero{};
  pin(zero);  // Or GCC takes a string instruction, which is slow to start.
  for_each_sum<kRows>([&](int r, int s) MINBERT_LAMBDA { wide[r][s] = zero; });
  Vec ones = (Vec)(Sum{} + 1);
  for (int64_t run = 0; run < words / kRunWords; ++run) {
    const Tile multiples =
        kIsFrozen ? Tile{right[0] + kHeaderVectors + words + run, right.stride} : Tile{&ones, 0};
#ifdef __AVX512F__
    for_each_sum<kRows>([&](int r, int s)
                            MINBERT_LAMBDA { sums[r][s] = first_sum(right[s], run); });
#pragma GCC unroll 8
    for (int i = 0; i < kRunWords; ++i) {
      if (i % kWordsPerPrefetch == 0) prefetches.issue_one();
      look_ahead(run * kRunWords + i);
      add_word<kRows>(sums, lines, right, run * kRunWords + i);
    }
    for_each_sum<kRows>([&](int r, int s) MINBERT_LAMBDA {
      wide[r][s] += add_halves(sums[r][s], (Sum)*multiples[s]);
    });
    asm volatile("" : "+r"(wide) : : "memory");  // Leaves the registers to `sums`.
#else
    for (int i = 0; i < kRunWords; i += kWordsPerPrefetch) prefetches.issue_one();
    const int64_t first = kHeaderVectors + run * kRunWords;
    add_run<kRows, !kIsFrozen>(wide, lines + first * kWidth, {right[0] + first, right.stride},
                               right[0] + 1 + run, multiples);
#endif
  }
  for_each_sum<kRows>([&](int r, int s) MINBERT_LAMBDA { use(r, s, wide[r][s]); });
#else
  for_each_sum<kRows>([&](int r, int s) MINBERT_LAMBDA { sums[r][s] = first_sum(right[s], 0); });
  for (int64_t w = 0; w < words; ++w) {
    if (w % kWordsPerPrefetch == 0) prefetches.issue_one();
    look_ahead(w);
    add_word<kRows>(sums, lines, right, w);
  }
  for_each_sum<kRows>([&](int r, int s) MINBERT_LAMBDA { use(r, s, sums[r][s]); });
#endif
}

// Multiplies with no memory behind it. Returns the number of words that it multiplied.
inline int64_t spin(int repeats) {
  Sums sums;
  Vec word = splat(0.3f);
  for_each_sum([&](int r, int s) MINBERT_LAMBDA { sums[r][s] = Sum{}, pin(sums[r][s]); });
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for_each_sum([&](int r, int s) MINBERT_LAMBDA {
      pin(word);  // Or the compiler multiplies once.
      sums[r][s] = add_product(sums[r][s], word, word);
      pin(sums[r][s]);
    });
  }
  return int64_t{repeats} * kTileRows * kTileStrips * kWidth;
}

}  // namespace minbert
