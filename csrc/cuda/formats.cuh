// One decoder for each type of element and of scale. A format is one of each, and a block's size.
//
// Every element has kBits, and the Codes of 8 neighbours. Narrow floats are exact in bfloat16:
//
//   Decode(codes, factors)       The 8 in order, times the pair `factors` and 2^-kShortfall. One
//                                NaN may make all 8 NaN, as it would their sum.
//   Quarter(words, lane, scale)  Of the 16 in `words`, the pairs from 2 * lane and 2 * lane + 8,
//                                times the pair `scale`, over kUnit. This is wgmma's layout.
//
// Integers have both too, with a zero point in the place of the factors or the scale.

#pragma once

#include "common.cuh"

namespace mxmma {

// Wide elements, which also serve as biases and results.

template <class T>
struct Wide {
  using Stored = T;
  static constexpr int kBits = 8 * sizeof(T);
  struct alignas(16) Codes {
    T each[8];
  };
};

struct F32 : Wide<float> {
  static MXMMA_DEVICE float Widen(float value) { return value; }
  static MXMMA_DEVICE float Round(float value) { return value; }
};

struct BF16 : Wide<u16> {
  static MXMMA_DEVICE float Widen(u16 bits) { return FloatWithBits(u32{bits} << 16); }
  static MXMMA_DEVICE u16 Round(float value) { return RoundToBfloat16(value); }
};

struct F16 : Wide<u16> {
  static MXMMA_DEVICE float Widen(u16 bits) { return WidenFloat16(bits); }
  static MXMMA_DEVICE u16 Round(float value) { return RoundToFloat16(value); }
};

// Elements of 6 or 8 bits. `Self::Read(codes, i)` gives pair i, times 2^-kShortfall.
template <class Self>
struct Narrow {
  static constexpr float kUnit = 1;
  static constexpr int kTableBytes = 0;
  // No element is above 2^(kHeadroom - 5), so no sum of 32 is above 2^kHeadroom.
  static constexpr int kHeadroom = 14;

  static MXMMA_DEVICE void FillTable(int) {}

  template <class Codes>
  static MXMMA_DEVICE bool HasNan(const Codes&) {
    return false;
  }

  template <class Codes>
  static MXMMA_DEVICE EightValues Decode(const Codes& codes, u32 factors) {
    const u32 factors_or_nans = Self::HasNan(codes) ? kNans : factors;
    EightValues values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.pairs[i] = MultiplyPairs(Self::Read(codes, i), factors_or_nans);
    }
    return values;
  }
};

// `Self::Pair(low, high, i)` gives bytes 2i and 2i + 1 of the eight, as they are.
template <class Self>
struct Bytes : Narrow<Self> {
  static constexpr int kBits = 8;
  struct alignas(8) Codes {
    u32 words[2];
  };

  static MXMMA_DEVICE uint2 Quarter(const u32* words, int lane) {
    return {Self::Pair(words[0], words[1], lane), Self::Pair(words[2], words[3], lane)};
  }
  static MXMMA_DEVICE uint2 Quarter(const u32* words, int lane, u32 scale) {
    const uint2 pairs = Quarter(words, lane);
    return {MultiplyPairs(pairs.x, scale), MultiplyPairs(pairs.y, scale)};
  }
};

struct E4M3 : Bytes<E4M3> {
  static constexpr int kShortfall = 120;

  // `selector` picks two bytes, and extends their signs.
  static MXMMA_DEVICE u32 Pick(u32 low, u32 high, u32 selector) {
    return PickBytes(low, high, selector) << 4 & Twice(0x87F0);
  }
  static MXMMA_DEVICE u32 Read(const Codes& codes, int pair) {
    return Pick(codes.words[pair / 2], 0, pair % 2 ? 0xB3A2 : 0x9180);
  }
  static MXMMA_DEVICE bool HasNan(const Codes& codes) {
    const u32 carries =
        ((codes.words[0] & 0x7F7F7F7F) + 0x01010101) | ((codes.words[1] & 0x7F7F7F7F) + 0x01010101);
    return carries & 0x80808080;
  }
  static MXMMA_DEVICE u32 Pair(u32 low, u32 high, int pair) {
    const u32 values = MultiplyPairs(Pick(low, high, 0x9180 + 0x2222 * pair), TwoToThe(kShortfall));
    // NaN's code has come out as 480, which alone overflows times 1.125 * 2^119. 0 * inf is NaN.
    return FmaPairs(MultiplyPairs(values, Twice(0x7B10)), 0, values);
  }
};

// The high byte of a float16.
struct E5M2 : Bytes<E5M2> {
  static constexpr int kShortfall = 0, kHeadroom = 21;

  static MXMMA_DEVICE u32 Pair(u32 low, u32 high, int pair) {
    const u32 halves = PickBytes(low, high, 0x1100 + 0x2222 * pair) & Twice(0xFF00);
    return PickBytes(BitsOfFloat(WidenFloat16(halves)), BitsOfFloat(WidenFloat16(halves >> 16)),
                     0x7632);
  }
  static MXMMA_DEVICE u32 Read(const Codes& codes, int pair) {
    return Pair(codes.words[0], codes.words[1], pair);
  }
};

// MXINT8's: an integer times 2^-6.
struct FixedPoint : Bytes<FixedPoint> {
  static constexpr int kShortfall = -6;

  // 128 plus the low 7 bits, less 128 or 256. The high byte of each half is 0x43.
  static MXMMA_DEVICE u32 Integers(u32 bytes) {
    return FmaPairs(bytes & Twice(0xFF7F), TwoToThe(0), (bytes & Twice(0x80)) | Twice(0xC300));
  }
  static MXMMA_DEVICE u32 Read(const Codes& codes, int pair) {
    return Integers(PickBytes(codes.words[pair / 2], 0x43, pair % 2 ? 0x4342 : 0x4140));
  }
  static MXMMA_DEVICE u32 Pair(u32 low, u32 high, int pair) {
    const u32 bytes = (PickBytes(low, high, 0x1100 + 0x2222 * pair) & Twice(0xFF)) | Twice(0x4300);
    return MultiplyPairs(Integers(bytes), TwoToThe(kShortfall));
  }
};

template <int kMantissaBits>
struct Fp6 : Narrow<Fp6<kMantissaBits>> {
  static constexpr int kBits = 6, kShortfall = 128 - (16 >> kMantissaBits);
  struct Codes {
    u16 halves[3];
  };

  static MXMMA_DEVICE u32 Read(const Codes& codes, int pair) {
    const int start = pair / 2;
    const u32 bits =
        (codes.halves[start] | u32{codes.halves[start + 1]} << 16) >> (12 * pair - 16 * start);
    const u32 both = (bits & 0xFFFF) | (bits << 10 & 0xFFFF0000);
    return (both << 10 & Twice(0x8000)) | (both & Twice(0x1F)) << (7 - kMantissaBits);
  }
};
using E2M3 = Fp6<3>;
using E3M2 = Fp6<2>;

// A table gives 0.75 + element / 32, whose high byte is always 0x3F, and one fma makes that
// element * scale / 32. This fits bfloat16 under every E8M0 scale, and an infinite one gives NaN.
struct E2M1 : Narrow<E2M1> {
  static constexpr int kBits = 4, kShortfall = 5;
  static constexpr float kUnit = 1 << kShortfall;
  using Codes = u32;

  static MXMMA_DEVICE u32 Offsets(u32 scales) { return MultiplyPairs(scales, Twice(0xBF40)); }

  // Those in the low half of `codes`.
  template <bool kBesideWgmma>
  static MXMMA_DEVICE uint2 Four(u32 codes, u32 scales, u32 offsets) {
    // No entry has its top bit set, so each table gives 0 for the codes of the other sign.
    const u32 low_bytes =
        PickBytes(InRegister<kBesideWgmma>(0x4C484440), 0x70605850, codes) +
        PickBytes(InRegister<kBesideWgmma>(0x34383C40), 0x10202830, codes ^ 0x8888);
    return {FmaPairs(PickBytes(low_bytes, 0x3F, 0x4140), scales, offsets),
            FmaPairs(PickBytes(low_bytes, 0x3F, 0x4342), scales, offsets)};
  }
  static MXMMA_DEVICE EightValues Decode(u32 codes, u32 factors) {
    const u32 offsets = Offsets(factors);
    const uint2 low = Four<false>(codes, factors, offsets),
                high = Four<false>(codes >> 16, factors, offsets);
    return {low.x, low.y, high.x, high.y};
  }
  static MXMMA_DEVICE uint2 Quarter(const u32* words, int lane, u32 scale) {
    return Four<true>(PickBytes(words[0], words[1], 0x40 + 0x11 * lane), scale, Offsets(scale));
  }
};

// Looks each byte up at the start of shared memory, where each bank has a copy of the table. That
// takes two thirds of the instructions, which matters with few rows, but also room for a stage.
struct E2M1ByTable : E2M1 {
  static constexpr int kTableBytes = 256 * 128;
  static constexpr float kUnit = 4;  // 6 * 2^127 would overflow.

  static MXMMA_DEVICE void FillTable(int threads) {
    for (u32 i = ThreadIndex(); i < kTableBytes / 16; i += threads) {
      // One code in each half; then its sign goes to bit 15, and the rest to bits 8 to 6.
      const u32 codes = i / 8 * 0x1001 & Twice(15);
      const u32 pair = MultiplyPairs(codes * 0x1040 & Twice(0x81C0), TwoToThe(124));
      reinterpret_cast<uint4*>(SharedMemory())[i] = {pair, pair, pair, pair};
    }
  }
  static MXMMA_DEVICE uint2 Quarter(const u32* words, int lane, u32 scale) {
    const auto look_up = [&](u32 word) {
      const u32 at = DotBytes(word, 128u << 8 * lane, ThreadIndex() % 32 * 4);
      return MultiplyPairs(Load<u32>(SharedMemory() + at), scale);
    };
    return {look_up(words[0]), look_up(words[1])};
  }
};

// These come out as (code - zero point) / kUnit, which is exact for any two bytes. A byte, read as
// a bfloat16, is itself times 2^-133, so one fma raises a pair and takes off their zero point.
template <int kBitCount, bool kIsSigned>
struct Integer {
  static constexpr int kBits = kBitCount, kTableBytes = 0;
  static constexpr float kUnit = 64;
  struct alignas(kBits) Codes {
    u32 words[kBits / 4];
  };

  static MXMMA_DEVICE void FillTable(int) {}

  // What Decode and Quarter take for a zero point.
  static MXMMA_DEVICE u32 Origin(u32 zero_point) {
    if (kIsSigned) return TwoToThe(kBits - 7) | Twice(0x8000);
    return MultiplyPairs(Twice(zero_point), TwoToThe(127) | Twice(0x8000));
  }

  static MXMMA_DEVICE EightValues Decode(const Codes& codes, u32 origin) {
    EightValues values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = codes.words[i * kBits / 16] ^ kSigns;
      // The selector's 8 repeats a top bit of the even codes, which is 0.
      const u32 pair = kBits == 4
                           ? PickBytes(word & 0x0F0F0F0F, word & 0xF0F0F0F0, 0x8480 + 0x0101 * i)
                           : PickBytes(word, 0, 0x4140 + 0x0202 * (i % 2));
      values.pairs[i] = FmaPairs(pair, kFactors, origin);
    }
    return values;
  }

  static MXMMA_DEVICE uint2 Quarter(const u32* words, int lane, u32 origin) {
    const auto decode = [=](const u32* eight) {
      const u32 bytes = kBits == 4 ? PickBytes(eight[0], 0, 0x1111 * lane)
                                   : PickBytes(eight[0], eight[1], 0x1100 + 0x2222 * lane);
      return FmaPairs((bytes ^ kSigns) & (kBits == 4 ? 0x00F0000F : Twice(0xFF)), kFactors, origin);
    };
    return {decode(words), decode(words + kBits / 4)};
  }

 private:
  // With its top bit flipped, a signed code is an unsigned one whose zero point is in the middle.
  static constexpr u32 kSigns = !kIsSigned ? 0 : kBits == 4 ? 0x88888888 : 0x80808080;
  // These are 2^127, but for an odd code of 4 bits, which stays in the high half of its byte.
  static constexpr u32 kFactors = kBits == 4 ? 0x7D007F00 : 0x7F007F00;
};
using I4 = Integer<4, true>;
using U4 = Integer<4, false>;
using I8 = Integer<8, true>;
using U8 = Integer<8, false>;

template <class Element>
constexpr bool kIsAnInteger = false;
template <int kBits, bool kIsSigned>
constexpr bool kIsAnInteger<Integer<kBits, kIsSigned>> = true;

// Scales. Those of one byte have Both(stored), a pair in which NaN may come as infinity.

enum class Scaling { kNone, kPowers, kFloat8, kFloat16, kBfloat16, kFloat32 };

struct NoScale {
  static constexpr Scaling kKind = Scaling::kNone;
  using Stored = u8;
  static MXMMA_DEVICE u32 Both(u8) { return TwoToThe(0); }
  static MXMMA_DEVICE float Widen(u8) { return 1; }
};

struct E8M0Scale {
  static constexpr Scaling kKind = Scaling::kPowers;
  using Stored = u8;
  // Byte 0 is the subnormal 2^-127.
  static MXMMA_DEVICE u32 Both(u8 byte) { return Max(byte * Twice(0x80), Twice(0x40)); }
  static MXMMA_DEVICE float Widen(u8 byte) { return WidenHalf(SpoilInfinity(Both(byte)), 0); }
};

struct E4M3Scale {
  static constexpr Scaling kKind = Scaling::kFloat8;
  using Stored = u8;
  static MXMMA_DEVICE u32 Both(u8 byte) {
    const u32 factors = (byte & 0x7F) == 0x7F ? kNans : TwoToThe(E4M3::kShortfall);
    return MultiplyPairs(E4M3::Pick(byte, 0, 0x8080), factors);
  }
  static MXMMA_DEVICE float Widen(u8 byte) { return WidenHalf(Both(byte), 0); }
};

struct F32Scale : F32 {
  static constexpr Scaling kKind = Scaling::kFloat32;
};

struct BF16Scale : BF16 {
  static constexpr Scaling kKind = Scaling::kBfloat16;
};

struct F16Scale : F16 {
  static constexpr Scaling kKind = Scaling::kFloat16;
};

// What an unsigned integer has beside each scale: its value is scale * (code - Point) + Offset.

struct NoZero {
  using Stored = u8;
  static constexpr int kBytes = 0;
  static constexpr bool kIsOffset = false;
  static MXMMA_DEVICE u32 Point(const u8*) { return 0; }
  static MXMMA_DEVICE float Offset(const u8*) { return 0; }
};

struct ZeroPoint : NoZero {
  static constexpr int kBytes = 1;
  static MXMMA_DEVICE u32 Point(const u8* stored) { return *stored; }
};

template <class Type>
struct FloatOffset : NoZero {
  using Stored = typename Type::Stored;
  static constexpr int kBytes = Type::kBits / 8;
  static constexpr bool kIsOffset = true;
  static MXMMA_DEVICE float Offset(const u8* stored) { return Type::Widen(Load<Stored>(stored)); }
};

// With scales from the inverse of this up to it, no kernel loses a bit of any element.
constexpr float kLargestOrdinary = 0x1p100f;

MXMMA_DEVICE bool IsTiny(float size) { return size > 0 && size < 1 / kLargestOrdinary; }

// As the size of a block. No row is longer.
constexpr int kWholeRow = 1 << 28;

template <class ElementType, class ScaleType = NoScale, int kBlockSize = 0, class ZeroType = NoZero>
struct Format {
  using Element = ElementType;
  using Scale = ScaleType;
  using Zero = ZeroType;
  using Codes = typename Element::Codes;
  static constexpr int kBits = Element::kBits, kBlock = kBlockSize;
  static constexpr bool kIsInteger = kIsAnInteger<Element>;
  static constexpr Scaling kScaling = Scale::kKind;
  static constexpr int kScaleBytes = kBlock ? sizeof(typename Scale::Stored) : 0;

  // In a row of `k` elements.
  static MXMMA_DEVICE constexpr int Blocks(int k) {
    return kBlock ? CeilDiv(k, Max(kBlock, 1)) : 0;
  }
  static MXMMA_DEVICE constexpr int ScaleBytes(int k) { return Blocks(k) * kScaleBytes; }
};

// Eight narrow floats with no scale. A NaN keeps to its own place.
template <class Element>
MXMMA_DEVICE EightValues Unscaled(const typename Element::Codes& codes) {
  return Element::Decode(codes, TwoToThe(Element::kShortfall));
}
template <>
MXMMA_DEVICE EightValues Unscaled<E4M3>(const E4M3::Codes& codes) {
  const u32 low = codes.words[0], high = codes.words[1];
  return {E4M3::Pair(low, 0, 0), E4M3::Pair(low, 0, 1), E4M3::Pair(high, 0, 0),
          E4M3::Pair(high, 0, 1)};
}

}  // namespace mxmma
