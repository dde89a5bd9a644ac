// The packed form of a floating-point operand: strips of words, and nothing else.
#pragma once

#include "cpu/runtime.h"
#include "product/operand.h"
#include "product/unit.h"

namespace minbert {

#ifdef MINBERT_BF16
using Words = Bf16Words;
#else
using Words = Fp32Words;
#endif

constexpr int kPerWord = Words::kPerWord;
// Lines and depth are packed in multiples of these.
constexpr int64_t kLineStep = kPerWord * kWidth, kDepthStep = kLineStep;
// A slab of the right operand, and the next one's source, fit in a core's L2 cache.
constexpr int64_t kSlabDepth = kPerWord == 2 ? 1024 : 384, kSlabStep = kDepthStep;
constexpr int64_t kHeaderVectors = 0;

constexpr int64_t right_vectors(int64_t depth) { return depth / kPerWord; }

// Each slab starts from zero, which rounds less than one long sum.
MINBERT_INLINE Sum first_sum(const Vec*, int64_t) { return Sum{}; }
MINBERT_INLINE Vec as_floats(Sum sum, const Vec*, int64_t, const Vec*) { return sum; }

template <int kRows, class Use>
MINBERT_INLINE void for_each_outlier(Tile, int64_t, Use) {}

inline void pack_right(Tile strips, const Operand& right, Range lines, Range depth) {
  right.read<Words>(strips, lines, depth);
}

inline void pack_left_lines(Tile to, const Operand& left, Range lines, Range depth,
                            const float* = nullptr) {
  left.read<Words>(to, lines, depth);
  for (int64_t s = 0; s < lines.pieces(kWidth); ++s) {
    arrange_left(to[s], depth.pieces(kDepthStep) * kWidth);
  }
}

// In the order of memory, whichever way the lines run.
inline void pack_left(Tile strips, const Operand& left, int64_t) {
  parallel_for(ceil_div(left.rows, kLineStep), 1, [&](int64_t task) {
    const Range part = Range{0, left.rows}.piece(task, kLineStep);
    const Range lines = left.transposed ? left.lines() : part;
    const Range depth = left.transposed ? part : left.depth();
    const Tile to{strips[lines.begin / kWidth] + depth.begin / kPerWord, strips.stride};
    pack_left_lines(to, left, lines, depth);
  });
}

}  // namespace minbert
