// AMX's registers, of which each thread has its own. Where the processor would fault, this aborts.
#pragma once

namespace emulated {

struct TileRegister {
  int rows, row_bytes;
  __m512i data[16];
};

inline thread_local TileRegister tiles[8];

inline TileRegister& tile(int number) {
  if (tiles[number].rows == 0) std::abort();  // It is not configured.
  return tiles[number];
}

// add(sums, a, b) adds the dot products of two rows' words to a row of sums.
template <class Add>
void multiply_tiles(int sums, int left, int right, Add add) {
  TileRegister &c = tile(sums), &a = tile(left), &b = tile(right);
  if (c.rows != a.rows || c.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows) std::abort();
  for (int m = 0; m < c.rows; ++m) {
    for (int k = 0; k < b.rows; ++k) {
      const auto word = make<__m512i, uint32_t>([&](int) { return get<uint32_t>(a.data[m], k); });
      c.data[m] = add(c.data[m], word, b.data[k]);
    }
  }
}

}  // namespace emulated

inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  const auto are_zero = [&](int begin, int end) {
    return std::count(bytes + begin, bytes + end, 0) == end - begin;
  };
  if (bytes[0] != 1 || !are_zero(1, 16) || !are_zero(32, 48) || !are_zero(56, 64)) std::abort();
  for (int t = 0; t < 8; ++t) {
    emulated::tiles[t] = {bytes[48 + t], bytes[16 + 2 * t] + 256 * bytes[17 + 2 * t], {}};
    if (emulated::tiles[t].rows > 16 || emulated::tiles[t].row_bytes > 64) std::abort();
  }
}

inline void _tile_release() { std::fill_n(emulated::tiles, 8, emulated::TileRegister{}); }

inline void _tile_zero(int number) { std::fill_n(emulated::tile(number).data, 16, __m512i{}); }

inline void _tile_loadd(int number, const void* from, int64_t stride) {
  auto& tile = emulated::tile(number);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(&tile.data[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
  }
}

inline void _tile_stored(int number, void* to, int64_t stride) {
  const auto& tile = emulated::tile(number);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, &tile.data[r], tile.row_bytes);
  }
}

inline void _tile_dpbssd(int sums, int left, int right) {
  emulated::multiply_tiles(sums, left, right, [](__m512i sum, __m512i a, __m512i b) {
    return emulated::make<__m512i, uint32_t>([&](int n) {
      return emulated::get<uint32_t>(sum, n) + emulated::dot<int8_t, int8_t, 4>(a, b, n);
    });
  });
}

inline void _tile_dpbf16ps(int sums, int left, int right) {
  emulated::multiply_tiles(sums, left, right, [](__m512i sum, __m512i a, __m512i b) {
    return (__m512i)_mm512_dpbf16_ps((__m512)sum, a, b);
  });
}
