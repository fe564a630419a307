// The route for elements that are small whole multiples of one unit, such as FP4, E2M3 and INT8.
// Each block goes through byte dot products, exactly, and is scaled once.
//
// The instructions want one side unsigned, so the counts of `b` are offset. Each dot product starts
// from minus what that offset will add. The layout is that of the float route.

#pragma once

#include "cpu/isa/x86.h"

namespace mxmma::cpu {
namespace {

using Counts = Vector<uint8_t, sizeof(Ints)>;

// Turns codes, a byte each, into their counts plus an offset.
template <int kBits>
struct CountTable {
  CountTable(const Format& format, uint8_t offset) : offset(Splat<Counts>(offset)) {
    for (int i = 0; i < 4; ++i)
      parts[i] = (Ints)((Counts)RepeatTable(format.counts + 16 * i) + offset);
  }

  MXMMA_INLINE Ints operator()(Ints codes) const {
    if (kBits == 8) return (Ints)((Counts)codes + offset);
    if (kBits == 4) return LookUp(parts[0], codes);
    auto has_bit = [codes](int bit) {
      return (Vector<int8_t, sizeof codes>)((Words)codes << (7 - bit)) < 0;
    };
    auto part = [&](int i) { return (Counts)LookUp(parts[i], codes); };
    return (Ints)(has_bit(5) ? (has_bit(4) ? part(3) : part(2)) : (has_bit(4) ? part(1) : part(0)));
  }

  Counts offset;
  Ints parts[4];
};

// The counts of `rows` x `k` elements plus an offset, in whole vectors. The rows that follow are
// prefetched.
void DecodeCounts(const Matrix x, int rows, int k, int offset, uint8_t* out, int stride) {
  auto decode_rows = [&](auto bits) {
    constexpr int kWidth = sizeof(Counts), kLine = bits.value == 4 ? 128 : 64;
    const CountTable<bits.value> look_up(*x.format, offset);
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t* data = x.data + row * x.row_bytes;
      auto decode = [&](int64_t i, int count) {
        Store(out + i, look_up(ByteCodes<bits.value>(data + (i * bits.value >> 3), count)));
      };
      Prefetch(x.scales, (row + rows) * x.scale_row_bytes);
      int64_t i = 0;
      for (; i + kLine <= k; i += kLine) {
        Prefetch(data, rows * x.row_bytes + (i * bits.value >> 3));
        MXMMA_UNROLL
        for (int j = 0; j < kLine; j += kWidth) decode(i + j, kWidth);
      }
      Prefetch(data, rows * x.row_bytes + (i * bits.value >> 3));
      for (; i < k; i += kWidth) decode(i, Min<int>(kWidth, k - i));
    }
  };
  if (x.format->bits == 8) return decode_rows(Constant<8>());
  x.format->bits == 6 ? decode_rows(Constant<6>()) : decode_rows(Constant<4>());
}

// The values of kLanes scale bytes, in the given order. Byte 0 becomes the denormal 2^-127, and
// byte 255 infinity, which leaves the sum suspect.
MXMMA_INLINE Floats ExponentScales(const uint8_t* bytes, Ints order) {
  const Words in_top_byte = (Words)LookUp(RepeatBytes(bytes), order << 24 | 0x808080);
  return (Floats)Larger((Ints)(in_top_byte >> 1), Splat<Ints>(1 << 22));
}

MXMMA_INLINE Ints OffsetBytes(const Format& b) {
  return (Ints)Splat<Words>(0x01010101u * -b.min_count);
}

// Whether `elements` products can be summed in one lane before FinishDot.
bool DotFits(const Product& product, int elements) {
  const Format &a = product.a, &b = product.b;
  if (!a.has_counts() || !b.has_counts() || a.max_count > 127 || product.sparse) return false;
  if (!kDotsAreShort) return true;
  auto magnitude = [](const Format& x) { return -Min(x.min_count, -x.max_count); };
  // A pair of products saturates, but their running sum wraps, so there the offset does no harm.
  return 2 * magnitude(a) * (b.max_count - b.min_count) <= INT16_MAX &&
         elements / 2 * magnitude(a) * magnitude(b) <= INT16_MAX;
}

// A way to hold scales, and to add `x` times two of them to a sum.
struct AnyScales {
  static MXMMA_INLINE Floats Prepare(Floats scales) { return scales; }
  static MXMMA_INLINE Floats AddScaled(Floats sum, Floats x, Floats a, float b) {
    return Fma(x * b, a, sum);  // The product of the two scales alone could underflow.
  }
};

// kGroup elements are summed as integers.
template <int kGroup, typename Scales>
struct IntegerRoute {
  // The sum of 512 products of a signed byte and any byte is exact in a float.
  static constexpr int kChunk = 512;
  static constexpr int kGroups = kChunk / kGroup;

  struct Group {
    Dot start;
    Ints quads[kGroup / 4];
    Floats scale;
  };
  using Tile = Group[kGroups];

  template <int kRows>
  struct Rows {
    Rows(const Matrix& x, int rows, int k, int offset) {
      DecodeCounts(x, rows, k, offset, counts[0], kChunk);
      const Format& format = *x.format;
      for (int row = 0; row < rows; ++row) {
        const uint8_t* bytes = x.scales + row * x.scale_row_bytes;
        if (format.block == kGroup && format.has_exponent_scale && k == kChunk) {
          for (int g = 0; g < kGroups; g += kLanes)
            Store(&scales[row][g], ExponentScales(bytes + g, LaneIndex()));
        } else if (format.block == kGroup) {
          for (int g = 0; g < k / kGroup; ++g) scales[row][g] = format.scales[bytes[g]];
        } else {
          for (int g = 0; g < k / kGroup; ++g)
            scales[row][g] = format.scales[format.block ? bytes[g / 2] : 0];
        }
      }
      for (int row = rows; row < kRows; ++row) {
        std::memset(counts[row], offset, k);
        std::memset(scales[row], 0, sizeof scales[row]);
      }
    }

    alignas(64) uint8_t counts[kRows][kChunk];
    alignas(64) float scales[kRows][kGroups];
  };

  static void Pack(const Product& product, const Matrix& a, int m, int k, void* tile) {
    const Rows<kLanes> rows(a, m, k, 0);
    Floats quads[kChunk / 4];
    for (int i = 0; i < k / 4; i += kLanes)
      Transpose(&rows.counts[0][4 * i], kChunk / 4, quads + i);
    Floats scales[kGroups];
    for (int g = 0; g < k / kGroup; g += kLanes) Transpose(&rows.scales[0][g], kGroups, scales + g);
    for (int g = 0; g < k / kGroup; ++g) {
      Group& group = static_cast<Group*>(tile)[g];
      Dot excess = {};
      MXMMA_UNROLL
      for (int q = 0; q < kGroup / 4; ++q) {
        group.quads[q] = (Ints)quads[g * kGroup / 4 + q];
        excess = AddDot(excess, OffsetBytes(product.b), group.quads[q]);
      }
      group.start = -excess;
      group.scale = Scales::Prepare(scales[g] * (product.a.unit() * product.b.unit()));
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
          dots[n][t] = AddDot(q ? dots[n][t] : tiles[t][g].start, b, tiles[t][g].quads[q]);
        });
      }
      ForEachSum<kIntegerStrip, kTiles>([&](int n, int t) {
        total[n][t] = Scales::AddScaled(total[n][t], ToFloats(FinishDot(dots[n][t])),
                                        tiles[t][g].scale, strip.scales[n][g]);
      });
    }
    AddToSums(sums, total, integers);
  }

  static void Multiply(const Product& product, const void* panel, int m, const Matrix& b, int n,
                       int k, Sums sums) {
    Rows<kIntegerStrip> strip(b, n, k, -product.b.min_count);
    for (auto& row : strip.scales) {
      for (int g = 0; g < k / kGroup; g += kLanes)
        Store(row + g, Scales::Prepare(Load<Floats>(row + g)));
    }
    for (int i = 0; i < m; i += 2 * kLanes) {
      (m - i > kLanes ? MultiplyTiles<2>
                      : MultiplyTiles<1>)(static_cast<const Tile*>(panel) + i / kLanes, strip,
                                          k / kGroup, {sums.At(i, 0), sums.stride},
                                          product.out.is_integer());
    }
  }

  static bool Suits(const Product& product) {
    return DotFits(product, kGroup) && product.a.block % kGroup == 0 &&
           product.b.block % kGroup == 0;
  }

  static constexpr Route kRoute = {kLanes, kIntegerStrip, kChunk,  sizeof(Tile),
                                   false,  Pack,          Multiply};
};

}  // namespace
}  // namespace mxmma::cpu
