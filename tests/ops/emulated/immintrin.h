// The AVX-512 instructions of the product kernel, in plain C++, so that any processor can test it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = uint16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512bh = __m512i;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;

inline float from_bf16(uint16_t half) { return __builtin_bit_cast(float, uint32_t{half} << 16); }

inline uint16_t to_bf16(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void copy_lanes(void* to, const void* from, uint32_t mask, int size) {
  for (int at = 0; mask; mask >>= 1, at += size) {
    if (mask & 1) std::memcpy((char*)to + at, (const char*)from + at, size);
  }
}

inline __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const void* from) {
  __m512 out{};
  copy_lanes(&out, from, mask, 4);
  return out;
}

inline __m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void* from) {
  __m512i out{};
  copy_lanes(&out, from, mask, 2);
  return out;
}

inline void _mm512_mask_storeu_ps(void* to, __mmask16 mask, __m512 value) {
  copy_lanes(to, &value, mask, 4);
}

inline void _mm256_mask_storeu_epi16(void* to, __mmask16 mask, __m256i value) {
  copy_lanes(to, &value, mask, 2);
}

inline __m256i _mm512_cvtneps_pbh(__m512 value) {
  __m256i out{};
  for (int i = 0; i < 16; ++i) out[i] = to_bf16(value[i]);
  return out;
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh out{};
  for (int i = 0; i < 32; ++i) out[i] = to_bf16((i < 16 ? low : high)[i % 16]);
  return out;
}

inline __m512i _mm512_permutex2var_epi16(__m512i first, __m512i index, __m512i second) {
  __m512i out{};
  for (int i = 0; i < 32; ++i) out[i] = (index[i] & 32 ? second : first)[index[i] & 31];
  return out;
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) sum[i / 2] += from_bf16(a[i]) * from_bf16(b[i]);
  return sum;
}

// vec.h names these too, in functions that the product kernel does not call.
__m512i _mm512_maskz_cvtepu16_epi32(__mmask16, __m256i);
__m256i _mm512_maskz_cvtepi32_epi16(__mmask16, __m512i);
__m512 _mm512_maskz_sqrt_ps(__mmask16, __m512);
