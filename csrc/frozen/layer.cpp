// An encoder's layer as one call, for prediction. Everything but the products is in fp32.
#include "cpu/forward.h"
#include "frozen/block.h"

namespace minbert {

// A norm without a weight is absent.
struct FrozenLayer {
  FrozenLinear query_key_value, attention_output, expansion, contraction;
  Norm attention_norm, feed_forward_norm, final_norm;
  Window window;
  int64_t head_size;
  int32_t activation, is_pre_norm, is_gated;
};

struct FrozenBatch {
  const int64_t* offsets;  // [sequences + 1]
  int64_t sequences;
  ByDistance bias;
  const float *cosines, *sines;  // Null, or [tokens, head_size / 2].
  float* states;                 // [tokens, width]. The layer changes them in place, unless
  const int64_t* wanted;         // only these rows are wanted, which then go
  int64_t wanted_count;          // to `out`.
  float* out;
  float* workspace;  // [tokens, 4 * attention's width + 2 * heads]
  int64_t threads;
};

namespace {

// More would leave the cache, and fewer would wait for the weights.
constexpr int64_t kMostInABlock = 192, kFewestInABlock = 48;

Array floats(const float* data) { return {const_cast<float*>(data), Dtype::kFloat32}; }

// Calls body(a block, its first token).
template <class Body>
void for_each_block(int64_t tokens, int64_t threads, Body body) {
  if (tokens == 0) return;
  if (tokens < kFewestInABlock * threads) return body(TokenBlock{tokens, true}, 0);
  const Range all{0, tokens};
  const int64_t size =
      all.piece_size(round_up(all.pieces(kMostInABlock), threads), TokenBlock::kRowStep);
  parallel_for(all.pieces(size), 1, [&](int64_t task) {
    body(TokenBlock{all.piece(task, size).size(), false}, task * size);
  });
}

struct LayerCall {
  const ForwardKernels& kernels;
  const FrozenLayer& layer;
  const FrozenBatch& batch;

  const int64_t tokens = batch.offsets[batch.sequences], width = layer.query_key_value.inputs;
  const int64_t heads_width = layer.attention_output.inputs;
  float *const qkv = batch.workspace, *const context = qkv + 3 * tokens * heads_width;

  void run() const {
    for_each_block(tokens, batch.threads,
                   [&](TokenBlock block, int64_t first) { project(block, first); });
    const Sequences sequences{batch.offsets, batch.sequences, heads_width / layer.head_size,
                              layer.head_size};
    kernels.attention(sequences, layer.window, batch.bias, floats(qkv), {}, floats(context),
                      reinterpret_cast<Softmax*>(context + tokens * heads_width));
    float *x = batch.states, *attended = context;
    if (batch.out) {
      thread_local Kept chosen;
      x = gather(batch.out, batch.states, width);
      attended = gather(chosen.floats(batch.wanted_count * heads_width), context, heads_width);
    }
    const int64_t count = batch.out ? batch.wanted_count : tokens;
    for_each_block(count, batch.threads, [&](TokenBlock block, int64_t first) {
      finish(block, attended + first * heads_width, x + first * width);
    });
  }

  void project(TokenBlock block, int64_t first) const {
    float *x = batch.states + first * width, *out = qkv + 3 * first * heads_width;
    block.multiply(layer.query_key_value, before_branch(block, layer.attention_norm, x), out);
    if (!batch.cosines) return;
    const int64_t turns = first * layer.head_size / 2;
    kernels.rotary(block.rows(3 * heads_width), layer.head_size, floats(out), batch.cosines + turns,
                   batch.sines + turns, 1, floats(out));
  }

  // After attention, no token reads another.
  void finish(TokenBlock block, float* attended, float* x) const {
    block.multiply(layer.attention_output, attended, x, true);
    if (!layer.is_pre_norm) normalise(block, layer.attention_norm, x, x);
    feed_forward(block, before_branch(block, layer.feed_forward_norm, x), x);
    if (!layer.is_pre_norm) normalise(block, layer.feed_forward_norm, x, x);
    normalise(block, layer.final_norm, x, x);
  }

  void feed_forward(TokenBlock block, float* input, float* x) const {
    thread_local Kept expanded, gated;
    FrozenLinear expansion = layer.expansion;
    float* hidden = expanded.floats(block.tokens * expansion.outputs);
    const Rows rows = block.rows(layer.contraction.inputs);
    const bool applies_gelu = !layer.is_gated && layer.activation == kGelu;
    if (layer.is_gated) {
      block.multiply(expansion, input, hidden);
      float* both = std::exchange(hidden, gated.floats(rows.count * rows.width));
      kernels.gate(rows, layer.activation, floats(both), {}, floats(hidden));
    } else if (applies_gelu) {
      block.multiply(expansion, input, hidden);
    } else {
      const float* bias = std::exchange(expansion.bias, nullptr);
      block.multiply(expansion, input, hidden);
      kernels.bias_activation(rows, layer.activation, floats(hidden), floats(bias), floats(hidden));
    }
    block.multiply(layer.contraction, hidden, x, true, applies_gelu);
  }

  float* before_branch(TokenBlock block, Norm norm, float* x) const {
    thread_local Kept normed;
    if (!layer.is_pre_norm || !norm.weight.data) return x;
    float* out = normed.floats(block.tokens * width);
    normalise(block, norm, x, out);
    return out;
  }

  void normalise(TokenBlock block, Norm norm, float* x, float* out) const {
    if (!norm.weight.data) return;
    kernels.layer_norm(block.rows(width), floats(x), {}, {}, norm, {}, floats(out));
  }

  float* gather(float* to, const float* from, int64_t row_width) const {
    for (int64_t i = 0; i < batch.wanted_count; ++i) {
      std::copy_n(from + batch.wanted[i] * row_width, row_width, to + i * row_width);
    }
    return to;
  }
};

}  // namespace

MINBERT_EXPORT int64_t minbert_frozen_bytes(const FrozenLinear* linear) {
  return WeightLayout(*linear).bytes();
}

// `linear->packed` has that many bytes, all zero.
MINBERT_EXPORT void minbert_freeze(const FrozenLinear* linear, Operand weights) {
  const WeightLayout layout(*linear);
  constexpr int64_t kLines = WeightLayout::kLinesTogether;
  parallel_for(layout.lines.pieces(kLines), 1, [&](int64_t task) {
    for (int64_t slab = 0; slab < layout.slabs; ++slab) {
      pack_weights(*linear, weights, layout.lines.piece(task, kLines), slab);
    }
  });
}

MINBERT_EXPORT void minbert_frozen_layer(const ForwardKernels* kernels, const FrozenLayer* layer,
                                         const FrozenBatch* batch) {
  LayerCall{*kernels, *layer, *batch}.run();
}

}  // namespace minbert
