// AMX's instructions, on eight tiles of 16 rows of 64 bytes.
//
// GCC's intrinsics do not tell the optimiser which memory they touch, so these are assembly.

#pragma once

#include <cstdint>

namespace mxmma::cpu {
namespace {

// Other libraries shape the tiles as they like, so a thread holds them only while it multiplies.
inline void HoldTiles(bool holds) {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes = {};
  if (holds) {
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  } else {
    asm volatile("tilerelease");
  }
}

template <int kTile>
inline void ClearTile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(kTile));
}

template <int kTile>
inline void LoadTile(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "n"(kTile) : "memory");
}

// The same for rows that are not wanted again soon, and should not crowd the L1 cache.
template <int kTile>
inline void StreamTile(const void* rows, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "n"(kTile) : "memory");
}

template <int kTile>
inline void StoreTile(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "n"(kTile) : "memory");
}

// Adds to each float sums[i][j] the dot product of row i on the left and column j on the right,
// whose words are pairs of bfloat16.
template <int kSums, int kLeft, int kRight>
inline void AddTileProduct() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums), "n"(kLeft), "n"(kRight));
}

}  // namespace
}  // namespace mxmma::cpu
