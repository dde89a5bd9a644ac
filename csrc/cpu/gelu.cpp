// gelu(x + bias), where gelu(x) = x P(N(0, 1) < x).
#include "cpu/runtime.h"

namespace minbert {
namespace {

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

}  // namespace

MINBERT_EXPORT void minbert_bias_gelu_forward(Rows rows, Array x, Array bias, Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      for_lanes(rows.width, [=](Lanes column) MINBERT_LAMBDA {
        const Lanes at = column + row * rows.width;
        const Vec z = at.load(x) + column.load(bias);
        at.store(out, z * standard_normal(z).cdf);
      });
    }
  });
}

// bias_sums: [chunks, width].
MINBERT_EXPORT void minbert_bias_gelu_backward(Rows rows, Array grad, Array x, Array bias,
                                               Array grad_x, float* bias_sums) {
  rows.for_each_chunk([=](int64_t chunk, int64_t first, int64_t end) {
    float* sums = bias_sums + chunk * rows.width;
    std::fill_n(sums, rows.width, 0.0f);
    for (int64_t row = first; row < end; ++row) {
      for_lanes(rows.width, [=](Lanes column) MINBERT_LAMBDA {
        const Lanes at = column + row * rows.width;
        const Vec z = at.load(x) + column.load(bias);
        const Normal normal = standard_normal(z);
        const Vec grad_z = at.load(grad) * (normal.cdf + z * normal.pdf);
        at.store(grad_x, grad_z);
        column.add(sums, grad_z);
      });
    }
  });
}

}  // namespace minbert
