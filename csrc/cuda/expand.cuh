// Expands an operand to bfloat16. mend.cuh deals with the few values that do not fit.
//
// Rows are whole blocks, so the operand is one list of kChunks chunks of 8 elements. Each block
// takes kThreads * kLoads of them. jax_mxmma/_cuda/expansion.py writes those constants, and X.

#pragma once

namespace mxmma {

struct Buffers {
  const X::Codes* x;
  const u8* x_scale;
  EightValues* values;
};

MXMMA_DEVICE void Main(const Buffers& buffers) {
  const u64 first = u64(BlockX()) * kThreads * kLoads + ThreadIndex();
  X::Codes codes[kLoads] = {};
  u8 scales[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const u64 at = first + i * kThreads;
    if (at >= kChunks) continue;
    codes[i] = buffers.x[at];
    if (X::kBlock) scales[i] = buffers.x_scale[at / Max(X::kBlock / 8, 1)];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    EightValues values = Unscaled<X::Element>(codes[i]);
    const u32 scale = SpoilInfinity(X::Scale::Both(scales[i]));
    for (u32& pair : values.pairs) pair = MultiplyPairs(pair, scale);
    if (first + i * kThreads < kChunks) buffers.values[first + i * kThreads] = values;
  }
}

}  // namespace mxmma
