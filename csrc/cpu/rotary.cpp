// Rotary positions: element i of a query or a key turns with element i + head_size / 2.
#include "cpu/forward.h"

namespace minbert {

// qkv, out: [tokens, 3, heads, head_size]. cosines, sines: [tokens, head_size / 2]. A `direction`
// of -1 turns the other way, which gives the gradient.
MINBERT_EXPORT void minbert_rotary(Rows rows, int64_t head_size, Array qkv, const float* cosines,
                                   const float* sines, float direction, Array out) {
  const int64_t half = head_size / 2, hidden = rows.width / 3;
  rows.for_each_chunk([=](int64_t, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) {
      const int64_t queries = token * rows.width, values = queries + 2 * hidden;
      for (int64_t head = queries; head < values; head += head_size) {
        for_lanes(half, [&](Lanes pair) MINBERT_LAMBDA {
          const Vec cosine = pair.load(cosines + token * half);
          const Vec sine = pair.load(sines + token * half) * direction;
          const Lanes low = pair + head, high = low + half;
          const Vec a = low.load(qkv), b = high.load(qkv);
          low.store(out, a * cosine - b * sine);
          high.store(out, b * cosine + a * sine);
        });
      }
      for_lanes(hidden, [&](Lanes column) MINBERT_LAMBDA {
        (column + values).store(out, (column + values).load(qkv));
      });
    }
  });
}

}  // namespace minbert
