// The route for counts on Arm. A block of one tile of `a` stays in registers while the strip of `b`
// passes, two rows at a time.
//
// Each step lists its elements in the order that nibbles are quickest to unpack in: of each run,
// the eight even ones and then the eight odd ones. A vector of `b` holds such eight of both rows.

#pragma once

#include <optional>

#include "cpu/routes/arm/floats.h"
#include "cpu/routes/counts.h"

namespace mxmma::cpu {
namespace {

// Two ways to multiply eight elements of four rows of `a` and two of `b`, into two vectors. The
// scales of `b` come as those of rows 0, 0, 1 and 1.

struct BytesByLane : RowOrder {
  static MXMMA_INLINE void AddProducts(Ints (&dots)[2], const Ints* a, Ints b) {
    dots[0] = AddBytesByLane<0>(dots[0], a[0], b);
    dots[1] = AddBytesByLane<2>(dots[1], a[0], b);
    dots[0] = AddBytesByLane<1>(dots[0], a[1], b);
    dots[1] = AddBytesByLane<3>(dots[1], a[1], b);
  }
  static MXMMA_INLINE Floats ScalesOfA(int /*vector*/, Floats scales) { return scales; }
  static MXMMA_INLINE float ScalesOfB(int vector, Floats scales) { return scales[2 * vector]; }
};

struct ByteMatrices : MatrixOrder {
  static MXMMA_INLINE void AddProducts(Ints (&dots)[2], const Ints* a, Ints b) {
    dots[0] = AddByteMatrices(dots[0], a[0], b);
    dots[1] = AddByteMatrices(dots[1], a[1], b);
  }
  static MXMMA_INLINE Floats ScalesOfA(int vector, Floats scales) {
    return Zip<8>(vector, scales, scales);
  }
  static MXMMA_INLINE Floats ScalesOfB(int /*vector*/, Floats scales) { return scales; }
};

// kGroup elements are summed as integers.
template <int kGroup, typename Products>
struct PairedIntegerRoute {
  // The sum of 512 products of signed bytes is exact in a float.
  static constexpr int kChunk = 512;
  static constexpr int kGroups = kChunk / kGroup;
  static constexpr int kEights = kGroup / 8;

  struct Group {
    Ints words[kGroup / 4];
    Floats scale;
    Floats sum;  // Of each row's values, if `b` has zeros.
  };
  using Tile = Group[kGroups];

  struct PairedGroup {
    Ints counts[kEights];
    Floats scales;
  };
  template <int kRows>
  using Rows = PairedGroup[kGroups][kRows / 2];

  // An odd last row is its own partner.
  template <int kBits, int kRows, bool kHasPoints = false>
  static void DecodeCounts(const Matrix x, int rows, int k, const uint8_t (*points)[kStep],
                           Rows<kRows>& out) {
    constexpr int kStepBytes = kStep * kBits / 8, kLineSteps = 64 / kStepBytes;
    const CountTable<kBits> look_up(*x.format, 0);
    for (int row = 0; row < rows; row += 2) {
      const uint8_t* first = x.data + row * x.row_bytes;
      const uint8_t* second = x.data + Min(row + 1, rows - 1) * x.row_bytes;
      auto* groups = out;
      int step = 0;
      auto decode_step = [&] {
        Ints codes[4];
        Counts point = {};
        if constexpr (kHasPoints) {
          point = Zip<8>(0, Splat<Counts>(points[row][step]),
                         Splat<Counts>(points[Min(row + 1, rows - 1)][step]));
          ++step;
        }
        MXMMA_UNROLL
        for (int v = 0; v < 4; ++v) {
          if constexpr (kBits == 4) {
            const Counts pairs = Zip<8>(v / 2, Load<Counts>(first), Load<Counts>(second));
            codes[v] = (Ints)(v % 2 ? pairs >> 4 : pairs & 15);
          } else {
            const int run = v / 2 * kStepBytes / 2;
            codes[v] = Unzip<1>(v % 2, ByteCodes<kBits>(first + run, kRun),
                                ByteCodes<kBits>(second + run, kRun));
          }
        }
        ForEachSum<kStep / kGroup, kEights>([&](int g, int i) {
          const Ints own = codes[g * kEights + i];
          groups[g][row / 2].counts[i] = kHasPoints ? (Ints)((Counts)own - point) : look_up(own);
        });
        first += kStepBytes, second += kStepBytes, groups += kStep / kGroup;
      };
      int steps = k / kStep;
      for (; steps >= kLineSteps; steps -= kLineSteps) {
        Prefetch(first, rows * x.row_bytes), Prefetch(second, rows * x.row_bytes);
        MXMMA_UNROLL
        for (int i = 0; i < kLineSteps; ++i) decode_step();
      }
      for (; steps > 0; --steps) decode_step();
    }
  }

  // `four(n, first)` gives the scales of row `n` of a pair, from group `first` on.
  template <int kRows, typename Source>
  static MXMMA_INLINE void PairScales(Rows<kRows>& out, int pair, int groups, Source four) {
    for (int first = 0; first < groups; first += kLanes) {
      const Floats upper = four(0, first), lower = four(1, first);
      MXMMA_UNROLL
      for (int g = 0; g < kLanes; ++g) {
        const Floats two = Zip<4>(g / 2, upper, lower);
        out[first + g][pair].scales = Zip<4>(g % 2, two, two);
      }
    }
  }

  // Rows beyond the last have scales of zero. Scales that are not the usual ones are also `found`.
  template <int kRows>
  static void Decode(const Matrix x, int rows, int k, Rows<kRows>& out,
                     std::optional<GroupScales<kGroup, kRows>>& found) {
    if (rows < kRows) std::memset(out, 0, k / kGroup * sizeof out[0]);
    const Format& format = *x.format;
    const bool is_usual = format.has_exponent_scale && format.block == kGroup && k == kChunk;
    if (!is_usual || rows % 2) found.emplace(x, rows, k);
    (format.has_zero()  ? DecodeCounts<4, kRows, true>
     : format.bits == 8 ? DecodeCounts<8, kRows>
     : format.bits == 6 ? DecodeCounts<6, kRows>
                        : DecodeCounts<4, kRows>)(x, rows, k, found ? found->points : nullptr, out);
    for (int row = 0; row < rows; row += 2) {
      auto bytes = [&](int n) { return x.scales + (row + n) * x.scale_row_bytes; };
      Prefetch(bytes(0), rows * x.scale_row_bytes), Prefetch(bytes(1), rows * x.scale_row_bytes);
      if (found) {
        PairScales<kRows>(out, row / 2, k / kGroup, [&](int n, int first) {
          return Load<Floats>(&found->scales[row + n][first]);
        });
      } else {
        PairScales<kRows>(out, row / 2, kGroups, [&](int n, int first) {
          return ExponentScales(bytes(n) + first, LaneIndex());
        });
      }
    }
  }

  static void Pack(const Product& product, const Matrix& a, int m, int k, void* tile) {
    Rows<kLanes> rows;
    std::optional<GroupScales<kGroup, kLanes>> found;
    Decode<kLanes>(a, m, k, rows, found);
    for (int g = 0; g < k / kGroup; ++g) {
      Group& group = static_cast<Group*>(tile)[g];
      ForEachSum<kEights, 2>([&](int i, int word) {
        group.words[2 * i + word] = Unzip<4>(word, rows[g][0].counts[i], rows[g][1].counts[i]);
      });
      group.scale = TimesUnits(Unzip<4>(0, rows[g][0].scales, rows[g][1].scales), product);
      if (product.b.has_zero()) {
        Ints counts = {};
        for (const Ints word : group.words) counts = AddDot(counts, word, Splat<Ints>(0x01010101));
        group.sum = ToFloats(counts) * group.scale;
      }
      Products::ArrangeTile(group.words, kGroup / 4);
    }
  }

  using Strip = Rows<kIntegerStrip>;

  static void MultiplyTile(const Tile& tile, const Strip& strip, const float (*rests)[kGroups],
                           int groups, Sums sums, bool integers) {
    PrefetchSums<kIntegerStrip, 1>(sums);
    Floats total[kIntegerStrip][1] = {};
    for (int64_t g = 0; g < groups; ++g) {
      Ints a[kGroup / 4];
      MXMMA_UNROLL
      for (int i = 0; i < kGroup / 4; ++i) a[i] = tile[g].words[i];
      const Floats a_scales[] = {Products::ScalesOfA(0, tile[g].scale),
                                 Products::ScalesOfA(1, tile[g].scale)};
      MXMMA_UNROLL
      for (int n = 0; n < kIntegerStrip; n += 2) {
        const PairedGroup pair = strip[g][n / 2];
        Ints dots[] = {FreshZero(), FreshZero()};
        MXMMA_UNROLL
        for (int i = 0; i < kEights; ++i) Products::AddProducts(dots, a + 2 * i, pair.counts[i]);
        MXMMA_UNROLL
        for (int v = 0; v < 2; ++v) {
          // The product of the two scales alone could underflow.
          const Floats scaled = ToFloats(dots[v]) * Products::ScalesOfB(v, pair.scales);
          total[n + v][0] = Fma(scaled, a_scales[v], total[n + v][0]);
        }
      }
    }
    for (int64_t g = 0; rests && g < groups; ++g) {
      ForEachSum<kIntegerStrip / 2, 2>([&](int pair, int v) {
        const Floats two =
            Zip<8>(0, Splat<Floats>(rests[2 * pair][g]), Splat<Floats>(rests[2 * pair + 1][g]));
        Floats& sum = total[2 * pair + v][0];
        sum = Fma(Products::ScalesOfA(v, tile[g].sum), Splat<Floats>(Products::ScalesOfB(v, two)),
                  sum);
      });
    }
    Products::ArrangeSums(total);
    AddToSums(sums, total, integers);
  }

  static void Multiply(const Product& product, const void* panel, int m, const Matrix& b, int n,
                       int k, Sums sums) {
    Strip strip;
    std::optional<GroupScales<kGroup, kIntegerStrip>> found;
    Decode<kIntegerStrip>(b, n, k, strip, found);
    const auto* rests = found && found->has_rests ? found->rests : nullptr;
    for (int i = 0; i < m; i += kLanes) {
      MultiplyTile(static_cast<const Tile*>(panel)[i / kLanes], strip, rests, k / kGroup,
                   {sums.At(i, 0), sums.stride}, product.out.is_integer());
    }
  }

  static Route For(const Product&) {
    return {kLanes, kIntegerStrip, kChunk, sizeof(Tile), false, Pack, Multiply};
  }
};

}  // namespace
}  // namespace mxmma::cpu
