// Cuts a list of tensors into chunks of one size, so that one launch or loop covers them all.
#pragma once

#include "common/abi.h"

namespace minbert {

constexpr int64_t kChunkSize = 8192;

struct Chunk {
  int64_t tensor;
  int64_t begin;
  int64_t end;
};

// Fills first_chunk[0..count] with each tensor's first chunk, then the total.
template <class Tensor>
void number_chunks(const Tensor* tensors, int64_t count, int64_t* first_chunk) {
  first_chunk[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    first_chunk[i + 1] = first_chunk[i] + ceil_div(tensors[i].size, kChunkSize);
  }
}

template <class Tensor>
MINBERT_INLINE Chunk find_chunk(const Tensor* tensors, int64_t count, const int64_t* first_chunk,
                                int64_t index) {
  // The last tensor that starts at or before `index`, which passes over empty ones.
  int64_t low = 0, high = count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (first_chunk[middle] <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const int64_t begin = (index - first_chunk[low]) * kChunkSize;
  const int64_t size = tensors[low].size;
  return {low, begin, begin + kChunkSize < size ? begin + kChunkSize : size};
}

}  // namespace minbert
