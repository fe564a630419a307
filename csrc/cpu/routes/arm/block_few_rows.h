// The integer route on Arm for one or two rows of `a`. Weights are never stored unpacked.
//
// A vector holds no more than a block, so a step takes four blocks of each row of weights. Their
// dot products end with a lane for each scale, in the order that the scales are stored in. A last
// step that would be short is moved back to overlap the one before, and `a` is zero there.

#pragma once

#include <optional>
#include <utility>

#include "cpu/routes/counts.h"

namespace mxmma::cpu {
namespace {

// The weights have kBits, and kGroup of them share a scale: a power of two, or for kRun an E4M3.
// With kIsAffine they have wide scales instead, and kGroup is a step.
template <int kBits, int kGroup, bool kIsAffine = false, Zero kZero = Zero::kNone>
struct BlockFewRows {
  static constexpr int kWidth = kLanes * kStep;
  static constexpr int kBlockBytes = kStep * kBits / 8;
  static constexpr int kScaleVectors = kStep / kGroup;
  // No lane sums more than 128 terms in a row.
  static constexpr int kChunk = 8192;
  static constexpr int kStrip = 4;
  // A signed integer nibble keeps its sign at the top of a byte, where it counts 16 times.
  static constexpr bool kRaisesNibbles = kIsAffine && kBits == 4 && kZero == Zero::kNone;

  struct Step {
    Ints counts[kLanes][2];  // Of each block: its runs, or what meets the low and the high nibbles.
    Floats scales[kScaleVectors];
    Floats sums;  // Of each block's counts, if the weights have zeros.
  };
  static constexpr int kSteps = kChunk / kWidth;
  using Tile = Step[kSteps];

  static void Pack(const Product& product, const Matrix& a, int, int k, void* tile) {
    constexpr float kFactor = kGroup == kRun ? kE4m3Factor : kRaisesNibbles ? 1.0f / 16 : 1;
    Step* step = static_cast<Step*>(tile);
    for (int i = 0; i < k; i += kWidth, ++step) {
      const int count = Min(kWidth, k - i), overlap = kWidth - count;
      uint8_t counts[kLanes][2][kRun] = {};
      float scales[kWidth / kGroup] = {};
      DecodeCounts(a.At(0, i), 1, count, 0, counts[overlap / kStep][0], 0);
      for (int j = 0; j < count; j += kGroup) scales[(overlap + j) / kGroup] = a.Scale(i + j);
      ForEachSum<kLanes, 2>([&](int block, int v) {
        const Ints runs[] = {Load<Ints>(counts[block][0]), Load<Ints>(counts[block][1])};
        step->counts[block][v] = kBits == 4 ? Unzip<1>(v, runs[0], runs[1]) : runs[v];
      });
      for (int v = 0; v < kScaleVectors; ++v)
        step->scales[v] = TimesUnits(Load<Floats>(scales + v * kLanes), product, kFactor);
      if constexpr (kZero != Zero::kNone) {
        Dots dots;
        ForEachSum<kLanes, 2>([&](int block, int v) {
          dots.blocks[block] =
              AddDot(dots.blocks[block], Splat<Ints>(0x01010101), step->counts[block][v]);
        });
        step->sums = dots.Take(0);
      }
    }
  }

  // Dot products for one row of `a`. They are never cleared, which would take an instruction each:
  // they wrap, and a step's sums are what it has added.
  struct Dots {
    MXMMA_INLINE Floats Take(int v) {
      const Ints halves[] = {SumPairs(blocks[0], blocks[1]), SumPairs(blocks[2], blocks[3])};
      const Words sums = (Words)(kGroup == kRun ? halves[v] : SumPairs(halves[0], halves[1]));
      return ToFloats((Ints)(sums - std::exchange(taken[v], sums)));
    }

    Ints blocks[kLanes] = {};
    Words taken[kScaleVectors] = {};
  };

  // Adds one step of one row of weights, and moves on to the next.
  template <int kRows>
  static MXMMA_INLINE void AddStep(const Step* a, const CountTable<kBits>& look_up,
                                   const uint8_t*& data, const uint8_t*& scales, BlockLanes affine,
                                   Dots (&dots)[kRows], Floats (&sums)[kRows]) {
    auto add = [&](int i, Ints weights) __attribute__((always_inline)) {
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) {
        Ints& dot = dots[m].blocks[i / 2];
        dot = AddDot(dot, weights, a[m * kSteps].counts[i / 2][i % 2]);
      }
    };
    if constexpr (kBits == 4) {
      TakeVectors<4>(data, [&](int i, Counts pairs) __attribute__((always_inline)) {
        auto count = [&](Counts codes) { return kIsAffine ? (Ints)codes : look_up((Ints)codes); };
        add(2 * i, count(kRaisesNibbles ? pairs << 4 : pairs & 15));
        add(2 * i + 1, count(kRaisesNibbles ? pairs & 0xf0 : pairs >> 4));
      });
    } else if constexpr (kBits == 8) {
      TakeVectors<8>(
          data, [&](int i, Counts counts) __attribute__((always_inline)) { add(i, (Ints)counts); });
    } else {
      MXMMA_UNROLL
      for (int i = 0; i < 2 * kLanes; ++i, data += kBlockBytes / 2)
        add(i, look_up(ByteCodes<kBits>(data, kRun)));
    }
    for (int i = 0; i < kLanes * kBlockBytes; i += 64) PrefetchFar(data, kAhead / kStrip + i);
    MXMMA_UNROLL
    for (int v = 0; v < kScaleVectors; ++v) {
      BlockLanes blocks = affine;
      if (!kIsAffine)
        blocks.scale = kGroup == kRun ? E4m3Scales(scales, v) : ExponentScales(scales, LaneIndex());
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) {
        // The product of the two scales alone could underflow.
        const Step& step = a[m * kSteps];
        sums[m] =
            Fma(ScaleDots<kZero>(dots[m].Take(v), blocks, step.sums), step.scales[v], sums[m]);
      }
    }
    if (!kIsAffine) Advance(scales, kWidth / kGroup);
  }

  // The rows that are read side by side lie far apart, so that each is part of a long stream.
  template <int kRows>
  static void MultiplyRows(const Tile* a, const Matrix b, int n, int64_t k, Sums sums) {
    constexpr int kColumns = kStrip / kRows;
    const CountTable<kBits> look_up(*b.format, 0);
    std::optional<BlockReader> reader;
    if (kIsAffine) reader.emplace(b, 256);
    const int gap = CeilDiv(n, kColumns);
    for (int first = 0; first < gap; ++first) {
      const uint8_t *data[kColumns], *scales[kColumns];
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t column = Min(first + c * gap, n - 1);
        data[c] = b.data + column * b.row_bytes;
        scales[c] = b.scales + column * b.scale_row_bytes;
      }
      Floats total[kColumns][kRows] = {};
      Dots dots[kRows];
      const Step* step = a[0];
      auto add_step = [&](int64_t overlap) __attribute__((always_inline)) {
        const int block = (step - a[0]) * kLanes - overlap;
        MXMMA_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          data[c] -= overlap * kBlockBytes;
          BlockLanes affine = {};
          if (kIsAffine) affine = reader->Read(scales[c], block, LaneIndex() + block);
          if (!kIsAffine) scales[c] -= overlap * kScaleVectors;
          AddStep(step, look_up, data[c], scales[c], affine, dots, total[c]);
        }
      };
      for (; step != a[0] + k / kWidth; ++step) add_step(0);
      if (k % kWidth) add_step(kLanes - k % kWidth / kStep);
      ForEachSum<kColumns, kRows>(
          [&](int c, int m) { *sums.At(m, first + c * gap) += SumLanes(total[c][m]); });
    }
  }

  static void Multiply(const Product&, const void* panel, int m, const Matrix& b, int n, int k,
                       Sums sums) {
    (m == 1 ? MultiplyRows<1> : MultiplyRows<2>)(static_cast<const Tile*>(panel), b, n, k, sums);
  }

  static constexpr Route kRoute = {1, kStrip, kChunk, sizeof(Tile), false, Pack, Multiply, true};
};

// A call's attributes may give any scales.
bool HasE4m3Scales(const Format& x) {
  Ints differs = {};
  for (int i = 0; i < 128; i += kLanes) {
    const uint8_t bytes[2 * kLanes] = {uint8_t(i), uint8_t(i + 1), uint8_t(i + 2), uint8_t(i + 3)};
    const Floats values = E4m3Scales(bytes, 0) * kE4m3Factor;
    differs |= (values == values) & (values != Load<Floats>(x.scales + i));
  }
  return !Any(differs);
}

// Null if none serves.
const Route* FindBlockFewRows(const Product& product) {
  const Format &a = product.a, &b = product.b;
  if (product.m > 2 || product.k < kLanes * kStep || !DotFits(product, kStep)) return nullptr;
  if (b.block == kRun && b.bits == 4 && HasE4m3Scales(b)) return &BlockFewRows<4, kRun>::kRoute;
  if (a.block < kStep) return nullptr;
  if (b.zero == Zero::kPoint) return &BlockFewRows<4, kStep, true, Zero::kPoint>::kRoute;
  if (b.zero == Zero::kOffset) return &BlockFewRows<4, kStep, true, Zero::kOffset>::kRoute;
  if (b.is_affine())
    return b.bits == 4 ? &BlockFewRows<4, kStep, true>::kRoute
                       : &BlockFewRows<8, kStep, true>::kRoute;
  if (b.block != kStep || !b.has_exponent_scale) return nullptr;
  return b.bits == 4   ? &BlockFewRows<4, kStep>::kRoute
         : b.bits == 6 ? &BlockFewRows<6, kStep>::kRoute
                       : &BlockFewRows<8, kStep>::kRoute;
}

}  // namespace
}  // namespace mxmma::cpu
