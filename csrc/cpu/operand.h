// A matrix product's operand, and its packed form.
#pragma once

#include "cpu/words.h"

namespace minbert {

// A strip is kWidth lines. Its vector w holds word w of each, with zeros outside the matrix.
// Packing moves squares of elements: kPerWord strips by kWidth vectors.
constexpr int64_t kSquare = kPerWord * kWidth;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  int64_t pieces(int64_t step) const { return ceil_div(size(), step); }
  Range piece(int64_t index, int64_t step) const {
    return {begin + index * step, std::min(end, begin + (index + 1) * step)};
  }
};

// A block of memory to fetch, a cache line at a time, while the arithmetic runs.
struct Prefetches {
  const char* row;
  int64_t rows, row_bytes, stride, offset;

  MINBERT_INLINE void issue_one() {
    if (rows == 0) return;
    __builtin_prefetch(row + offset, 0, 2);
    if ((offset += 64) >= row_bytes) row += stride, offset = 0, --rows;
  }
};

// A row-major matrix, whose rows may be shared equally among arrays, as Q's, K's and V's are.
struct Operand {
  Array parts[3];
  int64_t part_rows, rows, columns;
  int32_t transposed;
  Dtype precision;  // Its elements are rounded to this.

  // A product sums along lines: the rows, or the columns of a transposed operand.
  Range lines() const { return {0, transposed ? columns : rows}; }
  Range depth() const { return {0, transposed ? rows : columns}; }

  // Both ranges start at a multiple of kSquare, and end at one or at the matrix's edge.
  void pack(Tile strips, Range lines, Range depth) const {
    if (transposed) return pack_columns(strips, lines, depth);
    for (int64_t s = 0; s < kPerWord * lines.pieces(kSquare); ++s) {
      pack_rows(strips[s], lines.begin + s * kWidth, depth);
    }
  }

  // What `pack` would read, up to the end of the array in which it starts.
  Prefetches sources(Range lines, Range depth) const {
    const Range down = transposed ? depth : lines, across = transposed ? lines : depth;
    const char* first = row(down.begin) + across.begin * element_size();
    return {first, std::min(down.size(), part_rows - down.begin % part_rows),
            across.size() * element_size(), columns * element_size(), 0};
  }

 private:
  int64_t element_size() const { return size_of(parts[0].dtype); }

  // Null below the last row.
  MINBERT_INLINE char* row(int64_t index) const {
    if (index >= rows) return nullptr;
    const int part = (index >= part_rows) + (index >= 2 * part_rows);
    return static_cast<char*>(parts[part].data) +
           (index - part * part_rows) * columns * element_size();
  }

  // kSquare elements of a row.
  MINBERT_INLINE Vec read(char* row, int64_t column) const {
    if (!row) return Vec{};
    return read_words({row + column * element_size(), parts[0].dtype}, columns - column, precision);
  }

  void pack_rows(Vec* strip, int64_t first_row, Range across) const {
    char* sources[kWidth];
    for (int r = 0; r < kWidth; ++r) sources[r] = row(first_row + r);
    for (int64_t column = across.begin; column < across.end; column += kSquare, strip += kWidth) {
      Vec words[kWidth];
      for (int r = 0; r < kWidth; ++r) words[r] = read(sources[r], column);
      transpose({strip, 1}, {words, 1}, 1, 1);
    }
  }

  void pack_columns(Tile strips, Range across, Range down) const {
    for (int64_t word = 0; word < down.pieces(kPerWord); ++word) {
      char* sources[kPerWord];
      for (int r = 0; r < kPerWord; ++r) sources[r] = row(down.begin + word * kPerWord + r);
      for (int64_t column = across.begin, s = 0; column < across.end; column += kSquare) {
        Vec words[kPerWord];
        for (int r = 0; r < kPerWord; ++r) words[r] = read(sources[r], column);
        turn_words(words);
        for (Vec each : words) strips[s++][word] = each;
      }
    }
  }
};

}  // namespace minbert
