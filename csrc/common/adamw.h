// AdamW's arithmetic, for the CPU's vectors and for CUDA's scalars.
#pragma once

#include "common/abi.h"

namespace minbert {

// One parameter's step. Python works out the coefficients, in double precision.
struct AdamWTensor {
  Array param;
  Array grad;
  float* master;  // Null for an fp32 parameter, which is its own master.
  float* exp_avg;
  float* exp_avg_sq;
  float* max_exp_avg_sq;  // Null without AMSGrad.
  int64_t size;
  float grad_sign;  // -1 to maximise.
  float decay;      // 1 - lr * weight_decay
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;       // lr / (1 - beta1^step)
  float inv_sqrt_bias2;  // 1 / sqrt(1 - beta2^step)
  float eps;
};

// Lanes covers some elements, and supplies a device's loads, stores and functions.
template <class Lanes>
MINBERT_INLINE auto load_weight(const AdamWTensor& t, Lanes lanes) {
  const auto weight = lanes.load(t.param);
  if (!t.master) return weight;
  // A master that no longer rounds to its parameter is stale: someone has set the parameter.
  const auto master = lanes.load(t.master);
  return lanes.round_to(t.param.dtype, master) == weight ? master : weight;
}

template <class Lanes, class Value>
MINBERT_INLINE void store_weight(const AdamWTensor& t, Lanes lanes, Value weight) {
  if (t.master) lanes.store(t.master, weight);
  lanes.store(t.param, weight);
}

template <class Lanes>
MINBERT_INLINE void adamw_update(const AdamWTensor& t, float grad_scale, Lanes lanes) {
  const auto weight = load_weight(t, lanes);
  const auto grad = lanes.load(t.grad) * (grad_scale * t.grad_sign);

  auto mean = lanes.load(t.exp_avg);
  mean += (grad - mean) * t.one_minus_beta1;
  lanes.store(t.exp_avg, mean);

  auto square = lanes.load(t.exp_avg_sq) * t.beta2 + grad * grad * t.one_minus_beta2;
  lanes.store(t.exp_avg_sq, square);
  if (t.max_exp_avg_sq) {
    const auto peak = lanes.load(t.max_exp_avg_sq);
    square = peak > square ? peak : square;
    lanes.store(t.max_exp_avg_sq, square);
  }

  const auto change = mean * t.step_size / (lanes.sqrt(square) * t.inv_sqrt_bias2 + t.eps);
  store_weight(t, lanes, weight * t.decay - change);
}

}  // namespace minbert
