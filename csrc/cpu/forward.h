// The forward kernels that a frozen layer is made of. It lies in another library, so it is handed
// their addresses.
#pragma once

#include "cpu/distances.h"
#include "cpu/dropout.h"
#include "cpu/runtime.h"

namespace minbert {

enum Activation : int32_t { kGelu, kGeluTanh, kRelu };  // As in minbert_fast/ops/abi.py.

struct Norm {
  Array weight, bias;
  float eps;
};

struct Sequences {
  const int64_t* offsets;  // [count + 1]
  int64_t count, heads, head_size;
};

// What the backward pass needs to rebuild one query's weights.
struct Softmax {
  float peak, inv_total;
};

MINBERT_EXPORT void minbert_attention_forward(Sequences sequences, Window window, ByDistance bias,
                                              Array qkv, Dropout dropout, Array out,
                                              Softmax* stats);
MINBERT_EXPORT void minbert_rotary(Rows rows, int64_t head_size, Array qkv, const float* cosines,
                                   const float* sines, float direction, Array out);
MINBERT_EXPORT void minbert_layer_norm_forward(Rows rows, Array x, Array x_bias, Array residual,
                                               Norm norm, Dropout dropout, Array out);
MINBERT_EXPORT void minbert_bias_activation_forward(Rows rows, int32_t activation, Array x,
                                                    Array bias, Array out);
MINBERT_EXPORT void minbert_gate_forward(Rows rows, int32_t activation, Array x, Dropout dropout,
                                         Array out);

struct ForwardKernels {
  decltype(&minbert_attention_forward) attention;
  decltype(&minbert_rotary) rotary;
  decltype(&minbert_layer_norm_forward) layer_norm;
  decltype(&minbert_bias_activation_forward) bias_activation;
  decltype(&minbert_gate_forward) gate;
};

}  // namespace minbert
