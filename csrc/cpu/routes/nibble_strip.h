// How the integer routes for a few rows read 4-bit weights, which are never stored unpacked.
//
// A step takes one vector from each of four rows of weights. Each 128 bits of it are a block, so
// its dot products end in one vector, with a lane for each block and row, and are scaled together.
// A last step that would be short is moved back to overlap the one before, and `a` is zero there.

#pragma once

#include <type_traits>

#include "cpu/routes/counts.h"

namespace mxmma::cpu {
namespace {

constexpr int kColumns = 4;
constexpr int kStepBlocks = kLanes / kColumns;
constexpr int kWidth = kStepBlocks * kStep;

// A step's counts of one row, as they meet the low and the high nibbles of a vector.
struct Nibbles {
  Ints even, odd;
};

MXMMA_INLINE Dot BlockDots(const Nibbles& b, const Nibbles& a) {
  return AddDot(StartDot(b.even, a.even), b.odd, a.odd);
}

// With one stream the four rows are neighbours. With four they lie a quarter of the matrix apart.
// Weights have powers of two as their scales, unless kIsAffine.
template <int kStreams, bool kIsAffine = false, Zero kZero = Zero::kNone>
class NibbleStrip {
 public:
  MXMMA_INLINE NibbleStrip(const Matrix& b, int n, int64_t strip, Ints table)
      : b_(b),
        table_(table),
        first_(kStreams == 1 ? strip * kColumns : strip),
        gap_(kStreams == 1 ? 1 : CeilDiv(n, kColumns)) {
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const int64_t row = Min<int64_t>(Column(c), n - 1);
      data_[c] = b.data + row * b.row_bytes;
      scales_[c] = b.scales + row * b.scale_row_bytes;
    }
  }

  static MXMMA_INLINE Ints Table(const Format& b) {
    return CountTable<4>(b, CountOffset(b)).parts[0];
  }

  // The counts of one row, plus their offset, from the vector at `byte`.
  MXMMA_INLINE Nibbles Counts(int c, int64_t byte) const {
    // Flipping its top bit adds 8 to a signed nibble.
    const Words pairs =
        Load<Words>(data_[c] + byte) ^ (kIsAffine && kZero == Zero::kNone ? 0x88888888 : 0);
    const Ints even = (Ints)(pairs & 0x0f0f0f0f), odd = (Ints)(pairs >> 4 & 0x0f0f0f0f);
    return kIsAffine ? Nibbles{even, odd} : Nibbles{LookUp(table_, even), LookUp(table_, odd)};
  }

  // Calls `add(byte, scales, sums)` for each step in turn, and adds up what that leaves in `sums`.
  template <int kSums, typename Add>
  MXMMA_INLINE void Sum(int64_t blocks, Floats (&total)[kSums], Add add) const {
    constexpr int kBlockBytes = kStep / 2, kLineBlocks = 64 / kBlockBytes;
    const int64_t row_bytes = b_.row_bytes;
    for (int64_t first = 0; first < blocks; first += kSpan) {
      const int64_t end = Min(first + kSpan, blocks);
      const std::conditional_t<kIsAffine, AffineSpan, ExponentSpan> span(b_, scales_, first, end,
                                                                         blocks);
      Floats sums[kSums] = {};
      int64_t step = 0;
      auto take = [&](int64_t block)
                      MXMMA_BODY { add(block * kBlockBytes, span.At(step++, block), sums); };
      int64_t block = first;
      for (; block + kLineBlocks <= end; block += kLineBlocks) {
        Fetch(data_, block * kBlockBytes, row_bytes);
        MXMMA_UNROLL
        for (int i = 0; i < kLineBlocks; i += kStepBlocks) take(block + i);
      }
      if (block < end) Fetch(data_, block * kBlockBytes, row_bytes);
      for (; block < end; block += kStepBlocks) take(Min(block, end - kStepBlocks));
      for (int i = 0; i < kSums; ++i) total[i] += sums[i];
    }
  }

  MXMMA_INLINE void AddTo(Sums sums, int m, Vector<float, kColumns> whole) const {
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) *sums.At(m, Column(c)) += whole[c];
  }

 private:
  // Scales are interleaved for this many blocks at a time, whose sum is then set aside.
  static constexpr int kSpan = 64;
  using Columns = const uint8_t* [kColumns];

  MXMMA_INLINE int64_t Column(int c) const { return first_ + c * gap_; }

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

  const Matrix& b_;
  Ints table_;
  int64_t first_, gap_;
  Columns data_, scales_;
};

}  // namespace
}  // namespace mxmma::cpu
