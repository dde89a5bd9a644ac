// Variable-length attention with an online softmax. A task is one head of one sequence.
//
// Scores are held as [key, query], with queries along the SIMD lanes. The softmax's maximum and sum
// then run down the lanes, and never across them.
#include <cfloat>

#include "cpu/forward.h"

namespace minbert {

namespace {

constexpr int64_t kBlock = 64;  // Queries, and keys, in a block of scores.
constexpr int64_t kBlockVectors = kBlock / kWidth;

enum Part { kQuery, kKey, kValue };

// Where one head of one sequence lies in a [tokens, ..., heads, head_size] array.
struct Slice {
  Array array;
  int64_t start, token_stride;

  Slice from_token(int64_t token) const {
    return {array, start + token * token_stride, token_stride};
  }
};

// A task's position in the batch, and its tiles.
class Head {
 public:
  const int64_t length, size, vectors;
  const float scale;
  const Window window;

  Head(Sequences sequences, Window window, ByDistance bias, int64_t task)
      : length(sequences.offsets[task / sequences.heads + 1] -
               sequences.offsets[task / sequences.heads]),
        size(sequences.head_size),
        vectors(ceil_div(size, kWidth)),
        scale(1.0f / std::sqrt(float(size))),
        window(window),
        bias_(bias.row(task % sequences.heads)),
        heads_(sequences.heads),
        head_(task % heads_),
        first_token_(sequences.offsets[task / heads_]),
        padded_length_(ceil_div(length, kWidth) * kWidth),
        // Room for the backward pass: four, five and two tiles of the kinds below.
        free_(scratch(4 * padded_length_ * vectors + 5 * kBlock * vectors +
                      2 * kBlock * kBlockVectors)) {}

  Tile sequence_tile() { return take(padded_length_, vectors); }
  Tile block_tile() { return take(kBlock, vectors); }
  Tile transposed_block_tile() { return take(vectors * kWidth, kBlockVectors); }
  Tile score_tile() { return take(kBlock, kBlockVectors); }

  // The index of a token's softmax in [tokens, heads], which is also its row of the dropout mask.
  int64_t row(int64_t token) const { return (first_token_ + token) * heads_ + head_; }

  Slice in(Array context) const { return {context, row(0) * size, heads_ * size}; }
  Slice in(Array qkv, Part part) const {
    return {qkv, ((first_token_ * 3 + part) * heads_ + head_) * size, 3 * heads_ * size};
  }

  // Fills the tile up to a whole number of vectors in both directions, with zeros past the data.
  void load(Tile to, Slice from, int64_t tokens) const {
    for (int64_t t = 0; t < tokens; ++t) {
      Vec* out = to[t];
      for_lanes(size, [&](Lanes column) MINBERT_LAMBDA {
        *out++ = (column + from.from_token(t).start).load(from.array);
      });
    }
    zero(to.from_row(tokens), -tokens & (kWidth - 1));
  }

  // A head's rows lie too far apart for the processor's own prefetcher.
  MINBERT_INLINE void prefetch(std::initializer_list<Slice> slices) const {
    for (Slice slice : slices) {
      const int64_t element = size_of(slice.array.dtype);
      for (int64_t t = 0; t < std::min(length, kBlock); ++t) {
        const char* row =
            static_cast<char*>(slice.array.data) + slice.from_token(t).start * element;
        for (int64_t byte = 0; byte < size * element; byte += 64)
          __builtin_prefetch(row + byte, 0, 2);
      }
    }
  }

  void store(Slice to, Tile from, int64_t tokens) const {
    for (int64_t t = 0; t < tokens; ++t) {
      const Vec* in = from[t];
      for_lanes(size, [&](Lanes column) MINBERT_LAMBDA {
        (column + to.from_token(t).start).store(to.array, *in++);
      });
    }
  }

  // Before `scale`. k holds the sequence's keys, and q_t the block's queries, transposed.
  MINBERT_INLINE void score(Tile scores, Tile k, Tile q_t, Block block) const {
    multiply<false>(scores, k.from_row(block.first_key), q_t, block.keys, size,
                    ceil_div(block.queries, kWidth));
    bias_.add_to(scores, block, 1 / scale);
    window.hide(scores, block);
  }

  void zero(Tile tile, int64_t rows) const { std::fill_n(tile.data, rows * tile.stride, Vec{}); }

  // Multiplies each row by its own lane of `factors`.
  void scale_rows(Tile tile, const Vec* factors, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r) {
      const float factor = factors[r / kWidth][r % kWidth];
      for (int64_t v = 0; v < vectors; ++v) tile[r][v] *= factor;
    }
  }

  void dropout_keys(Bits* keys, Dropout dropout, int64_t first, int64_t queries) const {
    if (dropout.threshold == 0) return;
    for (int64_t q = 0; q < queries; ++q) {
      keys[q / kWidth][q % kWidth] = dropout.row_key(row(first + q));
    }
  }

 private:
  Tile take(int64_t rows, int64_t stride) {
    return {std::exchange(free_, free_ + rows * stride), stride};
  }

  const ByDistance bias_;
  const int64_t heads_, head_, first_token_, padded_length_;
  Vec* free_;
};

void forward(Head head, Array qkv, Dropout dropout, Array out, Softmax* stats) {
  const Tile k = head.sequence_tile(), v = head.sequence_tile();
  const Tile q = head.block_tile(), context = head.block_tile();
  const Tile q_t = head.transposed_block_tile(), scores = head.score_tile();
  head.prefetch({head.in(qkv, kKey), head.in(qkv, kValue), head.in(qkv, kQuery), head.in(out)});
  head.load(k, head.in(qkv, kKey), head.length);
  head.load(v, head.in(qkv, kValue), head.length);

  for (int64_t q0 = 0; q0 < head.length; q0 += kBlock) {
    const int64_t queries = std::min(kBlock, head.length - q0);
    const int64_t query_vectors = ceil_div(queries, kWidth);
    head.load(q, head.in(qkv, kQuery).from_token(q0), queries);
    transpose(q_t, q, query_vectors, head.vectors);
    head.zero(context, query_vectors * kWidth);
    Bits row_keys[kBlockVectors] = {};
    head.dropout_keys(row_keys, dropout, q0, queries);
    Vec peak[kBlockVectors], total[kBlockVectors] = {}, rescale[kBlockVectors];
    // It is finite, as the window may hide all of a query's first block.
    std::fill_n(peak, kBlockVectors, splat(-FLT_MAX));

    const int64_t first_key = head.window.first_key(q0);
    const int64_t end_key = head.window.end_key(q0 + queries, head.length);
    for (int64_t k0 = first_key; k0 < end_key; k0 += kBlock) {
      const int64_t keys = std::min(kBlock, end_key - k0);
      head.score(scores, k, q_t, {q0, queries, k0, keys});
      for (int64_t i = 0; i < query_vectors; ++i) {
        Vec top = peak[i], block_total{};
        for (int64_t j = 0; j < keys; ++j) {
          const Vec score = scores[j][i] *= head.scale;
          top = score > top ? score : top;
        }
        for (int64_t j = 0; j < keys; ++j) {
          const Vec weight = exp(scores[j][i] - top);
          block_total += weight;
          scores[j][i] = weight * dropout.factors(row_keys[i], uint32_t(k0 + j));
        }
        rescale[i] = exp(peak[i] - top);
        total[i] = total[i] * rescale[i] + block_total;
        peak[i] = top;
      }
      if (k0 > first_key) head.scale_rows(context, rescale, queries);
      multiply<true>(context, Scalars(scores).transposed(), v.from_row(k0), queries, keys,
                     head.vectors);
    }

    for (int64_t i = 0; i < query_vectors; ++i) rescale[i] = 1.0f / total[i];
    head.scale_rows(context, rescale, queries);
    head.store(head.in(out).from_token(q0), context, queries);
    for (int64_t t = 0; t < queries; ++t) {
      const int64_t i = t / kWidth, lane = t % kWidth;
      stats[head.row(q0 + t)] = {peak[i][lane], rescale[i][lane]};
    }
  }
}

void backward(Head head, Array grad, Array qkv, Array out, const Softmax* stats, Dropout dropout,
              Array grad_qkv, ByDistance grad_bias) {
  const Tile k = head.sequence_tile(), v = head.sequence_tile();
  const Tile dk = head.sequence_tile(), dv = head.sequence_tile();
  const Tile q = head.block_tile(), dq = head.block_tile(), d_out = head.block_tile();
  const Tile q_t = head.transposed_block_tile(), d_out_t = head.transposed_block_tile();
  const Tile weights = head.score_tile(), d_scores = head.score_tile();
  head.prefetch({head.in(qkv, kKey), head.in(qkv, kValue), head.in(qkv, kQuery), head.in(grad),
                 head.in(out), head.in(grad_qkv, kKey), head.in(grad_qkv, kValue),
                 head.in(grad_qkv, kQuery)});
  head.load(k, head.in(qkv, kKey), head.length);
  head.load(v, head.in(qkv, kValue), head.length);
  head.zero(dk, head.length);
  head.zero(dv, head.length);

  for (int64_t q0 = 0; q0 < head.length; q0 += kBlock) {
    const int64_t queries = std::min(kBlock, head.length - q0);
    const int64_t query_vectors = ceil_div(queries, kWidth);
    head.load(q, head.in(qkv, kQuery).from_token(q0), queries);
    head.load(d_out, head.in(grad).from_token(q0), queries);
    transpose(q_t, q, query_vectors, head.vectors);
    transpose(d_out_t, d_out, query_vectors, head.vectors);
    Bits row_keys[kBlockVectors] = {};
    head.dropout_keys(row_keys, dropout, q0, queries);

    // The softmax's backward needs sum(weight * d_weight), which equals out . d_out.
    Vec peak[kBlockVectors] = {}, inv_total[kBlockVectors] = {}, delta[kBlockVectors] = {};
    const Tile context = dq;
    head.load(context, head.in(out).from_token(q0), queries);
    for (int64_t t = 0; t < queries; ++t) {
      Vec dot{};
      for (int64_t c = 0; c < head.vectors; ++c) dot += context[t][c] * d_out[t][c];
      delta[t / kWidth][t % kWidth] = sum(dot);
      peak[t / kWidth][t % kWidth] = stats[head.row(q0 + t)].peak;
      inv_total[t / kWidth][t % kWidth] = stats[head.row(q0 + t)].inv_total;
    }
    head.zero(dq, queries);

    const int64_t end_key = head.window.end_key(q0 + queries, head.length);
    for (int64_t k0 = head.window.first_key(q0); k0 < end_key; k0 += kBlock) {
      const int64_t keys = std::min(kBlock, end_key - k0);
      head.score(weights, k, q_t, {q0, queries, k0, keys});
      multiply<false>(d_scores, v.from_row(k0), d_out_t, keys, head.size, query_vectors);
      for (int64_t j = 0; j < keys; ++j) {
        for (int64_t i = 0; i < query_vectors; ++i) {
          const Vec weight = exp(weights[j][i] * head.scale - peak[i]) * inv_total[i];
          const Vec kept = dropout.factors(row_keys[i], uint32_t(k0 + j));
          weights[j][i] = weight * kept;
          d_scores[j][i] = weight * (d_scores[j][i] * kept - delta[i]) * head.scale;
        }
      }
      grad_bias.collect(d_scores, {q0, queries, k0, keys}, 1 / head.scale);
      multiply<true>(dv.from_row(k0), weights, d_out, keys, queries, head.vectors);
      multiply<true>(dk.from_row(k0), d_scores, q, keys, queries, head.vectors);
      multiply<true>(dq, Scalars(d_scores).transposed(), k.from_row(k0), queries, keys,
                     head.vectors);
    }
    head.store(head.in(grad_qkv, kQuery).from_token(q0), dq, queries);
  }
  head.store(head.in(grad_qkv, kKey), dk, head.length);
  head.store(head.in(grad_qkv, kValue), dv, head.length);
}

// Neighbouring heads share cache lines and pages, so a thread takes a few. With long sequences or
// a single one, that would leave one thread to finish alone.
int64_t heads_per_task(Sequences sequences) {
  if (sequences.count == 1) return 1;
  return sequences.offsets[sequences.count] > 8 * kBlock * sequences.count ? 1 : 4;
}

}  // namespace

// qkv: [tokens, 3, heads, head_size]. out: [tokens, heads, head_size]. stats: [tokens, heads].
MINBERT_EXPORT void minbert_attention_forward(Sequences sequences, Window window, ByDistance bias,
                                              Array qkv, Dropout dropout, Array out,
                                              Softmax* stats) {
  parallel_for(sequences.count * sequences.heads, heads_per_task(sequences), [=](int64_t task) {
    forward(Head(sequences, window, bias, task), qkv, dropout, out, stats);
  });
}

// bias_sums: null, or zeros of [sequences, heads, span].
MINBERT_EXPORT void minbert_attention_backward(Sequences sequences, Window window, ByDistance bias,
                                               Array grad, Array qkv, Array out,
                                               const Softmax* stats, Dropout dropout,
                                               Array grad_qkv, ByDistance bias_sums) {
  parallel_for(sequences.count * sequences.heads, heads_per_task(sequences), [=](int64_t task) {
    backward(Head(sequences, window, bias, task), grad, qkv, out, stats, dropout, grad_qkv,
             bias_sums.row(task));
  });
}

}  // namespace minbert
