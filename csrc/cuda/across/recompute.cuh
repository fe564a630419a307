// The slow way to one result across blocks: in float64, which no scale can overflow or underflow.

#pragma once

#include "exact.cuh"

namespace mxmma {

MXMMA_DEVICE bool IsFinite(float value) { return 0 * value == 0; }

MXMMA_DEVICE float ExactlyAcross(const Buffers& buffers, const Sources& sources, int row,
                                 int column) {
  const A::Element::Stored* a =
      reinterpret_cast<const A::Element::Stored*>(buffers.a) + i64{row + sources.a_offset} * kN;
  // A sum that is NaN stays so, which ends the loop.
  double sum = 0;
#pragma unroll 1
  for (int n = 0; n < kN && sum == sum; ++n) {
    double eight[8], weight = 0;
    LineOfB(buffers, sources.matrix, n).Read(column / 8, eight);
#pragma unroll
    for (int i = 0; i < 8; ++i) weight = i == column % 8 ? eight[i] : weight;
    sum += A::Element::Widen(a[n]) * (weight * sources.ColumnScale(buffers, n));
  }
  return sum;
}

}  // namespace mxmma
