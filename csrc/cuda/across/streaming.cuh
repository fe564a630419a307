// A product across blocks that reads packed weights: out[m][k] = sum over n of a[m][n] * b[n][k].
//
// A block owns some columns of a task's rows (tokens), and a share of N. Its first warps copy those
// parts of `b` and `a` into a ring of stages in shared memory. The others divide each stage by
// columns and along N, and multiply, with the weights on the mma's side of 16. Their sums are added
// in a fixed order. If kSplit blocks divide N, `out` has the sums of each, for finish.cuh.
//
// If kMends, `out` already has the results of a quicker way, and only spoilt tiles are made again.
//
// jax_mxmma/_cuda/across.py writes the constants of a plan before this file.

#pragma once

#include "across/recompute.cuh"
#include "across/terms.cuh"
#include "tasks.cuh"
#include "window.cuh"

namespace mxmma {

constexpr int kThreads = kCopiers + 32 * kWarpsK * kWarpsN;
// A lane has a run of neighbouring columns, and a warp has 8 runs.
constexpr int kColumns = 8 * kRun * kWarpsK, kAcross = CeilDiv(kK, kColumns);
// A step is the 16 rows of `b` that one mma takes.
constexpr int kStageRows = 16 * kSteps * kWarpsN, kStages = CeilDiv(kN, kStageRows);
constexpr int kTiles = kAcross * kTasks * kSplit;
static_assert(kSplit <= kStages && (kSplit == 1 || !kMends));

struct Tile {
  Task task;
  int first_column, columns, share;

  MXMMA_DEVICE static Tile Find(const Buffers& buffers, u32 index) {
    const int first_column = index % kAcross * kColumns;
    return {FindTask(buffers, index / kAcross % kTasks), first_column,
            Min(kK - first_column, kColumns), kSplit > 1 ? int(index / kAcross / kTasks) : 0};
  }

  MXMMA_DEVICE Result::Stored& Out(const Buffers& buffers, int token, int column) const {
    return buffers
        .out[(i64{share} * kRows + task.first_token + token) * kK + first_column + column];
  }

  // A weight that was lost has spoilt its column in every row, so one row tells. A whole warp asks.
  MXMMA_DEVICE bool IsSpoilt(const Buffers& buffers) const {
    bool is_spoilt = false;
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      if (task.tokens <= 0 || first >= columns) continue;
      is_spoilt |= !IsFinite(Result::Widen(Out(buffers, 0, first + ThreadIndex() % 32)));
    }
    return AnyInWarp(is_spoilt);
  }
};

class Streaming {
  static constexpr int kTokenTiles = CeilDiv(kTokens, 8), kTokenBytes = A::kBits / 8;
  static constexpr int kEights = kRun / 8, kRunBytes = kRun * B::kBits / 8;
  static constexpr int kBlock = B::kBlock ? B::kBlock : kWholeRow;
  static_assert(kBlock % kRun == 0, "scales would be mixed");

  // FP4 is decoded with its scale, to a fraction of its value that fits under every scale.
  static constexpr bool kDecodesScales = B::kBits == 4 && !B::kIsInteger && kTerms == 1;
  // Raised by this, every bit of a float32 is within bfloat16's range.
  static constexpr float kTokenGain = kTokenBytes == 4 ? 0x1p16f : 1;
  static constexpr float kUnit = (kDecodesScales ? B::Element::kUnit : 1) / kTokenGain;

  struct alignas(Alignment(kRunBytes)) Run {
    B::Codes eights[kEights];
  };
  struct alignas(kTokenBytes * (2 - kN % 2)) TwoOfToken {
    A::Element::Stored low, high;
  };

  // The 4 lanes that share a run read every other row, so a skew of 16 parts them by 32 bytes.
  template <int kRowBytes, int kTileBytes>
  using PartOfB =
      Window<i64{kMatrices} * kN, kStageRows, kRowBytes, kTileBytes, 16, true, kInterleaved>;
  static constexpr int kTileBlocks = CeilDiv(kColumns, kBlock);
  template <int kBytes>
  using ForEachBlock = PartOfB<CeilDiv(kK, kBlock) * kBytes, kTileBlocks * kBytes>;
  static constexpr int kScaleBytes = sizeof(B::Scale::Stored), kZeroBytes = B::Zero::kBytes;

  using Tokens =
      Window<kRowsOfA, kTokens, kN * kTokenBytes, kStageRows * kTokenBytes, 8 * kTokenBytes, true>;
  using Weights = PartOfB<kK / 8 * B::kBits, kColumns / 8 * B::kBits>;
  using Scales = ForEachBlock<kScaleBytes>;
  using Zeros = ForEachBlock<Max(kZeroBytes, 1)>;
  using GlobalScales = PartOfB<4, 4>;

  // Where each part begins in a slot.
  static constexpr int kTokensAt = Weights::kBytes, kScalesAt = kTokensAt + Tokens::kBytes;
  static constexpr int kZerosAt = kScalesAt + (B::kBlock ? Scales::kBytes : 0);
  static constexpr int kGlobalScalesAt = kZerosAt + (kZeroBytes ? Zeros::kBytes : 0);
  static constexpr int kSlotBytes = kGlobalScalesAt + (kHasColumnScales ? GlobalScales::kBytes : 0);

 public:
  struct Shared {
    union {
      u8 slots[kSlots][kSlotBytes];
      alignas(16) float sums[kWarpsN][8][kColumns + 4];
    };
    Barrier filled[kSlots], emptied[kSlots];  // Each has a round for each use of its slot.
    bool is_spoilt[kThreads / 32];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  static MXMMA_DEVICE Shared& Memory() { return *reinterpret_cast<Shared*>(SharedMemory()); }

  // SyncBlock must follow.
  static MXMMA_DEVICE void InitBarriers() {
    if (ThreadIndex() != kCopiers) return;
    for (Barrier& barrier : Memory().filled) InitBarrier(barrier, kCopiers);
    for (Barrier& barrier : Memory().emptied) InitBarrier(barrier, kThreads - kCopiers);
  }

  // `turn` counts the stages that this block has had.
  static MXMMA_DEVICE void Multiply(const Buffers& buffers, u32 index, u32& turn) {
    const Tile tile = Tile::Find(buffers, index);
    if (tile.task.tokens <= 0) return;
    Streaming block(buffers, tile);
    if (tile.task.sources.HasMatrix()) block.SumAlongN(turn);
    const bool are_finite = block.WriteResults();
    if (kSplit == 1 && !are_finite) SettleDoubts(buffers, index);
  }

 private:
  MXMMA_DEVICE Streaming(const Buffers& buffers, const Tile& tile)
      : buffers_(buffers), tile_(tile) {}

  // These are for the warps that multiply.
  static MXMMA_DEVICE u32 Warp() { return (ThreadIndex() - kCopiers) / 32; }
  static MXMMA_DEVICE u32 WarpN() { return Warp() / kWarpsK; }
  static MXMMA_DEVICE u32 Quad() { return ThreadIndex() % 32 / 4; }
  static MXMMA_DEVICE u32 LaneInQuad() { return ThreadIndex() % 4; }
  static MXMMA_DEVICE u32 LaneColumn() { return (Warp() % kWarpsK * 8 + Quad()) * kRun; }

  template <class Part>
  MXMMA_DEVICE Part Of(const void* part, int stage) const {
    const int row = stage * kStageRows;
    return {part, RowOfB(tile_.task.sources.matrix, row), Min(kN - row, kStageRows)};
  }
  MXMMA_DEVICE Tokens OwnTokens() const {
    return {buffers_.a, tile_.task.first_token + tile_.task.sources.a_offset, tile_.task.tokens};
  }
  // Which window along a row has the tile's weights, and which has their scales.
  MXMMA_DEVICE u32 PlaceOfWeights() const { return u32(tile_.first_column) / kColumns; }
  MXMMA_DEVICE u32 PlaceOfScales() const { return u32(tile_.first_column) / Max(kColumns, kBlock); }

  MXMMA_DEVICE void SumAlongN(u32& turn) {
    const int first = i64{tile_.share} * kStages / kSplit,
              end = i64{tile_.share + 1} * kStages / kSplit;
    Shared& shared = Memory();
    if (ThreadIndex() < kCopiers) {
#pragma unroll 1
      for (int stage = first; stage < end; ++stage, ++turn) {
        const u32 i = turn % kSlots, round = turn / kSlots;
        if (round > 0) AwaitRound(shared.emptied[i], (round - 1) % 2);
        Fetch(shared.slots[i], stage);
        ArriveAfterCopies(shared.filled[i]);
      }
    } else {
#pragma unroll 1
      for (int stage = first; stage < end; ++stage, ++turn) {
        const u32 i = turn % kSlots, round = turn / kSlots;
        AwaitRound(shared.filled[i], round % 2);
#pragma unroll(kTokenTiles > 1 ? 1 : kSteps)
        for (int step = 0; step < kSteps; ++step)
          Step(shared.slots[i], stage, WarpN() * kSteps + step);
        Arrive(shared.emptied[i]);
      }
    }
  }

  // Rows beyond N must be zeros, since NaN would spoil a sum even against a token's zero.
  MXMMA_DEVICE void Fetch(u8* slot, int stage) const {
    constexpr bool kClears = kN % kStageRows;
    Of<Weights>(buffers_.b, stage).Fetch<kClears>(slot, PlaceOfWeights());
    if (B::kBlock)
      Of<Scales>(buffers_.b_scale, stage).Fetch<kClears>(slot + kScalesAt, PlaceOfScales());
    if (kZeroBytes)
      Of<Zeros>(buffers_.b_zero, stage).Fetch<kClears>(slot + kZerosAt, PlaceOfScales());
    if (kHasColumnScales) {
      Of<GlobalScales>(buffers_.b_global_scale, stage).Fetch<kClears>(slot + kGlobalScalesAt, 0);
    }
    OwnTokens().Fetch(slot + kTokensAt, stage);
  }

  // A lane has rows 2t and 2t + 1 of the step, and those 8 further on. Each pair of its columns
  // stands for rows g and g + 8 of one mma.
  MXMMA_DEVICE void Step(const u8* slot, int stage, u32 step) {
    u32 weights[2][kRun][kTerms];
#pragma unroll
    for (int half = 0; half < 2; ++half) ReadWeights(slot, 16 * step + 8 * half, weights[half]);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      u32 tokens[2][kTokenTerms];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ReadTokens(slot, stage, t, 16 * step + 8 * half, tokens[half]);
#pragma unroll
      for (int i = 0; i < kTokenTerms; ++i) {
        // The product of the last terms of both is below 2^-23 of the whole.
#pragma unroll
        for (int j = 0; j < Min(kTerms, 3 - i); ++j) {
#pragma unroll
          for (int c = 0; c < kRun; c += 2) {
            Mma(sums_[t][c / 2], weights[0][c][j], weights[0][c + 1][j], weights[1][c][j],
                weights[1][c + 1][j], tokens[0][i], tokens[1][i]);
          }
        }
      }
    }
  }

  // For each of the lane's columns, its two of the 8 rows from `first` on.
  MXMMA_DEVICE void ReadWeights(const u8* slot, u32 first, u32 (&weights)[kRun][kTerms]) const {
    const Row low = RowAt(slot, first, 0), high = RowAt(slot, first, 1);
    const auto column = [](const EightValues(&low)[kEights], const EightValues(&high)[kEights],
                           int c) {
      return PickBytes(low[c / 8].pairs[c / 2 % 4], high[c / 8].pairs[c / 2 % 4],
                       c % 2 ? 0x7632 : 0x5410);
    };
    if constexpr (kDecodesScales) {
      EightValues values[2][kEights];
      DecodeWithScale<B>(low, values[0]), DecodeWithScale<B>(high, values[1]);
#pragma unroll
      for (int c = 0; c < kRun; ++c) weights[c][0] = column(values[0], values[1], c);
    } else {
      const Factors<kEights> lows = low.Factor(), highs = high.Factor();
      const Scaler scaler(lows, highs);
#pragma unroll
      for (int c = 0; c < kRun; ++c)
        scaler.Apply(column(lows.elements, highs.elements, c), weights[c]);
    }
  }

  // What a lane has of one row of `b`.
  struct Row {
    Run codes;
    B::Scale::Stored scale;
    const u8* zero;
    float global_scale;

    MXMMA_DEVICE Factors<kEights> Factor() const {
      return {codes.eights, scale, zero, global_scale};
    }
  };

  template <class F>
  static MXMMA_DEVICE void DecodeWithScale(const Row& row, EightValues (&values)[kEights]) {
    if constexpr (F::kScaleBytes == 1) {
#pragma unroll
      for (int i = 0; i < kEights; ++i)
        values[i] = F::Element::Decode(row.codes.eights[i], F::Scale::Both(row.scale));
    }
  }

  // Rows that are a multiple of 8 apart lie alike, in every stage.
  template <class Part>
  MXMMA_DEVICE const u8* Find(const u8* part, u32 place, u32 first, int which, int byte) const {
    return Of<Part>(nullptr, 0).Find(part, place, 2 * LaneInQuad() + which, byte) +
           first * Part::kPitch;
  }

  MXMMA_DEVICE Row RowAt(const u8* slot, u32 first, int which) const {
    const u32 block = LaneColumn() / kBlock, place = PlaceOfScales();
    const u8* codes =
        Find<Weights>(slot, PlaceOfWeights(), first, which, LaneColumn() / 8 * B::kBits);
    const u8* scale = Find<Scales>(slot + kScalesAt, place, first, which, block * kScaleBytes);
    const u8* zero = Find<Zeros>(slot + kZerosAt, place, first, which, block * kZeroBytes);
    const u8* global_scale = Find<GlobalScales>(slot + kGlobalScalesAt, 0, first, which, 0);
    return {Load<Run>(codes), B::kBlock ? Load<B::Scale::Stored>(scale) : B::Scale::Stored{}, zero,
            kHasColumnScales ? Load<float>(global_scale) : 1};
  }

  // The lane's two of the 8 values from `first` on, of its token in a tile of 8.
  MXMMA_DEVICE void ReadTokens(const u8* slot, int stage, int tile, u32 first,
                               u32 (&terms)[kTokenTerms]) const {
    const int token = 8 * tile + 8 <= kTokens ? Quad() : Min<int>(Quad(), kTokens % 8 - 1);
    const u8* at =
        OwnTokens().Find(slot + kTokensAt, stage, token, (first + 2 * LaneInQuad()) * kTokenBytes);
    at += 8 * tile * Tokens::kPitch;
    if (kTokenTerms == 1) {
      terms[0] = kN % 2 ? Load<u16>(at) | u32{Load<u16>(at + 2)} << 16 : Load<u32>(at);
    } else {
      const TwoOfToken two = Load<TwoOfToken>(at);
      SplitPair(A::Element::Widen(two.low) * kTokenGain, A::Element::Widen(two.high) * kTokenGain,
                terms);
    }
  }

  // Adds the warps' sums, for 8 tokens at a time. Says whether this thread's results are finite.
  MXMMA_DEVICE bool WriteResults() const {
    auto& sums = Memory().sums;
    bool are_finite = true;
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      SyncBlock();
      if (ThreadIndex() >= kCopiers) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          float4* own =
              reinterpret_cast<float4*>(&sums[WarpN()][2 * LaneInQuad() + i][LaneColumn()]);
#pragma unroll
          for (int j = 0; j < kRun / 4; ++j) {
            const float *left = sums_[t][2 * j], *right = sums_[t][2 * j + 1];
            own[j] = {left[i], left[i + 2], right[i], right[i + 2]};
          }
        }
      }
      SyncBlock();
      ForOwnResults(tile_, t, [&](int token, int column) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < kWarpsN; ++warp) total += sums[warp][token % 8][column];
        total *= kUnit;
        are_finite &= IsFinite(total);
        tile_.Out(buffers_, token, column) = Result::Round(total);
      });
    }
    return are_finite;
  }

  template <class Work>
  static MXMMA_DEVICE void ForOwnResults(const Tile& tile, int token_tile, Work work) {
    const u32 tokens = Min(Max(tile.task.tokens - 8 * token_tile, 0), 8);
#pragma unroll 1
    for (u32 i = ThreadIndex(); i < tokens * kColumns; i += kThreads) {
      if (int(i % kColumns) < tile.columns) work(8 * token_tile + i / kColumns, i % kColumns);
    }
  }

  // It finds the tile again, since to keep that would take registers from the main loop.
  static MXMMA_COLD void SettleDoubts(Buffers buffers, u32 index) {
    const Tile tile = Tile::Find(buffers, index);
#pragma unroll 1
    for (int t = 0; t < kTokenTiles; ++t) {
      ForOwnResults(tile, t, [&](int token, int column) {
        Result::Stored& out = tile.Out(buffers, token, column);
        if (IsFinite(Result::Widen(out))) return;
        const int row = tile.task.first_token + token;
        out = Result::Round(
            ExactlyAcross(buffers, tile.task.sources, row, tile.first_column + column));
      });
    }
  }

  const Buffers& buffers_;
  const Tile& tile_;
  float sums_[kTokenTiles][kRun / 2][4] = {};
};

// Nearly always no tile is spoilt. To find that out soon, each warp looks at some of the block's.
MXMMA_DEVICE bool HasSpoiltTile(const Buffers& buffers) {
  constexpr int kWarps = kThreads / 32;
  const u32 warp = ThreadIndex() / 32;
  bool is_spoilt = false;
#pragma unroll 1
  for (u32 i = BlockX() + warp * BlocksAlongX(); i < kTiles; i += kWarps * BlocksAlongX()) {
    is_spoilt |= Tile::Find(buffers, i).IsSpoilt(buffers);
  }
  auto& found = Streaming::Memory().is_spoilt;
  if (ThreadIndex() % 32 == 0) found[warp] = is_spoilt;
  SyncBlock();
  for (const bool each : found) is_spoilt |= each;
  return is_spoilt;
}

MXMMA_DEVICE void Main(const Buffers& buffers) {
  Streaming::InitBarriers();
  u32 turn = 0;
  if (!kMends) {
    SyncBlock();
    return Streaming::Multiply(buffers, BlockX(), turn);
  }
  if (!HasSpoiltTile(buffers)) return;
#pragma unroll 1
  for (u32 i = BlockX(); i < kTiles; i += BlocksAlongX()) {
    if (Tile::Find(buffers, i).IsSpoilt(buffers)) Streaming::Multiply(buffers, i, turn);
    SyncBlock();  // The next tile's stages take the place of this one's sums.
  }
}

}  // namespace mxmma
