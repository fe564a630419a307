// The integer route for a few rows of `a` against 4-bit weights, which are never stored unpacked.
//
// A step takes one vector from each of four rows of weights. Each 128 bits of it are a block, so
// its dot products end in one vector, with a lane for each block and row, and are scaled together.
// A last step that would be short is moved back to overlap the one before, and `a` is zero there.

#pragma once

#include <type_traits>

#include "cpu/routes/counts.h"

namespace mxmma::cpu {
namespace {

// With one stream the four rows are neighbours. With four they lie a quarter of a strip apart.
// Weights have powers of two as their scales, unless kIsAffine.
template <int kStreams, bool kIsAffine = false, Zero kZero = Zero::kNone>
struct IntegerFewRows {
  static constexpr int kColumns = 4;
  static constexpr int kStepBlocks = kLanes / kColumns;
  static constexpr int kWidth = kStepBlocks * kStep;
  static constexpr int kChunk = 16384;
  // Scales are interleaved for this many blocks at a time, whose sum is then set aside.
  static constexpr int kSpan = 64;
  static constexpr int kPassElements = 1 << 18;

  struct Step {
    Ints even, odd;  // Counts that meet the low and the high nibbles.
    Ints excess;  // What the offset of the weights' counts adds; with zeros, the sum of each block.
    Floats scale;
  };
  static constexpr int kSteps = kChunk / kWidth;
  using Tile = Step[kSteps];

  static MXMMA_INLINE Dot BlockDots(const Step& a, Ints even, Ints odd) {
    return AddDot(StartDot(even, a.even), odd, a.odd);
  }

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
      step.even = Load<Ints>(even) & is_new;
      step.odd = Load<Ints>(odd) & is_new;
      const Dot excess = BlockDots(step, offset, offset);
      step.excess = SumQuads({excess, excess, excess, excess});
      if (kZero != Zero::kNone) step.excess = (Ints)ToFloats(step.excess);
      step.scale = Select(is_new, TimesUnits(scales, product), Floats{});
    }
  }

  using Columns = const uint8_t* [kColumns];

  // Puts the scales of each of `count` blocks side by side.
  static MXMMA_INLINE void Interleave(const Columns& scales, int64_t first, int64_t count,
                                      uint8_t (*out)[kColumns]) {
    for (int64_t i = 0; count < 16 && i < count; ++i) {
      for (int c = 0; c < kColumns; ++c) out[i][c] = scales[c][first + i];
    }
    for (int64_t i = 0; count >= 16 && i < count; i += 16) {
      const int64_t from = Min(i, count - 16);
      uint8_t (*__restrict together)[kColumns] = out + from;
      // Unrolled, it would not become vector instructions.
      _Pragma("GCC unroll 1") for (int j = 0; j < 16; ++j) {
        for (int c = 0; c < kColumns; ++c) together[j][c] = scales[c][first + from + j];
      }
    }
  }

  // The scales of each step of a span, which starts at block `first` and ends at block `end`.
  struct ExponentSpan {
    MXMMA_INLINE ExponentSpan(const Matrix& b, const Columns& scales, int64_t first, int64_t end,
                              int64_t blocks)
        : start(Min(first, end - kStepBlocks)) {
      Interleave(scales, start, end - start, together);
      for (const uint8_t* row : scales)
        Prefetch(row, first + (kStreams == 1 ? kColumns * blocks : 0) + 128);
    }

    MXMMA_INLINE BlockLanes At(int64_t /*step*/, int64_t block) const {
      return {ExponentScales(together[block - start], LaneIndex()), Floats{}};
    }

    int64_t start;
    alignas(64) uint8_t together[kSpan][kColumns];
  };

  struct AffineSpan {
    // Four steps are read at once, so ordered that transposing each 128 bits parts them.
    MXMMA_INLINE AffineSpan(const Matrix& b, const Columns& scales, int first, int end, int64_t) {
      const BlockReader reader(b, (kStreams == 1 ? kColumns * b.scale_row_bytes : 0) + 256);
      // The compiler then knows it.
      if (reader.zero() != kZero) __builtin_unreachable();
      const int last = end - kStepBlocks;
      for (BlockLanes* out = steps; first < end; first += kLanes, out += 4) {
        const Ints starts = Smaller((LaneIndex() & 3) * kStepBlocks + first, Splat<Ints>(last));
        Floats scale[kColumns], zero[kColumns];
        MXMMA_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const BlockLanes lanes =
              reader.Read(scales[c], Min(first, last), starts + (LaneIndex() >> 2));
          scale[c] = lanes.scale, zero[c] = lanes.zero;
        }
        TransposeQuads(scale), TransposeQuads(zero);
        MXMMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          out[i].scale = scale[i];
          if (kZero != Zero::kNone) out[i].zero = zero[i];
        }
      }
    }

    MXMMA_INLINE BlockLanes At(int64_t step, int64_t /*block*/) const { return steps[step]; }

    BlockLanes steps[kSpan / kStepBlocks];
  };

  template <int kRows>
  static MXMMA_INLINE void AddStep(const Step* a, Ints table, const Columns& data, int64_t byte,
                                   BlockLanes blocks, Floats (&sums)[kRows]) {
    Dot dots[kRows][kColumns];
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      // Flipping its top bit adds 8 to a signed nibble.
      const Words pairs =
          Load<Words>(data[c] + byte) ^ (kIsAffine && kZero == Zero::kNone ? 0x88888888 : 0);
      Ints even = (Ints)(pairs & 0x0f0f0f0f), odd = (Ints)(pairs >> 4 & 0x0f0f0f0f);
      if (!kIsAffine) even = LookUp(table, even), odd = LookUp(table, odd);
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) dots[m][c] = BlockDots(a[m * kSteps], even, odd);
    }
    MXMMA_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Step& step = a[m * kSteps];
      const Ints counts = SumQuads(dots[m]) - (kZero == Zero::kNone ? step.excess : Ints{});
      sums[m] =
          Fma(ScaleDots<kZero>(ToFloats(counts), blocks, (Floats)step.excess), step.scale, sums[m]);
    }
  }

  // Fetches as many bytes as one cache line of each column holds.
  static MXMMA_INLINE void Fetch(const Columns& data, int64_t byte, int64_t row_bytes) {
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      if (kStreams == 1) {
        PrefetchFar(data[0], kColumns * (row_bytes + byte) + 64 * c + kAhead / 2);
      } else {
        PrefetchFar(data[c], byte + kAhead / kStreams);
      }
    }
  }

  template <int kRows>
  static MXMMA_INLINE void MultiplyStrip(const Step* a, const Matrix& b, Ints table,
                                         const Columns& data, const Columns& scales, int64_t blocks,
                                         Floats (&total)[kRows]) {
    constexpr int kBlockBytes = kStep / 2, kLineBlocks = 64 / kBlockBytes;
    const int64_t row_bytes = b.row_bytes;
    for (int64_t first = 0; first < blocks; first += kSpan) {
      const int64_t end = Min(first + kSpan, blocks);
      const std::conditional_t<kIsAffine, AffineSpan, ExponentSpan> span(b, scales, first, end,
                                                                         blocks);
      Floats sums[kRows] = {};
      int64_t step = 0;
      auto add = [&](int64_t block) MXMMA_BODY {
        AddStep(a++, table, data, block * kBlockBytes, span.At(step++, block), sums);
      };
      int64_t block = first;
      for (; block + kLineBlocks <= end; block += kLineBlocks) {
        Fetch(data, block * kBlockBytes, row_bytes);
        MXMMA_UNROLL
        for (int i = 0; i < kLineBlocks; i += kStepBlocks) add(block + i);
      }
      if (block < end) Fetch(data, block * kBlockBytes, row_bytes);
      for (; block < end; block += kStepBlocks) add(Min(block, end - kStepBlocks));
      for (int m = 0; m < kRows; ++m) total[m] += sums[m];
    }
  }

  template <int kRows>
  static void MultiplyRows(const Tile* a, const Matrix b, int n, int k, Sums sums) {
    const Ints table = CountTable<4>(*b.format, CountOffset(*b.format)).parts[0];
    const int64_t strips = CeilDiv(n, kColumns), gap = kStreams == 1 ? 1 : strips;
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t first = kStreams == 1 ? strip * kColumns : strip;
      Columns data, scales;
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t column = Min<int64_t>(first + c * gap, n - 1);
        data[c] = b.data + column * b.row_bytes;
        scales[c] = b.scales + column * b.scale_row_bytes;
      }
      Floats total[kRows] = {};
      MultiplyStrip(a[0], b, table, data, scales, k / kStep, total);
      for (int m = 0; m < kRows; ++m) {
        const auto whole = SumQuarters(total[m]);
        MXMMA_UNROLL
        for (int c = 0; c < kColumns; ++c) *sums.At(m, first + c * gap) += whole[c];
      }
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
  if (product.m > kMaxIntegerFewRows || !DotFits(product, kStep)) return nullptr;
  if (product.k < IntegerFewRows<kStreams>::kWidth || a.block < kStep || b.bits != 4)
    return nullptr;
  if (b.block == kStep && b.has_exponent_scale) return &IntegerFewRows<kStreams>::kRoute;
  if (b.zero == Zero::kPoint) return &IntegerFewRows<kStreams, true, Zero::kPoint>::kRoute;
  if (b.zero == Zero::kOffset) return &IntegerFewRows<kStreams, true, Zero::kOffset>::kRoute;
  // With these scales four streams are the quicker on Zen 5 too.
  return b.is_affine() ? &IntegerFewRows<4, true>::kRoute : nullptr;
}

}  // namespace
}  // namespace mxmma::cpu
