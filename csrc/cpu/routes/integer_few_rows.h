// The integer route for a few rows of counts against 4-bit weights.

#pragma once

#include "cpu/routes/split_row.h"

namespace mxmma::cpu {
namespace {

template <int kStreams, bool kIsAffine = false, Zero kZero = Zero::kNone>
struct IntegerFewRows {
  using Strip = NibbleStrip<kStreams, kIsAffine, kZero>;
  static constexpr int kChunk = 16384;
  static constexpr int kPassElements = 1 << 18;

  struct Step {
    Nibbles counts;
    Ints excess;  // What the offset of the weights' counts adds; with zeros, the sum of each block.
    Floats scale;
  };
  static constexpr int kSteps = kChunk / kWidth;
  using Tile = Step[kSteps];

  static void Pack(const Product& product, const Matrix& a, int, int k, void* tile) {
    const Ints offset = kZero == Zero::kNone ? OffsetBytes(product.b) : Splat<Ints>(0x01010101);
    // A short last chunk reaches back into the one before.
    alignas(64) uint8_t padded[kWidth + kChunk + sizeof(Counts)];
    uint8_t* counts = padded + kWidth;
    std::memset(padded, 0, kWidth);
    DecodeCounts(a, 1, k, 0, counts, 0);
    for (int i = 0; i < k; i += kWidth) {
      const int start = Min(i, k - kWidth);
      uint8_t even[kWidth / 2], odd[kWidth / 2];
      for (int j = 0; j < kWidth / 2; ++j) {
        even[j] = counts[start + 2 * j];
        odd[j] = counts[start + 2 * j + 1];
      }
      Floats scales = {};
      MXMMA_UNROLL
      for (int b = 0; b < kStepBlocks; ++b) {
        scales =
            Select(LaneIndex() / kColumns == b, Splat<Floats>(a.Scale(start + b * kStep)), scales);
      }
      const Ints is_new = LaneIndex() / kColumns >= (i - start) / kStep;

      Step& step = static_cast<Step*>(tile)[i / kWidth];
      step.counts.even = Load<Ints>(even) & is_new;
      step.counts.odd = Load<Ints>(odd) & is_new;
      const Dot excess = BlockDots({offset, offset}, step.counts);
      step.excess = SumQuads({excess, excess, excess, excess});
      if (kZero != Zero::kNone) step.excess = (Ints)ToFloats(step.excess);
      step.scale = Select(is_new, TimesUnits(scales, product), Floats{});
    }
  }

  template <int kRows>
  static MXMMA_INLINE void AddStep(const Step* a, const Strip& strip, int64_t byte,
                                   BlockLanes blocks, Floats (&sums)[kRows]) {
    Dot dots[kRows][kColumns];
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const Nibbles b = strip.Counts(c, byte);
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) dots[m][c] = BlockDots(b, a[m * kSteps].counts);
    }
    MXMMA_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Step& step = a[m * kSteps];
      const Ints counts = SumQuads(dots[m]) - (kZero == Zero::kNone ? step.excess : Ints{});
      sums[m] =
          Fma(ScaleDots<kZero>(ToFloats(counts), blocks, (Floats)step.excess), step.scale, sums[m]);
    }
  }

  template <int kRows>
  static void MultiplyRows(const Tile* a, const Matrix b, int n, int k, Sums sums) {
    const Ints table = Strip::Table(*b.format);
    for (int64_t i = 0; i < CeilDiv(n, kColumns); ++i) {
      const Strip strip(b, n, i, table);
      const Step* step = a[0];
      Floats total[kRows] = {};
      strip.Sum(k / kStep, total, [&](int64_t byte, BlockLanes blocks, auto& partial) MXMMA_BODY {
        AddStep(step++, strip, byte, blocks, partial);
      });
      for (int m = 0; m < kRows; ++m) strip.AddTo(sums, m, SumQuarters(total[m]));
    }
  }

  static void Multiply(const Product&, const void* panel, int m, const Matrix& b, int n, int k,
                       Sums sums) {
    // Several passes take a few columns at a time, so that those stay in cache.
    const int width = m <= 2 ? n : RoundUp(CeilDiv(kPassElements, k), kColumns);
    for (int j = 0; j < n; j += width) {
      for (int i = 0; i < m; i += 2) {
        (m - i > 1 ? MultiplyRows<2> : MultiplyRows<1>)(static_cast<const Tile*>(panel) + i,
                                                        b.At(j), Min(width, n - j), k,
                                                        {sums.At(i, j), sums.stride});
      }
    }
  }

  static constexpr Route kRoute = {1, kColumns, kChunk, sizeof(Tile), false, Pack, Multiply, true};
};

// Null if none serves.
template <int kStreams>
const Route* FindIntegerFewRows(const Product& product) {
  const Format &a = product.a, &b = product.b;
  // SumQuads adds up to eight products in a short lane, offset and all: the bound for 32 without.
  if (!DotFits(product, kStep) || a.block < kStep) return FindSplitRow<kStreams>(product);
  if (product.m > kMaxIntegerFewRows || product.k < kWidth || b.bits != 4) return nullptr;
  if (b.block == kStep && b.has_exponent_scale) return &IntegerFewRows<kStreams>::kRoute;
  if (b.zero == Zero::kPoint) return &IntegerFewRows<kStreams, true, Zero::kPoint>::kRoute;
  if (b.zero == Zero::kOffset) return &IntegerFewRows<kStreams, true, Zero::kOffset>::kRoute;
  // With these scales four streams are the quicker on Zen 5 too.
  return b.is_affine() ? &IntegerFewRows<4, true>::kRoute : nullptr;
}

}  // namespace
}  // namespace mxmma::cpu
