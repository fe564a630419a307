// The scales of a group's blocks.

#pragma once

#include "cpu/routes/quantize_encode.h"

namespace mxmma::cpu {
namespace {

// The bits of the largest magnitude in each lane. NaN lies above infinity.
template <int kCount>
MXMMA_INLINE Ints LargestInLanes(const float* x) {
  Ints largest = MagnitudeBits(Load<Floats>(x));
  MXMMA_UNROLL
  for (int i = kLanes; i < kCount; i += kLanes) {
    largest = Larger(largest, MagnitudeBits(Load<Floats>(x + i)));
  }
  return largest;
}

// The same for each of kLanes blocks, or of fewer, and then the last one repeats.
template <int kBlock>
MXMMA_INLINE Ints LargestInBlocks(const float* x, int blocks) {
  Ints lanes[kLanes];
  if (blocks >= kLanes) {
    MXMMA_UNROLL
    for (int b = 0; b < kLanes; ++b) lanes[b] = LargestInLanes<kBlock>(x + b * kBlock);
  } else {
    for (int b = 0; b < kLanes; ++b) {
      lanes[b] = LargestInLanes<kBlock>(x + Min(b, blocks - 1) * kBlock);
    }
  }
  return LargestOfEach(lanes);
}

// Says for each lane whether it meets one.
MXMMA_INLINE Ints Subnormals(const Group& group) {
  Words least = ~Words{};
  for (int i = 0; i < group.steps * kStep; i += kStep) {
    MXMMA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      least = Smaller(least, 2 * Load<Words>(group.x + i + v * kLanes) - 1);
    }
  }
  return least < 2 * kNormalBits - 1;
}

// Copies bytes that are mostly a few whole words.
MXMMA_INLINE void CopyShort(uint8_t* to, const uint8_t* from, int count) {
  int i = 0;
  for (; i + 16 <= count; i += 16) std::memcpy(to + i, from + i, 16);
  for (; i + 4 <= count; i += 4) std::memcpy(to + i, from + i, 4);
  for (; i < count; ++i) to[i] = from[i];
}

// The scale bytes of a group.
class ScaleBytes {
 public:
  MXMMA_INLINE void Set(int first, Ints bytes) { signed_[first / kLanes] = bytes - 128; }

  MXMMA_INLINE void StoreTo(uint8_t* out, int count) const {
    const Bytes bytes = Saturate(signed_) ^ 128;
    CopyShort(out, reinterpret_cast<const uint8_t*>(&bytes), count);
  }

 private:
  static_assert(2 * kGroupSteps == kStep);
  Ints signed_[kVectors] = {};
};

// Multiplies a block by 2^exponent, even if it holds subnormals or no float is that large.
void ScaleCarefully(const float* x, int exponent, float* out) {
  auto power = [](int exponent) { return PowerOfTwo(Splat<Ints>(Larger(exponent, -127))); };
  const int within = Min(exponent, 127);
  for (int i = 0; i < kStep; i += kLanes) {
    const Floats value = Load<Floats>(x + i);
    const Ints bits = MagnitudeBits(value);
    const Floats scaled =
        Select(bits < kNormalBits, ToFloats(bits) * 0x1p-75f * power(exponent - 74),
               (Floats)bits * power(within) * power(exponent - within));
    Store(out + i, (Ints)scaled | ((Ints)value ^ bits));
  }
}

// These two choose a group's scales. Where `EncodeGroup` could not take its values as they are,
// such as in a block that is not finite, they leave it better ones in `scratch`.

MXMMA_INLINE void ScaleByPowers(const Rounding& rounding, Group& group, float* scratch,
                                uint8_t* scale) {
  const int top_exponent = (Load<int32_t>(&rounding.element.largest) >> kMantissaBits) - 127;
  ScaleBytes bytes;
  // A subnormal shows only under a tiny scale, or by chance. A rotation leaves none.
  Ints needs_care = group.seeds && !rounding.rotation ? Subnormals(group) : Ints{};
  MXMMA_UNROLL
  for (int first = 0; first < kGroupSteps; first += kLanes) {
    if (first >= group.steps) break;
    const Ints largest = LargestInBlocks<kStep>(group.x + first * kStep, group.steps - first);
    const Ints field = (Ints)(((Words)largest + rounding.scale_carry) >> kMantissaBits);
    const Ints byte =
        Smaller(Larger(field - (top_exponent + rounding.shift), Ints{}), Splat<Ints>(254));
    bytes.Set(first, Select(largest < kInfinityBits, byte, Splat<Ints>(255)));
    Store(group.scales + first, PowerOfTwo(Smaller(127 - rounding.shift - byte, Splat<Ints>(127))));
    needs_care |= (largest >= kInfinityBits) | ((byte < 64) & (largest != 0));
  }
  bytes.StoreTo(scale, group.steps);

  if (!Any(needs_care)) return;
  for (int b = 0; b < group.steps; ++b) {
    ScaleCarefully(group.x + b * kStep, 127 - rounding.shift - scale[b], scratch + b * kStep);
    if (scale[b] == 255) std::memset(scratch + b * kStep, 0, kStep * sizeof(float));
    group.scales[b] = 1;
  }
  group.x = scratch;
}

MXMMA_INLINE void ScaleTwice(const Rounding& rounding, float global_scale, Group& group,
                             float* scratch, uint8_t* scale) {
  constexpr int kNanByte = 0x7f;
  const Encoder<false> encoder(rounding.scale);
  const int blocks = 2 * group.steps;
  ScaleBytes bytes;
  Ints needs_care = {};
  for (int first = 0; first < blocks; first += kLanes) {
    const Ints largest = LargestInBlocks<kRun>(group.x + first * kRun, blocks - first);
    const Floats wanted = (Floats)largest / global_scale * (1 / rounding.element.largest);
    const Ints code =
        rounding.rounds_scales_up ? encoder.Past(wanted, Floats{}) : encoder.Nearest(wanted);
    const Ints byte =
        Smaller(Larger(code, Splat<Ints>(1)), Splat<Ints>(rounding.scale.largest_code));
    bytes.Set(first, Select(largest < kInfinityBits, byte & (largest >= kNormalBits),
                            Splat<Ints>(kNanByte)));
    Store(group.scales + first, encoder.Value(byte));
    needs_care |= largest >= kInfinityBits;
  }
  bytes.StoreTo(scale, blocks);

  if (!Any(needs_care)) return;
  for (int b = 0; b < blocks; ++b) {
    Store(scratch + b * kRun, scale[b] == kNanByte ? Run{} : Load<Run>(group.x + b * kRun));
  }
  group.x = scratch;
}

}  // namespace
}  // namespace mxmma::cpu
