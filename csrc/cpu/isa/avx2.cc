// Kernels for AVX2 with FMA and F16C. portable.cc describes the float primitives.

#define MXMMA_LANES 8
#include "cpu/isa/x86.h"

namespace mxmma::cpu {
namespace {

constexpr int kFloatStrip = 6;
constexpr int kIntegerStrip = 4;
constexpr int kQuantizeStreams = 4;
constexpr int kMaxFewRows = 7;
constexpr int kMaxNibbleRows = 14;
constexpr int kMaxIntegerFewRows = 6;

MXMMA_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MXMMA_INLINE Floats BfloatsToFloats(Halves x) {
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)x) << 16);
}
MXMMA_INLINE Floats ZipQuads(int half, Floats a, Floats b) {
  return (Floats)(half ? _mm256_unpackhi_epi32((__m256i)a, (__m256i)b)
                       : _mm256_unpacklo_epi32((__m256i)a, (__m256i)b));
}
MXMMA_INLINE Ints ZipPairs(int half, Ints a, Ints b) {
  return (Ints)(half ? _mm256_unpackhi_epi64((__m256i)a, (__m256i)b)
                     : _mm256_unpacklo_epi64((__m256i)a, (__m256i)b));
}
// Four floats for each 128 bits, from places `stride` apart.
MXMMA_INLINE Floats LoadQuads(const float* x, int stride) {
  return _mm256_set_m128(Load<__m128>(x + stride), Load<__m128>(x));
}
MXMMA_INLINE Floats Permute(Floats x, Ints from) {
  return _mm256_permutevar8x32_ps(x, (__m256i)from);
}

MXMMA_INLINE void Transpose(const void* square, int stride, Floats* columns) {
  const float* words = static_cast<const float*>(square);
  MXMMA_UNROLL
  for (int half = 0; half < 8; half += 4) {
    __m256 row[4];
    MXMMA_UNROLL
    for (int i = 0; i < 4; ++i) row[i] = LoadQuads(words + i * stride + half, 4 * stride);
    const __m256 low[] = {_mm256_unpacklo_ps(row[0], row[1]), _mm256_unpacklo_ps(row[2], row[3])};
    const __m256 high[] = {_mm256_unpackhi_ps(row[0], row[1]), _mm256_unpackhi_ps(row[2], row[3])};
    Store(columns + half + 0, _mm256_shuffle_ps(low[0], low[1], 0x44));
    Store(columns + half + 1, _mm256_shuffle_ps(low[0], low[1], 0xee));
    Store(columns + half + 2, _mm256_shuffle_ps(high[0], high[1], 0x44));
    Store(columns + half + 3, _mm256_shuffle_ps(high[0], high[1], 0xee));
  }
}

MXMMA_INLINE __m128i Low(__m256i x) { return _mm256_castsi256_si128(x); }
MXMMA_INLINE __m128i High(__m256i x) { return _mm256_extracti128_si256(x, 1); }

MXMMA_INLINE Run ShortsToFloats(SignedCodes x) {
  return {{ToFloats((Ints)_mm256_cvtepi16_epi32(Low((__m256i)x))),
           ToFloats((Ints)_mm256_cvtepi16_epi32(High((__m256i)x)))}};
}

template <bool kIsSigned>
MXMMA_INLINE Run BytesToFloats(const uint8_t* data) {
  auto eight = [](const uint8_t* at) {
    const __m128i bytes = _mm_cvtsi64_si128(Load<int64_t>(at));
    return ToFloats((Ints)(kIsSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
  };
  return {{eight(data), eight(data + kLanes)}};
}

MXMMA_INLINE Run HalvesToFloats(Codes x) {
  return {{_mm256_cvtph_ps(Low((__m256i)x)), _mm256_cvtph_ps(High((__m256i)x))}};
}

MXMMA_INLINE Halves FloatsToHalves(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

// Looks up the top two bytes of each float, which are all that a 4-bit value has.
constexpr int NibbleSource(int i) { return i % 4 * 4 + i / 8 * 2 + i / 4 % 2; }
struct NibbleDecoder {
  static constexpr int kBits = 4;

  MXMMA_INLINE NibbleDecoder(const Format& format, int64_t scale)
      : low(Repeat16(format.nibbles[scale][0])), high(Repeat16(format.nibbles[scale][1])) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    const __m256i codes =
        (__m256i)((Words)Repeat16(data) >> Words{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f);
    const __m256i lows = _mm256_shuffle_epi8(low, codes), highs = _mm256_shuffle_epi8(high, codes);
    const Words pairs =
        (Words)(run ? _mm256_unpackhi_epi8(lows, highs) : _mm256_unpacklo_epi8(lows, highs));
    return {{(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)}};
  }

  __m256i low, high;
};

// The quick permute stays within 128 bits, so the middle two groups change places.
constexpr int KeptSource(int i) { return i / 4 == 1 ? i + 4 : i / 4 == 2 ? i - 4 : i; }
MXMMA_INLINE Floats GatherKept(Floats low, Floats high, Ints positions) {
  return _mm256_blend_ps(_mm256_permutevar_ps(low, (__m256i)positions),
                         _mm256_permutevar_ps(high, (__m256i)positions), 0xcc);
}

MXMMA_INLINE Ints LargestOfEach(const Ints (&x)[kLanes]) {
  auto fold = [](Ints a, Ints b) {
    return Larger((Ints)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88),
                  (Ints)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd));
  };
  const __m256i low = (__m256i)fold(fold(x[0], x[1]), fold(x[2], x[3]));
  const __m256i high = (__m256i)fold(fold(x[4], x[5]), fold(x[6], x[7]));
  return Larger((Ints)_mm256_permute2x128_si256(low, high, 0x20),
                (Ints)_mm256_permute2x128_si256(low, high, 0x31));
}

MXMMA_INLINE Bytes Saturate(const Ints (&x)[4]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                           _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  return (Bytes)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// A running dot product of the four bytes in each lane. Here it is two 16-bit halves.
using Dot = Codes;
constexpr bool kDotsAreShort = true;

MXMMA_INLINE Dot StartDot(Ints unsigned_bytes, Ints signed_bytes) {
  return (Dot)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

MXMMA_INLINE Dot AddDot(Dot dot, Ints unsigned_bytes, Ints signed_bytes) {
  dot += StartDot(unsigned_bytes, signed_bytes);
  // Otherwise the compiler reorders these sums, and spills every product.
  asm("" : "+x"(dot));
  return dot;
}

MXMMA_INLINE Ints FinishDot(Dot dot) {
  return (Ints)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(1));
}

MXMMA_INLINE Ints SumQuads(const Dot (&dots)[4]) {
  auto fold = [](Dot a, Dot b) {
    return FinishDot((Dot)ZipQuads(0, (Floats)a, (Floats)b) +
                     (Dot)ZipQuads(1, (Floats)a, (Floats)b));
  };
  return SumPairs(fold(dots[0], dots[1]), fold(dots[2], dots[3]));
}

// The dot products of two vectors with three digits in base 256, the highest first. They wrap.
template <typename Pair>
MXMMA_INLINE Ints DigitDots(const Pair& x, const Pair (&digits)[3]) {
  auto dots = [&](int i, int16_t factor) {
    const Dot dot = StartDot(x.even, digits[i].even) + StartDot(x.odd, digits[i].odd);
    return (Words)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(factor));
  };
  return (Ints)((dots(0, 1) << 16) + dots(1, 256) + dots(2, 1));
}

// A vector of codes, a byte each. Only the first `count` are read, and that is at least kStep.
template <int kBits>
MXMMA_INLINE Ints ByteCodes(const uint8_t* data, int /*count*/) {
  if constexpr (kBits == 8) {
    return Load<Ints>(data);
  } else if constexpr (kBits == 4) {
    const Codes pairs = (Codes)_mm256_cvtepu8_epi16(Load<__m128i>(data));
    return (Ints)((pairs | pairs << 4) & 0x0f0f);
  } else {
    const Codes first = Spread<6>(data, 0) >> 10, second = Spread<6>(data, 1) >> 10;
    return (Ints)_mm256_permute4x64_epi64(_mm256_packus_epi16((__m256i)first, (__m256i)second),
                                          0xd8);
  }
}

// A table of 16 bytes, repeated across the vector, and a look-up in it for each byte.
MXMMA_INLINE Ints RepeatTable(const void* table) { return (Ints)Repeat16(table); }
MXMMA_INLINE Ints LookUp(Ints table, Ints codes) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

// As a float, which costs AMD processors nothing but the load.
MXMMA_INLINE Ints SplatWord(const uint8_t* word) { return (Ints)Splat<Floats>(Load<float>(word)); }

// A table of kLanes bytes.
MXMMA_INLINE Ints RepeatBytes(const uint8_t* bytes) {
  return (Ints)_mm256_set1_epi64x(Load<int64_t>(bytes));
}

}  // namespace
}  // namespace mxmma::cpu

#include "cpu/quantize/kernels.h"
#include "cpu/routes/across.h"
#include "cpu/routes/choose.h"
#include "cpu/routes/integer_few_rows.h"
#include "cpu/routes/integer_route.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {

using Avx2Routes = Routes<FindIntegerFewRows<4>, IntegerRoute<kStep>, IntegerRoute<kRun>>;
constexpr auto ChooseRoute = Avx2Routes::WithFloat32<kMaxNibbleRows>;

const InstructionSet kAvx2 = {"avx2",      kLanes,   256 << 10,     ChooseRoute, ChooseAcross,
                              StoreResult, FindPeak, FindLinePeaks, Quantize,    2};

}  // namespace mxmma::cpu
