// Kernels for any processor, in the compiler's own 128-bit vectors. These definitions of the
// primitives also say what the other instruction sets' versions must do.

#define MXMMA_LANES 4
#include "cpu/isa/vector.h"

namespace mxmma::cpu {
namespace {

// Rows of `b` in the float route's register tile.
constexpr int kFloatStrip = 4;
// How many far-apart places a thread reads at once. Zen 3 needs several to keep memory busy, and
// Zen 5 is quickest with few.
constexpr int kQuantizeStreams = 4;
// The few-rows routes beat the blocked ones up to this many rows of `a`.
constexpr int kMaxFewRows = 4;

MXMMA_INLINE Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }
MXMMA_INLINE Words Widen(Halves x) { return __builtin_convertvector(x, Words); }
MXMMA_INLINE Floats BfloatsToFloats(Halves x) { return (Floats)(Widen(x) << 16); }
MXMMA_INLINE Floats Permute(Floats x, Ints from) {
  return Floats{x[from[0]], x[from[1]], x[from[2]], x[from[3]]};
}

// Reads a square of 32-bit words, and gives its columns.
MXMMA_INLINE void Transpose(const void* square, int stride, Floats* columns) {
  const auto* rows = static_cast<const uint8_t*>(square);
  Words row[kLanes];
  for (int i = 0; i < kLanes; ++i) row[i] = Load<Words>(rows + 4 * i * stride);
  for (int i = 0; i < kLanes; ++i)
    Store(columns + i, Words{row[0][i], row[1][i], row[2][i], row[3][i]});
}

// Puts each code of a run in the top bits of a lane. The bits below it may hold anything.
template <int kBits>
MXMMA_INLINE Codes Spread(const uint8_t* data, int run) {
  data += run * kRun * kBits / 8;
  if (kBits == 8) return __builtin_convertvector(Load<Vector<uint8_t, kRun>>(data), Codes) << 8;
  uint16_t codes[kRun];
  MXMMA_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const int first = i * kBits, last = first + kBits - 1;
    codes[i] = (data[first / 8] | data[last / 8] << 8) >> first % 8 << (16 - kBits);
  }
  return Load<Codes>(codes);
}

MXMMA_INLINE Run ShortsToFloats(SignedCodes x) {
  const auto floats = __builtin_convertvector(x, Vector<float, kRun>);
  return Load<Run>(&floats);
}

template <bool kIsSigned>
MXMMA_INLINE Run BytesToFloats(const uint8_t* data) {
  const Codes codes = Spread<8>(data, 0);
  return ShortsToFloats(kIsSigned ? (SignedCodes)codes >> 8 : (SignedCodes)(codes >> 8));
}

MXMMA_INLINE Run HalvesToFloats(Codes x) {
  Run result;
  for (int v = 0; v < kRunVectors; ++v) {
    const Words half = Widen(Load<Halves>(reinterpret_cast<Halves*>(&x) + v));
    const Ints fields = (Ints)(half & 0x7fff);
    const Ints normal =
        (fields << 13) + Select(fields >= 0x7c00, Splat<Ints>(224 << 23), Splat<Ints>(112 << 23));
    const Ints magnitude = Select(fields < 0x400, (Ints)(ToFloats(fields) * 0x1p-24f), normal);
    result.v[v] = (Floats)((Words)magnitude | (half & 0x8000) << 16);
  }
  return result;
}

// Rounds to nearest even.
MXMMA_INLINE Halves FloatsToHalves(Floats x) {
  const Ints magnitude = (Ints)x & 0x7fffffff;
  const Words bits = (Words)magnitude;
  // Adding one half leaves just the bits that a subnormal keeps.
  const Ints subnormal = (Ints)((Floats)magnitude + 0.5f) - (126 << 23);
  const Ints normal = (Ints)((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10);
  Ints half = Select(magnitude < (113 << 23), subnormal, normal);
  half = Select(x == x, Select(half < 0x7c00, half, Splat<Ints>(0x7c00)), Splat<Ints>(0x7e00));
  return __builtin_convertvector(half | ((Ints)x >> 16 & 0x8000), Halves);
}

MXMMA_INLINE Run LookUpNibbles(const float* values, const uint8_t* data) {
  Run result;
  for (Floats& v : result.v) {
    v = Floats{values[data[0] & 15], values[data[0] >> 4], values[data[1] & 15],
               values[data[1] >> 4]};
    data += 2;
  }
  return result;
}

// Decodes 4-bit floats under one scale byte. It may give element NibbleSource(i) of a run in place
// i.
constexpr int NibbleSource(int i) { return i; }
struct NibbleDecoder {
  static constexpr int kBits = 4;

  NibbleDecoder(const Format& format, int64_t scale)
      : values(format.values), scale(format.scales[scale]) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    Run result = LookUpNibbles(values, data + run * kRun / 2);
    for (Floats& v : result.v) v *= scale;
    return result;
  }

  const float* values;
  float scale;
};

// The same for 4-bit integers. Processors whose NibbleDecoder reads `nibbles` need none.
template <int kTerms>
MXMMA_INLINE Run DecodeAffineNibbles(const Format& format, Affine<kTerms> affine,
                                     const uint8_t* data, int run) {
  Run result = LookUpNibbles(format.values, data + run * kRun / 2);
  for (Floats& v : result.v) v = affine(v);
  return result;
}

// Lane i picks from group i / 2 of four dense elements, by the low two bits of its position.
// Place i of a run of those elements holds element KeptSource(i).
constexpr int KeptSource(int i) { return i; }
MXMMA_INLINE Floats GatherKept(Floats low, Floats high, Ints positions) {
  positions &= 3;
  return Floats{low[positions[0]], low[positions[1]], high[positions[2]], high[positions[3]]};
}

// Lane i is the largest lane of x[i].
MXMMA_INLINE Ints LargestOfEach(const Ints (&x)[kLanes]) {
  Floats columns[kLanes];
  Transpose(x, kLanes, columns);
  return Larger(Larger((Ints)columns[0], (Ints)columns[1]),
                Larger((Ints)columns[2], (Ints)columns[3]));
}

// Narrows kStep integers to signed bytes.
MXMMA_INLINE Bytes Saturate(const Ints (&x)[kStep / kLanes]) {
  Ints clamped[kStep / kLanes];
  for (int v = 0; v < kStep / kLanes; ++v) {
    clamped[v] = Smaller(Larger(x[v], Splat<Ints>(-128)), Splat<Ints>(127));
  }
  return __builtin_convertvector(Load<Vector<int32_t, kStep>>(clamped), Bytes);
}

// Writes kStep codes, given a byte each, as a little-endian string of bits.
template <int kBits>
MXMMA_INLINE void PackBytes(Bytes codes, uint8_t* out) {
  if (kBits == 8) return Store(out, codes);
  for (int first = 0; first < kStep; first += 4, out += kBits / 2) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= uint32_t{codes[first + i]} << i * kBits;
    std::memcpy(out, &word, kBits / 2);
  }
}

}  // namespace
}  // namespace mxmma::cpu

#include "cpu/quantize/kernels.h"
#include "cpu/routes/across.h"
#include "cpu/routes/float_few_rows.h"
#include "cpu/routes/float_route.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {
namespace {

Route ChooseRoute(const Product& product) {
  if (product.m <= kMaxFewRows && SuitsFloatFewRows(product)) return ChooseFloatFewRows(product);
  return FloatRoute<Float32Arithmetic>::kRoute;
}

}  // namespace

const InstructionSet kPortable = {"portable",  kLanes,   256 << 10,     ChooseRoute, ChooseAcross,
                                  StoreResult, FindPeak, FindLinePeaks, Quantize};

}  // namespace mxmma::cpu
