#include "common/adamw.h"

#include <numeric>
#include <vector>

#include "common/chunks.h"
#include "cpu/runtime.h"

namespace minbert {
namespace {

constexpr int64_t kChunksPerTask = 16;  // Long enough runs for the prefetcher.

template <class Tensor>
class Chunks {
 public:
  Chunks(const Tensor* tensors, int64_t count) : tensors_(tensors), first_chunk_(count + 1) {
    number_chunks(tensors, count, first_chunk_.data());
  }

  int64_t size() const { return first_chunk_.back(); }

  // Calls body(chunk number, tensor, first element, element count) in parallel.
  template <class Body>
  void for_each(Body body) const {
    parallel_for(size(), kChunksPerTask, [&](int64_t index) {
      const Chunk chunk = find_chunk(tensors_, first_chunk_.size() - 1, first_chunk_.data(), index);
      body(index, tensors_[chunk.tensor], chunk.begin, chunk.end - chunk.begin);
    });
  }

 private:
  const Tensor* tensors_;
  std::vector<int64_t> first_chunk_;
};

// Short enough for a table's idle rows to hold whole runs.
constexpr int64_t kRunSize = 128;
constexpr int64_t kRowsPerTask = 128;

// It stops at the first vector that is not zero, which for most runs is the first.
MINBERT_INLINE bool is_zero(Array values, int64_t begin, int64_t size) {
  const int64_t bytes = size * size_of(values.dtype);
  const char* first = static_cast<char*>(values.data) + begin * size_of(values.dtype);
  int64_t done = 0;
  for (; done + 64 <= bytes; done += 64) {
    uint64_t words[8], any = 0;
    std::memcpy(words, first + done, sizeof words);
    for (uint64_t word : words) any |= word;
    if (any) return false;
  }
  return std::all_of(first + done, first + bytes, [](char byte) { return byte == 0; });
}

MINBERT_INLINE bool has_no_moments(const AdamWTensor& t, int64_t begin, int64_t size) {
  for (float* moment : {t.exp_avg_sq, t.exp_avg, t.max_exp_avg_sq}) {
    if (moment && !is_zero({moment, Dtype::kFloat32}, begin, size)) return false;
  }
  return true;
}

// Whether a zero gradient on zero moments leaves only the decay. Otherwise the update is NaN.
bool can_idle(const AdamWTensor& t, float grad_scale) {
  return t.eps > 0 && std::isfinite(grad_scale * t.step_size * t.inv_sqrt_bias2);
}

MINBERT_INLINE void decay(const AdamWTensor& t, int64_t begin, int64_t size) {
  if (t.decay == 1.0f && !t.master) return;
  for_lanes(size, [&](Lanes lanes) MINBERT_LAMBDA {
    store_weight(t, lanes + begin, load_weight(t, lanes + begin) * t.decay);
  });
}

MINBERT_INLINE void update(const AdamWTensor& t, float grad_scale, int64_t begin, int64_t size) {
  for_lanes(size, [&](Lanes lanes) MINBERT_LAMBDA { adamw_update(t, grad_scale, lanes + begin); });
}

// The tensor from element `begin` on, with a gradient that starts there.
AdamWTensor from_element(AdamWTensor t, int64_t begin, void* grad) {
  t.param.data = static_cast<char*>(t.param.data) + begin * size_of(t.param.dtype);
  t.grad.data = grad;
  for (float** state : {&t.master, &t.exp_avg, &t.exp_avg_sq, &t.max_exp_avg_sq}) {
    if (*state) *state += begin;
  }
  return t;
}

}  // namespace

struct SizedArray {
  Array array;
  int64_t size;
};

MINBERT_EXPORT void minbert_adamw(const AdamWTensor* tensors, int64_t count, float grad_scale) {
  Chunks(tensors, count).for_each([=](int64_t, AdamWTensor tensor, int64_t begin, int64_t size) {
    const bool may_skip = can_idle(tensor, grad_scale);
    for (int64_t run = begin; run < begin + size; run += kRunSize) {
      const int64_t count = std::min(kRunSize, begin + size - run);
      if (may_skip && is_zero(tensor.grad, run, count) && has_no_moments(tensor, run, count)) {
        decay(tensor, run, count);
      } else {
        update(tensor, grad_scale, run, count);
      }
    }
  });
}

// A table whose gradient holds only some rows. slots: each row's place in it, or -1. is_idle
// remembers the rows whose moments were found to be zero, which are then not read again.
MINBERT_EXPORT void minbert_adamw_rows(AdamWTensor table, int64_t width, const int64_t* slots,
                                       bool* is_idle, float grad_scale) {
  std::vector<float> zeros(width);
  const bool may_skip = can_idle(table, grad_scale);
  parallel_for(table.size / width, kRowsPerTask, [&](int64_t row) {
    const int64_t begin = row * width, slot = slots[row];
    is_idle[row] = may_skip && slot < 0 && (is_idle[row] || has_no_moments(table, begin, width));
    if (is_idle[row]) return decay(AdamWTensor(table), begin, width);
    char* given = static_cast<char*>(table.grad.data);
    void* grad = slot < 0 ? (void*)zeros.data() : given + slot * width * size_of(table.grad.dtype);
    update(from_element(table, begin, grad), grad_scale, 0, width);
  });
}

MINBERT_EXPORT double minbert_sum_of_squares(const SizedArray* tensors, int64_t count) {
  const Chunks chunks(tensors, count);
  std::vector<float> sums(chunks.size());
  chunks.for_each([&](int64_t index, SizedArray tensor, int64_t begin, int64_t size) {
    Vec total{};
    for_lanes(size, [&](Lanes lanes) MINBERT_LAMBDA {
      const Vec value = (lanes + begin).load(tensor.array);
      total += value * value;
    });
    sums[index] = sum(total);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace minbert
