// A feed-forward block's activation: after a bias, or as a gate.
#include "cpu/distributions.h"
#include "cpu/forward.h"

namespace minbert {
namespace {

// One vector's arithmetic is a long chain, so several go together, and CMakeLists.txt has the
// compiler interleave them.
template <Distribution (*kDistribution)(Vec), class Read, class Use>
MINBERT_INLINE void along_row(int64_t width, Read read, Use use) {
  constexpr int kTogether = 4;
  int64_t done = 0;
  for (; done + kTogether * kWidth <= width; done += kTogether * kWidth) {
    Vec z[kTogether];
    Distribution at_z[kTogether];
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) z[i] = read(Lanes{done + i * kWidth});
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) at_z[i] = kDistribution(z[i]);
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) {
      use(Lanes{done + i * kWidth}, z[i] * at_z[i].cdf, at_z[i].cdf + z[i] * at_z[i].pdf);
    }
  }
  for_lanes(width - done, [&](Lanes column) MINBERT_LAMBDA {
    const Vec z = read(column + done);
    const Distribution at_z = kDistribution(z);
    use(column + done, z * at_z.cdf, at_z.cdf + z * at_z.pdf);
  });
}

// Calls use(column, value, slope) with the activation of read(column), along a row.
template <class Read, class Use>
MINBERT_INLINE void activate(int32_t activation, int64_t width, Read read, Use use) {
  if (activation == kGelu) along_row<standard_normal>(width, read, use);
  if (activation == kGeluTanh) along_row<near_normal>(width, read, use);
  if (activation == kRelu) along_row<unit_step>(width, read, use);
}

MINBERT_INLINE auto biased(Array x, int64_t row_start, Array bias) {
  return [=](Lanes column)
             MINBERT_LAMBDA { return (column + row_start).load(x) + column.load(bias); };
}

MINBERT_INLINE auto plain(Array x, int64_t row_start) {
  return [=](Lanes column) MINBERT_LAMBDA { return (column + row_start).load(x); };
}

}  // namespace

MINBERT_EXPORT void minbert_bias_activation_forward(Rows rows, int32_t activation, Array x,
                                                    Array bias, Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t start = first * rows.width; start < end * rows.width; start += rows.width) {
      activate(activation, rows.width, biased(x, start, bias),
               [=](Lanes column, Vec value, Vec)
                   MINBERT_LAMBDA { (column + start).store(out, value); });
    }
  });
}

// bias_sums: [chunks, width].
MINBERT_EXPORT void minbert_bias_activation_backward(Rows rows, int32_t activation, Array grad,
                                                     Array x, Array bias, Array grad_x,
                                                     float* bias_sums) {
  rows.for_each_chunk([=](int64_t chunk, int64_t first, int64_t end) {
    float* sums = bias_sums + chunk * rows.width;
    std::fill_n(sums, rows.width, 0.0f);
    for (int64_t start = first * rows.width; start < end * rows.width; start += rows.width) {
      activate(activation, rows.width, biased(x, start, bias),
               [=](Lanes column, Vec, Vec slope) MINBERT_LAMBDA {
                 const Vec grad_z = (column + start).load(grad) * slope;
                 (column + start).store(grad_x, grad_z);
                 column.add(sums, grad_z);
               });
    }
  });
}

// dropout(activation(a) * b). x: [rows, 2 * width], with a before b in each row.
MINBERT_EXPORT void minbert_gate_forward(Rows rows, int32_t activation, Array x, Dropout dropout,
                                         Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first, width = rows.width; row < end; ++row) {
      const int64_t a = 2 * row * width, b = a + width;
      const uint32_t key = dropout.row_key(row);
      activate(activation, width, plain(x, a), [=](Lanes column, Vec value, Vec) MINBERT_LAMBDA {
        const Vec gated = value * (column + b).load(x);
        (column + row * width).store(out, gated * dropout.factors(key, column));
      });
    }
  });
}

MINBERT_EXPORT void minbert_gate_backward(Rows rows, int32_t activation, Array grad, Array x,
                                          Dropout dropout, Array grad_x) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first, width = rows.width; row < end; ++row) {
      const int64_t a = 2 * row * width, b = a + width;
      const uint32_t key = dropout.row_key(row);
      activate(activation, width, plain(x, a),
               [=](Lanes column, Vec value, Vec slope) MINBERT_LAMBDA {
                 const Vec kept = (column + row * width).load(grad) * dropout.factors(key, column);
                 (column + a).store(grad_x, kept * slope * (column + b).load(x));
                 (column + b).store(grad_x, kept * value);
               });
    }
  });
}

}  // namespace minbert
