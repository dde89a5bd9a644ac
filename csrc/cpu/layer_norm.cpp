// LayerNorm of a sum that is never stored: the backward pass adds it up again from the inputs.
#include "cpu/forward.h"

namespace minbert {

struct Lookup {
  Array table;
  const int64_t* ids;
};

struct Embeddings {
  Lookup word, type, position;
};

namespace {

// Four partial sums take turns, so that no addition waits for the one before.
class Total {
 public:
  MINBERT_INLINE void operator+=(Vec term) {
    const Vec newest = a_ + term;
    a_ = b_, b_ = c_, c_ = d_, d_ = newest;
  }
  MINBERT_INLINE float value() const { return sum((a_ + b_) + (c_ + d_)); }

 private:
  Vec a_{}, b_{}, c_{}, d_{};
};

// One row in scratch memory, centred, with its 1 / standard deviation.
class CentredRow {
 public:
  // input(column) gives the values to normalise.
  template <class Input>
  MINBERT_INLINE CentredRow(int64_t width, float eps, Input input)
      : width_(width), values_(scratch(ceil_div(width, kWidth))) {
    Total total, squares;
    for_lanes(width, [&](Lanes column) MINBERT_LAMBDA { total += at(column) = input(column); });
    // Centring first, since E[x^2] - E[x]^2 cancels when the mean is large.
    const float mean = total.value() / width;
    for_lanes(width, [&](Lanes column) MINBERT_LAMBDA {
      const Vec centred = at(column) = column.zero_unused(at(column) - mean);
      squares += centred * centred;
    });
    inv_std_ = 1.0f / std::sqrt(squares.value() / width + eps);
  }

  // Hands the row's LayerNorm to output(column, value).
  template <class Output>
  MINBERT_INLINE void forward(Norm norm, Output output) const {
    for_lanes(width_, [&](Lanes column) MINBERT_LAMBDA {
      const Vec bias = norm.bias.data ? column.load(norm.bias) : Vec{};
      output(column, at(column) * inv_std_ * column.load(norm.weight) + bias);
    });
  }

  // From grad(column), adds the weight's and the bias's gradients to sums[2, width], and hands the
  // input's to output(column, value).
  template <class Grad, class Output>
  MINBERT_INLINE void backward(Norm norm, float* sums, Grad grad, Output output) const {
    Total total, along_row;
    for_lanes(width_, [&](Lanes column) MINBERT_LAMBDA {
      const Vec g = grad(column), normalised = at(column) * inv_std_;
      column.add(sums, g * normalised);
      column.add(sums + width_, g);
      const Vec weighted = g * column.load(norm.weight);
      total += weighted;
      along_row += weighted * normalised;
    });
    const float mean = total.value() / width_, slope = along_row.value() / width_ * inv_std_;
    for_lanes(width_, [&](Lanes column) MINBERT_LAMBDA {
      const Vec weighted = grad(column) * column.load(norm.weight);
      output(column, (weighted - mean - at(column) * slope) * inv_std_);
    });
  }

 private:
  MINBERT_INLINE Vec& at(Lanes column) const { return values_[uint64_t(column.index) / kWidth]; }

  int64_t width_;
  Vec* values_;
  float inv_std_;
};

// dropout(x + x_bias) + residual, or x alone when there is no residual.
MINBERT_INLINE auto residual_sum(Array x, Array x_bias, Array residual, Dropout dropout,
                                 int64_t row, int64_t width) {
  return [=, key = dropout.row_key(row)](Lanes column) MINBERT_LAMBDA {
    const Lanes at = column + row * width;
    if (!residual.data) return at.load(x);
    return (at.load(x) + column.load(x_bias)) * dropout.factors(key, column) + at.load(residual);
  };
}

MINBERT_INLINE auto embedding_sum(Embeddings e, int64_t row, int64_t width) {
  const int64_t word = e.word.ids[row] * width, type = e.type.ids[row] * width,
                position = e.position.ids[row] * width;
  return [=](Lanes column) MINBERT_LAMBDA {
    return (column + word).load(e.word.table) + (column + type).load(e.type.table) +
           (column + position).load(e.position.table);
  };
}

float* zeroed_sums(float* all, int64_t chunk, int64_t size) {
  std::fill_n(all + chunk * size, size, 0.0f);
  return all + chunk * size;
}

}  // namespace

MINBERT_EXPORT void minbert_layer_norm_forward(Rows rows, Array x, Array x_bias, Array residual,
                                               Norm norm, Dropout dropout, Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first, width = rows.width; row < end; ++row) {
      CentredRow(width, norm.eps, residual_sum(x, x_bias, residual, dropout, row, width))
          .forward(norm, [=](Lanes column, Vec y)
                             MINBERT_LAMBDA { (column + row * width).store(out, y); });
    }
  });
}

// parameter_sums: [chunks, 3, width], for the weight, the bias and x_bias.
MINBERT_EXPORT void minbert_layer_norm_backward(Rows rows, Array grad, Array x, Array x_bias,
                                                Array residual, Norm norm, Dropout dropout,
                                                Array grad_x, Array grad_residual,
                                                float* parameter_sums) {
  rows.for_each_chunk([=](int64_t chunk, int64_t first, int64_t end) {
    const int64_t width = rows.width;
    float* sums = zeroed_sums(parameter_sums, chunk, 3 * width);
    for (int64_t row = first; row < end; ++row) {
      const uint32_t key = dropout.row_key(row);
      const auto read = [=](Lanes column)
                            MINBERT_LAMBDA { return (column + row * width).load(grad); };
      const auto write = [=](Lanes column, Vec grad_sum) MINBERT_LAMBDA {
        const Lanes at = column + row * width;
        if (residual.data) {
          at.store(grad_residual, grad_sum);
          grad_sum *= dropout.factors(key, column);
          column.add(sums + 2 * width, grad_sum);
        }
        at.store(grad_x, grad_sum);
      };
      CentredRow(width, norm.eps, residual_sum(x, x_bias, residual, dropout, row, width))
          .backward(norm, sums, read, write);
    }
  });
}

MINBERT_EXPORT void minbert_embedding_forward(Rows rows, Embeddings embeddings, Norm norm,
                                              Dropout dropout, Array out) {
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t row = first, width = rows.width; row < end; ++row) {
      const uint32_t key = dropout.row_key(row);
      CentredRow(width, norm.eps, embedding_sum(embeddings, row, width))
          .forward(norm, [=](Lanes column, Vec y) MINBERT_LAMBDA {
            (column + row * width).store(out, y * dropout.factors(key, column));
          });
    }
  });
}

// grad_sum: [rows, width]. parameter_sums: [chunks, 2, width], for the weight and the bias.
MINBERT_EXPORT void minbert_embedding_backward(Rows rows, Array grad, Embeddings embeddings,
                                               Norm norm, Dropout dropout, float* grad_sum,
                                               float* parameter_sums) {
  rows.for_each_chunk([=](int64_t chunk, int64_t first, int64_t end) {
    const int64_t width = rows.width;
    float* sums = zeroed_sums(parameter_sums, chunk, 2 * width);
    for (int64_t row = first; row < end; ++row) {
      const uint32_t key = dropout.row_key(row);
      const auto read = [=](Lanes column) MINBERT_LAMBDA {
        return (column + row * width).load(grad) * dropout.factors(key, column);
      };
      const auto write = [=](Lanes column, Vec value)
                             MINBERT_LAMBDA { (column + row * width).store(grad_sum, value); };
      CentredRow(width, norm.eps, embedding_sum(embeddings, row, width))
          .backward(norm, sums, read, write);
    }
  });
}

}  // namespace minbert
