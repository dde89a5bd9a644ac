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

// Calls use(column, z, normal) along a row of z = x + bias. One vector's arithmetic is a long
// chain, so several go together, and CMakeLists.txt has the compiler interleave them.
template <class Use>
MINBERT_INLINE void for_normals(int64_t row_start, int64_t width, Array x, Array bias, Use use) {
  constexpr int kTogether = 4;
  const auto read = [=](Lanes column)
                        MINBERT_LAMBDA { return (column + row_start).load(x) + column.load(bias); };
  int64_t done = 0;
  for (; done + kTogether * kWidth <= width; done += kTogether * kWidth) {
    Vec z[kTogether];
    Normal normals[kTogether];
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) z[i] = read({done + i * kWidth});
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) normals[i] = standard_normal(z[i]);
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) use(Lanes{done + i * kWidth}, z[i], normals[i]);
  }
  for_lanes(width - done, [&](Lanes column) MINBERT_LAMBDA {
    const Vec z = read(column + done);
    use(column + done, z, standard_normal(z));
  });
}

}  // namespace

MINBERT_EXPORT void minbert_bias_gelu_forward(Rows rows, Array x, Array bias, Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t start = first * rows.width; start < end * rows.width; start += rows.width) {
      for_normals(start, rows.width, x, bias,
                  [=](Lanes column, Vec z, Normal normal)
                      MINBERT_LAMBDA { (column + start).store(out, z * normal.cdf); });
    }
  });
}

// bias_sums: [chunks, width].
MINBERT_EXPORT void minbert_bias_gelu_backward(Rows rows, Array grad, Array x, Array bias,
                                               Array grad_x, float* bias_sums) {
  rows.for_each_chunk([=](int64_t chunk, int64_t first, int64_t end) {
    float* sums = bias_sums + chunk * rows.width;
    std::fill_n(sums, rows.width, 0.0f);
    for (int64_t start = first * rows.width; start < end * rows.width; start += rows.width) {
      for_normals(start, rows.width, x, bias,
                  [=](Lanes column, Vec z, Normal normal) MINBERT_LAMBDA {
                    const Vec grad_z = (column + start).load(grad) * (normal.cdf + z * normal.pdf);
                    (column + start).store(grad_x, grad_z);
                    column.add(sums, grad_z);
                  });
    }
  });
}

}  // namespace minbert
