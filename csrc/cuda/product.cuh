// What the kernels of a product share: its buffers, which rows meet which matrix, and its epilogue.
//
// The rows of `out` form consecutive segments, each with one matrix of `b`. A dense product has
// one segment, a batched or gathered one has kM rows in each, and a ragged one has a table.
// jax_mxmma/_cuda/product.py writes what comes before this file: the types A, B, Bias and Result,
// the sizes, and the functions that broadcast a batch.

#pragma once

namespace mxmma {

static_assert(kK % 32 == 0);

// Row-major, and aligned to 16 bytes. Those that a kernel is not given are null. A zero is a zero
// point or an offset. Across blocks, the rows of `a` have N values and those of `out` have K.
struct Buffers {
  const u8 *a, *a_scale, *a_zero;  // [kRowsOfA, K]
  const u8 *b, *b_scale, *b_zero;  // [kMatrices, N, K], with rows as RowOfB says
  const float* a_global_scale;     // [kRowsOfA]
  const float* b_global_scale;     // [kMatrices, N]
  const Bias::Stored* bias;        // [biases, N]
  const int *ends, *matrices;      // [kSegments]
  const int* index;                // [as broadcast by EntryOfB]
  const float* partial_sums;       // [shares of the contraction, as `out`]
  const Result::Stored* result;    // The same memory as `out`.
  Result::Stored* out;             // [kRows, N]
  Result::Stored* second_out;      // As `out`, for an expansion in two terms.
};

MXMMA_DEVICE i64 RowOfB(int matrix, int row) { return RowInStack<kN, kInterleaved>(matrix, row); }

MXMMA_DEVICE int SegmentEnd(const Buffers& buffers, int segment) {
  return kIsRagged ? buffers.ends[segment] : (segment + 1) * kM;
}

// What a segment's rows are made from.
struct Sources {
  int a_offset;  // From a row of `out` to its row of `a`.
  int matrix, bias;

  MXMMA_DEVICE static Sources Of(const Buffers& buffers, int segment) {
    const int matrix = kIsRagged    ? buffers.matrices[segment]
                       : kIsIndexed ? buffers.index[EntryOfB(segment)]
                                    : EntryOfB(segment);
    const int a_offset = kIsRagged ? 0 : (EntryOfA(segment) - segment) * kM;
    return {a_offset, matrix, kHasBiasForEachMatrix ? matrix : EntryOfBias(segment)};
  }

  // Without one the rows are zeros, and nothing is read for them.
  MXMMA_DEVICE bool HasMatrix() const {
    return !(kIsRagged || kIsIndexed) || (matrix >= 0 && matrix < kMatrices);
  }

  // These are the parts of `sum * RowScale * ColumnScale + ColumnBias`.
  MXMMA_DEVICE float RowScale(const Buffers& buffers, int row) const {
    return kHasRowScales ? buffers.a_global_scale[row + a_offset] : 1;
  }
  MXMMA_DEVICE float ColumnScale(const Buffers& buffers, int column) const {
    return kHasColumnScales ? buffers.b_global_scale[RowOfB(matrix, column)] : 1;
  }
  MXMMA_DEVICE float ColumnBias(const Buffers& buffers, int column) const {
    return kHasBias ? Bias::Widen(buffers.bias[i64{bias} * kN + column]) : 0;
  }
};

}  // namespace mxmma
