// What a product multiplies: 32-bit words. These are the floating-point ones.
#pragma once

#include "product/activation.h"

namespace minbert {

struct Fp32Words {
  static constexpr int kPerWord = 1;

  // Up to a vector of words, from `count` elements. Zeros follow them.
  MINBERT_INLINE static Vec read(Array from, int64_t count) {
    return count >= kWidth ? Lanes{0}.load(from) : Lanes{0, int(count)}.load(from);
  }

  // Words that run along kPerWord rows become words that run down them.
  MINBERT_INLINE static void turn(Vec (&)[kPerWord]) {}

  static void activate(Vec* words, int64_t count) { apply_gelu(words, count); }

  static void round(Vec* words, int64_t count) {
    for (int64_t i = 0; i < count; ++i) words[i] = (Vec)round_to_bf16(words[i]);
  }
};

#ifdef __AVX512BF16__

struct Bf16Words {
  static constexpr int kPerWord = 2;

  MINBERT_INLINE static Vec read(Array from, int64_t count) {
    const __mmask32 used = (uint64_t{1} << std::min<int64_t>(count, 2 * kWidth)) - 1;
    if (from.dtype == Dtype::kBFloat16) return (Vec)_mm512_maskz_loadu_epi16(used, from.data);
    const auto* data = static_cast<const float*>(from.data);
    return (Vec)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(used >> 16, data + kWidth),
                                    _mm512_maskz_loadu_ps(used, data));
  }

  MINBERT_INLINE static void turn(Vec (&rows)[kPerWord]) {
    const Ints low = lane_numbers() * 0x10001 + (32 << 16), high = low + kWidth * 0x10001;
    const auto even = (__m512i)rows[0], odd = (__m512i)rows[1];
    rows[0] = (Vec)_mm512_permutex2var_epi16(even, (__m512i)low, odd);
    rows[1] = (Vec)_mm512_permutex2var_epi16(even, (__m512i)high, odd);
  }

  // `count` is a multiple of kWidth.
  static void activate(Vec* words, int64_t count) {
    for (Vec* square = words; square < words + count; square += kWidth) {
      Vec halves[2 * kWidth];
      for (int i = 0; i < kWidth; ++i) {
        halves[2 * i] = (Vec)((Bits)square[i] << 16);
        halves[2 * i + 1] = (Vec)((Bits)square[i] & 0xffff0000);
      }
      apply_gelu(halves, 2 * kWidth);
      for (int i = 0; i < kWidth; ++i) {
        square[i] = (Vec)(round_to_bf16(halves[2 * i]) >> 16 | round_to_bf16(halves[2 * i + 1]));
      }
    }
  }

  static void round(Vec*, int64_t) {}  // Reading has rounded them.
};

#endif

}  // namespace minbert
