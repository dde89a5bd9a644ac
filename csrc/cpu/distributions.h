// Each activation is x cdf(x), with the slope cdf(x) + x pdf(x). GELU's distribution is the normal.
#pragma once

#include "cpu/vec.h"

namespace minbert {

struct Distribution {
  Vec cdf, pdf;
};

// The tail beyond |x| is e^(-x^2 / 2) t p(t), with t = 1 / (1 + 0.3 |x|). p is a weighted minimax
// fit whose error in the cdf is 3e-9, below fp32's rounding; the density shares the exponential.
MINBERT_INLINE Distribution standard_normal(Vec x) {
  const Vec bell = exp(x * x * -0.5f);
  const Vec t = 1.0f / (1.0f + 0.3f * (Vec)((Bits)x & 0x7fffffff));
  Vec p = splat(3.244155161e-2f);
  for (float c : {-1.412866910e-1f, 1.739225072e-1f, -1.840502304e-2f, 1.065811154e-1f,
                  1.076888275e-1f, 1.193242724e-1f, 1.197334430e-1f}) {
    p = p * t + c;
  }
  const Vec tail = bell * t * p;
  return {x < 0.0f ? tail : 1.0f - tail, bell * 0.398942280f};
}

// GELU's tanh form. (1 + tanh(u / 2)) / 2 is the logistic function of u.
MINBERT_INLINE Distribution near_normal(Vec x) {
  constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;
  const Vec u = x * (kLinear + kCubic * x * x);
  const Vec odds = exp(u < 0.0f ? u : -u), tail = odds / (1.0f + odds);
  return {x < 0.0f ? tail : 1.0f - tail, tail * (1.0f - tail) * (kLinear + 3 * kCubic * x * x)};
}

// ReLU's.
MINBERT_INLINE Distribution unit_step(Vec x) { return {x > 0.0f ? splat(1.0f) : Vec{}, Vec{}}; }

}  // namespace minbert
