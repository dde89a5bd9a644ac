// A tile's sums in AMX's registers, which hold 16 rows of 64 bytes. Include it through tile.h.
//
// Registers 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right.
#pragma once

namespace minbert {

constexpr int kTileRows = 2 * kWidth, kTileStrips = 2;
constexpr int64_t kSlabLines = 128;
constexpr int kPrefetchesPerStep = 6;

// torch configures the same registers in its own way, so each task does it anew.
class UnitInUse {
 public:
  UnitInUse() { _tile_loadconfig(&kConfig); }
  ~UnitInUse() { _tile_release(); }

 private:
  struct Config {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  // A constant, as GCC 12 may drop the stores to a local one.
  alignas(64) static constexpr Config kConfig{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

// GCC does not know that a tile's loads and stores touch memory.
MINBERT_INLINE void settle_memory() { asm volatile("" : : : "memory"); }

#ifdef MINBERT_INT8
#define MINBERT_ADD_TILE_PRODUCT(sum, left, right) _tile_dpbssd(sum, left, right)
#else
#define MINBERT_ADD_TILE_PRODUCT(sum, left, right) _tile_dpbf16ps(sum, left, right)
#endif

MINBERT_INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// Calls use(row, strip, sum) for the whole tile.
template <int = kTileRows, bool = false, class Use>
MINBERT_INLINE void sum_tile(Tile left, int64_t, Tile right, int64_t words, Prefetches& prefetches,
                             Use use) {
  settle_memory();
  zero_sums();
  for (int64_t w = kHeaderVectors; w < kHeaderVectors + words; w += kWidth) {
    _tile_loadd(4, left[0] + w, sizeof(Vec));
    _tile_loadd(6, right[0] + w, sizeof(Vec));
    MINBERT_ADD_TILE_PRODUCT(0, 4, 6);
    _tile_loadd(7, right[1] + w, sizeof(Vec));
    MINBERT_ADD_TILE_PRODUCT(1, 4, 7);
    _tile_loadd(5, left[1] + w, sizeof(Vec));
    MINBERT_ADD_TILE_PRODUCT(2, 5, 6);
    MINBERT_ADD_TILE_PRODUCT(3, 5, 7);
    for (int i = 0; i < kPrefetchesPerStep; ++i) prefetches.issue_one();
  }
  Sum sums[kTileRows][kTileStrips];
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  _tile_stored(1, &sums[0][1], sizeof sums[0]);
  _tile_stored(2, &sums[kWidth][0], sizeof sums[0]);
  _tile_stored(3, &sums[kWidth][1], sizeof sums[0]);
  settle_memory();
  for (int r = 0; r < kTileRows; ++r) {
    for (int s = 0; s < kTileStrips; ++s) use(r, s, sums[r][s]);
  }
}

// Multiplies with no memory behind it. Returns the number of words that it multiplied.
inline int64_t spin(int repeats) {
  zero_sums();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    MINBERT_ADD_TILE_PRODUCT(0, 4, 6);
    MINBERT_ADD_TILE_PRODUCT(1, 4, 7);
    MINBERT_ADD_TILE_PRODUCT(2, 5, 6);
    MINBERT_ADD_TILE_PRODUCT(3, 5, 7);
  }
  return int64_t{repeats} * kTileRows * kTileStrips * kWidth * kWidth;
}

}  // namespace minbert
