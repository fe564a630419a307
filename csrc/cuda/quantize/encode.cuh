// From float32 to codes, with the bits of jax_mxmma/_backends/xla/quantizing.py.
//
// A Grid has an element's kBits, kMantissaBits, kMinExponent, kLargest and kIsInteger.

#pragma once

#include "common.cuh"

namespace mxmma {

// Divides by a number from 2^-126 to 2^126. With the nearest reciprocal, one correction
// by the exact remainder gives the nearest quotient. One below 2^-100 may be a step off, and one
// below 2^-126 is zero.
class Divider {
 public:
  MXMMA_DEVICE explicit Divider(float divisor)
      : power_(PowerOfTwo(127 - int(BitsOfFloat(divisor) >> 23))),
        significand_(Significand(divisor)),
        inverse_(NearestReciprocal(significand_)) {}

  // The signs are arranged so that a zero keeps its own.
  MXMMA_DEVICE float operator()(float value) const {
    const float x = MultiplyFlushing(value, power_), rough = MultiplyFlushing(x, inverse_);
    return fmaf(-fmaf(rough, significand_, -x), inverse_, rough);
  }

 private:
  float power_, significand_, inverse_;
};

// The magnitude of `value`, saturated.
template <class Grid>
MXMMA_DEVICE float Saturate(float value) {
  return fminf(fabsf(value), Grid::kLargest + (Grid::kIsInteger && value < 0));
}

// The power of two from which a magnitude's steps have their size.
template <class Grid>
MXMMA_DEVICE float Binade(float magnitude) {
  const float least = PowerOfTwo(Grid::kMinExponent);
  if (Grid::kIsInteger) return least;
  return fmaxf(FloatWithBits(BitsOfFloat(magnitude) & kInfinityBits), least);
}

// The code of so many steps of a binade, with the sign of `value`. A count that reaches the next
// power of two carries into the exponent's field.
template <class Grid>
MXMMA_DEVICE u32 Code(float value, float binade, u32 steps) {
  const u32 sign = BitsOfFloat(value) >> 31;
  if (Grid::kIsInteger) return (sign ? -steps : steps) & ((1 << Grid::kBits) - 1);
  constexpr u32 kLeastField = (127 + Grid::kMinExponent) << Grid::kMantissaBits;
  const u32 field = (BitsOfFloat(binade) >> (23 - Grid::kMantissaBits)) - kLeastField;
  return (sign << (Grid::kBits - 1)) + field + steps;
}

// To nearest even.
template <class Grid>
MXMMA_DEVICE u32 Encode(float value) {
  const float magnitude = Saturate<Grid>(value), binade = Binade<Grid>(magnitude);
  // The last bit of this sum is worth one step, so the addition does the rounding.
  const float sum = fmaf(binade, PowerOfTwo(23 - Grid::kMantissaBits), magnitude);
  return Code<Grid>(value, binade, BitsOfFloat(sum) & 0xFF);
}

// Away from zero where the fraction of a step exceeds `threshold` / 2^24.
template <class Grid>
MXMMA_DEVICE u32 Encode(float value, u32 threshold) {
  const float magnitude = Saturate<Grid>(value), binade = Binade<Grid>(magnitude);
  // This is 2^24 over the size of a step.
  constexpr u32 kExponents = u32(2 * 127 + 24 + Grid::kMantissaBits) << 23;
  const float fineness = FloatWithBits(kExponents - BitsOfFloat(binade));
  const u32 fine_steps = ceilf(MultiplyFlushing(magnitude, fineness));
  return Code<Grid>(value, binade, (fine_steps + (0xFFFFFF - threshold)) >> 24);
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
