// A matrix product's operand, and its packed form for AVX-512's bf16 dot-product instruction.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace minbert {

// A strip is 16 lines. Its vector p holds elements 2p and 2p + 1 of each, in bf16, with zeros
// outside the matrix. Packing moves squares of two strips by 16 vectors.
constexpr int64_t kSquare = 2 * kWidth;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  int64_t pieces(int64_t step) const { return ceil_div(size(), step); }
  Range piece(int64_t index, int64_t step) const {
    return {begin + index * step, std::min(end, begin + (index + 1) * step)};
  }
};

// A row-major matrix, whose rows may be shared equally among arrays, as Q's, K's and V's are.
struct Operand {
  Array parts[3];
  int64_t part_rows, rows, columns;
  int32_t transposed;

  // A product sums along lines: the rows, or the columns of a transposed operand.
  Range lines() const { return {0, transposed ? columns : rows}; }
  Range depth() const { return {0, transposed ? rows : columns}; }

  // Both ranges start at a multiple of kSquare, and end at one or at the matrix's edge.
  void pack(Tile strips, Range lines, Range depth) const {
    if (transposed) return pack_columns(strips, lines, depth);
    for (int64_t s = 0; s < 2 * lines.pieces(kSquare); ++s) {
      pack_rows(strips[s], lines.begin + s * kWidth, depth);
    }
  }

  // Appends the address of each cache line that `pack` would read.
  void list_sources(std::vector<const char*>& addresses, Range lines, Range depth) const {
    const Range down = transposed ? depth : lines, across = transposed ? lines : depth;
    const int64_t bytes = across.size() * element_size();
    for (int64_t r = down.begin; r < down.end; ++r) {
      const char* first = row(r) + across.begin * element_size();
      for (int64_t byte = 0; byte < bytes; byte += 64) addresses.push_back(first + byte);
    }
  }

 private:
  int64_t element_size() const { return parts[0].dtype == Dtype::kFloat32 ? 4 : 2; }

  // Null below the last row.
  MINBERT_INLINE const char* row(int64_t index) const {
    if (index >= rows) return nullptr;
    const int part = (index >= part_rows) + (index >= 2 * part_rows);
    return static_cast<char*>(parts[part].data) +
           (index - part * part_rows) * columns * element_size();
  }

  // kSquare elements of a row, in bf16.
  MINBERT_INLINE __m512i read(const char* row, int64_t column) const {
    if (!row) return __m512i{};
    const __mmask32 used = (uint64_t{1} << std::min(columns - column, kSquare)) - 1;
    if (element_size() == 2) return _mm512_maskz_loadu_epi16(used, row + 2 * column);
    const char* data = row + 4 * column;
    return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(used >> 16, data + sizeof(Vec)),
                                        _mm512_maskz_loadu_ps(used, data));
  }

  void pack_rows(Vec* strip, int64_t first_row, Range across) const {
    const char* sources[kWidth];
    for (int r = 0; r < kWidth; ++r) sources[r] = row(first_row + r);
    for (int64_t column = across.begin; column < across.end; column += kSquare, strip += kWidth) {
      Vec pairs[kWidth];
      for (int r = 0; r < kWidth; ++r) pairs[r] = (Vec)read(sources[r], column);
      transpose({strip, 1}, {pairs, 1}, 1, 1);
    }
  }

  void pack_columns(Tile strips, Range across, Range down) const {
    const Ints alternating = lane_numbers() * 0x10001 + (32 << 16);
    const __m512i low = (__m512i)alternating, high = (__m512i)(alternating + kWidth * 0x10001);
    for (int64_t r = down.begin, pair = 0; r < down.end; r += 2, ++pair) {
      const char *even_row = row(r), *odd_row = row(r + 1);
      for (int64_t column = across.begin, s = 0; column < across.end; column += kSquare, s += 2) {
        const __m512i even = read(even_row, column), odd = read(odd_row, column);
        strips[s][pair] = (Vec)_mm512_permutex2var_epi16(even, low, odd);
        strips[s + 1][pair] = (Vec)_mm512_permutex2var_epi16(even, high, odd);
      }
    }
  }
};

}  // namespace minbert
