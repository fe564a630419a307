// Works out again, in float64, the results that depend on a value which bfloat16 may have lost.
//
// It follows a product that was made through bfloat16. Each warp looks at the scales of one line,
// which is a row of `a` or of `b`. Nearly always none is extreme, and the block ends there.
// jax_mxmma/_cuda/expansion.py writes kThreads, and says how far each operand is doubted.

#pragma once

#include "product.cuh"

namespace mxmma {

// With scales from the inverse of this up to it, no kernel loses a bit of any element.
constexpr float kLargestOrdinary = 0x1p100f;

template <class F>
class Line {
 public:
  MXMMA_DEVICE Line(const u8* data, const u8* scales, i64 row)
      : codes_(reinterpret_cast<const typename F::Codes*>(data) + row * (kK / 8)),
        scales_(F::kBlock ? scales + row * F::ScaleBytes(kK) : nullptr) {}

  // Those from 8 * chunk on.
  MXMMA_DEVICE void Read(int chunk, double (&values)[8]) const {
    const typename F::Codes codes = codes_[chunk];
    const double scale = ScaleOf(8 * chunk / kBlock);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (F::kBits > 8) {
        values[i] = F::Element::Widen(codes.each[i]);
      } else {
        values[i] = scale * WidenHalf(Unscaled<typename F::Element>(codes).pairs[i / 2], i % 2);
      }
    }
  }

  // Whether a value under an extreme scale is not zero; or, if kAsksBfloat16, is no normal bfloat16
  // either. A whole warp asks.
  template <bool kAsksBfloat16>
  MXMMA_DEVICE bool IsInDoubt() const {
    bool is_in_doubt = false;
#pragma unroll 8
    for (int block = ThreadIndex() % 32; block < CeilDiv(kK, kBlock); block += 32) {
      is_in_doubt |= IsExtreme(block);
    }
    if (!AnyInWarp(is_in_doubt)) return false;
    is_in_doubt = false;
#pragma unroll 1
    for (int chunk = ThreadIndex() % 32; chunk < kK / 8; chunk += 32) {
      if (!IsExtreme(8 * chunk / kBlock)) continue;
      double values[8];
      Read(chunk, values);
      for (const double value : values) {
        const double kept =
            kAsksBfloat16 ? MultiplyFlushing(BF16::Widen(BF16::Round(value)), 1) : 0;
        is_in_doubt |= value < kept || value > kept;
      }
    }
    return AnyInWarp(is_in_doubt);
  }

 private:
  static constexpr int kBlock = F::kBlock ? F::kBlock : kK;

  MXMMA_DEVICE float ScaleOf(int block) const {
    using Stored = typename F::Scale::Stored;
    return F::kBlock ? F::Scale::Widen(Load<Stored>(scales_ + block * F::kScaleBytes)) : 1;
  }
  MXMMA_DEVICE bool IsExtreme(int block) const {
    const float scale = fabsf(ScaleOf(block));
    return scale > kLargestOrdinary || (scale > 0 && scale < 1 / kLargestOrdinary);
  }

  const typename F::Codes* codes_;
  const u8* scales_;
};

MXMMA_DEVICE void Recompute(const Buffers& buffers, const Sources& sources, int row, int column) {
  const Line<A> a(buffers.a, buffers.a_scale, row + sources.a_offset);
  const Line<B> b(buffers.b, buffers.b_scale, i64{sources.matrix} * kN + column);
  double sum = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < kK / 8; ++chunk) {
    double left[8], right[8];
    a.Read(chunk, left), b.Read(chunk, right);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += left[i] * right[i];
  }
  sum = sum * sources.RowScale(buffers, row) * sources.ColumnScale(buffers, column);
  buffers.out[i64{row} * kN + column] = Result::Round(sum + sources.ColumnBias(buffers, column));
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
    is_in_doubt = Line<A>(buffers.a, buffers.a_scale, line).IsInDoubt<kExpandedA>();
  } else if (line < kLinesOfA + kLinesOfB) {
    is_in_doubt = Line<B>(buffers.b, buffers.b_scale, line - kLinesOfA).IsInDoubt<kExpandedB>();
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
