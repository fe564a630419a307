// Weights as one or two terms of bfloat16, with all their scales. Across blocks, no scale is common
// to the terms of a sum.
//
// What bfloat16 cannot hold becomes infinity or NaN, and so does every result that it is a part of.
// That is how the kernels which follow know what to work out again.

#pragma once

#include "product.cuh"

namespace mxmma {

static_assert(kTerms == 1 || kTerms == 2);

MXMMA_DEVICE float Nan() { return FloatWithBits(kNans); }

// In one term, weights can take only a power of two from their global scale. Its significand must
// be that of the matrix's `first`, which then multiplies the sums.
MXMMA_DEVICE float PowerIn(float global_scale, float first) {
  const float power = FloatWithBits(BitsOfFloat(global_scale) & ~kMantissaMask);
  return power * Significand(first) == global_scale ? power : Nan();
}

// A pair of floats as kCount pairs of bfloat16, each for what those before it have left over.
template <int kCount>
MXMMA_DEVICE void SplitPair(float low, float high, u32 (&terms)[kCount]) {
#pragma unroll
  for (u32& term : terms) {
    term = RoundToPair(low, high);
    low -= WidenHalf(term, 0), high -= WidenHalf(term, 1);
  }
}

// Neighbours within one block of `b`. Each is `element * scale + offset`.
template <int kEights>
struct Factors {
  EightValues elements[kEights];
  float scale, offset;

  MXMMA_DEVICE Factors(const B::Codes (&codes)[kEights], B::Scale::Stored stored, const u8* zero,
                       float global_scale)
      : scale(B::Scale::Widen(stored) * global_scale), offset(B::Zero::Offset(zero)) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      elements[i] = Decode<B>(codes[i], zero);
      for (const u32 pair : elements[i].pairs) bits |= pair;
    }
    // A block of zeros often has the least scale.
    const bool has_values = bits & Twice(0x7FFF);
    const bool is_lost = (IsTiny(fabsf(scale)) & has_values) | IsTiny(fabsf(offset));
    if (kMayBeTiny && is_lost) scale = Nan();
    if (B::kIsInteger) scale *= B::Element::kUnit;
  }

 private:
  static constexpr bool kMayBeTiny =
      kHasColumnScales ||
      (B::kBlock && B::kScaling != Scaling::kFloat8 && B::kScaling != Scaling::kFloat16);

  template <class F>
  static MXMMA_DEVICE EightValues Decode(const B::Codes& codes, const u8* zero) {
    using Element = typename F::Element;
    if constexpr (F::kIsInteger) {
      return Element::Decode(codes, Element::Origin(F::Zero::Point(zero)));
    } else {
      return Unscaled<Element>(codes);
    }
  }
};

// Makes the terms of pairs of elements, whose halves may be from two blocks. With one term, the
// scales must be exact in bfloat16.
class Scaler {
 public:
  template <int kEights>
  MXMMA_DEVICE Scaler(const Factors<kEights>& low, const Factors<kEights>& high)
      : scales_{low.scale, high.scale}, offsets_{low.offset, high.offset} {
    SplitPair(low.scale, high.scale, scale_terms_);
  }

  MXMMA_DEVICE void Apply(u32 pair, u32 (&terms)[kTerms]) const {
    if (B::Zero::kIsOffset) {
      // The offset may cancel, so each weight is formed before it is split.
      const auto form = [&](int i) { return fmaf(WidenHalf(pair, i), scales_[i], offsets_[i]); };
      return SplitPair(form(0), form(1), terms);
    }
    terms[0] = MultiplyPairs(pair, scale_terms_[0]);
    if (kTerms == 2) {
      const u32 rounded_off = FmaPairs(pair, scale_terms_[0], NegatePair(terms[0]));
      terms[kTerms - 1] = FmaPairs(pair, scale_terms_[kTerms - 1], rounded_off);
    }
  }

 private:
  float scales_[2], offsets_[2];
  u32 scale_terms_[kTerms];
};

}  // namespace mxmma
