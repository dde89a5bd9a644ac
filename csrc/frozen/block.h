// A block of tokens, and its products with frozen weights.
#pragma once

#include <vector>

#include "frozen/weights.h"

namespace minbert {

// Calls body(task, the one that this thread takes next), on all threads or only on this one.
template <class Body>
void for_each_task(bool is_shared, int64_t tasks, Body body) {
  if (is_shared) return parallel_for_with_next(tasks, body);
  for (int64_t task = 0; task < tasks; ++task) body(task, task + 1);
}

// Memory that a thread keeps from call to call.
class Kept {
 public:
  Vec* vectors(int64_t count) {
    constexpr int64_t kLine = 64 / sizeof(Vec);
    if (int64_t(buffer_.size()) < count + kLine) buffer_ = std::vector<Vec>(count + kLine);
    return reinterpret_cast<Vec*>(round_up(reinterpret_cast<intptr_t>(buffer_.data()), 64));
  }
  float* floats(int64_t count) {
    return reinterpret_cast<float*>(vectors(ceil_div(count, kWidth)));
  }

 private:
  std::vector<Vec> buffer_;
};

// Where a tile's sums go: out = (out if it adds) + (any bias) + the sums.
struct Target {
  float* out;
  const float* bias;
  int64_t stride, rows, columns;
  bool adds;
};

template <int kRows>
MINBERT_INLINE void store_tile(const Vec (&sums)[kRows][kTileStrips], Target to, int64_t rows,
                               int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    for_lanes(columns, [&](Lanes lanes) MINBERT_LAMBDA {
      Vec value = sums[r][lanes.index / kWidth];
      if (to.bias) value += lanes.load(to.bias);
      if (to.adds) value += lanes.load(to.out + r * to.stride);
      lanes.store(to.out + r * to.stride, value);
    });
  }
}

// One slab's terms of kRows tokens. Not inlined: with AVX2 it needs every register. A copy of
// `to` would wait for all earlier stores.
template <int kRows>
__attribute__((noinline)) void multiply_frozen_tile(Tile left, int64_t line, Tile right,
                                                    [[maybe_unused]] const Shorts* elements,
                                                    int64_t words, const Target& to,
                                                    Prefetches& upcoming) {
  for (int r = 0; r < kRows; ++r) {
    for (int column = 0; column < kTileColumns; column += 16) {
      __builtin_prefetch(to.out + r * to.stride + column, 1);
    }
  }
#ifdef MINBERT_INT8
  const auto weights_of = [&](int64_t at) { return elements + (at - kElementsAt) * kTileStrips; };
  for_each_outlier<kRows>(left, line, [&](int, float, int64_t at) MINBERT_LAMBDA {
    __builtin_prefetch(weights_of(at));
    __builtin_prefetch(weights_of(at) + kTileStrips - 1);
  });
#endif
  Vec sums[kRows][kTileStrips];
  Prefetches prefetches = upcoming;
  sum_tile<kRows, true>(
      left, line, right, words, prefetches, [&](int r, int s, auto sum) MINBERT_LAMBDA {
        sums[r][s] = as_floats(sum, left[r / kWidth], line + r % kWidth, right[s]);
      });
  upcoming = prefetches;
#ifdef MINBERT_INT8
  for_each_outlier<kRows>(left, line, [&](int r, float value, int64_t at) MINBERT_LAMBDA {
    if (kRows > kWidth && r >= to.rows) return;  // That row is not packed.
    for (int s = 0; s < kTileStrips; ++s)
      sums[r][s] += value * (Vec)(widen(weights_of(at)[s]) << 16);
  });
#endif
  if (to.rows == kRows && to.columns == kTileColumns) {
    store_tile(sums, to, kRows, kTileColumns);
  } else {
    store_tile(sums, to, std::min<int64_t>(to.rows, kRows), to.columns);
  }
}

// A text's last tokens get a tile of their own height, except on AMX, whose tiles have one size.
template <int kRows = kTileRows, class... Arguments>
MINBERT_INLINE void multiply_rows(int64_t rows, Arguments&&... arguments) {
  if constexpr (kRows > 1 && kRows <= kWidth) {
    if (rows < kRows) return multiply_rows<kRows - 1>(rows, arguments...);
  }
  multiply_frozen_tile<kRows>(arguments...);
}

// A few tokens are shared among the threads, by their outputs. Of many, each thread takes its own
// blocks. Either way one thread sums an element in one order, so the results are the same.
struct TokenBlock {
  static constexpr int64_t kRowStep = std::max<int64_t>(kLineStep, kTileRows);

  int64_t tokens;
  bool is_shared;

  // For the kernels that work row by row.
  Rows rows(int64_t width) const { return {tokens, width, is_shared ? 8 : tokens}; }

  // x: [tokens, inputs]. out: [tokens, outputs].
  void multiply(const FrozenLinear& linear, float* x, float* out, bool adds = false,
                bool applies_gelu = false) const {
    const WeightLayout layout(linear);
    const Tile left = pack(linear, x, applies_gelu);
    // With two tiles, no two threads write to one cache line.
    constexpr int64_t kTaskColumns = 2 * kTileColumns, kSharedRows = 96;
    const Range all{0, tokens};
    const int64_t across = layout.lines.pieces(kTaskColumns);
    const int64_t task_rows = all.piece_size(is_shared ? all.pieces(kSharedRows) : 1, kRowStep);
    for_each_task(is_shared, across * all.pieces(task_rows), [&](int64_t task, int64_t next) {
      [[maybe_unused]] const UnitInUse unit;
      const Range rows = all.piece(task / across, task_rows);
      const Range columns = layout.lines.piece(task % across, kTaskColumns);
      for (int64_t column = columns.begin; column < columns.end; column += kTileColumns) {
        const int64_t width = std::min<int64_t>(kTileColumns, columns.end - column);
        const int64_t then =
            column + width < columns.end ? column + width : next % across * kTaskColumns;
        for (int64_t s = 0; s < layout.slabs; ++s) {
          const int64_t depth = layout.depth.piece(s, layout.slab_depth).size();
          const Tile slab{left.data + s * (kHeaderVectors + layout.words()), left.stride};
          const float* bias = linear.bias && s == 0 ? linear.bias + column : nullptr;
          Prefetches upcoming =
              s + 1 < layout.slabs ? layout.sources(s + 1, column) : layout.sources(0, then);
          for (int64_t row = rows.begin; row < rows.end; row += kTileRows) {
            const int64_t height = std::min<int64_t>(kTileRows, rows.end - row);
            const Target to{out + row * linear.outputs + column,
                            bias,
                            linear.outputs,
                            height,
                            width,
                            adds || s > 0};
            multiply_rows(height, slab.from_row(row / kWidth), row % kWidth,
                          layout.strips(s, column), layout.elements(s, column),
                          round_up(depth, kDepthStep) / kPerWord, to, upcoming);
          }
        }
      }
    });
  }

 private:
  Tile pack(const FrozenLinear& linear, float* x, bool applies_gelu) const {
    thread_local Kept memory;
    const WeightLayout layout(linear);
    const int64_t slab_vectors = kHeaderVectors + layout.words();
    const int64_t stride = padded(layout.slabs * slab_vectors);
    const Tile left{memory.vectors(round_up(tokens, kRowStep) / kWidth * stride), stride};
    const Operand operand{{{x, Dtype::kFloat32}}, tokens, tokens,         linear.inputs, false,
                          applies_gelu,           true,   Dtype::kFloat32};
    const Range all{0, tokens};
    for_each_task(is_shared, all.pieces(kLineStep) * layout.slabs, [&](int64_t task, int64_t) {
      const Range lines = all.piece(task / layout.slabs, kLineStep);
      const int64_t s = task % layout.slabs;
      pack_left_lines({left[lines.begin / kWidth] + s * slab_vectors, stride}, operand, lines,
                      layout.depth.piece(s, layout.slab_depth), linear.balance);
    });
    return left;
  }
};

}  // namespace minbert
