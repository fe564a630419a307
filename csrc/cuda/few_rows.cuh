// A product with a few rows of bfloat16 (tokens) in each segment, and narrow weights.
//
// A block owns some columns of `out`. Its first warps copy those rows of `b`, and the tokens, into
// a ring of stages in shared memory. The others divide each stage by columns and along K, and
// multiply, with the weights on the mma's side of 16. Their sums are added in a fixed order.
//
// jax_mxmma/_cuda/few_rows.py writes the constants of a plan before this file.

#pragma once

#include "exact.cuh"
#include "tasks.cuh"
#include "window.cuh"

namespace mxmma {

// How to decode one block: weight = Decode(codes, operand) * kUnit * sum_scale + rest.
//
// An element of 6 or 8 bits times its scale may not fit bfloat16, so the scale multiplies the
// block's sum. A small scale gives a share of itself to the elements, lest that sum overflow.
template <class Element, class Scale, class Zero>
struct BlockDecoder {
  static constexpr bool kScalesSums = true;
  static constexpr float rest = 0;

  u32 operand = TwoToThe(Element::kShortfall);
  float sum_scale = 1;

  MXMMA_DEVICE BlockDecoder(typename Scale::Stored scale, const u8*) {
    if constexpr (Scale::kKind == Scaling::kFloat32) {
      sum_scale = scale * PowerOfTwo(-TakeShare(BitsOfFloat(scale) >> 23 & 255));
    } else if constexpr (Scale::kKind == Scaling::kPowers) {
      sum_scale = FloatWithBits((scale - TakeShare(scale)) << 23);
      sum_scale += 0 * sum_scale;  // Byte 255 gave infinity, and means NaN.
    }
  }

  MXMMA_DEVICE int TakeShare(int biased_exponent) {
    const int share = Min(Max(biased_exponent - 127, -Element::kHeadroom), 0);
    operand = TwoToThe(Element::kShortfall + share);
    return share;
  }
};

template <class Scale>
struct BlockDecoder<E2M1, Scale, NoZero> {
  static constexpr bool kScalesSums = false;
  static constexpr float sum_scale = 1, rest = 0;

  u32 operand;

  MXMMA_DEVICE BlockDecoder(u8 scale, const u8*) : operand(Scale::Both(scale)) {}
};

// An offset would cancel against the sum of the codes. So the code whose value is nearest to zero
// serves as a zero point, and that value is the rest. No weight of the block is smaller than it.
template <int kBits, bool kIsSigned, class Scale, class Zero>
struct BlockDecoder<Integer<kBits, kIsSigned>, Scale, Zero> {
  static constexpr bool kScalesSums = true;

  u32 operand;
  float sum_scale, rest = 0;

  MXMMA_DEVICE BlockDecoder(typename Scale::Stored scale, const u8* zero)
      : sum_scale(Scale::Widen(scale)) {
    u32 point = Zero::Point(zero);
    if constexpr (Zero::kIsOffset) {
      const float offset = Zero::Offset(zero);
      // The scale and its reciprocal must be normal numbers, as those of a float16 are.
      const float gain = Scale::kKind == Scaling::kFloat16 ? 1
                         : fabsf(sum_scale) < 1            ? 0x1p32f
                                                           : 0x1p-32f;
      const float quotient = -offset * gain * RoughReciprocal(sum_scale * gain);
      const float rounded = fminf(fmaxf(quotient, 0), (1 << kBits) - 1) + 0x1p23f;
      point = BitsOfFloat(rounded) & 255;
      rest = fmaf(rounded - 0x1p23f, sum_scale, offset);
    }
    operand = Integer<kBits, kIsSigned>::Origin(point);
  }
};

MXMMA_DEVICE Task OwnTask(const Buffers& buffers) {
  if (kTasks <= kMostTasksAlongY) return FindTask(buffers, BlockY());
  const int task = BlockZ() * kMostTasksAlongY + BlockY();
  return task < kTasks ? FindTask(buffers, task) : Task{};
}

class FewRows {
  using Element = B::Element;
  using Decoder = BlockDecoder<Element, B::Scale, B::Zero>;

  static constexpr int kThreads = kCopiers + 32 * kWarpsN * kWarpsK;
  static constexpr int kColumns = 16 * kTiles * kWarpsN;
  static constexpr i64 kAllRows = i64{kMatrices} * kN;
  static constexpr int kTokenTiles = CeilDiv(kTokens, 8);
  static_assert(kColumns <= kThreads);

  // In a step each lane takes a run of neighbouring k, and the 4 lanes of a row take 4 runs.
  static constexpr int kRunBytes = kRun * B::kBits / 8;
  static constexpr int kStageK = 4 * kRun * kSteps * kWarpsK;
  static constexpr int kStages = CeilDiv(kK, kStageK);
  static constexpr int kBlock = B::kBlock ? B::kBlock : kStageK;
  static_assert(kBlock % (Decoder::kScalesSums ? 4 * kRun : kRun) == 0, "scales would be mixed");
  static_assert(kStageK % kBlock == 0 || kBlock == kWholeRow);

  // Left to itself, ptxas starts all of a stage's products before it scales any. With this many
  // that would spill registers, so steps and tiles are kept apart.
  static constexpr bool kIsCramped = Decoder::kScalesSums && kTiles * kTokenTiles > 9;

  struct alignas(Alignment(kRunBytes)) Run {
    B::Codes eights[kRun / 8];
  };
  using Values = EightValues[kRun / 8];

  // The skews suit the width of each lane's loads. A shuffle would cut FP6's runs.
  using Tokens = Window<kRowsOfA, kTokens, 2 * kK, 2 * kStageK, kRun == 8 ? 64 : 16, true>;
  using Weights = Window<kAllRows, kColumns, kK / 8 * B::kBits, kStageK / 8 * B::kBits,
                         Min(CeilDiv(kRunBytes, 4) * 16, 64), B::kBits != 6, kInterleaved>;

  // A stage has few scales, so they come for a span of stages at once: 64 bytes of a row, or more.
  static constexpr int kBlocks = CeilDiv(kK, kBlock), kStageBlocks = kStageK / kBlock;
  static constexpr int kScaleBytes = sizeof(B::Scale::Stored), kZeroBytes = B::Zero::kBytes;
  static constexpr int kLongSpan =
      Max(4, kBlock == kWholeRow ? kStages : 64 / Max(kStageBlocks * kScaleBytes, 1));
  static constexpr int kSpan = kSlots == 1 ? 1 : kLongSpan;
  static_assert(kSlots <= kSpan + 1, "the span before the last may still be in use");
  static constexpr int kSpanBlocks = Max(kSpan * kStageBlocks, 1);
  template <int kBytes>
  using ForEachBlock =
      Window<kAllRows, kColumns, kBlocks * kBytes, kSpanBlocks * kBytes, 16, false, kInterleaved>;
  using Scales = ForEachBlock<kScaleBytes>;
  using Zeros = ForEachBlock<Max(kZeroBytes, 1)>;
  // A span's zeros, if it has any, follow its scales.
  static constexpr int kZerosAt = B::kBlock ? Scales::kBytes : 16;

  struct Slot {
    u8 tokens[Tokens::kBytes];
    u8 weights[Weights::kBytes];
  };

  struct Ring {
    Slot slots[kSlots];
    u8 scales[2][kZerosAt + (kZeroBytes ? Zeros::kBytes : 0)];
  };

  struct Shared {
    union {
      Ring ring;
      float sums[kWarpsK][kTokens][kColumns + 4];
    };
    Barrier filled[kSlots], emptied[kSlots];  // Each has a round for each use of its slot.
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

 public:
  static MXMMA_DEVICE void Multiply(const Buffers& buffers) {
    const Task task = OwnTask(buffers);
    if (task.tokens <= 0) return;
    const Sources& sources = task.sources;
    const int first_column = int(BlockX()) * kColumns;
    const int columns = kN % kColumns ? Min(kN - first_column, kColumns) : kColumns;

    // This thread finishes one column. It asks for these now, so as not to wait at the end.
    const int column = ThreadIndex() % kColumns;
    float column_scale = 1, bias = 0;
    if (sources.HasMatrix() && column < columns) {
      column_scale = sources.ColumnScale(buffers, first_column + column);
      bias = sources.ColumnBias(buffers, first_column + column);
    }

    FewRows block(buffers, task, RowOfB(sources.matrix, first_column), columns);
    if (sources.HasMatrix()) block.SumAlongK();

    constexpr int kTokensAtOnce = kThreads / kColumns;
    const int own_token = ThreadIndex() / kColumns, own_row = task.first_token + own_token;
    if (column >= columns || own_token >= kTokensAtOnce) return;
    const i64 own_place = i64{own_row} * kN + first_column + column;
    float totals[CeilDiv(kTokens, kTokensAtOnce)];
#pragma unroll
    for (int i = 0; i < kTokens; i += kTokensAtOnce) {
      totals[i / kTokensAtOnce] = block.Total(Min(own_token + i, kTokens - 1), column);
    }
    Doubt doubt;
    doubt.AddColumnScale(column_scale);
#pragma unroll
    for (int i = 0; i < kTokens; i += kTokensAtOnce) {
      float total = totals[i / kTokensAtOnce] * Element::kUnit;
      if (own_token + i < task.tokens) {
        if (kHasRowScales) total *= sources.RowScale(buffers, own_row + i);
        total = sources.HasMatrix() ? total * column_scale + bias : 0;
        doubt.AddResult(total);
        buffers.out[own_place + i64{i} * kN] = Result::Round(total);
      }
    }
    if (doubt.IsRaised()) SettleDoubts(buffers);
  }

 private:
  MXMMA_DEVICE FewRows(const Buffers& buffers, const Task& task, i64 first_row, int columns)
      : tokens_{buffers.a, task.first_token + task.sources.a_offset, task.tokens},
        weights_{buffers.b, first_row, columns},
        scales_{buffers.b_scale, first_row, columns},
        zeros_{buffers.b_zero, first_row, columns} {}

  // It finds the task again, since to keep that would take registers from the main loop.
  static MXMMA_COLD void SettleDoubts(Buffers buffers) {
    const Task task = OwnTask(buffers);
    const int column = BlockX() * kColumns + ThreadIndex() % kColumns;
#pragma unroll 1
    for (int token = ThreadIndex() / kColumns; token < task.tokens; token += kThreads / kColumns) {
      Doubt::Settle(buffers, task.sources, task.first_token + token, column);
    }
  }

  // These are for the warps that multiply.
  static MXMMA_DEVICE u32 Warp() { return (ThreadIndex() - kCopiers) / 32; }
  static MXMMA_DEVICE int WarpK() { return Warp() / kWarpsN; }
  static MXMMA_DEVICE int LaneRow() { return ThreadIndex() % 32 / 4; }
  static MXMMA_DEVICE int LaneInRow() { return ThreadIndex() % 4; }
  static MXMMA_DEVICE int LaneColumn() { return Warp() % kWarpsN * kTiles * 16 + LaneRow(); }

  // Leaves every warp's sums in shared memory.
  MXMMA_DEVICE void SumAlongK() {
    const bool copies = ThreadIndex() < kCopiers;
    if (copies) Fetch(0);
    if (ThreadIndex() == kCopiers) {
      for (Barrier& barrier : shared_.filled) InitBarrier(barrier, kCopiers);
      for (Barrier& barrier : shared_.emptied) InitBarrier(barrier, kThreads - kCopiers);
    }
    SyncBlock();
    copies ? FillRing() : EmptyRing();
    SyncBlock();
    if (!copies) ShareSums();
    SyncBlock();
  }

  MXMMA_DEVICE void Fetch(u32 stage) {
    Slot& slot = shared_.ring.slots[stage % kSlots];
    weights_.Fetch(slot.weights, stage);
    if (B::kBlock && stage % kSpan == 0) {
      const u32 span = stage / kSpan;
      scales_.Fetch(shared_.ring.scales[span % 2], span);
      if (kZeroBytes) zeros_.Fetch(shared_.ring.scales[span % 2] + kZerosAt, span);
    }
    tokens_.Fetch(slot.tokens, stage);
  }

  // The first stage is already on its way.
  MXMMA_DEVICE void FillRing() {
#pragma unroll 1
    for (u32 stage = 0; stage < kStages; ++stage) {
      const u32 i = stage % kSlots, round = stage / kSlots;
      if (round > 0) AwaitRound(shared_.emptied[i], (round - 1) % 2);
      if (stage > 0) Fetch(stage);
      ArriveAfterCopies(shared_.filled[i]);
    }
  }

  MXMMA_DEVICE void EmptyRing() {
#pragma unroll 1
    for (u32 stage = 0; stage < kStages; ++stage) {
      const u32 i = stage % kSlots, round = stage / kSlots;
      AwaitRound(shared_.filled[i], round % 2);
#pragma unroll(kIsCramped ? 1 : kSteps)
      for (int step = 0; step < kSteps; ++step) {
        Step(shared_.ring.slots[i], stage, (WarpK() * kSteps + step) * 4 + LaneInRow());
      }
      Arrive(shared_.emptied[i]);
    }
  }

  // The order of k in a sum is free, so a lane's run serves as its share of kRun / 4 mmas.
  MXMMA_DEVICE void Step(const Slot& slot, u32 stage, u32 run) {
    Values x[kTokenTiles];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = 8 * t + 8 <= kTokens ? LaneRow() : Min(LaneRow(), kTokens % 8 - 1);
#pragma unroll
      for (int j = 0; j < kRun / 8; ++j) {
        const u8* first = tokens_.Find(slot.tokens, stage, token, 2 * run * kRun + 16 * j);
        x[t][j] = Load<EightValues>(first + 8 * t * Tokens::kPitch);
      }
    }
    float token_sums[kTokenTiles][4] = {};
    if constexpr (B::Zero::kIsOffset) SumTokens(token_sums, x);
    const u8* weights = weights_.Find(slot.weights, stage, LaneColumn(), run * kRunBytes);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (kIsCramped && tile > 0 && InRegister<false>(tile) >= kTiles) break;  // It never is.
      Values w[2];
      float sum_scales[2], rests[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = 16 * tile + 8 * half;
        const Decoder decoder = DecoderOf(stage, run * kRun / kBlock, offset);
        const Run codes = Load<Run>(weights + offset * Weights::kPitch);
#pragma unroll
        for (int j = 0; j < kRun / 8; ++j) {
          w[half][j] = Element::Decode(codes.eights[j], decoder.operand);
        }
        sum_scales[half] = decoder.sum_scale, rests[half] = decoder.rest;
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        if constexpr (Decoder::kScalesSums) {
          float unscaled[4] = {};
          AddProducts(unscaled, w, x[t]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums_[tile][t][i] += unscaled[i] * sum_scales[i / 2];
            if (B::Zero::kIsOffset) sums_[tile][t][i] += token_sums[t][i % 2] * rests[i / 2];
          }
        } else {
          AddProducts(sums_[tile][t], w, x[t]);
        }
      }
    }
  }

  static MXMMA_DEVICE void AddProducts(float (&sums)[4], const Values (&w)[2], const Values& x) {
#pragma unroll
    for (int j = 0; j < kRun / 8; ++j) {
      const u32 *upper = w[0][j].pairs, *lower = w[1][j].pairs, *token = x[j].pairs;
      Mma(sums, upper[0], lower[0], upper[1], lower[1], token[0], token[1]);
      Mma(sums, upper[2], lower[2], upper[3], lower[3], token[2], token[3]);
    }
  }

  // Over the step's k, as products with weights of 1.
  static MXMMA_DEVICE void SumTokens(float (&sums)[kTokenTiles][4],
                                     const Values (&x)[kTokenTiles]) {
    const u32 one = Twice(BitsOfFloat(1 / Element::kUnit) >> 16);
    Values ones[2];
    for (Values& half : ones) {
      for (EightValues& eight : half) eight = {one, one, one, one};
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) AddProducts(sums[t], ones, x[t]);
  }

  // For a block of the stage, in the column that is `offset` beyond the lane's first.
  MXMMA_DEVICE Decoder DecoderOf(u32 stage, u32 block, int offset) const {
    if (B::kBlock == 0) return Decoder(0, nullptr);
    const u32 span = stage / kSpan, earlier = stage % kSpan * kStageBlocks;
    const u8* shared = shared_.ring.scales[span % 2];
    const u8* scales =
        scales_.Find(shared + earlier * kScaleBytes, span, LaneColumn(), block * kScaleBytes);
    const u8* zeros = zeros_.Find(shared + kZerosAt + earlier * kZeroBytes, span, LaneColumn(),
                                  block * kZeroBytes);
    return Decoder(Load<B::Scale::Stored>(scales + offset * Scales::kPitch),
                   zeros + offset * Zeros::kPitch);
  }

  MXMMA_DEVICE void ShareSums() {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int token = 8 * t + 2 * LaneInRow() + i % 2;
          const int column = LaneColumn() + 16 * tile + i / 2 * 8;
          if (token < kTokens) shared_.sums[WarpK()][token][column] = sums_[tile][t][i];
        }
      }
    }
  }

  MXMMA_DEVICE float Total(int token, int column) const {
    float total = shared_.sums[0][token][column];
#pragma unroll
    for (int warp = 1; warp < kWarpsK; ++warp) total += shared_.sums[warp][token][column];
    return total;
  }

  Shared& shared_ = *reinterpret_cast<Shared*>(SharedMemory());
  Tokens tokens_;
  Weights weights_;
  Scales scales_;
  Zeros zeros_;
  float sums_[kTiles][kTokenTiles][4] = {};
};

MXMMA_DEVICE void Main(const Buffers& buffers) { FewRows::Multiply(buffers); }

}  // namespace mxmma
