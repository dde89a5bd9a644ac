// The x86 instructions of csrc/product, in plain C++, so that any processor can test them. Each
// follows the pseudocode of Intel's manual.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>

using __m512 = float __attribute__((vector_size(64)));
using __m256 = float __attribute__((vector_size(32)));
using __m512i = uint16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m128i = uint16_t __attribute__((vector_size(16)));
using __m512bh = __m512i;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;

namespace emulated {

inline float from_bf16(uint16_t half) { return __builtin_bit_cast(float, uint32_t{half} << 16); }

inline uint16_t to_bf16(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Element, class Register>
Element get(const Register& from, int index) {
  Element value;
  std::memcpy(&value, (const char*)&from + index * sizeof value, sizeof value);
  return value;
}

// A register whose element i is element(i).
template <class Register, class Element, class Function>
Register make(Function element) {
  Element values[sizeof(Register) / sizeof(Element)];
  for (int i = 0; i < int(std::size(values)); ++i) values[i] = element(i);
  return __builtin_bit_cast(Register, values);
}

// The sum of kCount products, from element kCount * index on.
template <class Left, class Right, int kCount, class Register>
int64_t dot(const Register& a, const Register& b, int index) {
  int64_t sum = 0;
  for (int i = kCount * index; i < kCount * (index + 1); ++i) {
    sum += get<Left>(a, i) * get<Right>(b, i);
  }
  return sum;
}

template <class Register>
Register dpbusd(Register sum, Register a, Register b) {
  return make<Register, uint32_t>(
      [&](int i) { return get<uint32_t>(sum, i) + dot<uint8_t, int8_t, 4>(a, b, i); });
}

template <class Register>
Register sqrt(Register values) {
  return make<Register, float>([&](int i) { return std::sqrt(values[i]); });
}

}  // namespace emulated

inline __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const void* from) {
  return emulated::make<__m512, float>(
      [&](int i) { return mask >> i & 1 ? ((const float*)from)[i] : 0; });
}

inline __m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void* from) {
  return emulated::make<__m512i, uint16_t>(
      [&](int i) { return mask >> i & 1 ? ((const uint16_t*)from)[i] : 0; });
}

inline __m256i _mm512_cvtneps_pbh(__m512 value) {
  return emulated::make<__m256i, uint16_t>([&](int i) { return emulated::to_bf16(value[i]); });
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  return emulated::make<__m512bh, uint16_t>(
      [&](int i) { return emulated::to_bf16((i < 16 ? low : high)[i % 16]); });
}

inline __m512i _mm512_permutex2var_epi16(__m512i first, __m512i index, __m512i second) {
  return emulated::make<__m512i, uint16_t>(
      [&](int i) { return (index[i] & 32 ? second : first)[index[i] & 31]; });
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) sum[i / 2] += emulated::from_bf16(a[i]) * emulated::from_bf16(b[i]);
  return sum;
}

inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return emulated::dpbusd(sum, a, b);
}

inline __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  return emulated::dpbusd(sum, a, b);
}

inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return emulated::make<__m512i, int16_t>([&](int i) {
    return std::clamp<int64_t>(emulated::dot<uint8_t, int8_t, 2>(a, b, i), INT16_MIN, INT16_MAX);
  });
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return emulated::make<__m512i, int32_t>(
      [&](int i) { return emulated::dot<int16_t, int16_t, 2>(a, b, i); });
}

// vec.h gives these three a full mask.
inline __m512i _mm512_maskz_cvtepu16_epi32(__mmask16, __m256i halves) {
  return emulated::make<__m512i, uint32_t>([&](int i) { return halves[i]; });
}

inline __m256i _mm512_maskz_cvtepi32_epi16(__mmask16, __m512i words) {
  return emulated::make<__m256i, uint16_t>([&](int i) { return words[2 * i]; });
}

inline __m512 _mm512_maskz_sqrt_ps(__mmask16, __m512 values) { return emulated::sqrt(values); }

inline __m256 _mm256_sqrt_ps(__m256 values) { return emulated::sqrt(values); }

inline __m256i _mm256_cvtepu16_epi32(__m128i halves) {
  return emulated::make<__m256i, uint32_t>([&](int i) { return halves[i]; });
}

inline __m128i _mm256_extracti128_si256(__m256i both, int half) {
  return emulated::get<__m128i>(both, half);
}

inline __m128i _mm256_castsi256_si128(__m256i both) { return _mm256_extracti128_si256(both, 0); }

inline __m128i _mm_packus_epi32(__m128i low, __m128i high) {
  return emulated::make<__m128i, uint16_t>([&](int i) {
    return std::clamp(emulated::get<int32_t>(i < 4 ? low : high, i % 4), 0, 65535);
  });
}

#include "amx.h"
