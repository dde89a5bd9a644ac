// Takes each line's two largest elements out of it, as minbert_fast/ops/int8.py does.
#pragma once

#include "product/rotation.h"

namespace minbert {

constexpr int kOutliers = 2;

// One of each line's.
struct Outlier {
  Ints place;  // Negative for none.
  Vec value;
};

inline void take_outliers(Outlier* outliers, Vec* values, int64_t depth) {
  // A key is a magnitude whose low bits have given way to its place.
  constexpr int32_t kPlaceBits = kMaxRotated - 1;
  Ints keys[kOutliers] = {};
  for (int32_t place = 0; place < depth; ++place) {
    Ints key = ((Ints)values[place] & (0x7fffffff & ~kPlaceBits)) | place;
    for (Ints& kept : keys) {
      const Ints smaller = key < kept ? key : kept;
      kept = key < kept ? kept : key;
      key = smaller;
    }
  }
  for (int i = 0; i < kOutliers; ++i) {
    const Ints place = outliers[i].place = keys[i] & kPlaceBits;
    for (int line = 0; line < kWidth; ++line) {
      outliers[i].value[line] = values[place[line]][line];
      values[place[line]][line] = 0;
    }
  }
}

}  // namespace minbert
