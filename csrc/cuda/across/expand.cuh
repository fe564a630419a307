// Expands `b` to [kMatrices, N, K] in bfloat16: `out`, and for a second term `second_out`.
//
// Each block takes kThreads * kLoads chunks of 8 elements. jax_mxmma/_cuda/across.py writes those
// constants, and kTerms.

#pragma once

#include "across/terms.cuh"

namespace mxmma {

// As `_TERM_BITS` in jax_mxmma/_backends/xla/matrix_units.py.
constexpr int kTermBits = 7;
constexpr u32 kRowChunks = kK / 8;
constexpr u64 kChunks = u64{kMatrices} * kN * kRowChunks;

// What one chunk's values are made from.
struct Chunk {
  B::Codes codes[1];
  B::Scale::Stored scale;
  B::Zero::Stored zero;
  float global_scale, first_global_scale;

  MXMMA_DEVICE void Read(const Buffers& buffers, u64 chunk) {
    const u32 row = chunk / kRowChunks, in_row = chunk - u64{row} * kRowChunks;
    const i64 source = RowOfB(row / kN, row % kN);
    codes[0] = reinterpret_cast<const B::Codes*>(buffers.b)[source * kRowChunks + in_row];
    const i64 block = source * B::Blocks(kK) + in_row / Max(B::kBlock / 8, 1);
    if (B::kBlock) scale = reinterpret_cast<const B::Scale::Stored*>(buffers.b_scale)[block];
    if (B::Zero::kBytes) zero = reinterpret_cast<const B::Zero::Stored*>(buffers.b_zero)[block];
    if (kHasColumnScales) {
      global_scale = buffers.b_global_scale[source];
      first_global_scale = buffers.b_global_scale[RowOfB(row / kN, 0)];
    }
  }

  MXMMA_DEVICE float GlobalScale() const {
    if (!kHasColumnScales) return 1;
    return kTerms == 1 ? PowerIn(global_scale, first_global_scale) : global_scale;
  }
};

MXMMA_DEVICE void Main(const Buffers& buffers) {
  const u64 first = u64(BlockX()) * kThreads * kLoads + ThreadIndex();
  Chunk chunks[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (first + i * kThreads < kChunks) chunks[i].Read(buffers, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const Chunk& chunk = chunks[i];
    const u8* zero = reinterpret_cast<const u8*>(&chunk.zero);
    const Factors<1> factors(chunk.codes, chunk.scale, zero, chunk.GlobalScale());
    const Scaler scaler(factors, factors);
    EightValues values[kTerms];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      u32 terms[kTerms];
      scaler.Apply(factors.elements[0].pairs[j], terms);
      values[0].pairs[j] = terms[0];
      if (kTerms == 2)
        values[kTerms - 1].pairs[j] = MultiplyPairs(terms[kTerms - 1], TwoToThe(kTermBits));
    }
    if (first + i * kThreads >= kChunks) continue;
    reinterpret_cast<EightValues*>(buffers.out)[first + i * kThreads] = values[0];
    if (kTerms == 2)
      reinterpret_cast<EightValues*>(buffers.second_out)[first + i * kThreads] = values[kTerms - 1];
  }
}

}  // namespace mxmma
