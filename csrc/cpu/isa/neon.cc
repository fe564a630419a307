// Kernels for 64-bit Arm. portable.cc and avx2.cc describe the primitives that others have too.
//
// The file is compiled for Armv8.0, so the sets share all that needs no more. Later instructions
// are written out, and only the routes that name them can meet them.

#include <arm_neon.h>

#define MXMMA_LANES 4
#include "cpu/isa/pair.h"
#include "cpu/isa/vector.h"

#define MXMMA_EXTENDED ".arch armv8.2-a+dotprod+i8mm+bf16\n\t"

namespace mxmma::cpu {

// A copy of both halves at once would pass through the stack.
template <>
MXMMA_INLINE Codes Load<Codes>(const void* from) {
  return {Load<Codes::Half>(from), Load<Codes::Half>(static_cast<const char*>(from) + 16)};
}

template <>
MXMMA_INLINE Bytes Load<Bytes>(const void* from) {
  return (Bytes)Load<Codes>(from);
}

namespace {

constexpr int kFloatStrip = 10;
constexpr int kIntegerStrip = 12;
constexpr int kQuantizeStreams = 4;
constexpr int kMaxFewRows = 5;

// Takes the same lanes from two vectors. A zip interleaves their first or their second halves, and
// an unzip keeps their even or their odd lanes.
template <int kBytes, typename V>
MXMMA_INLINE V Zip(int half, V a, V b) {
  if (kBytes == 1) return (V)vzipq_u8((uint8x16_t)a, (uint8x16_t)b).val[half];
  if (kBytes == 2) return (V)vzipq_u16((uint16x8_t)a, (uint16x8_t)b).val[half];
  if (kBytes == 4) return (V)vzipq_u32((uint32x4_t)a, (uint32x4_t)b).val[half];
  return (V)(half ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b)
                  : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

template <int kBytes, typename V>
MXMMA_INLINE V Unzip(int parity, V a, V b) {
  if (kBytes == 1) return (V)vuzpq_u8((uint8x16_t)a, (uint8x16_t)b).val[parity];
  if (kBytes == 2) return (V)vuzpq_u16((uint16x8_t)a, (uint16x8_t)b).val[parity];
  return (V)vuzpq_u32((uint32x4_t)a, (uint32x4_t)b).val[parity];
}

MXMMA_INLINE Ints RepeatTable(const void* table) { return Load<Ints>(table); }
// A look-up reaches the whole vector, so once is enough. GCC would take three instructions.
MXMMA_INLINE Ints RepeatBytes(const uint8_t* bytes) {
  Ints table;
  asm("ldr %s0, %1" : "=w"(table) : "m>"(*reinterpret_cast<const uint32_t*>(bytes)));
  return table;
}
MXMMA_INLINE Ints LookUp(Ints table, Ints codes) {
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}
MXMMA_INLINE Ints LookUp(const Ints (&tables)[4], Ints codes) {
  const uint8x16x4_t all = {(uint8x16_t)tables[0], (uint8x16_t)tables[1], (uint8x16_t)tables[2],
                            (uint8x16_t)tables[3]};
  return (Ints)vqtbl4q_u8(all, (uint8x16_t)codes);
}

MXMMA_INLINE Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MXMMA_INLINE Floats BfloatsToFloats(Halves x) { return (Floats)vshll_n_u16(x, 16); }
MXMMA_INLINE Ints BytesOfLanes(Ints lanes) { return lanes * 0x04040404 + 0x03020100; }
MXMMA_INLINE Floats Permute(Floats x, Ints from) {
  return (Floats)LookUp((Ints)x, BytesOfLanes(from));
}

MXMMA_INLINE void Transpose(const void* square, int stride, Floats* columns) {
  auto row = [=](int i) { return Load<Floats>(static_cast<const float*>(square) + i * stride); };
  const Floats rows[] = {row(0), row(1), row(2), row(3)};
  MXMMA_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    columns[i] = Zip<4>(i % 2, Zip<4>(i / 2, rows[0], rows[2]), Zip<4>(i / 2, rows[1], rows[3]));
  }
}

// Here a vector holds just one run.
template <int kBits>
MXMMA_INLINE Ints ByteCodes(const uint8_t* data, int /*count*/) {
  if (kBits == 8) return Load<Ints>(data);
  const uint8x16_t first = vcombine_u8(vld1_u8(data), uint8x8_t{});
  if (kBits == 4) return (Ints)Zip<1>(0, first & 15, first >> 4);
  static constexpr uint8_t kPairs[16] = {0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11};
  const Ints bytes = vsetq_lane_s32(Load<int32_t>(data + 8), (Ints)first, 2);
  const uint16x8_t pairs = vshlq_u16((uint16x8_t)LookUp(bytes, RepeatTable(kPairs)),
                                     int16x8_t{0, -4, 0, -4, 0, -4, 0, -4});
  return (Ints)vsliq_n_u16(pairs, pairs >> 6, 8) & 0x3f3f3f3f;
}

// Hidden from the loop optimiser, the addition becomes part of the load before it.
MXMMA_INLINE void Advance(const uint8_t*& pointer, int bytes) {
  pointer += bytes;
  asm("" : "+r"(pointer));
}

// Visits so many vectors, and moves past them.
template <int kCount, typename Visitor>
MXMMA_INLINE void TakeVectors(const uint8_t*& data, Visitor visit) {
  MXMMA_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    const uint8x16x4_t four = vld1q_u8_x4(data);
    Advance(data, sizeof four);
    visit(i, four.val[0]), visit(i + 1, four.val[1]);
    visit(i + 2, four.val[2]), visit(i + 3, four.val[3]);
  }
}

template <int kBits>
MXMMA_INLINE Codes Spread(const uint8_t* data, int run) {
  const uint8x16_t codes = (uint8x16_t)ByteCodes<kBits>(data + run * kRun * kBits / 8, kRun);
  const uint8x16_t raised = codes << (8 - kBits);
  return {(uint16x8_t)Zip<1>(0, raised, raised), (uint16x8_t)Zip<1>(1, raised, raised)};
}

MXMMA_INLINE Run ShortsToFloats(SignedCodes x) {
  return {{ToFloats(vmovl_s16(vget_low_s16(x.low))), ToFloats(vmovl_high_s16(x.low)),
           ToFloats(vmovl_s16(vget_low_s16(x.high))), ToFloats(vmovl_high_s16(x.high))}};
}

template <bool kIsSigned>
MXMMA_INLINE Run BytesToFloats(const uint8_t* data) {
  const int8x16_t bytes = Load<int8x16_t>(data);
  if (kIsSigned) return ShortsToFloats({vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)});
  return ShortsToFloats(
      {(int16x8_t)Zip<1>(0, bytes, int8x16_t{}), (int16x8_t)Zip<1>(1, bytes, int8x16_t{})});
}

MXMMA_INLINE Run HalvesToFloats(Codes x) {
  const float16x8_t low = (float16x8_t)x.low, high = (float16x8_t)x.high;
  return {{vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low),
           vcvt_f32_f16(vget_low_f16(high)), vcvt_high_f32_f16(high)}};
}

MXMMA_INLINE Halves FloatsToHalves(Floats x) { return (Halves)vcvt_f16_f32(x); }

// Looks up the top two bytes of each float, which are all that a 4-bit value has.
constexpr int NibbleSource(int i) { return i; }
struct NibbleDecoder {
  static constexpr int kBits = 4;

  MXMMA_INLINE NibbleDecoder(const Format& format, int64_t scale)
      : low(RepeatTable(format.nibbles[scale][0])), high(RepeatTable(format.nibbles[scale][1])) {}

  // Either half of a run, as bfloat16.
  MXMMA_INLINE Ints Bfloats(const uint8_t* data, int run, int half) const {
    const uint8x16_t pairs = vld1q_u8(data);
    const Ints codes = (Ints)Zip<1>(run, pairs & 15, pairs >> 4);
    return Zip<1>(half, LookUp(low, codes), LookUp(high, codes));
  }

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    const Ints first = Bfloats(data, run, 0), second = Bfloats(data, run, 1);
    return {{(Floats)Zip<2>(0, Ints{}, first), (Floats)Zip<2>(1, Ints{}, first),
             (Floats)Zip<2>(0, Ints{}, second), (Floats)Zip<2>(1, Ints{}, second)}};
  }

  Ints low, high;
};

// Vector `v` of eight E4M3 scales, over kE4m3Factor. Negative ones become NaN, and so suspect.
constexpr float kE4m3Factor = 256;
MXMMA_INLINE Floats E4m3Scales(const uint8_t* bytes, int v) {
  const uint8x8_t codes = vld1_u8(bytes);
  const float16x8_t halves = (float16x8_t)vshll_n_s8((int8x8_t)codes | (codes >= 0x7f), 7);
  return v ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
}

constexpr int KeptSource(int i) { return i; }
MXMMA_INLINE Floats GatherKept(Floats low, Floats high, Ints positions) {
  const Ints bytes = (positions & 3) * 0x04040404 + BytesOfLanes(Ints{0, 0, 4, 4});
  return (Floats)vqtbl2q_u8({(uint8x16_t)low, (uint8x16_t)high}, (uint8x16_t)bytes);
}

// For each nibble of an index, the bytes that put its first and its second value in their places.
struct Placements {
  constexpr Placements() {
    for (int i = 0; i < 16 * 2 * kLanes; ++i) {
      const int nibble = i / 8, which = i / 4 % 2, lane = i % 4;
      const bool is_here = (nibble >> 2 * which & 3) == lane;
      bytes[nibble][which][lane] = is_here ? 0x03020100 + which * 0x04040404 : -1;
    }
  }

  int32_t bytes[16][2][kLanes] = {};
};

MXMMA_INLINE void Densify(Run kept, uint32_t index, Run (&dense)[2]) {
  static constexpr Placements kPlacements;
  MXMMA_UNROLL
  for (int v = 0; v < kStep / kLanes; ++v) {
    const Ints two = (Ints)(v % 2 ? Zip<8>(1, kept.v[v / 2], kept.v[v / 2]) : kept.v[v / 2]);
    const auto& bytes = kPlacements.bytes[index >> 4 * v & 15];
    dense[v / kRunVectors].v[v % kRunVectors] =
        (Floats)LookUp(two, Load<Ints>(bytes[0])) + (Floats)LookUp(two, Load<Ints>(bytes[1]));
  }
}

MXMMA_INLINE Ints LargestOfEach(const Ints (&x)[kLanes]) {
  return vpmaxq_s32(vpmaxq_s32(x[0], x[1]), vpmaxq_s32(x[2], x[3]));
}

MXMMA_INLINE Bytes Saturate(const Ints (&x)[kStep / kLanes]) {
  auto shorts = [&](int v) { return vqmovn_high_s32(vqmovn_s32(x[v]), x[v + 1]); };
  auto bytes = [&](int v) { return vqmovn_high_s16(vqmovn_s16(shorts(v)), shorts(v + 2)); };
  return {(uint8x16_t)bytes(0), (uint8x16_t)bytes(4)};
}

template <int kBits>
MXMMA_INLINE void PackBytes(Bytes codes, uint8_t* out) {
  if (kBits == 8) return vst1q_u8(out, codes.low), vst1q_u8(out + 16, codes.high);
  const uint8x16_t even = Unzip<1>(0, codes.low, codes.high);
  const uint8x16_t odd = Unzip<1>(1, codes.low, codes.high);
  if (kBits == 4) return vst1q_u8(out, vsliq_n_u8(even, odd, 4));
  auto every_fourth = [](uint8x16_t x, int parity) { return vget_low_u8(Unzip<1>(parity, x, x)); };
  const uint8x8x3_t thirds = {vsli_n_u8(every_fourth(even, 0), every_fourth(odd, 0), 6),
                              vsli_n_u8(every_fourth(odd, 0) >> 2, every_fourth(even, 1), 4),
                              vsli_n_u8(every_fourth(even, 1) >> 4, every_fourth(odd, 1), 2)};
  vst3_u8(out, thirds);
}

constexpr bool kDotsAreShort = false;
constexpr bool kDotsAreSigned = true;

// GCC would copy a register of zeros, which unlike this takes a vector unit on most processors.
MXMMA_INLINE Ints FreshZero() {
  Ints zero;
  asm volatile("movi %0.2d, #0" : "=w"(zero));
  return zero;
}

MXMMA_INLINE Ints AddDot(Ints dot, Ints a, Ints b) {
  asm(MXMMA_EXTENDED "sdot %0.4s, %1.16b, %2.16b" : "+w"(dot) : "w"(a), "w"(b));
  return dot;
}
MXMMA_INLINE Ints SumPairs(Ints first, Ints second) { return vpaddq_s32(first, second); }

// The register tiles' instructions. They are volatile so as to stay in our order, which just fits
// the registers. The first two multiply each lane of `a` by one lane of `b`.

template <int kLane>
MXMMA_INLINE Floats AddFloatsByLane(Floats sum, Floats a, Floats b) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(a), "w"(b), "i"(kLane));
  return sum;
}

template <int kLane>
MXMMA_INLINE Ints AddBytesByLane(Ints sum, Ints a, Ints b) {
  asm volatile(MXMMA_EXTENDED "sdot %0.4s, %1.16b, %2.4b[%3]"
               : "+w"(sum)
               : "w"(a), "w"(b), "i"(kLane));
  return sum;
}

// Each half of `a` and of `b` is a row. Lane 2n + m gains the product of b's row n and a's row m.

MXMMA_INLINE Ints AddByteMatrices(Ints sum, Ints a, Ints b) {
  asm volatile(MXMMA_EXTENDED "smmla %0.4s, %2.16b, %1.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

MXMMA_INLINE Floats AddBfloatMatrices(Floats sum, Floats a, Floats b) {
  asm volatile(MXMMA_EXTENDED "bfmmla %0.4s, %2.8h, %1.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

}  // namespace
}  // namespace mxmma::cpu

#include "cpu/quantize/kernels.h"
#include "cpu/routes/across.h"
#include "cpu/routes/arm/block_few_rows.h"
#include "cpu/routes/arm/floats.h"
#include "cpu/routes/arm/integers.h"
#include "cpu/routes/choose.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {
namespace {

template <typename Products>
using RoutesWith = Routes<FindBlockFewRows, PairedIntegerRoute<kStep, Products>,
                          PairedIntegerRoute<kRun, Products>, Float32ByLane>;

Route ChooseFloats(const Product& product) {
  if (product.m <= kMaxFewRows && SuitsFloatFewRows(product)) return ChooseFloatFewRows(product);
  return FloatRoute<Float32ByLane>::kRoute;
}

constexpr InstructionSet Neon(const char* name, Route (*choose_route)(const Product&)) {
  return {name,        kLanes,   256 << 10,     choose_route, ChooseAcross,
          StoreResult, FindPeak, FindLinePeaks, Quantize};
}

}  // namespace

const InstructionSet kNeon = Neon("neon", ChooseFloats);
const InstructionSet kNeonDot = Neon("neon_dot", RoutesWith<BytesByLane>::WithFloat32<>);
const InstructionSet kNeonI8mm = Neon("neon_i8mm", RoutesWith<ByteMatrices>::WithFloat32<>);
const InstructionSet kNeonBf16 =
    Neon("neon_bf16", RoutesWith<ByteMatrices>::WithBfloat16<BfloatMatrices>);

}  // namespace mxmma::cpu
