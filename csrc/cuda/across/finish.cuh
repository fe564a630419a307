// Adds, in a fixed order, the sums of the kSplit blocks that have divided N. A thread has one
// result.

#pragma once

#include "across/recompute.cuh"

namespace mxmma {

MXMMA_DEVICE void Main(const Buffers& buffers) {
  constexpr i64 kResults = i64{kRows} * kK;
  const i64 at = i64{BlockX()} * kThreads + ThreadIndex();
  if (at >= kResults) return;
  float total = 0;
#pragma unroll 32
  for (int share = 0; share < kSplit; ++share) total += buffers.partial_sums[share * kResults + at];
  if (!IsFinite(total)) {
    const int row = at / kK;
    int segment = kIsRagged ? 0 : row / kM;
    while (SegmentEnd(buffers, segment) <= row) ++segment;
    total = ExactlyAcross(buffers, Sources::Of(buffers, segment), row, at % kK);
  }
  buffers.out[at] = Result::Round(total);
}

}  // namespace mxmma
