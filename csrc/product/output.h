// What happens to a finished tile, while it is still in the cache.
#pragma once

#include "product/activation.h"
#include "product/tile.h"

namespace minbert {

// A row-major matrix: (the product + bias) * gelu'(gelu_inputs).
struct Output {
  Array array;
  const float* bias;  // Null, or [columns].
  Array gelu_inputs;  // Null, or as large as the output.
  int64_t rows, columns;
  int32_t measured;  // Whether the sum of its squares is wanted.

  MINBERT_INLINE void prefetch(int64_t row, int64_t column) const {
    prefetch<true>(array, row, column);
    if (gelu_inputs.data) prefetch<false>(gelu_inputs, row, column);
  }

  // Returns the tile's sum of squares, if it is wanted. Overwrites `totals`.
  float store(Totals& totals, int64_t row, int64_t column) const {
    if (row + kTileRows <= rows && column + kTileColumns <= columns) {
      return store(totals, row, column, kTileRows, kTileColumns);
    }
    return store(totals, row, column, std::min<int64_t>(kTileRows, rows - row),
                 std::min<int64_t>(kTileColumns, columns - column));
  }

 private:
  template <bool kForWriting>
  MINBERT_INLINE void prefetch(Array matrix, int64_t row, int64_t column) const {
    const int size = size_of(matrix.dtype);
    for (int r = 0; r < kTileRows; ++r) {
      const char* first = static_cast<char*>(matrix.data) + ((row + r) * columns + column) * size;
      for (int byte = 0; byte < kTileColumns * size; byte += 64) {
        __builtin_prefetch(first + byte, kForWriting);
      }
    }
  }

  MINBERT_INLINE float store(Totals& totals, int64_t row, int64_t column, int height,
                             int width) const {
    const Output out = *this;  // A copy stays in registers, whatever is stored.
    // Calls body(row, strip, its columns, its elements).
    const auto for_each = [&](auto body) MINBERT_LAMBDA {
      for (int r = 0; r < height; ++r) {
        for_lanes(width, [&](Lanes lanes) MINBERT_LAMBDA {
          const Lanes across = lanes + column;
          body(r, lanes.index / kWidth, across, across + (row + r) * out.columns);
        });
      }
    };
    if (out.bias) {
      for_each([&](int r, int s, Lanes across, Lanes)
                   MINBERT_LAMBDA { totals[r][s] += across.load(out.bias); });
    }
    if (out.gelu_inputs.data) {
      Totals slopes;
      if (height * width < kTileRows * kTileColumns) std::memset(slopes, 0, sizeof slopes);
      for_each([&](int r, int s, Lanes, Lanes at)
                   MINBERT_LAMBDA { slopes[r][s] = at.load(out.gelu_inputs); });
      apply_gelu_slope(reinterpret_cast<Vec*>(slopes), kTileRows * kTileStrips);
      for_each([&](int r, int s, Lanes, Lanes) MINBERT_LAMBDA { totals[r][s] *= slopes[r][s]; });
    }
    for_each([&](int r, int s, Lanes, Lanes at)
                 MINBERT_LAMBDA { write(at, out.array, totals[r][s]); });
    if (!out.measured) return 0;
    Vec squares[kTileStrips] = {};
    for_each([&](int r, int s, Lanes across, Lanes)
                 MINBERT_LAMBDA { squares[s] += across.zero_unused(totals[r][s] * totals[r][s]); });
    for (int s = 1; s < kTileStrips; ++s) squares[0] += squares[s];
    return sum(squares[0]);
  }

  MINBERT_INLINE static void write(Lanes lanes, Array to, Vec value) {
#ifdef __AVX512BF16__
    if (to.dtype == Dtype::kBFloat16) {
      return lanes.write(static_cast<uint16_t*>(to.data), _mm512_cvtneps_pbh(value));
    }
#endif
    lanes.store(to, value);
  }
};

}  // namespace minbert
