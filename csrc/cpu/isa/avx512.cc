// Kernels for AVX-512 with VNNI. One set is tuned for Intel; one, for AMD, also needs BF16; and one
// needs AMX. portable.cc describes the float primitives and avx2.cc the integer ones.

#define MXMMA_LANES 16
#include "cpu/isa/x86.h"

namespace mxmma::cpu {
namespace {

constexpr int kFloatStrip = 12;
constexpr int kIntegerStrip = 6;
constexpr int kQuantizeStreams = 2;
constexpr int kMaxFewRows = 10;
constexpr int kMaxNibbleRows = 24;
constexpr int kMaxIntegerFewRows = 8;

MXMMA_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
MXMMA_INLINE Floats BfloatsToFloats(Halves x) {
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)x) << 16);
}
MXMMA_INLINE Floats ZipQuads(int half, Floats a, Floats b) {
  return (Floats)(half ? _mm512_unpackhi_epi32((__m512i)a, (__m512i)b)
                       : _mm512_unpacklo_epi32((__m512i)a, (__m512i)b));
}
MXMMA_INLINE Ints ZipPairs(int half, Ints a, Ints b) {
  return (Ints)(half ? _mm512_unpackhi_epi64((__m512i)a, (__m512i)b)
                     : _mm512_unpacklo_epi64((__m512i)a, (__m512i)b));
}
MXMMA_INLINE Floats LoadQuads(const float* x, int stride) {
  auto two = [stride](const float* x) {
    return _mm256_set_m128i(Load<__m128i>(x + stride), Load<__m128i>(x));
  };
  return (Floats)_mm512_inserti64x4(_mm512_zextsi256_si512(two(x)), two(x + 2 * stride), 1);
}
MXMMA_INLINE Floats Permute(Floats x, Ints from) { return _mm512_permutexvar_ps((__m512i)from, x); }

// Four perfect shuffles transpose a square of 16.
MXMMA_INLINE void Transpose(const void* square, int stride, Floats* columns) {
  const Ints zip = (LaneIndex() >> 1) + (LaneIndex() & 1) * kLanes;
  Floats rows[5][kLanes];
  MXMMA_UNROLL
  for (int i = 0; i < kLanes; ++i)
    rows[0][i] = Load<Floats>(static_cast<const float*>(square) + i * stride);
  MXMMA_UNROLL
  for (int round = 0; round < 4; ++round) {
    MXMMA_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      rows[round + 1][i] = _mm512_permutex2var_ps(rows[round][i / 2], (__m512i)(zip + i % 2 * 8),
                                                  rows[round][i / 2 + 8]);
    }
  }
  MXMMA_UNROLL
  for (int i = 0; i < kLanes; ++i) Store(columns + i, rows[4][i]);
}

MXMMA_INLINE Run ShortsToFloats(SignedCodes x) {
  return {{ToFloats((Ints)_mm512_cvtepi16_epi32((__m256i)x))}};
}
template <bool kIsSigned>
MXMMA_INLINE Run BytesToFloats(const uint8_t* data) {
  const __m128i bytes = Load<__m128i>(data);
  return {
      {ToFloats((Ints)(kIsSigned ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes)))}};
}
MXMMA_INLINE Run HalvesToFloats(Codes x) { return {{_mm512_cvtph_ps((__m256i)x)}}; }
MXMMA_INLINE Halves FloatsToHalves(Floats x) {
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

constexpr int NibbleSource(int i) { return i % 2 * 8 + i / 2; }
struct NibbleDecoder {
  static constexpr int kBits = 4;

  MXMMA_INLINE NibbleDecoder(const Format& format, int64_t scale)
      : values(Load<Floats>(format.values) * format.scales[scale]) {}
  MXMMA_INLINE explicit NibbleDecoder(Floats values) : values(values) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    const Words codes = (Words)Splat<Vector<uint64_t, 8>>(Load<uint64_t>(data + run * kRun / 2));
    return {{Permute(values, (Ints)(codes >> (Words)((LaneIndex() >> 1) * 4)))}};
  }

  Floats values;
};

template <int kTerms>
MXMMA_INLINE Run DecodeAffineNibbles(const Format& format, Affine<kTerms> affine,
                                     const uint8_t* data, int run) {
  return NibbleDecoder(affine(Load<Floats>(format.values)))(data, run);
}

constexpr int KeptSource(int i) { return i; }
MXMMA_INLINE Floats GatherKept(Floats low, Floats high, Ints positions) {
  return _mm512_permutex2var_ps(low, (__m512i)((positions & 3) | (LaneIndex() >> 1) * 4), high);
}

MXMMA_INLINE Ints LargestOfEach(const Ints (&x)[kLanes]) {
  auto fold = [](Ints a, Ints b) {
    return Larger(
        (Ints)_mm512_permutex2var_ps((__m512)a, (__m512i)(2 * LaneIndex()), (__m512)b),
        (Ints)_mm512_permutex2var_ps((__m512)a, (__m512i)(2 * LaneIndex() + 1), (__m512)b));
  };
  auto four = [&](int i) { return fold(fold(x[i], x[i + 1]), fold(x[i + 2], x[i + 3])); };
  return fold(fold(four(0), four(4)), fold(four(8), four(12)));
}

MXMMA_INLINE Bytes Saturate(const Ints (&x)[2]) {
  const __m512i shorts = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]);
  const Floats bytes = (Floats)_mm512_packs_epi16(shorts, shorts);
  const Ints from = (LaneIndex() & 3) * 4 + (LaneIndex() >> 2);
  return (Bytes)_mm512_castsi512_si256((__m512i)Permute(bytes, from));
}

using Dot = Ints;
constexpr bool kDotsAreShort = false;

MXMMA_INLINE Dot AddDot(Dot dot, Ints unsigned_bytes, Ints signed_bytes) {
  return (Dot)_mm512_dpbusd_epi32((__m512i)dot, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
MXMMA_INLINE Dot StartDot(Ints unsigned_bytes, Ints signed_bytes) {
  return AddDot(Dot{}, unsigned_bytes, signed_bytes);
}
MXMMA_INLINE Ints FinishDot(Dot dot) { return dot; }

template <typename Pair>
MXMMA_INLINE Ints DigitDots(const Pair& x, const Pair (&digits)[3]) {
  Dot dot = {};
  MXMMA_UNROLL
  for (const Pair& digit : digits)
    dot = AddDot(AddDot((Dot)((Words)dot << 8), x.even, digit.even), x.odd, digit.odd);
  return dot;
}

// Scales as exponents. AMD's processors apply those on their adders, which leaves the multipliers
// to the dot products.
struct PowersOfTwo {
  static MXMMA_INLINE Floats OfA(Floats scales) { return _mm512_getexp_ps(scales); }
  static MXMMA_INLINE Floats OfB(Floats scales) { return OfA(scales); }
  static MXMMA_INLINE Floats AddScaled(Floats sum, Floats x, Floats a, float b) {
    return sum + _mm512_scalef_ps(x, a + b);
  }
};

// The same where only `a` has powers of two.
struct PowersOfTwoInA : PowersOfTwo {
  static MXMMA_INLINE Floats OfB(Floats scales) { return scales; }
  static MXMMA_INLINE Floats AddScaled(Floats sum, Floats x, Floats a, float b) {
    return Fma(_mm512_scalef_ps(x, a), Splat<Floats>(b), sum);
  }
};

MXMMA_INLINE Ints RepeatTable(const void* table) {
  return (Ints)_mm512_broadcast_i32x4(Load<__m128i>(table));
}
MXMMA_INLINE Ints LookUp(Ints table, Ints codes) {
  return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}
MXMMA_INLINE Ints SplatWord(const uint8_t* word) { return Splat<Ints>(Load<int32_t>(word)); }
MXMMA_INLINE Ints RepeatBytes(const uint8_t* bytes) { return RepeatTable(bytes); }

template <int kBits>
MXMMA_INLINE Ints ByteCodes(const uint8_t* data, int count) {
  using Shorts = Vector<uint16_t, 2 * kLanes>;
  const int size = count * kBits / 8;
  const __m512i bytes = size == 64   ? Load<__m512i>(data)
                        : size == 32 ? _mm512_zextsi256_si512(Load<__m256i>(data))
                                     : _mm512_maskz_loadu_epi8((uint64_t{1} << size) - 1, data);
  if constexpr (kBits == 8) {
    return (Ints)bytes;
  } else if constexpr (kBits == 4) {
    const Shorts pairs = (Shorts)_mm512_cvtepu8_epi16(_mm512_castsi512_si256(bytes));
    return (Ints)((pairs | pairs << 4) & 0x0f0f);
  } else {
    // Twelve bytes go to each quarter of the vector, and then two codes to each short.
    static constexpr uint8_t kPairs[16] = {0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11};
    const Ints quarters = (Ints)Permute((Floats)bytes, LaneIndex() - (LaneIndex() >> 2));
    const Shorts pairs =
        (Shorts)LookUp(quarters, RepeatTable(kPairs)) >> (Shorts)Splat<Ints>(4 << 16);
    return (Ints)((pairs & 0x3f) | (pairs << 2 & 0x3f00));
  }
}

}  // namespace
}  // namespace mxmma::cpu

#include "cpu/quantize/kernels.h"
#include "cpu/routes/across.h"
#include "cpu/routes/amx.h"
#include "cpu/routes/choose.h"
#include "cpu/routes/integer_few_rows.h"
#include "cpu/routes/integer_route.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {
namespace {

using IntelRoutes = Routes<FindIntegerFewRows<4>, IntegerRoute<kStep>, IntegerRoute<kRun>>;

struct WholeBlocksOnAmd {
  static Route For(const Product& product) {
    if (!product.a.has_power_scales()) return IntegerRoute<kStep>::For(product);
    return product.b.has_power_scales() ? IntegerRoute<kStep, PowersOfTwo>::For(product)
                                        : IntegerRoute<kStep, PowersOfTwoInA>::For(product);
  }
};

using AmdRoutes = Routes<FindIntegerFewRows<1>, WholeBlocksOnAmd, IntegerRoute<kRun>>;
constexpr auto ChooseForIntel = IntelRoutes::WithFloat32<kMaxNibbleRows>;
constexpr auto ChooseWithBfloat16 = AmdRoutes::WithBfloat16<Bfloat16Arithmetic, kLanes - 1>;

Route ChooseWithTiles(const Product& product) {
  // Up to here, multiplying in registers takes no longer than filling a strip does.
  constexpr int kMaxRowsInRegisters = 4;
  // A wide scale interrupts the tiles' sums, and then byte dot products are as quick.
  const bool suits_counts = product.b.is_affine() && IntelRoutes::SumsAsCounts(product, kStep);
  if (product.m <= kMaxRowsInRegisters || FindIntegerFewRows<4>(product) || suits_counts ||
      !IntelRoutes::SuitsBfloat16(product)) {
    return ChooseForIntel(product);
  }
  return IntelRoutes::IsInBfloat16(product.a)
             ? IntelRoutes::Bfloat16Route<TileArithmetic<1>>(product)
             : IntelRoutes::Bfloat16Route<TileArithmetic<3>>(product);
}

}  // namespace

const InstructionSet kAvx512 = {"avx512",    kLanes,   512 << 10,     ChooseForIntel, ChooseAcross,
                                StoreResult, FindPeak, FindLinePeaks, Quantize,       2};
const InstructionSet kAvx512Bf16 = {
    "avx512_bf16", kLanes,   512 << 10,     ChooseWithBfloat16, ChooseAcross,
    StoreResult,   FindPeak, FindLinePeaks, Quantize,           2};
const InstructionSet kAmx = {"amx",       kLanes,   512 << 10,     ChooseWithTiles, ChooseAcross,
                             StoreResult, FindPeak, FindLinePeaks, Quantize};

}  // namespace mxmma::cpu
