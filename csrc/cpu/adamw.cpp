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

}  // namespace

struct SizedArray {
  Array array;
  int64_t size;
};

MINBERT_EXPORT void minbert_adamw(const AdamWTensor* tensors, int64_t count, float grad_scale) {
  Chunks(tensors, count).for_each([=](int64_t, AdamWTensor tensor, int64_t begin, int64_t size) {
    for_lanes(size,
              [&](Lanes lanes) MINBERT_LAMBDA { adamw_update(tensor, grad_scale, lanes + begin); });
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
