// Floats to scaled blocks, bit for bit as _backends/xla/quantizing.py does it. Like that, it runs
// with XLA's treatment of subnormal floats, which is to flush them.

#pragma once

#include "cpu/quantize/integers.h"

namespace mxmma::cpu {
namespace {

template <typename Visitor>
MXMMA_INLINE void ForEachStep(int steps, Lookahead& ahead, Visitor visit) {
  for (int first = 0; first < steps; first += kGroupSteps) {
    const Fetcher fetch(ahead);
    for (int step = 0; step < Min(kGroupSteps, steps - first); ++step) {
      fetch(step);
      visit(first + step);
    }
  }
}

// Subnormals count as zero, and NaN as infinity.
MXMMA_INLINE int32_t Peak(Ints largest) {
  return Min(LargestLane(largest & (largest >= kNormalBits)), kInfinityBits);
}

// Magnitudes are ordered as their bits are, so only the largest is widened.
template <typename Decoder>
int32_t PeakOfRows(Decoder decode, const Lines& lines, const Patch& patch, Lookahead& ahead) {
  using Lane = std::conditional_t<Decoder::kBits == 32, int32_t, int16_t>;
  constexpr int kCount = sizeof(Ints) / sizeof(Lane);
  constexpr Lane kMagnitude = std::numeric_limits<Lane>::max();
  using Bits = Vector<Lane, kCount>;
  const int count = Min<int64_t>(patch.length, lines.length - patch.start), steps = count / kStep;
  const int64_t row_bytes = lines.row_bytes;
  const uint8_t* first = lines.x + patch.line * row_bytes + patch.start * sizeof(Lane);
  Bits largest = {};
  int64_t row = 0, step = 0;
  ForEachStep(patch.lines * steps, ahead, [&](int) MXMMA_BODY {
    const uint8_t* x = first + row + step * kStep * sizeof(Lane);
    Bits own = {};
    MXMMA_UNROLL
    for (int v = 0; v < kStep / kCount; ++v)
      own = Larger(own, Load<Bits>(x + v * sizeof own) & kMagnitude);
    largest = Larger(largest, own);
    if (++step == steps) step = 0, row += row_bytes;
  });
  Lane peak = 0;
  for (int line = 0; line < patch.lines; ++line, first += row_bytes) {
    for (int i = steps * kStep; i < count; ++i) {
      peak = Larger<Lane>(peak, Load<Lane>(first + i * sizeof peak) & kMagnitude);
    }
  }
  const Bits lanes = largest;
  for (int i = 0; i < kCount; ++i) peak = Larger<Lane>(peak, lanes[i]);
  const Lane run[kRun] = {peak};
  return Peak((Ints)decode(reinterpret_cast<const uint8_t*>(run), 0).v[0]);
}

int32_t FindPeak(const Lines& lines, const Patch& patch, Lookahead& ahead) {
  if (!lines.is_columns && !lines.rounding.rotation && !lines.rounding.has_global_scale()) {
    return WithWideDecoder(lines.input,
                           [&](auto decode) { return PeakOfRows(decode, lines, patch, ahead); });
  }
  alignas(64) float scratch[kPatchElements];
  const float* x = LoadPatch(lines, patch, scratch);
  const int steps = patch.lines * patch.length / kStep;
  Ints peaks = {};
  ForEachStep(steps, ahead,
              [&](int step) { peaks = Larger(peaks, LargestInLanes<kStep>(x + step * kStep)); });
  // Only now do the blocks matter.
  if (lines.rounding.has_global_scale() && Any(peaks >= kInfinityBits)) {
    peaks = Ints{};
    for (int first = 0; first < 2 * steps; first += kLanes) {
      const Ints largest = LargestInBlocks<kRun>(x + first * kRun, 2 * steps - first);
      peaks = Larger(peaks, largest & (largest < kInfinityBits));
    }
  }
  return Peak(peaks);
}

void FindLinePeaks(const Lines& lines, const Patch& patch, Lookahead& ahead, uint8_t* peaks) {
  alignas(64) float scratch[kPatchElements];
  const int steps = patch.length / kStep;
  Ints by_step[kPatchSteps];
  const float* x = LoadPatch(lines, patch, scratch);
  ForEachStep(patch.lines * steps, ahead,
              [&](int step) { by_step[step] = LargestInLanes<kStep>(x + step * kStep); });
  for (int line = 0; line < patch.lines; ++line) {
    uint8_t* peak = peaks + 4 * (patch.line + line);
    Ints largest = Splat<Ints>(patch.start ? Load<int32_t>(peak) : 0);
    for (int i = 0; i < steps; ++i) largest = Larger(largest, by_step[line * steps + i]);
    Store(peak, Peak(largest));
  }
}

// A seed for each run of a patch: as given, or a hash of where the run starts in the matrix.
MXMMA_INLINE void FindSeeds(const Lines& lines, const Patch& patch, uint32_t* seeds) {
  const int run = lines.rounding.run(), runs = patch.length / run;
  if (lines.seeds) {
    for (int i = 0; i < patch.lines; ++i) {
      std::memcpy(seeds + i * runs, lines.seeds + Position(lines, patch, i) / run * 4, 4 * runs);
    }
    return;
  }
  for (int first = 0; first < patch.lines * runs; first += kLanes) {
    const Ints index = LaneIndex() + first;
    // Vectors divide only as floats.
    const Ints i = __builtin_convertvector((ToFloats(index) + 0.5f) / float(runs), Ints);
    const Words line = (Words)i + uint32_t(patch.line);
    const Words start = (Words)((index - i * runs) * run) + uint32_t(patch.start);
    const Words row = lines.is_columns ? start : line, column = lines.is_columns ? line : start;
    Store(seeds + first, Hash(Hash(lines.top + row) + lines.left + column));
  }
}

void Quantize(const Lines& lines, const Patch& patch, Lookahead& ahead) {
  const Rounding& rounding = lines.rounding;
  const int bits = rounding.element.bits, block_shift = __builtin_ctz(rounding.run());
  const bool has_scale_bytes = !rounding.has_float_scales();
  const bool is_stochastic = lines.seeds || rounding.stream != kNoStream;
  const auto encode = lines.fences ? EncodeByFences
                                   : (lines.seeds     ? ChooseEncoder<Draws::kSeeded>
                                      : is_stochastic ? ChooseEncoder<Draws::kStream>
                                                      : ChooseEncoder<Draws::kNone>)(rounding);
  alignas(64) float scratch[kPatchElements];
  alignas(64) uint32_t seeds[2 * kPatchSteps];
  alignas(64) uint8_t own_data[kPatchElements], own_scale[2 * kPatchSteps];

  // Results that lie apart are gathered here, while their places are fetched.
  auto data_at = [&](int line) { return lines.data + Position(lines, patch, line) / 8 * bits; };
  auto scale_at = [&](int line) {
    return lines.scale + (Position(lines, patch, line) >> block_shift);
  };
  const bool is_gapless = patch.lines == 1 || patch.length >= lines.length;
  const int data_bytes = patch.length / 8 * bits, blocks = patch.length >> block_shift;
  for (int line = 0; !is_gapless && line < patch.lines; ++line) {
    for (int i = 0; i < data_bytes; i += 64) Prefetch(data_at(line), i);
    if (has_scale_bytes) Prefetch(scale_at(line), 0);
  }

  const float* x = LoadPatch(lines, patch, scratch);
  if (is_stochastic) FindSeeds(lines, patch, seeds);
  if (rounding.has_groups()) {
    return (lines.seeds ? ChooseIntegerQuantizer<Draws::kSeeded>
            : is_stochastic
                ? ChooseIntegerQuantizer<Draws::kStream>
                : ChooseIntegerQuantizer<Draws::kNone>)(rounding)(lines, patch, x, seeds, ahead);
  }
  float divisors[kPatchSteps];
  if (!has_scale_bytes) x = ScaleByFloats(lines, patch, x, scratch, divisors);
  uint8_t* data = is_gapless ? data_at(0) : own_data;
  uint8_t* scale = is_gapless && has_scale_bytes ? scale_at(0) : own_scale;
  for (int i = 0, count = patch.lines * patch.length; i < count; i += kGroupSteps * kStep) {
    Group group;
    group.x = x + i;
    group.steps = Min(kGroupSteps, (count - i) / kStep);
    group.seeds = is_stochastic ? reinterpret_cast<uint8_t*>(seeds + (i >> block_shift)) : nullptr;
    group.data = data + i / 8 * bits;
    group.scale_bytes = scale + (i >> block_shift);
    if (!has_scale_bytes) {
      std::memcpy(group.scales, divisors + i / kStep, kGroupSteps * sizeof(float));
    } else if (rounding.has_global_scale()) {
      ScaleTwice(lines, group, scratch + i);
    } else {
      ScaleByPowers(rounding, group, scratch + i);
    }
    encode(lines, group, ahead);
  }
  if (is_gapless) return;
  for (int line = 0; line < patch.lines; ++line) {
    CopyShort(data_at(line), data + line * data_bytes, data_bytes);
    if (has_scale_bytes) CopyShort(scale_at(line), scale + line * blocks, blocks);
  }
}

}  // namespace
}  // namespace mxmma::cpu
