// A matrix product's operand, and how it is read into strips.
//
// A strip is kWidth lines. Its vector w holds word w of each, with zeros outside the matrix.
#pragma once

#include "cpu/matrix.h"
#include "product/words.h"

namespace minbert {

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// One cache line more than a strip needs, or its neighbours would compete for the same cache sets.
constexpr int64_t padded(int64_t vectors) { return vectors + 64 / sizeof(Vec); }

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  int64_t pieces(int64_t step) const { return ceil_div(size(), step); }
  Range piece(int64_t index, int64_t step) const {
    return {begin + index * step, std::min(end, begin + (index + 1) * step)};
  }
  // The size of about `count` equal pieces, as a multiple of `step`.
  int64_t piece_size(int64_t count, int64_t step) const { return pieces(count * step) * step; }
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
  int32_t activated;  // The operand is GELU of the matrix.
  int32_t spared;     // In int8, the left lines' largest elements are multiplied in fp32.
  Dtype precision;    // Its elements are rounded to this.

  // A product sums along lines: the rows, or the columns of a transposed operand.
  Range lines() const { return {0, transposed ? columns : rows}; }
  Range depth() const { return {0, transposed ? rows : columns}; }

  // It reads whole squares, of Words::kPerWord strips by kWidth vectors. So both ranges start at
  // the edge of a square, and end at one or at the matrix's edge.
  template <class Words>
  void read(Tile strips, Range lines, Range depth) const {
    if (parts[0].dtype == Dtype::kFloat32) {
      copy<Words, Dtype::kFloat32>(strips, lines, depth);
    } else {
      copy<Words, Dtype::kBFloat16>(strips, lines, depth);
    }
    const bool is_rounded =
        precision == Dtype::kFloat32 || (parts[0].dtype == precision && !activated);
    const int64_t words = depth.pieces(Words::kPerWord * kWidth) * kWidth;
    for (int64_t s = 0; s < lines.pieces(kWidth); ++s) {
      if (activated) Words::activate(strips[s], words);
      if (!is_rounded) Words::round(strips[s], words);
    }
  }

  // What `read` would read, up to the end of the array in which it starts.
  Prefetches sources(Range lines, Range depth) const {
    const Range down = transposed ? depth : lines, across = transposed ? lines : depth;
    const int64_t size = size_of(parts[0].dtype);
    return {row(down.begin, size) + across.begin * size,
            std::min(down.size(), part_rows - down.begin % part_rows), across.size() * size,
            columns * size, 0};
  }

 private:
  // Null below the last row.
  MINBERT_INLINE char* row(int64_t index, int64_t element_size) const {
    if (index >= rows) return nullptr;
    const int part = (index >= part_rows) + (index >= 2 * part_rows);
    return static_cast<char*>(parts[part].data) +
           (index - part * part_rows) * columns * element_size;
  }

  // The processor's own prefetcher does not follow a stride as long as a row.
  MINBERT_INLINE void prefetch_below(const char* row, Range across, int64_t element_size) const {
    constexpr int64_t kRowsAhead = 8, kMostBytes = 256;
    if (!row) return;
    const char* first = row + (kRowsAhead * columns + across.begin) * element_size;
    const int64_t bytes = std::min(kMostBytes, across.size() * element_size + 32);
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(first + byte);
  }

  template <class Words, Dtype kDtype>
  void copy(Tile strips, Range lines, Range depth) const {
    constexpr int kPerWord = Words::kPerWord, kSquare = kPerWord * kWidth;
    const Operand matrix = *this;  // A copy stays in registers, whatever is stored.
    const auto row = [&](int64_t i) MINBERT_LAMBDA { return matrix.row(i, size_of(kDtype)); };
    const auto read = [&](char* row, int64_t column) MINBERT_LAMBDA {
      if (!row) return Vec{};
      return Words::read({row + column * size_of(kDtype), kDtype}, matrix.columns - column);
    };
    if (transposed) {
      for (int64_t word = 0; word < depth.pieces(kSquare) * kWidth; ++word) {
        char* sources[kPerWord];
        for (int r = 0; r < kPerWord; ++r) sources[r] = row(depth.begin + word * kPerWord + r);
        for (char* source : sources) matrix.prefetch_below(source, lines, size_of(kDtype));
        for (int64_t column = lines.begin, s = 0; column < lines.end; column += kSquare) {
          Vec words[kPerWord];
          for (int r = 0; r < kPerWord; ++r) words[r] = read(sources[r], column);
          Words::turn(words);
          for (Vec each : words) strips[s++][word] = each;
        }
      }
      return;
    }
    for (int64_t s = 0; s < kPerWord * lines.pieces(kSquare); ++s) {
      char* sources[kWidth];
      for (int r = 0; r < kWidth; ++r) sources[r] = row(lines.begin + s * kWidth + r);
      Vec* to = strips[s];
      const auto copy_square = [&](auto read_row) MINBERT_LAMBDA {
        Vec words[kWidth];
#pragma GCC unroll 16
        for (int r = 0; r < kWidth; ++r) words[r] = read_row(sources[r]);
        transpose(words);
#pragma GCC unroll 16
        for (Vec each : words) *to++ = each;
      };
      int64_t column = depth.begin;
      for (; sources[kWidth - 1] && column + kSquare <= depth.end; column += kSquare) {
        copy_square([&](char* row) MINBERT_LAMBDA {
          return Words::read({row + column * size_of(kDtype), kDtype}, kSquare);
        });
      }
      for (; column < depth.end; column += kSquare) {
        copy_square([&](char* row) MINBERT_LAMBDA { return read(row, column); });
      }
    }
  }
};

}  // namespace minbert
