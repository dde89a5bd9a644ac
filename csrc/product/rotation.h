// The rotation that minbert_fast/ops/int8.py defines. Each lane is a line, so nothing is shuffled.
#pragma once

#include <array>

#include "cpu/dropout.h"

namespace minbert {

constexpr int64_t kMaxRotated = 1024, kRotationStep = 32;

namespace rotation {

constexpr std::array<float, kMaxRotated> kSigns = [] {
  std::array<float, kMaxRotated> signs{};
  for (uint32_t i = 0; i < kMaxRotated; ++i) signs[i] = scramble(i) >> 31 ? -1.0f : 1.0f;
  return signs;
}();

// Hadamard's transform of each kRadix vectors that lie kStride apart.
template <int kRadix, int kStride>
MINBERT_INLINE void transform(const Vec* from, Vec* values, int64_t count, const float* signs) {
  for (int64_t run = 0; run < count; run += kRadix * kStride) {
    for (int64_t first = run; first < run + kStride; ++first) {
      Vec v[kRadix];
#pragma GCC unroll 16
      for (int i = 0; i < kRadix; ++i) {
        v[i] = from[first + i * kStride];
        if constexpr (kStride == 1) v[i] *= signs[first + i];
      }
#pragma GCC unroll 4
      for (int half = 1; half < kRadix; half *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < kRadix; ++i) {
          if (i & half) continue;
          const Vec a = v[i], b = v[i + half];
          v[i] = a + b;
          v[i + half] = a - b;
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRadix; ++i) values[first + i * kStride] = v[i];
    }
  }
}

// Mixes kBlocks blocks, and restores the line's length. Returns the largest magnitude's bits.
template <int kBlocks>
Ints reflect(Vec* values, int64_t block) {
  const float norm = 1 / std::sqrt(double(block));
  Ints peak{};
  for (Vec* first = values; first < values + block; ++first) {
    Vec total = *first;
    for (int b = 1; b < kBlocks; ++b) total += first[b * block];
    total *= 2.0f / kBlocks;
    for (int b = 0; b < kBlocks; ++b) {
      // Compared as integers, NaN is above every number.
      const Ints size = (Ints)(first[b * block] = (first[b * block] - total) * norm) & 0x7fffffff;
      peak = size > peak ? size : peak;
    }
  }
  return peak;
}

// Rotates the largest piece that fits in `room`. Returns its size.
template <int kBlock>
int64_t rotate_piece(const Vec* from, Vec* values, int64_t room, const float* signs, Ints& peak) {
  if constexpr (kBlock > kRotationStep / 4) {
    if (room < 3 * kBlock || (kBlock < kRotationStep && room < 4 * kBlock)) {
      return rotate_piece<kBlock / 2>(from, values, room, signs, peak);
    }
  }
  constexpr int kRadix = std::min(kBlock, 16);
  const int64_t size = (room < 4 * kBlock ? 3 : 4) * kBlock;
  for (int64_t first = 0; first < size; first += kBlock) {
    Vec* block = values + first;
    transform<kRadix, 1>(from + first, block, kBlock, signs + first);
    if constexpr (kBlock > kRadix) transform<kBlock / kRadix, kRadix>(block, block, kBlock, {});
  }
  const Ints own = size == 3 * kBlock ? reflect<3>(values, kBlock) : reflect<4>(values, kBlock);
  peak = own > peak ? own : peak;
  return size;
}

}  // namespace rotation

// `from` may be `values`. `depth` is a multiple of kRotationStep. Returns each line's peak.
inline Vec rotate(const Vec* from, Vec* values, int64_t depth) {
  Ints peak{};
  for (int64_t done = 0; done < depth;) {
    done += rotation::rotate_piece<kMaxRotated / 4>(from + done, values + done, depth - done,
                                                    rotation::kSigns.data() + done, peak);
  }
  return (Vec)peak;
}

}  // namespace minbert
