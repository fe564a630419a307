// The route for counts on x86.
//
// The instructions want one side unsigned, so the counts of `b` are offset. Each dot product starts
// from minus what that offset will add. The layout is that of the float route.

#pragma once

#include "cpu/routes/counts.h"

namespace mxmma::cpu {
namespace {

// A way to hold scales, and to add `x` times two of them to a sum.
struct AnyScales {
  static MXMMA_INLINE Floats OfA(Floats scales) { return scales; }
  static MXMMA_INLINE Floats OfB(Floats scales) { return scales; }
  static MXMMA_INLINE Floats AddScaled(Floats sum, Floats x, Floats a, float b) {
    return Fma(x * b, a, sum);  // The product of the two scales alone could underflow.
  }
};

// kGroup elements are summed as integers.
template <int kGroup, typename Scales = AnyScales>
struct IntegerRoute {
  // The sum of 512 products of a signed byte and any byte is exact in a float.
  static constexpr int kChunk = 512;
  static constexpr int kGroups = kChunk / kGroup;

  struct Group {
    Dot start;
    Ints quads[kGroup / 4];
    Floats scale;
  };
  struct Tile {
    Group groups[kGroups];
    Floats sums[kGroups];  // Of each group's values, which meet the rests of `b` if it has any.
  };

  template <int kRows>
  struct Rows : GroupScales<kGroup, kRows> {
    Rows(const Matrix& x, int rows, int k, int offset) : GroupScales<kGroup, kRows>(x, rows, k) {
      DecodeCounts(x, rows, k, offset, counts[0], kChunk,
                   x.format->has_zero() ? this->points : nullptr);
      for (int row = rows; row < kRows; ++row) std::memset(counts[row], offset, k);
    }

    alignas(64) uint8_t counts[kRows][kChunk];
  };

  static void Pack(const Product& product, const Matrix& a, int m, int k, void* tile) {
    const Rows<kLanes> rows(a, m, k, 0);
    Floats quads[kChunk / 4];
    for (int i = 0; i < k / 4; i += kLanes)
      Transpose(&rows.counts[0][4 * i], kChunk / 4, quads + i);
    Floats scales[kGroups];
    for (int g = 0; g < k / kGroup; g += kLanes) Transpose(&rows.scales[0][g], kGroups, scales + g);
    for (int g = 0; g < k / kGroup; ++g) {
      Group& group = static_cast<Tile*>(tile)->groups[g];
      Dot excess = {};
      MXMMA_UNROLL
      for (int q = 0; q < kGroup / 4; ++q) {
        group.quads[q] = (Ints)quads[g * kGroup / 4 + q];
        excess = AddDot(excess, OffsetBytes(product.b), group.quads[q]);
      }
      group.start = -excess;
      const Floats scale = TimesUnits(scales[g], product);
      group.scale = Scales::OfA(scale);
      if (!product.b.has_zero()) continue;
      const Floats count = ToFloats(FinishDot(excess)) * (1.0f / CountOffset(product.b));
      static_cast<Tile*>(tile)->sums[g] = count * scale;
    }
  }

  template <int kTiles>
  static void MultiplyTiles(const Tile* tiles, const Rows<kIntegerStrip>& strip, int groups,
                            Sums sums, bool integers) {
    PrefetchSums<kIntegerStrip, kTiles>(sums);
    Floats total[kIntegerStrip][kTiles] = {};
    for (int64_t g = 0; g < groups; ++g) {
      Dot dots[kIntegerStrip][kTiles];
      MXMMA_UNROLL
      for (int q = 0; q < kGroup / 4; ++q) {
        ForEachSum<kIntegerStrip, kTiles>([&](int n, int t) {
          const Ints b = SplatWord(&strip.counts[n][g * kGroup + 4 * q]);
          dots[n][t] =
              AddDot(q ? dots[n][t] : tiles[t].groups[g].start, b, tiles[t].groups[g].quads[q]);
        });
      }
      ForEachSum<kIntegerStrip, kTiles>([&](int n, int t) {
        total[n][t] = Scales::AddScaled(total[n][t], ToFloats(FinishDot(dots[n][t])),
                                        tiles[t].groups[g].scale, strip.scales[n][g]);
      });
    }
    for (int64_t g = 0; strip.has_rests && g < groups; ++g) {
      ForEachSum<kIntegerStrip, kTiles>([&](int n, int t) {
        total[n][t] = Fma(tiles[t].sums[g], Splat<Floats>(strip.rests[n][g]), total[n][t]);
      });
    }
    AddToSums(sums, total, integers);
  }

  static void Multiply(const Product& product, const void* panel, int m, const Matrix& b, int n,
                       int k, Sums sums) {
    Rows<kIntegerStrip> strip(b, n, k, CountOffset(product.b));
    for (auto& row : strip.scales) {
      for (int g = 0; g < k / kGroup; g += kLanes)
        Store(row + g, Scales::OfB(Load<Floats>(row + g)));
    }
    for (int i = 0; i < m; i += 2 * kLanes) {
      (m - i > kLanes ? MultiplyTiles<2>
                      : MultiplyTiles<1>)(static_cast<const Tile*>(panel) + i / kLanes, strip,
                                          k / kGroup, {sums.At(i, 0), sums.stride},
                                          product.out.is_integer());
    }
  }

  static Route For(const Product&) {
    return {kLanes, kIntegerStrip, kChunk, sizeof(Tile), false, Pack, Multiply};
  }
};

}  // namespace
}  // namespace mxmma::cpu
