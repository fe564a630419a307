// Expands an operand to bfloat16. mend.cuh deals with the few values that do not fit.
//
// Rows are whole blocks, so the operand is one list of kChunks chunks of 8 elements. Each block
// takes kThreads * kLoads of them. jax_mxmma/_cuda/expansion.py writes those constants, and X.

#pragma once

namespace mxmma {

struct Buffers {
  const X::Codes* x;
  const u8* x_scale;
  const float* x_global_scale;
  EightValues* values;
};

// The power of two that the values take from their global scale, as a pair. It must be as `_split`
// in jax_mxmma/_backends/xla/matrix_units.py, which multiplies the sums by the rest.
MXMMA_DEVICE u32 Share(float scale) {
  return TwoToThe(Min(Max(int(BitsOfFloat(scale) >> 23 & 255) - 127, -40), 40));
}

MXMMA_DEVICE void Main(const Buffers& buffers) {
  const u64 first = u64(BlockX()) * kThreads * kLoads + ThreadIndex();
  X::Codes codes[kLoads] = {};
  u8 scales[kLoads] = {};
  float global_scales[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const u64 chunk = first + i * kThreads, row = chunk / kRowChunks;
    if (chunk >= kChunks) continue;
    const u64 source =
        kInterleaved > 1 ? RowInStack<kRows, kInterleaved>(row / kRows, row % kRows) : row;
    const u64 at = chunk + (source - row) * kRowChunks;
    codes[i] = buffers.x[at];
    if (X::kBlock) scales[i] = buffers.x_scale[at / Max(X::kBlock / 8, 1)];
    if (kHasGlobalScales) global_scales[i] = buffers.x_global_scale[source];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    EightValues values = Unscaled<X::Element>(codes[i]);
    u32 scale = SpoilInfinity(X::Scale::Both(scales[i]));
    if (kHasGlobalScales) scale = MultiplyPairs(scale, Share(global_scales[i]));
    for (u32& pair : values.pairs) pair = MultiplyPairs(pair, scale);
    if (first + i * kThreads < kChunks) buffers.values[first + i * kThreads] = values;
  }
}

}  // namespace mxmma
