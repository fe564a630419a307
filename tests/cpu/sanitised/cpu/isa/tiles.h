// Stands in for csrc/cpu/isa/tiles.h, with each instruction as Intel's manual defines it.

#pragma once

#include <immintrin.h>

#include <cassert>
#include <cstdint>
#include <cstring>

namespace mxmma::cpu {
namespace {

thread_local struct {
  bool are_held;
  uint32_t words[8][16][16];
} tiles;

// The tiles start as NaN, so a sum that was not cleared shows.
inline void HoldTiles(bool holds) {
  assert(tiles.are_held != holds);
  tiles.are_held = holds;
  std::memset(tiles.words, 0xff, sizeof tiles.words);
}

inline auto& Tile(int number) {
  assert(tiles.are_held);
  return tiles.words[number];
}

template <int kTile>
void ClearTile() {
  std::memset(Tile(kTile), 0, sizeof Tile(kTile));
}

template <int kTile>
void LoadTile(const void* rows, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(Tile(kTile)[i], (const char*)rows + i * stride, 64);
}

template <int kTile>
constexpr auto StreamTile = LoadTile<kTile>;

template <int kTile>
void StoreTile(void* rows, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy((char*)rows + i * stride, Tile(kTile)[i], 64);
}

// Even and odd elements are summed apart. Denormal inputs and results count as zero.
__attribute__((no_sanitize("address", "undefined"))) inline void AddProduct(
    uint32_t (*sums)[16], const uint32_t (*left)[16], const uint32_t (*right)[16]) {
  const unsigned mode = _mm_getcsr();
  constexpr unsigned kMaskedAndFlushing = 0x9fc0;
  _mm_setcsr(kMaskedAndFlushing);
  typedef uint32_t Eight __attribute__((vector_size(32), aligned(4)));
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; j += 8) {
      __m256 even = {}, odd = {};
      for (int k = 0; k < 16; ++k) {
        const Eight a = Eight{} + left[i][k], b = *(const Eight*)&right[k][j];
        even = _mm256_fmadd_ps((__m256)(a << 16), (__m256)(b << 16), even);
        odd = _mm256_fmadd_ps((__m256)(a >> 16 << 16), (__m256)(b >> 16 << 16), odd);
      }
      Eight* sum = (Eight*)&sums[i][j];
      *sum = (Eight)((__m256)*sum + (even + odd));
    }
  }
  asm volatile("" ::: "memory");
  _mm_setcsr(mode);
}

template <int kSums, int kLeft, int kRight>
void AddTileProduct() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  AddProduct(Tile(kSums), Tile(kLeft), Tile(kRight));
}

}  // namespace
}  // namespace mxmma::cpu
