// Floats and their scales to packed codes.

#pragma once

#include "cpu/quantize/load.h"

namespace mxmma::cpu {
namespace {

MXMMA_INLINE Ints MagnitudeBits(Floats x) { return (Ints)x & 0x7fffffff; }

MXMMA_INLINE Floats PowerOfTwo(Ints exponent) {
  return (Floats)((Words)(exponent + 127) << kMantissaBits);
}

// Rounds magnitudes to codes, which may lie beyond the largest.
template <bool kIntegers>
class Encoder {
 public:
  explicit Encoder(const Grid& grid)
      : dropped_bits_(Splat<Words>(uint32_t(kMantissaBits - grid.mantissa_bits))),
        lowest_((Words)PowerOfTwo(Splat<Ints>(grid.min_exponent))),
        shrink_(PowerOfTwo(-(Ints)dropped_bits_)),
        inverse_((Words)PowerOfTwo(Splat<Ints>(grid.mantissa_bits + 127))) {}

  // With a step shrunk to the last place of the binade, their sum rounds and counts the steps.
  MXMMA_INLINE Ints Nearest(Floats x) const {
    const Words binade = Binade(x);
    return (Ints)((Words)Fma(x, shrink_, (Floats)binade) - binade + FirstCode(binade));
  }

  // Integers have one binade. From the middle of it, a sum can go either way and stay inside.
  MXMMA_INLINE Ints NearestSigned(Floats x) const {
    const Words middle = lowest_ | kNormalBits / 2;
    return (Ints)((Words)Fma(x, shrink_, (Floats)middle) - middle);
  }

  // Rounds up where the fraction of a step exceeds `threshold`.
  MXMMA_INLINE Ints Past(Floats x, Floats threshold) const {
    const Words binade = Binade(x);
    const Floats steps = x * (Floats)(inverse_ - binade);
    const Ints whole = __builtin_convertvector(steps, Ints);
    const Words code = (Words)whole + FirstCode(binade);
    return (Ints)(steps - ToFloats(whole) > threshold ? code + 1 : code);
  }

  MXMMA_INLINE Floats Value(Ints code) const {
    const Words normal = ((Words)code << dropped_bits_) + lowest_ - kNormalBits;
    const Floats subnormal = ToFloats(code) / (Floats)(inverse_ - lowest_);
    return Select(normal < lowest_, subnormal, (Floats)normal);
  }

 private:
  MXMMA_INLINE Words Binade(Floats x) const {
    return kIntegers ? lowest_ : (Words)Larger((Ints)x & kInfinityBits, (Ints)lowest_);
  }
  // The code from which a binade's steps count.
  MXMMA_INLINE Words FirstCode(Words binade) const { return (binade - lowest_) >> dropped_bits_; }

  Words dropped_bits_;
  Words lowest_;
  Floats shrink_;
  Words inverse_;  // Less the bits of a binade, those of the reciprocal of its step.
};

// Up to kGroupSteps steps.
struct Group {
  const float* x;
  int steps;
  // For each run that shares a seed: its scale, or the reciprocal of a power of two.
  float scales[2 * kGroupSteps];
  const uint8_t* seeds;
  uint8_t* data;
  uint8_t* scale_bytes;
};

// The draws of `quantize(key=...)` are mixed again, and those of a stream are not.
enum class Draws { kNone, kStream, kSeeded };

enum class Scaling { kPowers, kTwice, kFloats };

template <Draws kDraws>
MXMMA_INLINE Floats Thresholds(uint32_t seed, Ints positions) {
  Words bits = seed + (Words)positions * kGolden;
  if (kDraws == Draws::kSeeded) bits = Mix(bits);
  return ToFloats((Ints)(bits >> 8)) * 0x1p-24f;
}

template <int kBits>
MXMMA_INLINE Bytes SignBits(const Ints (&x)[kVectors]) {
  return (Bytes)((Vector<int8_t, kStep>)Saturate(x) < 0) & uint8_t{1 << (kBits - 1)};
}

template <int kBits, bool kIntegers, Scaling kScaling, Draws kDraws>
void EncodeGroup(const Lines& lines, const Group& group, Lookahead& ahead) {
  constexpr int kBlock = kScaling == Scaling::kTwice ? kRun : kStep;
  const Encoder<kIntegers> encoder(lines.rounding.element);
  const Bytes largest = Splat<Bytes>(static_cast<uint8_t>(lines.rounding.element.largest_code));
  const float global_scale = lines.global_scale, *x = group.x;
  const uint8_t* seeds = group.seeds;
  uint8_t* data = group.data;
  const Fetcher fetch(ahead);
  for (int64_t step = 0, steps = group.steps; step < steps; ++step, x += kStep) {
    fetch(step);
    Ints codes[kVectors], signs[kVectors];
    MXMMA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t block = step * (kStep / kBlock) + v * kLanes / kBlock;
      signs[v] = Load<Ints>(x + v * kLanes);
      if (kIntegers && kDraws == Draws::kNone) {
        const Floats value = (Floats)signs[v];
        const float scale = group.scales[block];
        codes[v] =
            encoder.NearestSigned(kScaling == Scaling::kPowers ? value * scale : value / scale);
        continue;
      }
      Floats magnitude = (Floats)MagnitudeBits((Floats)signs[v]);
      if (kScaling == Scaling::kTwice) magnitude /= global_scale;
      magnitude = kScaling == Scaling::kPowers ? magnitude * group.scales[block]
                                               : magnitude / group.scales[block];
      if constexpr (kDraws == Draws::kNone) {
        codes[v] = encoder.Nearest(magnitude);
      } else {
        const uint32_t seed = Load<uint32_t>(seeds + 4 * block);
        const Ints positions = LaneIndex() + v * kLanes % kBlock;
        codes[v] = encoder.Past(magnitude, Thresholds<kDraws>(seed, positions));
      }
      if (kIntegers) codes[v] = signs[v] < 0 ? (Ints)(-(Words)codes[v]) : codes[v];
    }
    Bytes bytes = Saturate(codes);
    if (!kIntegers) bytes = Smaller(bytes, largest) | SignBits<kBits>(signs);
    PackBytes<kBits>(bytes, data + step * kStep * kBits / 8);
  }
}

// A binary search is one long chain, so those of several steps overlap.
template <int kSteps>
MXMMA_INLINE void SearchFences(const Fences& fences, const Group& group, int64_t first) {
  const int32_t* rows[kSteps][kVectors];
  Ints signs[kSteps][kVectors], bits[kSteps][kVectors], codes[kSteps][kVectors];
  ForEachSum<kSteps, kVectors>([&](int i, int v) MXMMA_BODY {
    const int32_t* row = rows[i][v] =
        fences.of_scale[group.scale_bytes[2 * (first + i) + v / kRunVectors]];
    signs[i][v] = Load<Ints>(group.x + (first + i) * kStep + v * kLanes);
    bits[i][v] = MagnitudeBits((Floats)signs[i][v]);
    codes[i][v] = (bits[i][v] > row[3]) & 4;
    const Ints fence = Select(bits[i][v] > row[3], Splat<Ints>(row[5]), Splat<Ints>(row[1]));
    codes[i][v] = bits[i][v] > fence ? codes[i][v] | 2 : codes[i][v];
  });
  ForEachSum<kSteps, kVectors>([&](int i, int v) MXMMA_BODY {
    const Ints fence = (Ints)Permute(Load<Floats>(rows[i][v]), codes[i][v]);
    codes[i][v] = bits[i][v] > fence ? codes[i][v] | 1 : codes[i][v];
  });
  MXMMA_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    PackBytes<4>(Saturate(codes[i]) | SignBits<4>(signs[i]), group.data + (first + i) * kStep / 2);
  }
}

void EncodeByFences(const Lines& lines, const Group& given, Lookahead& ahead) {
  constexpr int kTogether = kLanes == 16 ? 4 : 1;
  const Fences& fences = *lines.fences;
  const Group group = given;  // Or each store of bytes might change it.
  const Fetcher fetch(ahead);
  int64_t step = 0;
  for (; step + kTogether <= group.steps; step += kTogether) {
    for (int i = 0; i < kTogether; ++i) fetch(step + i);
    SearchFences<kTogether>(fences, group, step);
  }
  for (; step < group.steps; ++step) SearchFences<1>(fences, group, step);
}

template <Draws kDraws>
auto ChooseEncoder(const Rounding& rounding) {
  const Grid& grid = rounding.element;
  if (rounding.has_global_scale()) return EncodeGroup<4, false, Scaling::kTwice, kDraws>;
  if (rounding.has_float_scales()) {
    return grid.is_integer ? EncodeGroup<8, true, Scaling::kFloats, kDraws>
                           : EncodeGroup<8, false, Scaling::kFloats, kDraws>;
  }
  if (grid.is_integer) return EncodeGroup<8, true, Scaling::kPowers, kDraws>;
  return grid.bits == 8   ? EncodeGroup<8, false, Scaling::kPowers, kDraws>
         : grid.bits == 6 ? EncodeGroup<6, false, Scaling::kPowers, kDraws>
                          : EncodeGroup<4, false, Scaling::kPowers, kDraws>;
}

}  // namespace
}  // namespace mxmma::cpu
