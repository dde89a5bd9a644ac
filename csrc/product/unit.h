// The instruction that this library multiplies with. CMakeLists.txt builds one library for each.
//
// A unit sums in `Sum`s: add_product(sum, left, right) adds each lane's dot product of two words.
// x86 multiplies unsigned bytes by signed ones, so the left operand's are raised by kLeftShift.
#pragma once

#include "cpu/matrix.h"

namespace minbert {

#if defined(MINBERT_FP32)

using Sum = Vec;
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) { return sum + left * right; }

#elif defined(MINBERT_BF16)

using Sum = Vec;
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
}

#elif defined(__AMX_TILE__)

using Sum = Ints;
constexpr int kLeftShift = 0;

#elif defined(__ARM_FEATURE_DOTPROD)

using Sum = Ints;
constexpr int kLeftShift = 0;
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return (Sum)vdotq_s32((int32x4_t)sum, (int8x16_t)left, (int8x16_t)right);
}

#elif defined(__AVX512VNNI__)

using Sum = Ints;
constexpr int kLeftShift = 128;
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)left, (__m512i)right);
}

#elif defined(__AVXVNNI__)

using Sum = Ints;
constexpr int kLeftShift = 128;
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return (Sum)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)left, (__m256i)right);
}

#else

// Without a dot-product instruction, each half of a word is summed in 16 bits, and widened only
// after kRunWords words. That is about twice as fast as widening every product, and it is exact
// within the narrow limits of quantised.h. A sum may wrap on the way.
#define MINBERT_NARROW
using Sum = uint16_t __attribute__((vector_size(sizeof(Vec))));
constexpr int kLeftShift = 107;

#if defined(__AVX512F__)
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return sum + (Sum)_mm512_maddubs_epi16((__m512i)left, (__m512i)right);
}
MINBERT_INLINE Ints add_halves(Sum sum, Sum multiples) {
  return (Ints)_mm512_madd_epi16((__m512i)sum, (__m512i)multiples);
}
#else
MINBERT_INLINE Sum add_product(Sum sum, Vec left, Vec right) {
  return sum + (Sum)_mm256_maddubs_epi16((__m256i)left, (__m256i)right);
}
#endif

#endif

// Has the compiler keep a value in a register, and forget how it was computed.
template <class Register>
MINBERT_INLINE void pin([[maybe_unused]] Register& value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif !defined(MINBERT_EMULATED)
  asm volatile("" : "+v"(value));
#endif
}

// AMX reads the left operand by rows, so each of its squares is transposed once it is packed.
inline void arrange_left([[maybe_unused]] Vec* words, [[maybe_unused]] int64_t count) {
#ifdef __AMX_TILE__
  for (int64_t w = 0; w < count; w += kWidth) transpose({words + w, 1}, {words + w, 1}, 1, 1);
#endif
}

}  // namespace minbert
