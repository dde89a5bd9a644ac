// gelu(x + bias), between products that are not ours.
#include "cpu/normal.h"
#include "cpu/runtime.h"

namespace minbert {
namespace {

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
