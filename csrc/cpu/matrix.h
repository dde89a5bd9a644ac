// Products and transposes of the small fp32 tiles that attention keeps in cache.
#pragma once

#include "cpu/vec.h"

namespace minbert {

// Rows of whole vectors, `stride` vectors apart.
struct Tile {
  Vec* data;
  int64_t stride;

  Vec* operator[](int64_t row) const { return data + row * stride; }
  Tile from_row(int64_t row) const { return {(*this)[row], stride}; }
};

// A product's left operand. It is read one float at a time, so its transpose is free.
struct Scalars {
  const float* data;
  int64_t row_stride, column_stride;

  Scalars(Tile tile)
      : data(reinterpret_cast<const float*>(tile.data)),
        row_stride(tile.stride * kWidth),
        column_stride(1) {}

  Scalars transposed() const {
    Scalars result = *this;
    std::swap(result.row_stride, result.column_stride);
    return result;
  }
};

// The products work on this many rows at once, so tiles are allocated in multiples of it.
constexpr int kProductRows = 4;
constexpr int kProductVectors = kWidth == 16 ? 4 : 2;  // Half of the registers hold the sums.

template <bool kAccumulate, int kVectors>
inline void multiply_columns(Tile c, Scalars a, Tile b, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; row += kProductRows) {
    Vec sums[kProductRows][kVectors];
    for (int r = 0; r < kProductRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] = kAccumulate ? c[row + r][v] : Vec{};
    }
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 4
      for (int r = 0; r < kProductRows; ++r) {
        const float left = a.data[(row + r) * a.row_stride + k * a.column_stride];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] += left * b[k][v];
      }
    }
    for (int r = 0; r < kProductRows; ++r) {
      for (int v = 0; v < kVectors; ++v) c[row + r][v] = sums[r][v];
    }
  }
}

// c[rows, vectors] = a[rows, depth] b[depth, vectors], plus c when accumulating. The rows of c from
// `rows` up to the next multiple of kProductRows receive junk.
template <bool kAccumulate, int kVectors = kProductVectors>
inline void multiply(Tile c, Scalars a, Tile b, int64_t rows, int64_t depth, int64_t vectors) {
  for (; vectors >= kVectors; vectors -= kVectors, c.data += kVectors, b.data += kVectors) {
    multiply_columns<kAccumulate, kVectors>(c, a, b, rows, depth);
  }
  if constexpr (kVectors > 1) multiply<kAccumulate, kVectors - 1>(c, a, b, rows, depth, vectors);
}

// Alternates the lanes of a and b, starting at lane kFirst of each.
template <int kFirst, int... kLane>
MINBERT_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kWidth)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kWidth)...});
#endif
}

// Transposes row_blocks x column_blocks squares of kWidth x kWidth floats.
inline void transpose(Tile to, Tile from, int64_t row_blocks, int64_t column_blocks) {
  constexpr auto kLanes = std::make_integer_sequence<int, kWidth>{};
  for (int64_t i = 0; i < row_blocks; ++i) {
    for (int64_t j = 0; j < column_blocks; ++j) {
      Vec rows[kWidth], next[kWidth];
      for (int r = 0; r < kWidth; ++r) rows[r] = from[i * kWidth + r][j];
      // A round rotates the bits of (row, column) by one place, so log2(kWidth) rounds swap them.
#pragma GCC unroll 4
      for (int round = 1; round < kWidth; round *= 2) {
        for (int r = 0; r < kWidth / 2; ++r) {
          next[2 * r] = interleave<0>(rows[r], rows[r + kWidth / 2], kLanes);
          next[2 * r + 1] = interleave<kWidth / 2>(rows[r], rows[r + kWidth / 2], kLanes);
        }
        for (int r = 0; r < kWidth; ++r) rows[r] = next[r];
      }
      for (int r = 0; r < kWidth; ++r) to[j * kWidth + r][i] = rows[r];
    }
  }
}

}  // namespace minbert
