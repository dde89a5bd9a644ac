// The normal distribution, for gelu(x) = x P(N(0, 1) < x).
#pragma once

#include "cpu/vec.h"

namespace minbert {

struct Normal {
  Vec cdf, pdf;
};

// The tail beyond |x| is e^(-x^2 / 2) t p(t), with t = 1 / (1 + 0.3 |x|). p is a weighted minimax
// fit whose error in the cdf is 3e-9, below fp32's rounding; the density shares the exponential.
MINBERT_INLINE Normal standard_normal(Vec x) {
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

}  // namespace minbert
