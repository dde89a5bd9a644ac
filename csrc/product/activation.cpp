// A file of its own, because the int8 products are compiled without fused multiply-adds.
#include "product/activation.h"

#include "cpu/distributions.h"

namespace minbert {
namespace {

// One vector's arithmetic is a long chain, so four go together.
template <class Function>
MINBERT_INLINE void apply(Vec* values, int64_t count, Function function) {
  for (Vec* four = values; four < values + count; four += 4) {
    Distribution normals[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) normals[i] = standard_normal(four[i]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) four[i] = function(four[i], normals[i]);
  }
}

}  // namespace

void apply_gelu(Vec* values, int64_t count) {
  apply(values, count, [](Vec z, Distribution normal) { return z * normal.cdf; });
}

void apply_gelu_slope(Vec* values, int64_t count) {
  apply(values, count, [](Vec z, Distribution normal) { return normal.cdf + z * normal.pdf; });
}

}  // namespace minbert
