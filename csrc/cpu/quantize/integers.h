// Floats to groups of integers, each with a wide scale and perhaps a zero point.

#pragma once

#include <algorithm>
#include <optional>

#include "cpu/quantize/scale.h"

namespace mxmma::cpu {
namespace {

// How the values of each step of a patch become elements: divided, moved, and clamped.
struct IntegerSteps {
  alignas(64) float scale[kPatchSteps], point[kPatchSteps], low[kPatchSteps], high[kPatchSteps];
  int32_t scale_bits[kPatchSteps];
};

// The bits of how far each step's block reaches from zero, on the side that `sign` flips upwards.
MXMMA_INLINE void FindReaches(const float* x, const Patch& patch, int block, int32_t sign,
                              int32_t* reaches) {
  const int steps = patch.length / kStep, count = patch.lines * steps;
  for (int first = 0; first < count; first += kLanes) {
    Ints lanes[kLanes] = {};
    ForEachSum<kLanes, kVectors>([&](int i, int v) {
      const float* step = x + Min(first + i, count - 1) * kStep;
      lanes[i] = Larger(lanes[i], Load<Ints>(step + v * kLanes) ^ sign);
    });
    const Ints largest = LargestOfEach(lanes);
    Store(reaches + first, largest & (largest >= kNormalBits));
  }
  for (int line = 0; block > kStep && line < patch.lines; ++line, reaches += steps) {
    for (int first = 0; first < steps; first += block / kStep) {
      int32_t* end = reaches + Min(first + block / kStep, steps);
      std::fill(reaches + first, end, *std::max_element(reaches + first, end));
    }
  }
}

// Rounds positive normal floats up to `type`, or to NaN beyond it. Gives their bits in that type.
MXMMA_INLINE Ints RoundUpTo(const Element& type, Floats& x) {
  if (type.bits == 32) return (Ints)x;
  if (type.exponent_bits == 8) {
    x = (Floats)(((Ints)x + 0xffff) & ~0xffff);
    return (Ints)x >> 16;
  }
  constexpr Grid kHalf = {16, 10, -14, 0x7bff, 65504};
  const Encoder<false> encoder(kHalf);
  const Ints fits = x <= kHalf.largest, code = encoder.Past(x, Floats{});
  x = Select(fits, encoder.Value(code), Splat<Floats>(kNan));
  return Select(fits, code, Splat<Ints>(0x7e00));
}

// For magnitudes up to 2^22.
MXMMA_INLINE Ints NearestWhole(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4b400000; }

MXMMA_INLINE void ChooseIntegerScales(const Rounding& rounding, Ints below_bits, Ints above_bits,
                                      IntegerSteps& out, int first) {
  const Element& type = rounding.group_scale;
  const float top = rounding.element.largest;
  const Ints is_finite = Larger(below_bits, above_bits) < kInfinityBits;
  const Floats below = (Floats)(below_bits & is_finite), above = (Floats)(above_bits & is_finite);
  const Floats far = Larger(below, above), near = Smaller(below, above);
  const bool takes_sign = !rounding.has_zero_point && rounding.element.bits < 8;

  Floats size = far / top;
  if (rounding.has_zero_point) {
    size += near / top;
  } else if (takes_sign) {
    size = Larger(far / (top + 1), near / top);
  } else {
    size = (Floats)((Ints)size + (size * top == __builtin_inff()));
  }
  size = Larger(size, Splat<Floats>(0x1p-126f));
  Ints bits = RoundUpTo(type, size) & (far > 0);
  const Ints is_live = (far > 0) & (size == size);
  const Ints is_negative = takes_sign ? above > below : Ints{};
  bits |= is_negative & int32_t(1u << (type.bits - 1));
  const int32_t nan = type.bits == 32 ? 0x7fc00000 : type.exponent_bits == 8 ? 0x7fc0 : 0x7e00;
  Store(out.scale_bits + first, Select(is_finite, bits, Splat<Ints>(nan)));
  Store(out.scale + first, Select(is_negative, -size, size));

  Floats point = {};
  if (rounding.has_zero_point)
    point = Smaller(ToFloats(NearestWhole(below / size)), top + Floats{});
  // No value may round up past float32's largest.
  const Floats room = Smaller(std::numeric_limits<float>::max() / size, Splat<Floats>(512.0f));
  Floats most = ToFloats(__builtin_convertvector(room, Ints));
  most = Select(most * size == __builtin_inff(), most - 1, most);
  const float bottom = rounding.has_zero_point ? 0 : -top - 1;
  Store(out.point + first, (Ints)point & is_live);
  Store(out.low + first, (Ints)Larger(point - most, bottom + Floats{}) & is_live);
  Store(out.high + first, (Ints)Smaller(point + most, top + Floats{}) & is_live);
}

template <int kBits, Draws kDraws>
MXMMA_INLINE void EncodeIntegers(const float* x, const IntegerSteps& steps, int step,
                                 const uint32_t* seeds, int middle, uint8_t* data) {
  Ints codes[kVectors];
  MXMMA_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Floats units = Load<Floats>(x + step * kStep + v * kLanes) / steps.scale[step];
    units = Larger(units + steps.point[step], Splat<Floats>(steps.low[step]));
    units = Smaller(units, Splat<Floats>(steps.high[step]));
    if constexpr (kDraws == Draws::kNone) {
      codes[v] = NearestWhole(units);
    } else {
      const Floats size = (Floats)MagnitudeBits(units);
      const Ints whole = __builtin_convertvector(size, Ints);
      const Floats threshold = Thresholds<kDraws>(seeds[step], LaneIndex() + v * kLanes);
      const Ints rounded = whole - (size - ToFloats(whole) > threshold);
      codes[v] = Select(units < 0, -rounded, rounded);
    }
    codes[v] -= middle;
  }
  PackBytes<kBits>((Saturate(codes) + uint8_t(middle)) & uint8_t((1 << kBits) - 1), data);
}

// `x` holds the patch's values, and `seeds` those of its steps if it draws.
template <int kBits, Draws kDraws>
void QuantizeIntegers(const Lines& lines, const Patch& patch, const float* x, const uint32_t* seeds,
                      Lookahead& ahead) {
  const Rounding& rounding = lines.rounding;
  const int steps = patch.length / kStep, scale_bytes = rounding.group_scale.bits / 8;
  int32_t below[kPatchSteps], above[kPatchSteps];
  FindReaches(x, patch, rounding.block, INT32_MIN, below);
  FindReaches(x, patch, rounding.block, 0, above);
  IntegerSteps chosen;
  for (int i = 0; i < patch.lines * steps; i += kLanes)
    ChooseIntegerScales(rounding, Load<Ints>(below + i), Load<Ints>(above + i), chosen, i);

  // Unsigned codes pass through signed bytes.
  const int middle = rounding.has_zero_point ? 128 : 0;
  const int64_t line_blocks = CeilDiv(lines.length, rounding.block);
  std::optional<Fetcher> fetch;
  for (int line = 0, step = 0; line < patch.lines; ++line) {
    uint8_t* data = lines.data + Position(lines, patch, line) / 8 * kBits;
    int64_t block = (patch.line + line) * line_blocks + patch.start / rounding.block;
    for (int i = 0; i < patch.length; i += kStep, ++step, data += kStep * kBits / 8) {
      if (step % kGroupSteps == 0) fetch.emplace(ahead);
      (*fetch)(step % kGroupSteps);
      EncodeIntegers<kBits, kDraws>(x, chosen, step, seeds, middle, data);
      if (i & (rounding.block - 1)) continue;
      uint8_t* scale = lines.scale + block * scale_bytes;
      const int32_t bits = chosen.scale_bits[step];
      scale_bytes == 2 ? Store<uint16_t>(scale, bits) : Store(scale, bits);
      if (rounding.has_zero_point) lines.zero_point[block] = chosen.point[step];
      ++block;
    }
  }
}

template <Draws kDraws>
auto ChooseIntegerQuantizer(const Rounding& rounding) {
  return rounding.element.bits == 4 ? QuantizeIntegers<4, kDraws> : QuantizeIntegers<8, kDraws>;
}

}  // namespace
}  // namespace mxmma::cpu
