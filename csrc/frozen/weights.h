// A linear layer whose weights no longer change, and so are packed once.
//
// They lie slab by slab, and within a slab strip by strip, in the form that a tile reads.
#pragma once

#include <numeric>

#include "product/tile.h"

namespace minbert {

struct FrozenLinear {
  Vec* packed;
  const float* bias;  // Null, or [outputs].
  // In int8, [inputs]. The inputs are multiplied by it, and the weights were divided by it.
  const float* balance;
  int64_t outputs, inputs;
};

// A tile's weights for one slab should stay in the L1 cache while the tokens pass.
constexpr int64_t kFrozenSlabDepth = kPerWord == 1 ? 256 : 768;

#ifdef MINBERT_NARROW
constexpr int64_t multiples_for(int64_t words) { return words / kRunWords; }
#else
constexpr int64_t multiples_for(int64_t) { return 0; }
#endif

class WeightLayout {
 public:
  static constexpr int64_t kLinesTogether = std::lcm<int64_t>(kLineStep, kTileColumns);

  const Range lines, depth;
  const int64_t slab_depth, slabs;

  explicit WeightLayout(const FrozenLinear& linear)
      : lines{0, linear.outputs},
        depth{0, linear.inputs},
        slab_depth(depth.piece_size(depth.pieces(kFrozenSlabDepth),
                                    depth.size() > kFrozenSlabDepth ? 128 : kDepthStep)),
        slabs(depth.pieces(slab_depth)),
        data_(linear.packed),
        strips_(round_up(lines.size(), kLinesTogether) / kWidth),
        stride_(kHeaderVectors + words() + multiples_for(words())) {}

  int64_t words() const { return slab_depth / kPerWord; }

  int64_t bytes() const {
    const int64_t elements = kPerWord == 4 ? slab_depth * sizeof(Shorts) : 0;
    return slabs * strips_ * (stride_ * sizeof(Vec) + elements);
  }

  Tile strips(int64_t slab, int64_t line) const {
    return {data_ + (slab * strips_ + line / kWidth) * stride_, stride_};
  }

  // In int8, a tile's weights once more in bf16, for the outliers: [slab_depth, kTileStrips].
  Shorts* elements(int64_t slab, int64_t line) const {
    return reinterpret_cast<Shorts*>(strips(slabs, 0).data) +
           (slab * strips_ + line / kWidth) * slab_depth;
  }

  Prefetches sources(int64_t slab, int64_t line) const {
    return {reinterpret_cast<const char*>(strips(slab, line).data), line < lines.end,
            kTileStrips * stride_ * int64_t{sizeof(Vec)}, 0, 0};
  }

 private:
  Vec* const data_;
  const int64_t strips_, stride_;
};

#ifdef MINBERT_NARROW

// The limits of a 16-bit sum hold for each group, so with one scale for a line most groups would
// use too few bits. Here each gets a whole multiple of that scale, which costs nothing to apply.
inline int64_t quantise_weights(Vec* strip, Vec* values, int64_t rotated) {
  using namespace quantising;
  constexpr float kLargestMultiple = 1000;  // A slab's sum stays below 2^31.
  static_assert((kLargestMultiple + 1) * (kFrozenSlabDepth / kGroup) < 1 << 16);
  const Vec peak = rotate(values, values, rotated);
  const int64_t groups = rotated / kGroup, count = rotated / kPerWord;
  Vec needs[kFrozenSlabDepth / kGroup], most = splat(0x1p-100f);
  for (int64_t g = 0; g < groups; ++g) {
    Vec squares{}, need{};
    for (const Vec* v = values + g * kGroup; v < values + (g + 1) * kGroup; v += 2) {
      const Vec a = (Vec)((Bits)v[0] & 0x7fffffff), b = (Vec)((Bits)v[1] & 0x7fffffff);
      need = larger(need, larger(larger(a, b) * (1.0f / 127), (a + b) * (1 / kPairLimit)));
      squares += a * a + b * b;
    }
    needs[g] = larger(need, Lanes::sqrt(squares) / kGroupLimit);
    most = larger(most, needs[g]);
  }
  const Vec scale = strip[0] = most / kLargestMultiple + (peak - peak);
  Vec *words = strip + kHeaderVectors, *multiples = words + count;
  for (int64_t g = 0; g < groups; g += 2) {
    const Ints low = __builtin_convertvector(needs[g] / scale, Ints) + 1;
    const Ints high = __builtin_convertvector(needs[g + 1] / scale, Ints) + 1;
    *multiples++ = (Vec)((Bits)low | (Bits)high << 16);
    words = write_words<0>(words, values + g * kGroup,
                           1.0f / (__builtin_convertvector(low, Vec) * scale),
                           1.0f / (__builtin_convertvector(high, Vec) * scale));
  }
  return count;
}

#elif defined(MINBERT_INT8)

inline int64_t quantise_weights(Vec* strip, Vec* values, int64_t rotated) {
  return quantising::quantise<0>(strip, values, values, rotated);
}

#endif

// Up to kLinesTogether lines of one slab, into memory that holds zeros.
inline void pack_weights(const FrozenLinear& linear, const Operand& weights, Range lines,
                         int64_t slab) {
  const WeightLayout layout(linear);
  const Range depth = layout.depth.piece(slab, layout.slab_depth);
  const Tile strips = layout.strips(slab, lines.begin);
#ifdef MINBERT_INT8
  using namespace quantising;
  const auto place = [](int64_t) { return staging(); };
  for_each_strip(weights, lines, depth, place, [&](int64_t s, Vec* values, int64_t rotated) {
    Shorts* elements = layout.elements(slab, lines.begin) + s;
    for (int64_t i = 0; i < depth.size(); ++i) {
      values[i] *= 1 / linear.balance[depth.begin + i];
      elements[i * kTileStrips] = narrow(round_to_bf16(values[i]) >> 16);
    }
    write_first_sums(strips[s], quantise_weights(strips[s], values, rotated));
  });
#else
  pack_right(strips, weights, lines, depth);
#endif
}

}  // namespace minbert
