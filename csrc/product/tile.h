// The innermost loop: one slab's terms of kTileRows x kTileColumns outputs.
#pragma once

#ifdef MINBERT_INT8
#include "product/quantised.h"
#else
#include "product/floats.h"
#endif

#ifdef __AMX_TILE__
#include "product/tile_amx.h"
#else
#include "product/tile_vectors.h"
#endif

namespace minbert {

constexpr int kTileColumns = kTileStrips * kWidth;
using Totals = Vec[kTileRows][kTileStrips];

// Adds the terms of the rows from `line` of left's first strip on. Not inlined: with AVX2 it needs
// every register.
__attribute__((noinline)) inline void multiply_tile(Totals& totals, bool is_first, Tile left,
                                                    int64_t line, Tile right, int64_t words,
                                                    Prefetches& upcoming) {
  for_each_outlier<kTileRows>(left, line, [&](int, float, int64_t at) MINBERT_LAMBDA {
    for (int s = 0; s < kTileStrips; ++s) __builtin_prefetch(right[s] + at, 0, 2);
  });
  Prefetches prefetches = upcoming;
  sum_tile(left, line, right, words, prefetches, [&](int r, int s, auto sum) MINBERT_LAMBDA {
    const Vec terms = as_floats(sum, left[r / kWidth], line + r % kWidth, right[s]);
    totals[r][s] = is_first ? terms : totals[r][s] + terms;
  });
  upcoming = prefetches;
  for_each_outlier<kTileRows>(left, line, [&](int r, float value, int64_t at) MINBERT_LAMBDA {
    for (int s = 0; s < kTileStrips; ++s) totals[r][s] += value * right[s][at];
  });
}

}  // namespace minbert
