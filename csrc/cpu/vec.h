// One SIMD register of floats, as wide as this build's instruction set allows.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "common/abi.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// For lambdas that take Lanes: once inlined, a full vector's count is a constant.
#define MINBERT_LAMBDA __attribute__((always_inline))

namespace minbert {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));

MINBERT_INLINE Vec splat(float value) { return value - Vec{}; }

MINBERT_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kWidth; ++i) numbers[i] = i;
  return numbers;
}

MINBERT_INLINE float sum(Vec v) {
  float total[kWidth];
  std::memcpy(total, &v, sizeof v);
#pragma GCC unroll 4
  for (int half = kWidth / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) total[i] += total[i + half];
  }
  return total[0];
}

// e^x for x below 88, to 2 ulp. Gives 0 below e^-80, which keeps slow subnormals out of products.
MINBERT_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * 0.693145752f - n * 1.42860677e-6f;  // ln 2, split so the first is exact.
  Vec series = splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + c;
  }
  return x < -80.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// The nearest bf16 value, ties to even, in the high half of each lane.
MINBERT_INLINE Bits round_to_bf16(Vec v) {
  const Bits bits = (Bits)v;
  return (v == v ? bits + 0x7fff + ((bits >> 16) & 1) : Bits{} + 0x7fc00000) & 0xffff0000;
}

// GCC splits these two conversions into halves unless it is given the instruction.
MINBERT_INLINE Bits widen(Shorts v) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)v);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Bits);
#endif
}

MINBERT_INLINE Shorts narrow(Bits v) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)v);
#elif defined(__AVX2__)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

// Up to kWidth consecutive elements of an fp32 or bf16 array. Lanes past `count` load as zero.
struct Lanes {
  int64_t index;
  int count = kWidth;

  MINBERT_INLINE Lanes operator+(int64_t offset) const { return {index + offset, count}; }

  MINBERT_INLINE Vec load(const float* data) const { return read<Vec>(data); }
  MINBERT_INLINE void store(float* data, Vec value) const { write(data, value); }

  MINBERT_INLINE Vec load(Array array) const {
    if (array.dtype == Dtype::kFloat32) return load(static_cast<float*>(array.data));
    return (Vec)(widen(read<Shorts>(static_cast<uint16_t*>(array.data))) << 16);
  }

  MINBERT_INLINE void store(Array array, Vec value) const {
    if (array.dtype == Dtype::kFloat32) return store(static_cast<float*>(array.data), value);
    write(static_cast<uint16_t*>(array.data), narrow(round_to_bf16(value) >> 16));
  }

  MINBERT_INLINE void add(float* data, Vec value) const { store(data, load(data) + value); }

  MINBERT_INLINE Vec zero_unused(Vec value) const {
    return count == kWidth ? value : lane_numbers() < count ? value : Vec{};
  }

  MINBERT_INLINE static Vec round_to(Dtype, Vec value) { return (Vec)round_to_bf16(value); }

  MINBERT_INLINE static Vec sqrt(Vec value) {
#if defined(__AVX512F__)
    return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(value);
#elif defined(__SSE2__)
    return _mm_sqrt_ps(value);
#elif defined(__aarch64__)
    return vsqrtq_f32(value);
#else
    for (int i = 0; i < kWidth; ++i) value[i] = std::sqrt(value[i]);
    return value;
#endif
  }

  template <class Register, class Element>
  MINBERT_INLINE Register read(const Element* data) const {
    Register value{};
    std::memcpy(&value, data + index, count * sizeof(Element));
    return value;
  }

  template <class Element, class Register>
  MINBERT_INLINE void write(Element* data, Register value) const {
    std::memcpy(data + index, &value, count * sizeof(Element));
  }
};

// Calls body(lanes) over [0, size).
template <class Body>
MINBERT_INLINE void for_lanes(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kWidth <= size; i += kWidth) body(Lanes{i, kWidth});
  if (i < size) body(Lanes{i, static_cast<int>((size - i) % kWidth)});
}

}  // namespace minbert
