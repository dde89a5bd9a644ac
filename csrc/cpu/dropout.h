// The dropout mask that minbert_fast/ops/dropout.py defines.
#pragma once

#include "cpu/vec.h"

namespace minbert {

template <class T>
MINBERT_INLINE constexpr T scramble(T x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

struct Dropout {
  uint64_t seed;
  int32_t threshold;  // 0 turns dropout off.
  float scale;

  MINBERT_INLINE uint32_t row_key(int64_t row) const {
    return scramble(scramble(uint32_t(row) + uint32_t(seed)) ^ uint32_t(seed >> 32));
  }

  // `scale` where an element is kept and 0 where it is dropped. Either argument may be a scalar.
  template <class Keys, class Columns>
  MINBERT_INLINE Vec factors(Keys row_keys, Columns columns) const {
    if (threshold == 0) return splat(1.0f);
    const Bits bits = scramble<Bits>(row_keys + columns * 0x9e3779b9u);
    return (Ints)(bits >> 8) >= threshold ? splat(scale) : Vec{};
  }

  MINBERT_INLINE Vec factors(uint32_t row_key, Lanes columns) const {
    return factors(row_key, (Bits)lane_numbers() + uint32_t(columns.index));
  }
};

}  // namespace minbert
