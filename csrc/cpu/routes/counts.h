// Elements that are small whole multiples of one unit, such as FP4, E2M3 and INT8, as those counts.
// Each block of them goes through byte dot products, exactly, and is scaled once.

#pragma once

#include "cpu/routes/affine.h"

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
    return kBits == 4 ? LookUp(parts[0], codes) : LookUp(parts, codes);
  }

  Counts offset;
  Ints parts[4];
};

// The counts of `rows` x `k` elements plus an offset, in whole vectors. The rows that follow are
// prefetched. Nibbles may have `points` to take from them: a byte for each step.
void DecodeCounts(const Matrix x, int rows, int k, int offset, uint8_t* out, int stride,
                  const uint8_t (*points)[kStep] = nullptr) {
  auto decode_rows = [&](auto bits, auto has_points) {
    constexpr int kWidth = sizeof(Counts), kLine = bits.value == 4 ? 128 : 64;
    const CountTable<bits.value> look_up(*x.format, offset);
    const Ints step_of_byte = LaneIndex() / (kStep / 4) * 0x01010101;
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t* data = x.data + row * x.row_bytes;
      auto decode = [&](int64_t i, int count) {
        Counts counts = (Counts)look_up(ByteCodes<bits.value>(data + (i * bits.value >> 3), count));
        if (has_points.value)
          counts -= (Counts)LookUp(RepeatBytes(points[row] + (i >> 5)), step_of_byte);
        Store(out + i, counts);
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
  constexpr Constant<false> kNone;
  if (points) return decode_rows(Constant<4>(), Constant<true>());
  if (x.format->bits == 8) return decode_rows(Constant<8>(), kNone);
  x.format->bits == 6 ? decode_rows(Constant<6>(), kNone) : decode_rows(Constant<4>(), kNone);
}

// The values of kLanes scale bytes, in the given order. Byte 0 becomes the denormal 2^-127, and
// byte 255 infinity, which leaves the sum suspect.
MXMMA_INLINE Floats ExponentScales(const uint8_t* bytes, Ints order) {
  const Words in_top_byte = (Words)LookUp(RepeatBytes(bytes), order << 24 | 0x808080);
  return (Floats)Larger((Ints)(in_top_byte >> 1), Splat<Ints>(1 << 22));
}

// The scale of each kGroup of a row's `k` elements, given its scale bytes.
template <int kGroup, int kGroups>
MXMMA_INLINE void DecodeScales(const Format& format, const uint8_t* bytes, int k,
                               float (&out)[kGroups]) {
  if (format.block == kGroup && format.has_exponent_scale && k == kGroups * kGroup) {
    for (int g = 0; g < kGroups; g += kLanes)
      Store(out + g, ExponentScales(bytes + g, LaneIndex()));
  } else if (format.block == kGroup) {
    for (int g = 0; g < k / kGroup; ++g) out[g] = format.scales[bytes[g]];
  } else {
    for (int g = 0; g < k / kGroup; ++g) out[g] = format.scales[format.block ? bytes[g / 2] : 0];
  }
}

// The scales of kRows rows of up to 512 elements, for each kGroup of those. Where there are zeros,
// a group is a step and is centred.
template <int kGroup, int kRows>
struct GroupScales {
  static constexpr int kGroups = 512 / kGroup;

  MXMMA_INLINE GroupScales(const Matrix& x, int rows, int k) {
    for (int row = rows; row < kRows; ++row) {
      std::memset(scales[row], 0, sizeof scales[row]);
      std::memset(rests[row], 0, sizeof rests[row]);
    }
    if (x.format->is_affine()) {
      ReadAffine(x, rows, k);
      return;
    }
    for (int row = 0; row < rows; ++row)
      DecodeScales<kGroup>(*x.format, x.scales + row * x.scale_row_bytes, k, scales[row]);
  }

  MXMMA_INLINE void ReadAffine(const Matrix& x, int rows, int k) {
    const BlockReader reader(x, rows * x.scale_row_bytes);
    const bool has_zero = x.format->has_zero();
    Ints any_rest = {};
    for (int row = 0; row < rows; ++row) {
      Ints wide_points[kStep / kLanes] = {};
      MXMMA_UNROLL
      for (int g = 0; g < kGroups; g += kLanes) {
        if (g * kGroup >= k) break;
        const CentredLanes lanes =
            reader.Centre(reader.ReadGroups<kGroup>(x.scales + row * x.scale_row_bytes, g));
        Store(scales[row] + g, lanes.scale);
        if (!has_zero) continue;
        Store(rests[row] + g, lanes.rest);
        any_rest |= (Ints)lanes.rest;
        wide_points[g / kLanes] = __builtin_convertvector(lanes.point, Ints);
      }
      if (has_zero) Store(points[row], Saturate(wide_points));
    }
    has_rests = has_zero && Any((any_rest & 0x7fffffff) != 0);
  }

  alignas(64) float scales[kRows][kGroups], rests[kRows][kGroups];
  uint8_t points[kRows][kStep];
  bool has_rests = false;
};

// The scales of `a` times the units of both operands' counts, and a power of two. One that is too
// small to hold that exactly becomes NaN, and so suspect.
MXMMA_INLINE Floats TimesUnits(Floats scales, const Product& product, float factor = 1) {
  const float unit = product.a.unit() * product.b.unit() * factor;
  return Select(scales * unit * (1 / unit) == scales, scales * unit, Splat<Floats>(kNan));
}

// The values of blocks' dot products, given the `sums` of the counts that they met. It needs an Fma
// that rounds once.
template <Zero kZero>
MXMMA_INLINE Floats ScaleDots(Floats dots, BlockLanes blocks, Floats sums) {
  if (kZero == Zero::kNone) return dots * blocks.scale;
  if (kZero == Zero::kPoint) return Fma(-blocks.zero, sums, dots) * blocks.scale;
  // The two terms may cancel, so what the second one's rounding lost is added back.
  const Floats share = blocks.zero * sums;
  return Fma(dots, blocks.scale, share) + Fma(blocks.zero, sums, -share);
}

// The least count of `b`, once any zero point is taken from it.
MXMMA_INLINE int LeastCount(const Format& b) { return b.has_zero() ? -b.max_count : b.min_count; }

// Where the dot products want one side unsigned, this is added to the counts of `b`.
MXMMA_INLINE int CountOffset(const Format& b) { return kDotsAreSigned ? 0 : -LeastCount(b); }

MXMMA_INLINE Ints OffsetBytes(const Format& b) {
  return (Ints)Splat<Words>(0x01010101u * CountOffset(b));
}

// Whether `elements` products can be summed in one lane before FinishDot.
bool DotFits(const Product& product, int elements) {
  const Format &a = product.a, &b = product.b;
  if (!a.has_counts() || !b.has_counts() || a.max_count > 127 || product.sparse) return false;
  if (a.has_zero() || (b.has_zero() && b.bits != 4)) return false;
  if (kDotsAreSigned && b.max_count > 127) return false;
  if (!kDotsAreShort) return true;
  auto magnitude = [](const Format& x) { return -Min(x.min_count, -x.max_count); };
  // A pair of products saturates, but their running sum wraps, so there the offset does no harm.
  return 2 * magnitude(a) * (b.max_count - LeastCount(b)) <= INT16_MAX &&
         elements / 2 * magnitude(a) * magnitude(b) <= INT16_MAX;
}

}  // namespace
}  // namespace mxmma::cpu
