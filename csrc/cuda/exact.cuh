// The slow way to one result: in float64, which no scale can overflow or underflow.

#pragma once

#include "product.cuh"

namespace mxmma {

// A row of `a` or of `b`.
template <class F>
class Line {
 public:
  static constexpr int kBlock = F::kBlock ? F::kBlock : kK;

  MXMMA_DEVICE Line(const u8* data, const u8* scales, const u8* zeros, i64 row)
      : codes_(reinterpret_cast<const typename F::Codes*>(data) + row * (kK / 8)),
        scales_(F::kBlock ? scales + row * F::ScaleBytes(kK) : nullptr),
        zeros_(zeros + row * F::Blocks(kK) * Zero::kBytes) {}

  // Those from 8 * chunk on.
  MXMMA_DEVICE void Read(int chunk, double (&values)[8]) const {
    const typename F::Codes codes = codes_[chunk];
    const int block = 8 * chunk / kBlock;
    const double scale = ScaleOf(block);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (F::kBits > 8) {
        values[i] = Element::Widen(codes.each[i]);
      } else if constexpr (F::kIsInteger) {
        const u32 origin = Element::Origin(Zero::Point(zeros_ + block * Zero::kBytes));
        const float code = WidenHalf(Element::Decode(codes, origin).pairs[i / 2], i % 2);
        values[i] = scale * (code * Element::kUnit) + OffsetOf(block);
      } else {
        values[i] = scale * WidenHalf(Unscaled<Element>(codes).pairs[i / 2], i % 2);
      }
    }
  }

  MXMMA_DEVICE float ScaleOf(int block) const {
    using Stored = typename F::Scale::Stored;
    return F::kBlock ? F::Scale::Widen(Load<Stored>(scales_ + block * F::kScaleBytes)) : 1;
  }
  MXMMA_DEVICE float OffsetOf(int block) const {
    return Zero::Offset(zeros_ + block * Zero::kBytes);
  }

 private:
  using Element = typename F::Element;
  using Zero = typename F::Zero;

  const typename F::Codes* codes_;
  const u8 *scales_, *zeros_;
};

MXMMA_DEVICE Line<B> LineOfB(const Buffers& buffers, int matrix, int row) {
  return Line<B>(buffers.b, buffers.b_scale, buffers.b_zero, RowOfB(matrix, row));
}

MXMMA_DEVICE void Recompute(const Buffers& buffers, const Sources& sources, int row, int column) {
  const Line<A> a(buffers.a, buffers.a_scale, buffers.a_zero, row + sources.a_offset);
  const Line<B> b = LineOfB(buffers, sources.matrix, column);
  // A sum that is NaN stays so, which ends the loop.
  double sum = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < kK / 8 && sum == sum; ++chunk) {
    double left[8], right[8];
    a.Read(chunk, left), b.Read(chunk, right);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += left[i] * right[i];
  }
  sum = sum * sources.RowScale(buffers, row) * sources.ColumnScale(buffers, column);
  buffers.out[i64{row} * kN + column] = Result::Round(sum + sources.ColumnBias(buffers, column));
}

// Watches one thread's results. A global scale, or that of integers, may bring back a sum that has
// left float32's range.
class Doubt {
 public:
  MXMMA_DEVICE void AddResult(float value) {
    if (kHasRowScales || kHasColumnScales || B::kIsInteger) zero_ = fmaf(value, 0, zero_);
  }
  MXMMA_DEVICE void AddColumnScale(float scale) {
    if (RaisesUnderflow(scale)) zero_ = 1;
  }
  MXMMA_DEVICE bool IsRaised() const { return zero_ != 0; }

  // Recomputes a result that this thread has written, if it is one of those in doubt.
  static MXMMA_DEVICE void Settle(const Buffers& buffers, const Sources& sources, int row,
                                  int column) {
    const float row_scale = fabsf(sources.RowScale(buffers, row));
    const float column_scale = sources.ColumnScale(buffers, column);
    if (row_scale != row_scale || column_scale != column_scale) return;
    const bool is_lost = row_scale > 0 && row_scale < 0x1p-90f && RaisesUnderflow(column_scale);
    if (is_lost || 0 * Result::Widen(buffers.out[i64{row} * kN + column]) != 0) {
      Recompute(buffers, sources, row, column);
    }
  }

 private:
  // Subnormal sums are kept, so only a tiny row scale, which comes first, can lose bits that count.
  static MXMMA_DEVICE bool RaisesUnderflow(float column_scale) {
    return kHasRowScales && kHasColumnScales && fabsf(column_scale) > 0x1p16f;
  }

  float zero_ = 0;
};

}  // namespace mxmma
