// What the distance from a key to a query does to their score in attention.
#pragma once

#include "cpu/matrix.h"

namespace minbert {

// A block of scores, held as [key, query].
struct Block {
  int64_t first_query, queries, first_key, keys;

  // Of that key of the block, from the block's first query.
  int64_t distance(int64_t key) const { return first_query - (first_key + key); }
};

// A query sees the keys that are at most `reach` away.
struct Window {
  int64_t reach;

  // Both are rounded outwards to whole vectors, as a product writes whole groups of rows.
  int64_t first_key(int64_t first_query) const {
    return std::max<int64_t>(0, first_query - reach) / kWidth * kWidth;
  }
  int64_t end_key(int64_t end_query, int64_t length) const {
    return std::min(length, ceil_div(end_query + reach, kWidth) * kWidth);
  }

  void hide(Tile scores, Block block) const {
    const bool is_all_near =
        block.distance(0) + block.queries - 1 <= reach && -block.distance(block.keys - 1) <= reach;
    if (is_all_near) return;
    const int32_t limit = reach;
    for (int64_t j = 0; j < block.keys; ++j) {
      for (int64_t i = 0; i * kWidth < block.queries; ++i) {
        const Ints distance = lane_numbers() + int32_t(block.distance(j) + i * kWidth);
        scores[j][i] = (distance > limit) | (distance < -limit) ? splat(-INFINITY) : scores[j][i];
      }
    }
  }
};

// A row of `span` numbers for each head, whose middle one is for the distance 0. Null is no bias.
struct ByDistance {
  float* data;
  int64_t span;

  ByDistance row(int64_t index) const { return {data ? data + index * span : nullptr, span}; }

  void add_to(Tile scores, Block block, float factor) const {
    for_each(scores, block,
             [&](Vec& score, Lanes place) MINBERT_LAMBDA { score += factor * place.load(data); });
  }

  void collect(Tile scores, Block block, float factor) const {
    for_each(scores, block,
             [&](Vec& score, Lanes place) MINBERT_LAMBDA { place.add(data, factor * score); });
  }

 private:
  template <class Body>
  MINBERT_INLINE void for_each(Tile scores, Block block, Body body) const {
    if (!data) return;
    for (int64_t j = 0; j < block.keys; ++j) {
      for_lanes(block.queries, [&](Lanes query) MINBERT_LAMBDA {
        body(scores[j][query.index / kWidth], query + (span / 2 + block.distance(j)));
      });
    }
  }
};

}  // namespace minbert
