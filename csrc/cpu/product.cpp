// A linear layer's three matrix products, on AVX-512's bf16 dot-product instruction.
//
// Every call packs both operands afresh, and rounds fp32 ones as it does. That stands in for
// autocast's casts, and leaves no copy of a weight to go stale.
#include "cpu/operand.h"
#include "cpu/runtime.h"

namespace minbert {
namespace {

constexpr int kTileRows = 8, kTileStrips = 2;
constexpr int64_t kPairsPerPrefetch = 4;
// A slab of the right operand, and the next one's source, fit in a core's L2 cache.
constexpr int64_t kSlabLines = 96, kSlabDepth = 1024;
constexpr int64_t kMaxTaskRows = 1024;

using Sums = Vec[kTileRows][kTileStrips];

// One vector more than a strip needs, or its neighbours would compete for the same cache sets.
int64_t strip_stride(int64_t depth) { return ceil_div(depth, kSquare) * kWidth + 1; }

// Memory to fetch, a cache line at a time, while the arithmetic runs.
struct Prefetches {
  const char *const *next, *const *end;

  MINBERT_INLINE void issue_one() {
    if (next != end) _mm_prefetch(*next++, _MM_HINT_T1);
  }
};

MINBERT_INLINE void add_products(Sums& sums, const float* left, Tile right, int64_t pairs,
                                 Prefetches& prefetches) {
  for (int64_t p = 0; p < pairs; ++p) {
    if (p % kPairsPerPrefetch == 0) prefetches.issue_one();
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const auto pair = (__m512bh)_mm512_set1_ps(left[p * kWidth + r]);
#pragma GCC unroll 2
      for (int s = 0; s < kTileStrips; ++s) {
        sums[r][s] = _mm512_dpbf16_ps(sums[r][s], pair, (__m512bh)right[s][p]);
      }
    }
  }
}

struct Output {
  Array array;
  const float* bias;
  int64_t rows, columns;

  MINBERT_INLINE void prefetch(int64_t row, int64_t column) const {
    const int size = array.dtype == Dtype::kFloat32 ? 4 : 2;
    for (int r = 0; r < kTileRows; ++r) {
      const char* first = static_cast<char*>(array.data) + ((row + r) * columns + column) * size;
      for (int byte = 0; byte < kSquare * size; byte += 64) __builtin_prefetch(first + byte, 1);
    }
  }

  MINBERT_INLINE void store(const Sums& sums, int64_t row, int64_t column) const {
#pragma GCC unroll 2
    for (int s = 0; s < kTileStrips; ++s, column += kWidth) {
      const __mmask16 used = (1 << std::clamp<int64_t>(columns - column, 0, kWidth)) - 1;
      const Vec offset = bias ? _mm512_maskz_loadu_ps(used, bias + column) : Vec{};
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        if (row + r < rows) store((row + r) * columns + column, used, sums[r][s] + offset);
      }
    }
  }

  MINBERT_INLINE void store(int64_t index, __mmask16 used, Vec value) const {
    if (array.dtype == Dtype::kFloat32) {
      return _mm512_mask_storeu_ps(static_cast<float*>(array.data) + index, used, value);
    }
    _mm256_mask_storeu_epi16(static_cast<uint16_t*>(array.data) + index, used,
                             (__m256i)_mm512_cvtneps_pbh(value));
  }
};

// Adds one slab's terms to a block of the output. Between slabs the sums wait in `partial`.
void multiply_slab(Tile left, Tile slab, Range rows, Range columns, Range depth, bool is_last,
                   Vec* partial, Output out, Prefetches prefetches) {
  for (int64_t row = rows.begin; row < rows.end; row += kTileRows) {
    const auto* lines = reinterpret_cast<float*>(left[row / kWidth] + depth.begin / 2);
    for (int64_t column = 0; column < columns.size(); column += kSquare) {
      Sums sums;
#pragma GCC unroll 16
      for (int i = 0; i < kTileRows * kTileStrips; ++i) {
        sums[i / kTileStrips][i % kTileStrips] = depth.begin ? partial[i] : Vec{};
      }
      if (is_last) out.prefetch(row, columns.begin + column);
      add_products(sums, lines + row % kWidth, slab.from_row(column / kWidth), depth.pieces(2),
                   prefetches);
      if (is_last) {
        out.store(sums, row, columns.begin + column);
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kTileRows * kTileStrips; ++i) {
          partial[i] = sums[i / kTileStrips][i % kTileStrips];
        }
      }
      partial += kTileRows * kTileStrips;
    }
  }
}

// The size of about `count` equal pieces, in whole squares.
int64_t piece_size(Range range, int64_t count) { return range.pieces(count * kSquare) * kSquare; }

}  // namespace

MINBERT_EXPORT int64_t minbert_product_workspace_bytes(Operand left) {
  return 2 * left.lines().pieces(kSquare) * strip_stride(left.depth().size()) * sizeof(Vec);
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
      return left.pack({packed.data + part.begin / 2, packed.stride}, rows, part);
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
    thread_local std::vector<const char*> sources;
    for (int64_t s = 0; s < slabs; ++s) {
      const bool is_last = s + 1 == slabs;
      right.pack(slab, lines, depth.piece(s, slab_depth));
      // Weights come from main memory: at 200 tokens, waiting for them would take a third of the
      // time.
      sources.clear();
      if (!is_last || next < tasks) {
        right.list_sources(sources, columns.piece((is_last ? next : task) % across, kSlabLines),
                           depth.piece((s + 1) % slabs, slab_depth));
      }
      multiply_slab(packed, slab, rows.piece(task / across, task_rows), lines,
                    depth.piece(s, slab_depth), is_last, slab[kSlabLines / kWidth],
                    {out, bias, rows.size(), columns.size()},
                    {sources.data(), sources.data() + sources.size()});
    }
  });
}

}  // namespace minbert
