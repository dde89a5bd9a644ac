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

// Lane i of the result is lane Pattern::source(i) of a and b, laid end to end.
template <class Pattern, int... kLane>
MINBERT_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(kLane)...});
#endif
}

template <class Pattern>
MINBERT_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kWidth>{});
}

// Within each four lanes, alternates a's and b's, starting at lane kFirst of each.
template <int kFirst>
struct Interleave {
  static constexpr int source(int i) { return i / 4 * 4 + kFirst + i % 4 / 2 + i % 2 * kWidth; }
};

// Alternates a's and b's runs of kRun lanes: the even runs, or the odd ones.
template <int kRun, bool kOdd>
struct Runs {
  static constexpr int source(int i) { return (i & ~kRun) + kOdd * kRun + (i & kRun ? kWidth : 0); }
};

// Where each square of kRun x kRun floats is transposed, this moves the squares to their places.
template <int kRun>
MINBERT_INLINE void swap_squares(Vec (&rows)[kWidth]) {
  if constexpr (kRun < kWidth) {
#pragma GCC unroll 16
    for (int r = 0; r < kWidth; ++r) {
      if (r & kRun) continue;
      const Vec a = rows[r], b = rows[r + kRun];
      rows[r] = shuffle<Runs<kRun, false>>(a, b);
      rows[r + kRun] = shuffle<Runs<kRun, true>>(a, b);
    }
    swap_squares<2 * kRun>(rows);
  }
}

// Squares of 4 x 4 come first, as a shuffle within 128 bits is the cheapest.
MINBERT_INLINE void transpose(Vec (&rows)[kWidth]) {
#pragma GCC unroll 8
  for (int i = 0; i < kWidth / 2; ++i) {
    Vec* four = rows + i / 2 * 4;  // Two rounds of interleaving transpose them.
    const Vec a = four[0], b = four[1], c = four[2], d = four[3];
    four[0] = shuffle<Interleave<0>>(a, c);
    four[1] = shuffle<Interleave<2>>(a, c);
    four[2] = shuffle<Interleave<0>>(b, d);
    four[3] = shuffle<Interleave<2>>(b, d);
  }
  swap_squares<4>(rows);
}

// Transposes row_blocks x column_blocks squares of kWidth x kWidth floats.
inline void transpose(Tile to, Tile from, int64_t row_blocks, int64_t column_blocks) {
  for (int64_t i = 0; i < row_blocks; ++i) {
    for (int64_t j = 0; j < column_blocks; ++j) {
      Vec rows[kWidth];
      for (int r = 0; r < kWidth; ++r) rows[r] = from[i * kWidth + r][j];
      transpose(rows);
      for (int r = 0; r < kWidth; ++r) to[j * kWidth + r][i] = rows[r];
    }
  }
}

}  // namespace minbert
