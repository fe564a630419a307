// Floats to scaled blocks, bit for bit as _backends/xla/quantizing.py does it. Like that, it runs
// with XLA's treatment of subnormal floats, which is to flush them.

#pragma once

#include "cpu/quantize/integers.h"

namespace mxmma::cpu {
namespace {

// Calls `visit(step, largest)` with the bits of the largest magnitude in each lane.
template <typename Visitor>
MXMMA_INLINE void ForEachStep(const float* x, int steps, Lookahead& ahead, Visitor visit) {
  for (int first = 0; first < steps; first += kGroupSteps) {
    const Fetcher fetch(ahead);
    for (int step = 0; step < Min(kGroupSteps, steps - first); ++step) {
      fetch(step);
      visit(first + step, LargestInLanes<kStep>(x + (first + step) * kStep));
    }
  }
}

// Subnormals count as zero, and NaN as infinity.
MXMMA_INLINE int32_t Peak(Ints largest) {
  return Min(LargestLane(largest & (largest >= kNormalBits)), kInfinityBits);
}

int32_t FindPeak(const Lines& lines, const Patch& patch, Lookahead& ahead) {
  alignas(64) float scratch[kPatchElements];
  const float* x = LoadPatch(lines, patch, scratch);
  const int steps = patch.lines * patch.length / kStep;
  Ints peaks = {};
  ForEachStep(x, steps, ahead, [&](int, Ints largest) { peaks = Larger(peaks, largest); });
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
  ForEachStep(LoadPatch(lines, patch, scratch), patch.lines * steps, ahead,
              [&](int step, Ints largest) { by_step[step] = largest; });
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
  const auto encode = (lines.seeds     ? ChooseEncoder<Draws::kSeeded>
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
    if (!has_scale_bytes) {
      std::memcpy(group.scales, divisors + i / kStep, kGroupSteps * sizeof(float));
    } else if (rounding.has_global_scale()) {
      ScaleTwice(rounding, lines.global_scale, group, scratch + i, scale + (i >> block_shift));
    } else {
      ScaleByPowers(rounding, group, scratch + i, scale + (i >> block_shift));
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
