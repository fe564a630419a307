// How a quad's two columns of weights get from a stage to bfloat16.
//
// One wgmma takes a slice of 16 of K, and a batch is kSlices of them.

#pragma once

#include "many_rows/stages.cuh"

namespace mxmma {

static_assert(kSlices == 2 || kSlices == 4);
// A weight with an offset is no small integer times a unit, so it is the sum of two bfloat16.
constexpr int kTerms = B::Zero::kIsOffset ? 2 : 1;
using Weights = uint2[kTerms * kSlices][2];

// FP8 or INT8 times E8M0 spans more than bfloat16 does, so each column is divided by a power of
// two.
constexpr bool kShifts = B::kBits == 8 && B::kScaling == Scaling::kPowers;
// A wide scale gives its sign and exponent to the weights. Its significand is their sum's unit.
constexpr bool kChangesUnits = B::kScaleBytes > 1 && B::kBlock != kWholeRow&& kTerms == 1;
static_assert(B::kScaleBytes < 2 || B::kBlock % (16 * kSlices) == 0, "a batch has one wide scale");
// Either needs the sums to be at rest: before each step, and before each block that changes units.
constexpr bool kRescales = kShifts || kChangesUnits;

MXMMA_DEVICE void MultiplyColumns(Sums& sums, float left, float right) {
#pragma unroll
  for (int i = 0; i < kTileM / 2; ++i) sums[i] *= i / 2 % 2 ? right : left;
}

MXMMA_DEVICE void PinWeights(Weights& weights) {
  for (auto& pair : weights) Pin(pair[0].x), Pin(pair[0].y), Pin(pair[1].x), Pin(pair[1].y);
}

// What each column's sums must be multiplied by in the end.
class Units {
 public:
  // What the weights keep of the scale with these bits, as a pair.
  static MXMMA_DEVICE u32 Rest(u32 scale) { return PickBytes(scale, 0, 0x3232) & Twice(0xFF80); }

  MXMMA_DEVICE void Change(Sums& sums, const float (&scales)[2]) {
    float ratios[2];
    for (int i = 0; i < 2; ++i) {
      const float unit = Significand(scales[i]), inverse = RoughReciprocal(unit);
      const float rough = units_[i] * inverse;
      ratios[i] = fmaf(fmaf(-rough, unit, units_[i]), inverse, rough);
      units_[i] = unit;
    }
    MultiplyColumns(sums, ratios[0], ratios[1]);
  }

  MXMMA_DEVICE void Apply(Sums& sums) const { MultiplyColumns(sums, units_[0], units_[1]); }

 private:
  float units_[2] = {1, 1};
};

// A batch of both columns' codes, in registers.
class BatchOfCodes {
 public:
  MXMMA_DEVICE void Read(const Stage& stage, int batch) {
    for (int i = 0; i < 2; ++i) {
      for (int j = 0; j < kChunks; ++j) {
        const uint4 chunk = ChunkOfColumn(stage, i, batch * kChunks + j);
        u32* words = &words_[i][4 * j];
        words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
      }
    }
  }

  MXMMA_DEVICE const u32* Slice(int column, int slice) const {
    return &words_[column][slice * kSliceWords];
  }

 private:
  static constexpr int kSliceWords = B::kBits / 2, kChunks = kSlices * kSliceWords / 4;

  u32 words_[2][4 * kChunks];
};

// For floats, whose scales for a step fill whole words.
template <class Element>
class Expander {
 public:
  MXMMA_DEVICE explicit Expander(const Tile& tile) {
    for (int i = 0; i < 2; ++i) {
      // A selector that skips the bytes before the row's start.
      const u32 row = u32(tile.sources.matrix) * kN + OwnColumn(i);
      skip_lead_[i] = 0x3210 + 0x1111 * Scales::Lead(row, 0);
      if (!kScalesAreAligned) Pin(skip_lead_[i]);
    }
  }

  MXMMA_DEVICE void StartStep(const Stage& stage, int) {
    for (int i = 0; i < 2; ++i) {
      const u32* words = stage.OfColumn(OwnColumn(i));
      for (int j = 0; j < kStepScaleWords; ++j) {
        scales_[i][j] =
            kScalesAreAligned ? words[j] : PickBytes(words[j], words[j + 1], skip_lead_[i]);
      }
    }
  }

  // Puts the sums in the units of the step whose scales were just read.
  MXMMA_DEVICE void Rescale(Sums& sums) {
    if (kShifts) RaiseShifts(sums);
    if (kChangesUnits)
      units_.Change(sums, {FloatWithBits(scales_[0][0]), FloatWithBits(scales_[1][0])});
  }

  // Takes them out of those of the last step.
  MXMMA_DEVICE void Restore(Sums& sums) {
    if (kShifts) SetShifts({0, 0}, sums);
    if (kChangesUnits) units_.Apply(sums);
  }

  MXMMA_DEVICE void ReadBatch(const Stage& stage, int batch) { codes_.Read(stage, batch); }

  MXMMA_DEVICE void ExpandBatch(int batch, Weights& weights) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32* words = codes_.Slice(i, slice);
        if constexpr (Element::kBits == 8 && B::kBlock == 0) {
          weights[slice][i] = Element::Quarter(words, ThreadIndex() % 4);
        } else {
          const u32 scale = ScaleOf(i, (batch * kSlices + slice) * 16 / Max(B::kBlock, 1));
          weights[slice][i] = Element::Quarter(words, ThreadIndex() % 4, scale);
        }
      }
    }
    PinWeights(weights);
  }

 private:
  static constexpr int kStepScaleWords = Scales::kStepBytes / 4;
  static constexpr bool kScalesAreAligned = Scales::kAlignment == 4;
  // A shift is from -7 to 8 times this, which brings the largest element and scale into range.
  static constexpr int kShiftStep = CeilDiv(Element::kHeadroom - 6, 8);

  // Twice, for a block of the step. Neighbouring blocks' scales are decoded together.
  MXMMA_DEVICE u32 ScaleOf(int column, int block) const {
    const u32 word = scales_[column][block / 4], pair = block / 2 % 2;
    if (kChangesUnits) return SpoilInfinity(Units::Rest(word));
    if (B::kScaling == Scaling::kFloat8) return RepeatHalf(E4M3::Pair(word, 0, pair), block % 2);
    u32 scales = MaxUnsignedPairs(PickBytes(word, 0, 0x4140 + 0x0202 * pair) << 7, Twice(0x0040));
    if (kShifts || Element::kTableBytes) scales = SpoilInfinity(scales);
    if (kShifts) scales = MultiplyPairs(scales, TwoToThe(-shifts_[column]));
    return RepeatHalf(scales, block % 2);
  }

  // A shift follows its column's largest scale so far.
  MXMMA_DEVICE void RaiseShifts(Sums& sums) {
    int shifts[2];
    for (int i = 0; i < 2; ++i) {
      // The top 4 bits of the largest of the four bytes.
      const u32 largest = MaxUnsignedPairs(scales_[i][0], scales_[i][0] << 8);
      shifts[i] = Max(shifts_[i], (int(Max(largest, largest << 16) >> 28) - 7) * kShiftStep);
    }
    if (AnyInWarp(shifts[0] > shifts_[0] || shifts[1] > shifts_[1])) SetShifts(shifts, sums);
  }

  MXMMA_DEVICE void SetShifts(const int (&shifts)[2], Sums& sums) {
    MultiplyColumns(sums, PowerOfTwo(shifts_[0] - shifts[0]), PowerOfTwo(shifts_[1] - shifts[1]));
    shifts_[0] = shifts[0], shifts_[1] = shifts[1];
  }

  u32 skip_lead_[2], scales_[2][Max(kStepScaleWords, 1)];
  BatchOfCodes codes_;
  int shifts_[2] = {-7 * kShiftStep, -7 * kShiftStep};
  Units units_;
};

// A batch of integers lies within one block, whose scale and zero are read with its first codes.
template <int kBits, bool kIsSigned>
class Expander<Integer<kBits, kIsSigned>> {
  using Element = Integer<kBits, kIsSigned>;

 public:
  MXMMA_DEVICE explicit Expander(const Tile& tile) : first_row_(u32(tile.sources.matrix) * kN) {}

  MXMMA_DEVICE void StartStep(const Stage&, int step) { step_ = step; }

  // Puts the sums in the units of the batch that was just read.
  MXMMA_DEVICE void Rescale(Sums& sums) {
    if (kChangesUnits) units_.Change(sums, scales_);
  }

  // A whole row's scale has been left until now.
  MXMMA_DEVICE void Restore(Sums& sums) {
    if (kChangesUnits) {
      units_.Apply(sums);
    } else if (kTerms == 1) {
      MultiplyColumns(sums, scales_[0], scales_[1]);
    }
  }

  MXMMA_DEVICE void ReadBatch(const Stage& stage, int batch) {
    codes_.Read(stage, batch);
    const int k = batch * kSlices * 16, block = k / kBlock;
    if (k % kBlock) return;
    for (int i = 0; i < 2; ++i) {
      const u8* zero = Find<Zeros>(stage, i) + block * B::Zero::kBytes;
      scales_[i] =
          B::Scale::Widen(Load<B::Scale::Stored>(Find<Scales>(stage, i) + block * B::kScaleBytes));
      points_[i] = B::Zero::Point(zero), offsets_[i] = B::Zero::Offset(zero);
    }
  }

  MXMMA_DEVICE void ExpandBatch(int, Weights& weights) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint2& pairs = weights[slice][i];
        pairs = Element::Quarter(codes_.Slice(i, slice), ThreadIndex() % 4,
                                 Element::Origin(points_[i]));
        if (kTerms == 2) {
          uint2& low = weights[(kTerms - 1) * kSlices + slice][i];
          SplitValues(i, pairs.x, low.x), SplitValues(i, pairs.y, low.y);
        } else if (kChangesUnits) {
          const u32 rest = Units::Rest(BitsOfFloat(scales_[i]));
          pairs = {MultiplyPairs(pairs.x, rest), MultiplyPairs(pairs.y, rest)};
        }
      }
    }
    PinWeights(weights);
  }

 private:
  static constexpr int kBlock = Max(B::kBlock, 1);

  // Where a column's scales or zeros for this step begin.
  template <class Part>
  MXMMA_DEVICE const u8* Find(const Stage& stage, int column) const {
    const u8* words = reinterpret_cast<const u8*>(stage.OfColumn<Part>(OwnColumn(column)));
    return words + Part::Lead(first_row_ + OwnColumn(column), step_);
  }

  // Replaces a pair of codes by their values in bfloat16. `low` gets what those have lost.
  MXMMA_DEVICE void SplitValues(int column, u32& pair, u32& low) const {
    const float offset = offsets_[column] / Element::kUnit;
    const float even = fmaf(WidenHalf(pair, 0), scales_[column], offset);
    const float odd = fmaf(WidenHalf(pair, 1), scales_[column], offset);
    pair = RoundToPair(even, odd);
    low = RoundToPair(even - WidenHalf(pair, 0), odd - WidenHalf(pair, 1));
  }

  u32 first_row_, step_, points_[2];
  float scales_[2] = {1, 1}, offsets_[2];
  BatchOfCodes codes_;
  Units units_;
};

}  // namespace mxmma
