// The float route's arithmetic for AVX-512 with BF16, where a word holds two adjacent elements.

#pragma once

#include "cpu/isa/x86.h"
#include "cpu/routes/float_route.h"

namespace mxmma::cpu {
namespace {

using Bfloats = Vector<uint16_t, kStep>;
constexpr int kBfloatMantissaBits = 7;

// Exact for values that are bfloat16 already and not denormal.
MXMMA_INLINE Bfloats ToBfloats(Floats low, Floats high) {
  return (Bfloats)_mm512_cvtne2ps_pbh(high, low);
}

// Each code is in the low four bits of a short.
MXMMA_INLINE Words SpreadNibbles(const uint8_t* data) {
  const Words pairs = (Words)_mm512_cvtepu8_epi32(Load<__m128i>(data));
  return pairs | pairs << 12;
}

// The table holds the 16 values twice.
MXMMA_INLINE Bfloats LookUpNibbles(Bfloats table, const uint8_t* data) {
  return (Bfloats)_mm512_permutexvar_epi16((__m512i)SpreadNibbles(data), (__m512i)table);
}

// Looks up the unscaled values of kStep elements.
template <int kBits>
struct BfloatTable {
  explicit BfloatTable(const Format& format) {
    MXMMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      auto values = [&](int code) { return Load<Floats>(format.values + code % (1 << kBits)); };
      parts[i] = (__m512i)ToBfloats(values(i * kStep), values(i * kStep + kLanes));
    }
  }

  MXMMA_INLINE Bfloats operator()(const uint8_t* data) const {
    if constexpr (kBits == 4) {
      return LookUpNibbles((Bfloats)parts[0], data);
    } else if constexpr (kBits == 6) {
      const Bfloats codes = (Bfloats)_mm512_inserti64x4(
          _mm512_zextsi256_si512((__m256i)Spread<6>(data, 0)), (__m256i)Spread<6>(data, 1), 1);
      return Among64(0, codes >> 10);
    } else {
      const Bfloats codes = (Bfloats)_mm512_cvtepu8_epi16(Load<__m256i>(data));
      return (codes & 64 ? Among64(2, codes) : Among64(0, codes)) | (codes << 8 & 0x8000);
    }
  }

  MXMMA_INLINE Bfloats Among64(int first, Bfloats codes) const {
    return (Bfloats)_mm512_permutex2var_epi16(parts[first], (__m512i)codes, parts[first + 1]);
  }

  __m512i parts[4];
};

MXMMA_INLINE Floats DotBfloats(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

struct Bfloat16Arithmetic : WordByWord<DotBfloats> {
  static constexpr int kPerWord = 2;
  // The instruction flushes small products to zero. With `a` raised by this many binades, those
  // that it loses cannot add up to a normal number.
  static constexpr int kHeadroom = 32;

  static bool HasTable(const Format& x) {
    return (x.bits < 8 || (x.bits == 8 && !x.is_integer())) && x.block != kRun &&
           (x.has_power_scales() || x.has_float_scales());
  }

  // Float32 scales are left out.
  static void Decode(const Matrix& x, int rows, int k, int raise, float* out, int stride) {
    const int bits = x.format->bits;
    if (!raise && HasNibbles(*x.format)) {
      return (x.format->block == kRun ? DecodeByScale<kRun> : DecodeByScale<kStep>)(x, rows, k, out,
                                                                                    stride);
    }
    (x.is_sparse() || !HasTable(*x.format) ? DecodeThroughFloats
     : bits == 8                           ? DecodeByTable<8>
     : bits == 6                           ? DecodeByTable<6>
                                           : DecodeByTable<4>)(x, rows, k, raise, out, stride);
  }

  // These two write a step of integers less their point.
  template <typename AnyAffine>
  static MXMMA_INLINE void StoreNibbles(const Format& format, AnyAffine affine, const uint8_t* data,
                                        float* out) {
    const Floats values = affine(Load<Floats>(format.values));
    Store(out, LookUpNibbles(ToBfloats(values, values), data));
  }

  static MXMMA_INLINE void StoreExact(const Run (&runs)[2], float* out) {
    Store(out, ToBfloats(runs[0].v[0], runs[1].v[0]));
  }

 private:
  // FP4 is looked up in its scale's own table.
  template <int kBlock>
  static void DecodeByScale(const Matrix& x, int rows, int k, float* out, int stride) {
    const auto* tables = x.format->whole_nibbles;
    const Words second_run = (Words)(LaneIndex() >= kLanes / 2) & 0x00100010;
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t *data = x.data + row * x.row_bytes,
                    *scales = x.scales + row * x.scale_row_bytes;
      Prefetch(scales, rows * x.scale_row_bytes);
      for (int i = 0; i < k / 2; i += 64) Prefetch(data, rows * x.row_bytes + i);
      for (int64_t step = 0, steps = k / kStep; step < steps; ++step, data += kStep / 2) {
        auto table = [&](int64_t block) { return Load<__m256i>(tables[scales[block]]); };
        Words codes = SpreadNibbles(data);
        if (kBlock == kRun) codes = (codes & 0x000f000f) | second_run;
        const __m512i both = kBlock == kRun
                                 ? _mm512_inserti64x4(_mm512_zextsi256_si512(table(2 * step)),
                                                      table(2 * step + 1), 1)
                                 : _mm512_broadcast_i64x4(table(step));
        Store(out + step * kLanes, _mm512_permutexvar_epi16((__m512i)codes, both));
      }
    }
  }

  // Scales by adding to the exponents, in the rows where that cannot leave the normal range. A row
  // has at most kLanes blocks.
  template <int kBits>
  static void DecodeByTable(const Matrix& x, int rows, int k, int raise, float* out, int stride) {
    // The widest format, E5M2, reaches 16 binades either side of 1.
    constexpr int kSafeExponent = 126 - 16;
    const BfloatTable<kBits> look_up(*x.format);
    const __mmask16 used = x.format->has_exponent_scale ? (1 << (k / kStep)) - 1 : 0;
    const int64_t ahead = rows * x.row_bytes;
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t *data = x.data + row * x.row_bytes,
                    *scales = x.scales + row * x.scale_row_bytes;
      Prefetch(scales, rows * x.scale_row_bytes);
      const __m128i bytes = _mm_mask_loadu_epi8(_mm_set1_epi8(127), used, scales);
      const Ints exponents = (Ints)_mm512_cvtepu8_epi32(bytes) + (raise - 127);
      if (_mm512_cmpgt_epi32_mask((__m512i)Larger(exponents, -exponents),
                                  (__m512i)Splat<Ints>(kSafeExponent))) {
        DecodeThroughFloats(x.At(row), 1, k, raise, out, stride);
        continue;
      }
      const Words shift = (Words)exponents << kBfloatMantissaBits & 0xffff;
      alignas(64) uint32_t shifts[kLanes];
      Store(shifts, shift | shift << 16);
      for (int64_t step = 0; step < k / kStep; ++step, data += kStep * kBits / 8) {
        Prefetch(data, ahead);
        const Bfloats values = look_up(data), unsigned_values = values << 1;
        // Zero stays as it is, and so do infinity and NaN, which only FP8 has.
        const auto is_ordinary = kBits == 8 ? unsigned_values - 1 < 0xfeff : unsigned_values != 0;
        Store(out + step * kLanes,
              is_ordinary ? values + (Bfloats)Splat<Words>(shifts[step]) : values);
      }
    }
  }

  static void DecodeThroughFloats(const Matrix& x, int rows, int k, int raise, float* out,
                                  int stride) {
    const float factor = uint64_t{1} << raise;
    DecodeRows(x, rows, k, [=](int row, int64_t column, const Run(&runs)[2]) {
      Store(out + row * stride + column / 2,
            ToBfloats(Checked(runs[0].v[0] * factor), Checked(runs[1].v[0] * factor)));
    });
  }

  // What would be rounded, or flushed as a denormal, becomes NaN and so suspect.
  static MXMMA_INLINE Floats Checked(Floats values) {
    constexpr int kDenormal = 0x20;
    const __mmask16 is_lost =
        _mm512_kor(_mm512_test_epi32_mask((__m512i)values, (__m512i)Splat<Ints>(0xffff)),
                   _mm512_fpclass_ps_mask(values, kDenormal));
    return _mm512_mask_blend_ps(is_lost, values, Splat<Floats>(kNan));
  }
};

}  // namespace
}  // namespace mxmma::cpu
