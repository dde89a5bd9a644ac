// The packed form of an int8 operand, as minbert_fast/ops/int8.py defines it.
//
// For each slab, a strip has a header and then words of four bytes. The header starts with the
// lines' scales. On the left their outliers follow. On the right follow the sums to start from,
// which undo kLeftShift; and after the words come the fp32 elements that outliers multiply.
#pragma once

#include <vector>

#include "cpu/runtime.h"
#include "product/operand.h"
#include "product/outliers.h"
#include "product/unit.h"

namespace minbert {

constexpr int kPerWord = 4;
constexpr int64_t kSlabDepth = kMaxRotated, kSlabStep = 256;
constexpr int64_t kLineStep = kWidth;
#ifdef __AMX_TILE__
constexpr int64_t kDepthStep = kPerWord * kWidth;
#else
constexpr int64_t kDepthStep = kRotationStep;
#endif

constexpr int kGroup = 16;  // The elements that share a 16-bit sum.
#ifdef MINBERT_NARROW
// A pair of shifted products is at most 214 * 153, and a group's sum at most 181 * 181. Both are
// below 2^15. The limits here are lower by what rounding can add.
constexpr float kElementLimit = kLeftShift, kPairLimit = 152, kGroupLimit = 179;
constexpr int64_t kRunWords = kGroup / 2;
#else
constexpr float kElementLimit = 127;
constexpr int64_t kRunWords = kSlabDepth / kPerWord;
#endif
constexpr int64_t kRuns = kSlabDepth / kPerWord / kRunWords;
constexpr int64_t kHeaderVectors = 1 + std::max<int64_t>(kRuns, 2 * kOutliers);
constexpr int64_t kElementsAt = kHeaderVectors + kSlabDepth / kPerWord;

constexpr int64_t right_vectors(int64_t) { return kElementsAt + kSlabDepth; }

MINBERT_INLINE Sum first_sum(const Vec* right, int64_t run) { return (Sum)right[1 + run]; }

MINBERT_INLINE Vec as_floats(Ints sum, const Vec* left, int64_t line, const Vec* right) {
  return __builtin_convertvector(sum, Vec) * (*left)[line] * *right;
}

// Calls use(row, value, the index in a right strip of what it multiplies) for each outlier of the
// kRows rows from `line` on.
template <int kRows, class Use>
MINBERT_INLINE void for_each_outlier(Tile left, int64_t line, Use use) {
  const auto outliers = [&](int r) { return reinterpret_cast<Outlier*>(left[r / kWidth] + 1); };
  if (outliers(0)->place[0] < 0) return;
  for (int r = 0; r < kRows; ++r) {
    for (int i = 0; i < kOutliers; ++i) {
      const Outlier& outlier = outliers(r)[i];
      const int64_t lane = line + r % kWidth;
      // A row past the last is not packed, and the mask keeps whatever is there within bounds.
      use(r, outlier.value[lane], kElementsAt + (outlier.place[lane] & (kSlabDepth - 1)));
    }
  }
}

namespace quantising {

// Reading this many columns together takes several cache lines from each row.
constexpr int64_t kLinesTogether = 48;

MINBERT_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// What each rotated line is multiplied by before it is rounded. NaN for one that is not finite.
inline Vec factors([[maybe_unused]] const Vec* values, [[maybe_unused]] int64_t depth, Vec peak) {
  const Vec factor = kElementLimit / (larger(peak, splat(0x1p-100f)) + (peak - peak));
#ifdef MINBERT_NARROW
  Vec pairs{}, groups{};
  for (const Vec* group = values; group < values + depth; group += kGroup) {
    Vec squares{}, widest{};
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; i += 2) {
      const Vec a = (Vec)((Bits)group[i] & 0x7fffffff) * factor;
      const Vec b = (Vec)((Bits)group[i + 1] & 0x7fffffff) * factor;
      widest = larger(widest, a + b);
      squares += a * a + b * b;
    }
    pairs = larger(pairs, widest);
    groups = larger(groups, squares);
  }
  const Vec excess = larger(pairs / kPairLimit, Lanes::sqrt(groups) / kGroupLimit);
  return factor / larger(excess, splat(1.0f));
#else
  return factor;
#endif
}

// Each byte is a rounded value plus kShift.
template <int kShift>
MINBERT_INLINE Vec word(Vec a, Vec b, Vec c, Vec d) {
  // Adding it leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  constexpr uint32_t kRounderBits = 0x4b400000, kBytes = 0x01010101;
  const Bits sum = (Bits)(a + kRounder) + ((Bits)(b + kRounder) << 8) +
                   ((Bits)(c + kRounder) << 16) + ((Bits)(d + kRounder) << 24);
  // Only positive bytes borrow nothing from their neighbours, so signed ones are shifted and back.
  if constexpr (kShift == 0) return (Vec)((sum + (128 - kRounderBits) * kBytes) ^ 128 * kBytes);
  return (Vec)(sum + (kShift - kRounderBits) * kBytes);
}

// The words' first halves take one group, and their second halves the next. Returns their end.
template <int kShift>
MINBERT_INLINE Vec* write_words(Vec* words, const Vec* v, Vec first_factor, Vec second_factor) {
#pragma GCC unroll 8
  for (int i = 0; i < kGroup; i += 2) {
    *words++ = word<kShift>(v[i] * first_factor, v[i + 1] * first_factor,
                            v[kGroup + i] * second_factor, v[kGroup + i + 1] * second_factor);
  }
  return words;
}

// Rotates `from` into `values`, which may be the same. Returns the number of words.
template <int kShift>
int64_t quantise(Vec* strip, const Vec* from, Vec* values, int64_t rotated) {
  const Vec factor = factors(values, rotated, rotate(from, values, rotated));
  strip[0] = 1.0f / factor;
  Vec *words = strip + kHeaderVectors, *next = words;
  for (const Vec* v = values; v < values + rotated; v += 2 * kGroup) {
    next = write_words<kShift>(next, v, factor, factor);
  }
  const int64_t count = round_up(rotated, kDepthStep) / kPerWord;
  std::fill(next, words + count, Vec{});
  return count;
}

inline void write_first_sums(Vec* strip, [[maybe_unused]] int64_t count) {
#if defined(__AMX_TILE__) || defined(__ARM_FEATURE_DOTPROD)
  strip[1] = Vec{};
#else
  const Vec shift = (Vec)(Bits{} + kLeftShift * 0x01010101u), *words = strip + kHeaderVectors;
  for (int64_t first = 0; first < count; first += kRunWords) {
    Sum sums[4] = {};  // Several, to hide the instruction's latency.
    for (int64_t w = first; w < std::min(count, first + kRunWords); w += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] = add_product(sums[i], shift, words[w + i]);
    }
    strip[1 + first / kRunWords] = (Vec)(-(sums[0] + sums[1] + sums[2] + sums[3]));
  }
#endif
}

// Room for kLinesTogether lines in fp32. Not `scratch`, which holds the packed slab.
inline Tile staging() {
  constexpr int64_t kStride = kSlabDepth + 64 / sizeof(Vec);
  thread_local std::vector<Vec> buffer(kLinesTogether / kWidth * kStride);
  return {buffer.data(), kStride};
}

// Calls use(strip's number, its elements, their count) for each strip of one slab. place(number)
// says where that strip and the next few are read to.
template <class Place, class Use>
void for_each_strip(const Operand& operand, Range lines, Range depth, Place place, Use use) {
  const int64_t step = operand.transposed ? kLinesTogether : kWidth;
  const int64_t rotated = round_up(depth.size(), kRotationStep);
  for (int64_t piece = 0, s = 0; piece < lines.pieces(step); ++piece) {
    const Range some = lines.piece(piece, step);
    const Tile elements = place(s);
    operand.read<Fp32Words>(elements, some, depth);
    for (int64_t i = 0; i < some.pieces(kWidth); ++i) {
      std::fill(elements[i] + depth.size(), elements[i] + rotated, Vec{});
      use(s++, elements[i], rotated);
    }
  }
}

}  // namespace quantising

inline void pack_right(Tile strips, const Operand& right, Range lines, Range depth) {
  using namespace quantising;
  const Tile room = staging();
  const auto place = [&](int64_t s) {
    return right.spared ? Tile{strips[s] + kElementsAt, strips.stride} : room;
  };
  for_each_strip(right, lines, depth, place, [&](int64_t s, Vec* elements, int64_t count) {
    Vec* rotated = right.spared ? room.data : elements;
    write_first_sums(strips[s], quantise<0>(strips[s], elements, rotated, count));
  });
}

// Of one slab. Any `balance` has a factor for each column of the operand.
inline void pack_left_lines(Tile to, const Operand& left, Range lines, Range depth,
                            const float* balance = nullptr) {
  using namespace quantising;
  const auto place = [](int64_t) { return staging(); };
  for_each_strip(left, lines, depth, place, [&](int64_t s, Vec* elements, int64_t count) {
    for (int64_t i = 0; balance && i < depth.size(); ++i) elements[i] *= balance[depth.begin + i];
    auto* outliers = reinterpret_cast<Outlier*>(to[s] + 1);
    if (left.spared) {
      take_outliers(outliers, elements, count);
    } else {
      outliers->place = Ints{} - 1;
    }
    arrange_left(to[s] + kHeaderVectors, quantise<kLeftShift>(to[s], elements, elements, count));
  });
}

inline void pack_left(Tile strips, const Operand& left, int64_t slab_depth) {
  constexpr int64_t kLines = quantising::kLinesTogether;
  const int64_t slabs = left.depth().pieces(slab_depth);
  parallel_for(left.lines().pieces(kLines) * slabs, 1, [&](int64_t task) {
    const Range lines = left.lines().piece(task / slabs, kLines);
    const int64_t offset = task % slabs * (kHeaderVectors + slab_depth / kPerWord);
    pack_left_lines({strips[lines.begin / kWidth] + offset, strips.stride}, left, lines,
                    left.depth().piece(task % slabs, slab_depth));
  });
}

}  // namespace minbert
