// Works out again, in float64, the results that depend on a value which bfloat16 may have lost.
//
// It follows a product that was made through bfloat16. Each warp looks at the scales of one line,
// which is a row of `a` or of `b`. Nearly always none is extreme, and the block ends there.
// jax_mxmma/_cuda/expansion.py writes kThreads, and says how far each operand is doubted.

#pragma once

#include "exact.cuh"

namespace mxmma {

MXMMA_DEVICE bool IsExtreme(float size) { return size > kLargestOrdinary || IsTiny(size); }

// Whether a value under an extreme scale or offset is not zero; or, if kAsksBfloat16, is no normal
// bfloat16 either. A whole warp asks.
template <bool kAsksBfloat16, class F>
MXMMA_DEVICE bool IsInDoubt(const Line<F>& line) {
  constexpr int kBlock = Line<F>::kBlock;
  const auto is_extreme = [&](int block) {
    return IsExtreme(fabsf(line.ScaleOf(block))) || IsExtreme(fabsf(line.OffsetOf(block)));
  };
  bool is_in_doubt = false;
#pragma unroll 8
  for (int block = ThreadIndex() % 32; block < CeilDiv(kK, kBlock); block += 32) {
    is_in_doubt |= is_extreme(block);
  }
  if (!AnyInWarp(is_in_doubt)) return false;
  is_in_doubt = false;
#pragma unroll 1
  for (int chunk = ThreadIndex() % 32; chunk < kK / 8; chunk += 32) {
    if (!is_extreme(8 * chunk / kBlock)) continue;
    double values[8];
    line.Read(chunk, values);
    for (const double value : values) {
      const double kept = kAsksBfloat16 ? MultiplyFlushing(BF16::Widen(BF16::Round(value)), 1) : 0;
      is_in_doubt |= value < kept || value > kept;
    }
  }
  return AnyInWarp(is_in_doubt);
}

// The lines that are looked at: first those of `a`, and then those of `b`.
constexpr i64 kLinesOfA = kDoubtsA ? kRowsOfA : 0, kLinesOfB = kDoubtsB ? i64{kMatrices} * kN : 0;

// By the whole block. Where two lines cross, both write the same value.
MXMMA_DEVICE void MendLine(const Buffers& buffers, i64 line) {
  const bool is_of_a = line < kLinesOfA;
  for (int segment = 0, start = 0; segment < kSegments; start = SegmentEnd(buffers, segment++)) {
    const Sources sources = Sources::Of(buffers, segment);
    if (!sources.HasMatrix()) continue;
    const int end = SegmentEnd(buffers, segment);
    const i64 row = line - sources.a_offset, column = line - kLinesOfA - i64{sources.matrix} * kN;
    if (is_of_a ? row < start || row >= end : column < 0 || column >= kN) continue;
    for (int i = ThreadIndex(); i < (is_of_a ? kN : end - start); i += kThreads) {
      Recompute(buffers, sources, is_of_a ? row : start + i, is_of_a ? i : column);
    }
  }
}

MXMMA_DEVICE void Main(const Buffers& buffers) {
  constexpr int kWarps = kThreads / 32;
  const i64 first = i64{BlockX()} * kWarps, line = first + ThreadIndex() / 32;
  bool is_in_doubt = false;
  if (line < kLinesOfA) {
    is_in_doubt = IsInDoubt<kExpandedA>(Line<A>(buffers.a, buffers.a_scale, buffers.a_zero, line));
  } else if (line < kLinesOfA + kLinesOfB) {
    const int row = line - kLinesOfA;
    is_in_doubt = IsInDoubt<kExpandedB>(LineOfB(buffers, row / kN, row % kN));
  }
  u8* doubts = SharedMemory();
  if (ThreadIndex() % 32 == 0) doubts[ThreadIndex() / 32] = is_in_doubt;
  SyncBlock();
#pragma unroll 1
  for (int warp = 0; warp < kWarps; ++warp) {
    if (doubts[warp]) MendLine(buffers, first + warp);
  }
}

}  // namespace mxmma
