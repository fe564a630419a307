// The float route's arithmetic for AMX. That route's strips and tiles are laid out as AMX's left
// and right operands are, and scale bytes are already in their values, so nothing interrupts a sum.

#pragma once

#include "cpu/isa/tiles.h"
#include "cpu/routes/bfloat16.h"

namespace mxmma::cpu {
namespace {

// Tiles 0 to 3 hold the sums, 4 and 5 the halves of a strip, and 6 and 7 rows of `a`.
template <int kTermsOfA>
struct TileArithmetic : Bfloat16Arithmetic {
  static constexpr int kTerms = kTermsOfA, kStrip = 2 * kLanes, kStepWords = kLanes;
  // Each step is summed apart and then added, so a whole chunk takes few roundings.
  static constexpr bool kChainsChunks = true;
  static constexpr auto kHoldRegisters = HoldTiles;

  // A float32 is exactly the sum of three bfloat16, each the leading bits of what the others leave.
  static void DecodeTerm(int term, const Matrix& a, int m, int k, float* out, int stride) {
    auto take = [term](Floats x) {
      auto leading = [](Floats x) { return (Floats)((Words)x & 0xffff0000); };
      x *= float(uint64_t{1} << kHeadroom);
      for (int i = 0; i < term; ++i) x -= leading(x);
      return leading(x);
    };
    DecodeRows(a, m, k, [=](int row, int64_t column, const Run(&runs)[2]) {
      Store(out + row * stride + column / 2, ToBfloats(take(runs[0].v[0]), take(runs[1].v[0])));
    });
  }

  template <int kTiles>
  static MXMMA_INLINE void ClearSums(Floats (&)[kStrip][kTiles]) {
    ClearTile<0>(), ClearTile<2>();
    if (kTiles == 2) ClearTile<1>(), ClearTile<3>();
  }

  // A tile cannot be loaded while a product reads it, so loads and products take turns.
  template <typename Tile, typename Strip, int kTiles>
  static MXMMA_INLINE void AddStep(const Tile* tiles, const Strip& strip, int64_t i,
                                   Floats (&)[kStrip][kTiles]) {
    ForEachSum<kTerms, 1>([&](int term, int) MXMMA_BODY {
      const int64_t word = term * std::size(strip[0]) + i;
      if (!term) LoadTile<4>(&strip[0][i], sizeof strip[0]);
      StreamTile<6>(&tiles[0][word], sizeof(Floats));
      AddTileProduct<0, 4, 6>();
      if (!term) LoadTile<5>(&strip[kLanes][i], sizeof strip[0]);
      AddTileProduct<2, 5, 6>();
      if (kTiles == 1) return;
      StreamTile<7>(&tiles[1][word], sizeof(Floats));
      AddTileProduct<1, 4, 7>();
      AddTileProduct<3, 5, 7>();
    });
  }

  template <int kTiles>
  static MXMMA_INLINE void ArrangeSums(Floats (&sums)[kStrip][kTiles]) {
    StoreTile<0>(sums[0], sizeof sums[0]);
    StoreTile<2>(sums[kLanes], sizeof sums[0]);
    if (kTiles == 1) return;
    StoreTile<1>(sums[0] + 1, sizeof sums[0]);
    StoreTile<3>(sums[kLanes] + 1, sizeof sums[0]);
  }
};

}  // namespace
}  // namespace mxmma::cpu
