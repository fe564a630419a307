// The commonest case on Hopper, in pairs of bfloat16: rows, to the nearest MXFP8 E4M3 or MXFP4.
//
// Rows are whole blocks, so the matrix is one list of kChunks chunks of 8 values. Four neighbouring
// threads hold a block. Each block of kThreads takes kThreads * kLoads chunks.

#pragma once

namespace mxmma {

template <int kBits>
struct PairEncoder {
  using Codes = uint2;

  static MXMMA_DEVICE Codes Encode(const u32 (&pairs)[4]) {
    const auto two = [](u32 pair) {
      return RoundToFloat8s<3>(WidenHalf(pair, 0), WidenHalf(pair, 1));
    };
    return {two(pairs[0]) | two(pairs[1]) << 16, two(pairs[2]) | two(pairs[3]) << 16};
  }
};

template <>
struct PairEncoder<4> {
  using Codes = u32;

  static MXMMA_DEVICE Codes Encode(const u32 (&pairs)[4]) {
    constexpr u32 kOne = TwoToThe(0), kSix = Twice(0x40C0);
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 magnitude = MinUnsignedPairs(pairs[i] & Twice(0x7FFF), kSix);
      const u32 binade = MaxUnsignedPairs(magnitude & Twice(0x7F80), kOne);
      // The last bit of 64 * binade is worth one step of E2M1, so this sum does the rounding.
      const u32 steps = FmaPairs(binade, TwoToThe(6), magnitude) & Twice(7);
      const u32 both = steps + ((binade - kOne) >> 6) + (pairs[i] >> 12 & Twice(8));
      codes |= ((both | both >> 12) & 0xFF) << 8 * i;
    }
    return codes;
  }
};

using Encoder = PairEncoder<Rows::Grid::kBits>;

struct Buffers {
  const uint4* x;
  Encoder::Codes* rows;
  u8* rows_scale;
};

MXMMA_DEVICE void Main(const Buffers& buffers) {
  const u64 first = u64(BlockX()) * kThreads * kLoads + ThreadIndex();
  uint4 chunks[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (first + i * kThreads < kChunks) chunks[i] = buffers.x[first + i * kThreads];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    u32 pairs[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w}, peaks = 0;
    for (u32 pair : pairs) peaks = MaxUnsignedPairs(peaks, pair & Twice(0x7FFF));
    peaks = MaxUnsignedPairs(peaks, ShuffleXor(peaks, 1));
    peaks = MaxUnsignedPairs(peaks, ShuffleXor(peaks, 2));
    const u32 peak = Max(peaks >> 16, peaks & 0xFFFF);
    const int exponent = (peak + (Rows::kScaleCarry >> 16)) >> 7;
    const int scale = Max(exponent - Rows::kTopExponent, 0);
    if (constexpr u32 kLimit = Rows::kLimitBits >> 16; Rows::kMayPassFloat && peak > kLimit) {
      // It could round to 2^128.
      for (u32& pair : pairs) {
        pair = (pair & Twice(0x8000)) | MinUnsignedPairs(pair & Twice(0x7FFF), Twice(kLimit));
      }
    }
    for (u32& pair : pairs) pair = MultiplyPairs(pair, TwoToThe(127 - scale));
    const u64 at = first + i * kThreads;
    if (at >= kChunks) continue;
    const bool is_finite = int(peak >> 7) < 255;
    buffers.rows[at] = is_finite ? Encoder::Encode(pairs) : Encoder::Codes{};
    if (at % 4 == 0) buffers.rows_scale[at / 4] = is_finite ? scale : 255;
  }
}

}  // namespace mxmma
