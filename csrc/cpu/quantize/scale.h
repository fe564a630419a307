// The scales of a group's blocks.

#pragma once

#include "cpu/quantize/encode.h"

namespace mxmma::cpu {
namespace {

constexpr int kPatchSteps = kPatchElements / kStep;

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

MXMMA_INLINE int32_t LargestLane(Ints x) {
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = Larger(largest, x[lane]);
  return largest;
}

// The bits of the largest magnitude in each step, and in more up to a whole vector.
MXMMA_INLINE void FindStepPeaks(const float* x, int steps, int32_t* peaks) {
  for (int first = 0; first < steps; first += kLanes) {
    Store(peaks + first, LargestInBlocks<kStep>(x + first * kStep, steps - first));
  }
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
// Magnitudes are first clamped to the bits `limit`.
void ScaleCarefully(const float* x, int exponent, int32_t limit, float* out) {
  auto power = [](int exponent) { return PowerOfTwo(Splat<Ints>(Larger(exponent, -127))); };
  const int within = Min(exponent, 127);
  for (int i = 0; i < kStep; i += kLanes) {
    const Floats value = Load<Floats>(x + i);
    const Ints own = MagnitudeBits(value), bits = Smaller(own, Splat<Ints>(limit));
    const Floats scaled =
        Select(bits < kNormalBits, ToFloats(bits) * 0x1p-75f * power(exponent - 74),
               (Floats)bits * power(within) * power(exponent - within));
    Store(out + i, (Ints)scaled | ((Ints)value ^ own));
  }
}

// These two choose a group's scales. Where `EncodeGroup` could not take its values as they are,
// such as in a block that is not finite, they leave it better ones in `scratch`.

MXMMA_INLINE void ScaleByPowers(const Rounding& rounding, Group& group, float* scratch) {
  uint8_t* scale = group.scale_bytes;
  const int top_exponent = (Load<int32_t>(&rounding.element.largest) >> kMantissaBits) - 127;
  // Anything larger could round to 2^128.
  const int32_t limit = kInfinityBits - (kNormalBits >> rounding.element.mantissa_bits);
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
    needs_care |= (largest > limit) | ((byte < 64) & (largest != 0));
  }
  bytes.StoreTo(scale, group.steps);

  if (!Any(needs_care)) return;
  for (int b = 0; b < group.steps; ++b) {
    ScaleCarefully(group.x + b * kStep, 127 - rounding.shift - scale[b], limit,
                   scratch + b * kStep);
    if (scale[b] == 255) std::memset(scratch + b * kStep, 0, kStep * sizeof(float));
    group.scales[b] = 1;
  }
  group.x = scratch;
}

MXMMA_INLINE void ScaleTwice(const Lines& lines, Group& group, float* scratch) {
  uint8_t* scale = group.scale_bytes;
  constexpr int kNanByte = 0x7f;
  const Rounding& rounding = lines.rounding;
  const Encoder<false> encoder(rounding.scale);
  const int blocks = 2 * group.steps;
  ScaleBytes bytes;
  Ints needs_care = {};
  for (int first = 0; first < blocks; first += kLanes) {
    const Ints largest = LargestInBlocks<kRun>(group.x + first * kRun, blocks - first);
    const Floats wanted = (Floats)largest / lines.global_scale * (1 / rounding.element.largest);
    const Ints code =
        rounding.rounds_scales_up ? encoder.Past(wanted, Floats{}) : encoder.Nearest(wanted);
    const Ints byte =
        Smaller(Larger(code, Splat<Ints>(1)), Splat<Ints>(rounding.scale.largest_code));
    bytes.Set(first, Select(largest < kInfinityBits, byte & (largest >= kNormalBits),
                            Splat<Ints>(kNanByte)));
    if (!lines.fences) Store(group.scales + first, encoder.Value(byte));
    needs_care |= largest >= kInfinityBits;
  }
  bytes.StoreTo(scale, blocks);

  if (!Any(needs_care)) return;
  for (int b = 0; b < blocks; ++b) {
    Store(scratch + b * kRun, scale[b] == kNanByte ? Run{} : Load<Run>(group.x + b * kRun));
  }
  group.x = scratch;
}

// Writes the float32 scales of a whole patch, since their blocks may straddle groups, and gives a
// divisor for each step. Returns the values to encode, as the two above leave them.
MXMMA_INLINE const float* ScaleByFloats(const Lines& lines, const Patch& patch, const float* x,
                                        float* scratch, float* divisors) {
  const Rounding& rounding = lines.rounding;
  const int steps = patch.length / kStep;
  const int block_steps = rounding.block == kWhole ? steps : kLongBlock / kStep;
  const bool finds_peaks = rounding.block != kWhole && !rounding.has_squares();
  int32_t step_peaks[kPatchSteps];
  if (finds_peaks) FindStepPeaks(x, patch.lines * steps, step_peaks);

  const int64_t line_bytes = rounding.ScaleBytes(lines.length);
  for (int i = 0; i < patch.lines; ++i) {
    const int64_t line = patch.line + i;
    int64_t place = line * line_bytes + patch.start / kLongBlock * sizeof(float);
    for (int first = i * steps; first < (i + 1) * steps; first += block_steps) {
      const int end = Min(first + block_steps, (i + 1) * steps);
      int32_t peak =
          lines.line_peaks ? Load<int32_t>(lines.line_peaks + 4 * line) : lines.shared_peak;
      for (int step = first; finds_peaks && step < end; ++step)
        peak = Larger(peak, step_peaks[step]);

      float divisor = Larger(Load<float>(&peak) / rounding.element.largest, 0x1p-126f);
      // The largest value of all may round up to a scale under which it would be infinite.
      if (__builtin_isinf(divisor * rounding.element.largest))
        Store(&divisor, Load<int32_t>(&divisor) - 1);
      float scale = peak < kNormalBits ? 0 : divisor;
      if (peak >= kInfinityBits) {
        if (x != scratch) std::memcpy(scratch, x, patch.lines * patch.length * sizeof(float));
        std::memset(scratch + first * kStep, 0, (end - first) * kStep * sizeof(float));
        x = scratch, divisor = 1, scale = kNan;
      }
      for (int step = first; step < end; ++step) divisors[step] = divisor;
      if (rounding.block != kWhole || patch.start == 0) Store(lines.scale + place, scale);
      place += sizeof(float);
    }
  }
  return x;
}

}  // namespace
}  // namespace mxmma::cpu
