// A linear layer's three matrix products.
//
// Every call packs both operands afresh, and rounds them as it does. That stands in for autocast's
// casts, and leaves no copy of a weight to go stale.
#include "cpu/operand.h"
#include "cpu/runtime.h"

namespace minbert {
namespace {

// The sums take three quarters of the registers.
constexpr int kTileRows = kWidth / 2, kTileStrips = 3, kTileColumns = kTileStrips * kWidth;
constexpr int64_t kWordsPerPrefetch = 4;
constexpr int64_t kLeftLookahead = 32;  // In words: the left operand comes from the shared cache.
// A slab of the right operand, and the next one's source, fit in a core's L2 cache.
constexpr int64_t kSlabLines = 96, kSlabDepth = kPerWord == 2 ? 1024 : 384;
constexpr int64_t kMaxTaskRows = 1024;

using Sums = Vec[kTileRows][kTileStrips];

// One cache line more than a strip needs, or its neighbours would compete for the same cache sets.
int64_t strip_stride(int64_t depth) { return ceil_div(depth, kSquare) * kWidth + 64 / sizeof(Vec); }

// Not inlined: with AVX2 it needs every register.
__attribute__((noinline)) void multiply_tile(Sums& totals, bool is_first, const float* left,
                                             Tile right, int64_t words, Prefetches& upcoming) {
  Prefetches prefetches = upcoming;
  Sums sums{};  // Each slab starts from zero, which rounds less than one long sum.
  for (int64_t w = 0; w < words; ++w) {
    if (w % kWordsPerPrefetch == 0) prefetches.issue_one();
    __builtin_prefetch(left + (w + kLeftLookahead) * kWidth);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Vec word = splat(left[w * kWidth + r]);
#pragma GCC unroll 3
      for (int s = 0; s < kTileStrips; ++s) sums[r][s] = add_product(sums[r][s], word, right[s][w]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 3
    for (int s = 0; s < kTileStrips; ++s) {
      totals[r][s] = is_first ? sums[r][s] : totals[r][s] + sums[r][s];
    }
  }
  upcoming = prefetches;
}

struct Output {
  Array array;
  const float* bias;
  int64_t rows, columns;

  MINBERT_INLINE void prefetch(int64_t row, int64_t column) const {
    const int size = size_of(array.dtype);
    for (int r = 0; r < kTileRows; ++r) {
      const char* first = static_cast<char*>(array.data) + ((row + r) * columns + column) * size;
      for (int byte = 0; byte < kTileColumns * size; byte += 64)
        __builtin_prefetch(first + byte, 1);
    }
  }

  MINBERT_INLINE void store(const Sums& sums, int64_t row, int64_t column) const {
#pragma GCC unroll 3
    for (int s = 0; s < kTileStrips; ++s, column += kWidth) {
      const auto store_strip = [&](Lanes lanes) MINBERT_LAMBDA {
        const Vec offset = bias ? load_some(lanes, bias) : Vec{};
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
          if (row + r < rows) store_some(lanes + (row + r) * columns, array, sums[r][s] + offset);
        }
      };
      if (column + kWidth <= columns) {
        store_strip({column});
      } else if (column < columns) {
        store_strip({column, int(columns - column) % kWidth});
      }
    }
  }
};

// Adds one slab's terms to a block of the output. Between slabs the sums wait in `totals`.
void multiply_slab(Tile left, Tile slab, Range rows, Range columns, Range depth, bool is_last,
                   Sums* totals, Output out, Prefetches prefetches) {
  for (int64_t row = rows.begin; row < rows.end; row += kTileRows) {
    const auto* lines = reinterpret_cast<float*>(left[row / kWidth] + depth.begin / kPerWord);
    for (int64_t column = 0; column < columns.size(); column += kTileColumns) {
      if (is_last) out.prefetch(row, columns.begin + column);
      multiply_tile(*totals, depth.begin == 0, lines + row % kWidth, slab.from_row(column / kWidth),
                    depth.pieces(kPerWord), prefetches);
      if (is_last) out.store(*totals, row, columns.begin + column);
      if (depth.begin || !is_last) ++totals;  // With one slab, one tile's room serves them all.
    }
  }
}

// The size of about `count` equal pieces, in whole squares.
int64_t piece_size(Range range, int64_t count) { return range.pieces(count * kSquare) * kSquare; }

}  // namespace

MINBERT_EXPORT int32_t minbert_is_amd() { return __builtin_cpu_is("amd"); }

MINBERT_EXPORT int64_t minbert_product_workspace_bytes(Operand left) {
  return kPerWord * left.lines().pieces(kSquare) * strip_stride(left.depth().size()) * sizeof(Vec);
}

// out[i, j] = left's line i . right's line j + bias[j]. Neither operand is empty. One thread sums
// an element from end to end, so no result depends on their number.
MINBERT_EXPORT void minbert_product(Operand left, Operand right, const float* bias, Array out,
                                    Vec* workspace, int64_t threads) {
  const Range rows = left.lines(), columns = right.lines(), depth = left.depth();
  const Tile packed{workspace, strip_stride(depth.size())};
  // In the order of memory, whichever way the lines run.
  parallel_for(ceil_div(left.rows, kSquare), 1, [&](int64_t task) {
    const Range part = Range{0, left.rows}.piece(task, kSquare);
    if (left.transposed)
      return left.pack({packed.data + part.begin / kPerWord, packed.stride}, rows, part);
    left.pack(packed.from_row(part.begin / kWidth), part, depth);
  });

  // Each block of rows packs the right operand again, so there are only as many as the threads
  // need.
  const int64_t across = columns.pieces(kSlabLines);
  const int64_t task_rows =
      piece_size(rows, std::max(rows.pieces(kMaxTaskRows), ceil_div(3 * threads, across)));
  const int64_t tasks = across * rows.pieces(task_rows);
  const int64_t slab_depth = piece_size(depth, depth.pieces(kSlabDepth));
  const int64_t slabs = depth.pieces(slab_depth), stride = strip_stride(slab_depth);
  parallel_for_with_next(tasks, [&](int64_t task, int64_t next) {
    const Tile slab{scratch((stride + task_rows) * kSlabLines / kWidth), stride};
    const Range lines = columns.piece(task % across, kSlabLines);
    for (int64_t s = 0; s < slabs; ++s) {
      const bool is_last = s + 1 == slabs;
      right.pack(slab, lines, depth.piece(s, slab_depth));
      // Weights come from main memory: at 200 tokens, waiting for them would take a third of the
      // time.
      Prefetches upcoming{};
      if (!is_last || next < tasks) {
        upcoming = right.sources(columns.piece((is_last ? next : task) % across, kSlabLines),
                                 depth.piece((s + 1) % slabs, slab_depth));
      }
      multiply_slab(packed, slab, rows.piece(task / across, task_rows), lines,
                    depth.piece(s, slab_depth), is_last,
                    reinterpret_cast<Sums*>(slab[kSlabLines / kWidth]),
                    {out, bias, rows.size(), columns.size()}, upcoming);
    }
  });
}

}  // namespace minbert
