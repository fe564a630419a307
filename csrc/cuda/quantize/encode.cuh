// From float32 to codes, with the bits of jax_mxmma/_backends/xla_rounding.py.
//
// A Grid has an element's kBits, kMantissaBits, kMinExponent, kLargest and kIsInteger.

#pragma once

#include "common.cuh"

namespace mxmma {

// Divides magnitudes by a number from 2^-126 to 2^126. With the nearest reciprocal, one correction
// by the exact remainder gives the nearest quotient. One below 2^-100 may be a step off, and one
// below 2^-126 is zero.
class Divider {
 public:
  MXMMA_DEVICE explicit Divider(float divisor)
      : power_(PowerOfTwo(127 - int(BitsOfFloat(divisor) >> 23))),
        significand_(Significand(divisor)),
        inverse_(NearestReciprocal(significand_)) {}

  MXMMA_DEVICE float operator()(float magnitude) const {
    const float x = MultiplyFlushing(magnitude, power_), rough = MultiplyFlushing(x, inverse_);
    return fmaf(fmaf(-rough, significand_, x), inverse_, rough);
  }

 private:
  float power_, significand_, inverse_;
};

// A saturated magnitude, and the power of two at which its steps' size begins.
template <class Grid>
struct Binade {
  static constexpr u32 kLeastBits = (127 + Grid::kMinExponent) << 23;
  static constexpr int kSpareBits = 23 - Grid::kMantissaBits;

  float magnitude;
  u32 bits;
  bool is_negative;

  MXMMA_DEVICE explicit Binade(float value) : is_negative(BitsOfFloat(value) >> 31) {
    magnitude = fminf(fabsf(value), Grid::kLargest + (Grid::kIsInteger && is_negative));
    bits = Grid::kIsInteger ? kLeastBits : Max(BitsOfFloat(magnitude) & kInfinityBits, kLeastBits);
  }

  // A count of steps that reaches the next power of two carries into the exponent's field.
  MXMMA_DEVICE u32 Code(u32 steps) const {
    const u32 code = steps + ((bits - kLeastBits) >> kSpareBits);
    if (Grid::kIsInteger) return (is_negative ? -code : code) & ((1 << Grid::kBits) - 1);
    return code | u32{is_negative} << (Grid::kBits - 1);
  }
};

// To nearest even.
template <class Grid>
MXMMA_DEVICE u32 Encode(float value) {
  const Binade<Grid> binade(value);
  // The last bit of this number is worth one step, so the sum does the rounding.
  const float large = FloatWithBits(binade.bits + (Binade<Grid>::kSpareBits << 23));
  return binade.Code(BitsOfFloat(AddFlushing(binade.magnitude, large)) & 0xFF);
}

// Away from zero where the fraction of a step exceeds `threshold` / 2^24.
template <class Grid>
MXMMA_DEVICE u32 Encode(float value, u32 threshold) {
  const Binade<Grid> binade(value);
  const int exponent = 24 + Grid::kMantissaBits + 127 - int(binade.bits >> 23);
  const u32 fine_steps = ceilf(MultiplyFlushing(binade.magnitude, PowerOfTwo(exponent)));
  return binade.Code((fine_steps + (0xFFFFFF - threshold)) >> 24);
}

// The draws of stochastic rounding.

MXMMA_DEVICE u32 Mix(u32 bits) {
  bits = (bits ^ bits >> 16) * kFirstMixer;
  return (bits ^ bits >> 13) * kSecondMixer;
}
MXMMA_DEVICE u32 Hash(u32 bits) {
  bits = Mix(bits);
  return bits ^ bits >> 16;
}
MXMMA_DEVICE u32 StreamState(const u32* key, int stream) {
  return Hash(Hash(key[0] + (stream + 1) * kGolden) ^ key[1]);
}

}  // namespace mxmma
