// Floats to scaled blocks, bit for bit as _backends/xla_rounding.py does it. Like that, it runs
// with XLA's treatment of subnormal floats, which is to flush them.

#pragma once

#include "cpu/routes/quantize_scale.h"

namespace mxmma::cpu {
namespace {

constexpr int kPatchSteps = kPatchElements / kStep;

MXMMA_INLINE int32_t LargestLane(Ints x) {
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = Larger(largest, x[lane]);
  return largest;
}

int32_t FindPeak(const Lines& lines, const Patch& patch, Lookahead& ahead) {
  alignas(64) float scratch[kPatchElements];
  const float* x = LoadPatch(lines, patch, scratch);
  const int steps = patch.lines * patch.length / kStep;
  Ints peaks = {};
  for (int first = 0; first < steps; first += kGroupSteps) {
    const Fetcher fetch(ahead);
    for (int step = 0; step < Min(kGroupSteps, steps - first); ++step) {
      fetch(step);
      peaks = Larger(peaks, LargestInLanes<kStep>(x + (first + step) * kStep));
    }
  }
  // Only now do the blocks matter.
  if (Any(peaks >= kInfinityBits)) {
    peaks = Ints{};
    for (int first = 0; first < 2 * steps; first += kLanes) {
      const Ints largest = LargestInBlocks<kRun>(x + first * kRun, 2 * steps - first);
      peaks = Larger(peaks, largest & (largest < kInfinityBits));
    }
  }
  return LargestLane(peaks & (peaks >= kNormalBits));
}

// Where one of a patch's lines starts in the result, in elements.
MXMMA_INLINE uint64_t Position(const Lines& lines, const Patch& patch, int line) {
  return (patch.line + line) * ((lines.length + kStep - 1) & -kStep) + patch.start;
}

// A seed for each block of a patch: as given, or a hash of where the block starts in the matrix.
MXMMA_INLINE void FindSeeds(const Lines& lines, const Patch& patch, uint32_t* seeds) {
  const int block = lines.rounding.block, blocks = patch.length / block;
  if (lines.seeds) {
    for (int i = 0; i < patch.lines; ++i) {
      std::memcpy(seeds + i * blocks, lines.seeds + Position(lines, patch, i) / block * 4,
                  4 * blocks);
    }
    return;
  }
  for (int first = 0; first < patch.lines * blocks; first += kLanes) {
    const Ints index = LaneIndex() + first;
    // Vectors divide only as floats.
    const Ints i = __builtin_convertvector((ToFloats(index) + 0.5f) / float(blocks), Ints);
    const Words line = (Words)i + uint32_t(patch.line);
    const Words start = (Words)((index - i * blocks) * block) + uint32_t(patch.start);
    const Words row = lines.is_columns ? start : line, column = lines.is_columns ? line : start;
    Store(seeds + first, Hash(Hash(lines.top + row) + lines.left + column));
  }
}

void Quantize(const Lines& lines, const Patch& patch, Lookahead& ahead) {
  const Rounding& rounding = lines.rounding;
  const int bits = rounding.element.bits, block_shift = __builtin_ctz(rounding.block);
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
    Prefetch(scale_at(line), 0);
  }

  const float* x = LoadPatch(lines, patch, scratch);
  if (is_stochastic) FindSeeds(lines, patch, seeds);
  uint8_t *data = is_gapless ? data_at(0) : own_data, *scale = is_gapless ? scale_at(0) : own_scale;
  for (int i = 0, count = patch.lines * patch.length; i < count; i += kGroupSteps * kStep) {
    Group group;
    group.x = x + i;
    group.steps = Min(kGroupSteps, (count - i) / kStep);
    group.seeds = is_stochastic ? reinterpret_cast<uint8_t*>(seeds + (i >> block_shift)) : nullptr;
    group.data = data + i / 8 * bits;
    if (rounding.has_global_scale()) {
      ScaleTwice(rounding, lines.global_scale, group, scratch + i, scale + (i >> block_shift));
    } else {
      ScaleByPowers(rounding, group, scratch + i, scale + (i >> block_shift));
    }
    encode(lines, group, ahead);
  }
  if (is_gapless) return;
  for (int line = 0; line < patch.lines; ++line) {
    CopyShort(data_at(line), data + line * data_bytes, data_bytes);
    CopyShort(scale_at(line), scale + line * blocks, blocks);
  }
}

}  // namespace
}  // namespace mxmma::cpu
