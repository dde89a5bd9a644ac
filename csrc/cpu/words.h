// What the product kernel multiplies: 32-bit words. With AVX-512's bf16 dot-product instruction a
// word is two bf16 elements; with AVX2 it is one fp32 element.
#pragma once

#include "cpu/matrix.h"

namespace minbert {

#ifdef __AVX512BF16__

constexpr int kPerWord = 2;

MINBERT_INLINE Vec add_product(Vec sum, Vec left, Vec right) {
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
}

// Up to a vector of words, from `count` elements. Zeros follow them.
MINBERT_INLINE Vec read_words(Array from, int64_t count, Dtype) {
  const __mmask32 used = (uint64_t{1} << std::min<int64_t>(count, 2 * kWidth)) - 1;
  if (from.dtype == Dtype::kBFloat16) return (Vec)_mm512_maskz_loadu_epi16(used, from.data);
  const auto* data = static_cast<const float*>(from.data);
  return (Vec)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(used >> 16, data + kWidth),
                                  _mm512_maskz_loadu_ps(used, data));
}

// Words that run along two rows become words that run down them.
MINBERT_INLINE void turn_words(Vec (&rows)[kPerWord]) {
  const Ints low = lane_numbers() * 0x10001 + (32 << 16), high = low + kWidth * 0x10001;
  const auto even = (__m512i)rows[0], odd = (__m512i)rows[1];
  rows[0] = (Vec)_mm512_permutex2var_epi16(even, (__m512i)low, odd);
  rows[1] = (Vec)_mm512_permutex2var_epi16(even, (__m512i)high, odd);
}

// Lanes' loads and stores, by mask and with the processor's own rounding.
MINBERT_INLINE Vec load_some(Lanes lanes, const float* data) {
  return _mm512_maskz_loadu_ps((1 << lanes.count) - 1, data + lanes.index);
}

MINBERT_INLINE void store_some(Lanes lanes, Array to, Vec value) {
  const __mmask16 used = (1 << lanes.count) - 1;
  if (to.dtype == Dtype::kFloat32) {
    return _mm512_mask_storeu_ps(static_cast<float*>(to.data) + lanes.index, used, value);
  }
  _mm256_mask_storeu_epi16(static_cast<uint16_t*>(to.data) + lanes.index, used,
                           (__m256i)_mm512_cvtneps_pbh(value));
}

#else

constexpr int kPerWord = 1;

MINBERT_INLINE Vec add_product(Vec sum, Vec left, Vec right) { return sum + left * right; }

MINBERT_INLINE Vec read_words(Array from, int64_t count, Dtype precision) {
  const Vec value = count >= kWidth ? Lanes{0}.load(from) : Lanes{0, int(count)}.load(from);
  return precision == Dtype::kFloat32 ? value : (Vec)round_to_bf16(value);
}

MINBERT_INLINE void turn_words(Vec (&)[kPerWord]) {}

MINBERT_INLINE Vec load_some(Lanes lanes, const float* data) { return lanes.load(data); }
MINBERT_INLINE void store_some(Lanes lanes, Array to, Vec value) { lanes.store(to, value); }

#endif

}  // namespace minbert
