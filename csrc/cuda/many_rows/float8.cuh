// Consumers that multiply E4M3 by E4M3 as it is, at twice the rate of bfloat16.
//
// The tensor cores keep only about 14 bits of an FP8 sum. So each step starts one of its own, which
// is then scaled, if the operands have a float32 scale for each step, and added in float32.

#pragma once

#include "many_rows/stages.cuh"

namespace mxmma {

// The registers hold a step's sums for this many rows, beside the whole tile's.
constexpr int kPartRows = kTileM > 128 ? kTileM / 2 : kTileM;
static_assert(kTileN == 128 && kPartRows % 32 == 0);

// One wgmma takes a slice of 32 of K: for each column, a word from each of two chunks.
using Weights = uint2[kStepK / 32][2];

MXMMA_DEVICE void ReadWeights(const Stage& stage, Weights& weights) {
  // Half of a warp starts with the second chunk, so that all lanes read from different banks.
  const u32 first = ThreadIndex() / 16 % 2;
#pragma unroll
  for (int slice = 0; slice < kStepK / 32; ++slice) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto word = [&](u32 chunk) {
        const uint4* words = &ChunkOfColumn(stage, i, 2 * slice + chunk);
        return reinterpret_cast<const u32*>(words)[ThreadIndex() % 4];
      };
      const u32 early = word(first), late = word(first ^ 1);
      weights[slice][i] = {first ? late : early, first ? early : late};
      Pin(weights[slice][i].x), Pin(weights[slice][i].y);
    }
  }
}

MXMMA_DEVICE void AddPart(const Stage& stage, int first_row, const float (&part)[kPartRows / 2],
                          Sums& sums) {
  float column_scales[2] = {1, 1};
  for (int i = 0; i < 2 && B::kBlock; ++i) {
    column_scales[i] = FloatWithBits(*stage.OfColumn(OwnColumn(i)));
  }
#pragma unroll
  for (int square = 0; square < kPartRows / 8; ++square) {
    uint2 row_scales = {BitsOfFloat(1), BitsOfFloat(1)};
    if (A::kBlock) {
      row_scales = reinterpret_cast<const uint2&>(stage.ScalesOfRows()[first_row + OwnRow(square)]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // One scale at a time, since the product of two may leave float32's range.
      const float scaled =
          part[4 * square + i] * FloatWithBits(i % 2 ? row_scales.y : row_scales.x);
      float& sum = sums[first_row / 2 + 4 * square + i];
      sum = fmaf(scaled, column_scales[i / 2], sum);
    }
  }
}

MXMMA_DEVICE void Accumulate(Ring& ring, const Tile& tile, Sums& sums) {
  float part[kPartRows / 2] = {};
  for (int step = tile.first_step; step < tile.end_step; ++step, ring.Advance()) {
    const Stage& stage = ring.AwaitFull();
    Weights weights;
    ReadWeights(stage, weights);
#pragma unroll
    for (int row = 0; row < kTileM; row += kPartRows) {
      if (kIsRagged && row >= tile.rows) break;
      const u32 box = ChunkIndex(stage.a[0][row]);
      OpenMmaBatch();
      StartFloat8Mma<kPartRows, false>(part, weights[0][0], weights[0][1], box);
#pragma unroll
      for (int i = 1; i < kStepK / 32; ++i) {
        StartFloat8Mma<kPartRows, true>(part, weights[i][0], weights[i][1], box + 2 * i);
      }
      CloseMmaBatch();
      AwaitSums(part);
      AddPart(stage, row, part, sums);
    }
    Arrive(ring.Empty());
  }
}

}  // namespace mxmma
