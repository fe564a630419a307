// Stored elements to floats.
//
// A decoder reads run 0 or 1 of the kStep elements at an address, and never a byte beyond them.
// What it returns, times its `factor`, is exactly the elements' values.

#pragma once

#include "cpu/isa/vector.h"

namespace mxmma::cpu {
namespace {

// Moves the fields of a small float to where float16 has them, which also gets subnormals right.
template <int kWidth>
struct MinifloatDecoder {
  static constexpr int kBits = kWidth;

  explicit MinifloatDecoder(const Format& format) : shift(5 - format.exponent_bits) {
    const int mantissa_bits = kBits - 1 - format.exponent_bits;
    const int lowest = 1 << (10 - mantissa_bits), top_code = (1 << (kBits - 1)) - 1;
    factor = format.unit() * (0x4000 << mantissa_bits);
    fields = Splat<Codes>(static_cast<uint16_t>(0x8000 | top_code * lowest));
    const bool top_is_nan = format.values[top_code] != format.values[top_code];
    nan_carry = Splat<Codes>(static_cast<uint16_t>(top_is_nan ? lowest : 0));
  }

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    Codes half = (Codes)((SignedCodes)Spread<kBits>(data, run) >> shift) & fields;
    if (kBits == 8) half |= (half + nan_carry) & 0x4000;
    return HalvesToFloats(half);
  }

  int shift;
  float factor;
  Codes fields, nan_carry;
};

template <int kWidth>
struct IntegerDecoder {
  static constexpr int kBits = kWidth;

  explicit IntegerDecoder(const Format& format)
      : factor(format.unit()),
        mask(Splat<SignedCodes>(static_cast<int16_t>(format.min_count ? -1 : (1 << kBits) - 1))) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    return ShortsToFloats(((SignedCodes)Spread<kBits>(data, run) >> (16 - kBits)) & mask);
  }

  float factor;
  SignedCodes mask;
};

template <int kWidth, int kExponentBits>
struct WideDecoder {
  static constexpr int kBits = kWidth;
  static constexpr float factor = 1;

  explicit WideDecoder(const Element&) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    data += run * kRun * kBits / 8;
    if (kExponentBits == 5) return HalvesToFloats(Load<Codes>(data));
    Run result;
    MXMMA_UNROLL
    for (int v = 0; v < kRunVectors; ++v, data += kLanes * kBits / 8) {
      result.v[v] = kBits == 32 ? Load<Floats>(data) : BfloatsToFloats(Load<Halves>(data));
    }
    return result;
  }
};

template <typename Visitor>
MXMMA_INLINE auto WithWideDecoder(const Element& format, Visitor visit) {
  if (format.bits == 32) return visit(WideDecoder<32, 8>(format));
  if (format.exponent_bits == 8) return visit(WideDecoder<16, 8>(format));
  return visit(WideDecoder<16, 5>(format));
}

template <typename Visitor>
auto WithDecoder(const Format& format, Visitor visit) {
  if (format.bits > 8) return WithWideDecoder(format, visit);
  if (format.is_integer()) {
    return format.bits == 8 ? visit(IntegerDecoder<8>(format)) : visit(IntegerDecoder<4>(format));
  }
  if (format.bits == 8) return visit(MinifloatDecoder<8>(format));
  return format.bits == 6 ? visit(MinifloatDecoder<6>(format)) : visit(MinifloatDecoder<4>(format));
}

}  // namespace
}  // namespace mxmma::cpu
