// GELU on vectors that a product has in its cache anyway.
#pragma once

#include "cpu/vec.h"

namespace minbert {

// Both work in place, on a multiple of four vectors.
void apply_gelu(Vec* values, int64_t count);
void apply_gelu_slope(Vec* values, int64_t count);

}  // namespace minbert
