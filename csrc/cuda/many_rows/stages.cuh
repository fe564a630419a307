// The ring of stages in shared memory, and the producers that fill it.

#pragma once

#include "many_rows/tiles.cuh"

namespace mxmma {

// A step of `a` comes in boxes that are 128 bytes wide.
constexpr int kBoxes = A::kBits / 8, kStepBytes = kStepK * B::kBits / 8;

// A part of `b` with kBytes for each block. Those of a step start at any byte, which TMA cannot
// serve. They come as the words around them, which a stage keeps from its word kFirstWord on.
template <int kBytes, int kFirstWord>
struct ForEachBlock {
  static constexpr int kRowBytes = B::Blocks(kK) * kBytes, kStepBytes = B::Blocks(kStepK) * kBytes;
  static constexpr int kStride = B::kBlock == kWholeRow ? 0 : kStepBytes;
  static constexpr int kAlignment = Alignment(kRowBytes | kStride | 4);
  static constexpr int kWords = CeilDiv(kStepBytes + 4 - kAlignment, 4);
  static constexpr int kStart = kFirstWord, kEnd = kFirstWord + kTileN * kWords;

  // How many bytes of its first word come before a step of a row.
  static MXMMA_DEVICE u32 Lead(u32 row, u32 step) { return (row * kRowBytes + step * kStride) % 4; }
};
using Scales = ForEachBlock<B::kScaleBytes, 0>;
using Zeros = ForEachBlock<B::Zero::kBytes, Scales::kEnd>;

struct alignas(1024) Stage {
  static constexpr int kScalesOfRows = Max(Zeros::kEnd, kTileN);

  u8 a[kBoxes][kTileM][128];
  uint4 b[kTileN][kStepBytes / 16];
  // Those of `b`, its zeros, and then one for each row of `a` if that has any.
  u32 scales[kScalesOfRows + (A::kBlock ? kTileM : 0)];

  template <class Part = Scales>
  MXMMA_DEVICE const u32* OfColumn(u32 column) const {
    return &scales[Part::kStart + column * Part::kWords];
  }
  MXMMA_DEVICE const u32* ScalesOfRows() const { return &scales[kScalesOfRows]; }
};

// Each thread's way round the stages. A stage is full when every producer has arrived, and the
// first of them once more with the bytes of its boxes. It is empty when every consumer has arrived.
class Ring {
 public:
  static constexpr int kStages = (kSharedBytes - B::Element::kTableBytes - 1024) / sizeof(Stage);
  static_assert(kStages > 1);

  struct Memory {
    Stage stages[kStages];
    Barrier full[kStages], empty[kStages], spare;
  };

  // SyncBlock must follow.
  MXMMA_DEVICE explicit Ring(Memory& memory) : memory_(memory) {
    if (ThreadIndex() >= kStages) return;
    InitClusterBarrier(memory.full[ThreadIndex()], kProducers + 1);
    InitClusterBarrier(memory.empty[ThreadIndex()], kConsumers);
  }

  MXMMA_DEVICE Barrier& Full() const { return memory_.full[slot_]; }
  MXMMA_DEVICE Barrier& Empty() const { return memory_.empty[slot_]; }

  MXMMA_DEVICE Stage& AwaitEmpty() const {
    AwaitRoundTogether(Empty(), lap_parity_ ^ 1);
    return memory_.stages[slot_];
  }
  MXMMA_DEVICE const Stage& AwaitFull() const {
    AwaitRoundTogether(Full(), lap_parity_);
    return memory_.stages[slot_];
  }
  MXMMA_DEVICE void Advance() {
    if (++slot_ == kStages) slot_ = 0, lap_parity_ ^= 1;
  }

 private:
  Memory& memory_;
  int slot_ = 0, lap_parity_ = 0;
};

// Each is a float32 for the whole step.
MXMMA_DEVICE void CopyScalesOfA(Stage& stage, const Tile& tile, int step, const u8* a_scale) {
#pragma unroll
  for (int first = 0; first < kTileM; first += kProducers) {
    const int row = first + ThreadIndex() % kProducers;
    const u8* from = a_scale + (u64(tile.RowOfA() + row) * kSteps + step) * 4;
    if (row < tile.rows) CopyWord(&stage.scales[Stage::kScalesOfRows + row], from, 4);
  }
}

// Says whether it has stored some itself. What lies beyond a row's end arrives as zeros, since the
// next row's scales may be NaN.
template <class Part>
MXMMA_DEVICE bool CopyPartOfB(Stage& stage, const Tile& tile, int step, const u8* part) {
  constexpr u64 kAllBytes = u64(kMatrices) * kN * Part::kRowBytes;
  constexpr int kWords = Max(Part::kWords, 1);
  bool has_stored = false;
#pragma unroll
  for (int first = 0; first < kTileN * Part::kWords; first += kProducers) {
    const u32 i = first + ThreadIndex() % kProducers, row = i / kWords, word = i % kWords;
    const u64 start = u64(tile.WeightRow(row)) * Part::kRowBytes;
    const int offset = step * Part::kStride + 4 * word - Part::Lead(tile.WeightRow(row), step);
    const int valid = Max(Min(Part::kRowBytes - offset, 4), 0);
    const u64 at = valid ? start + offset : 0;
    if (kAllBytes % 4 == 0 || at + 4 <= kAllBytes) {
      CopyWord(&stage.scales[Part::kStart + i], part + at, valid);
    } else {  // The buffer ends within this word.
      u32 bytes = 0;
#pragma unroll 1
      for (int j = 0; j < valid; ++j) bytes |= u32{part[at + j]} << 8 * j;
      stage.scales[Part::kStart + i] = bytes, has_stored = true;
    }
  }
  return has_stored;
}

MXMMA_DEVICE void Produce(Ring& ring, const Tile& tile, const TensorMap& a, const TensorMap& b,
                          const Buffers& buffers) {
  const int rows = CeilDiv(tile.rows, kRowUnit) * kRowUnit;
  for (int step = tile.first_step; step < tile.end_step; ++step, ring.Advance()) {
    Stage& stage = ring.AwaitEmpty();
    if (ThreadIndex() == kConsumers) {
      ArriveExpecting(ring.Full(), sizeof stage.b + rows * kBoxes * 128);
      CopyBox(stage.b, b, tile.WeightRow(0), step * kStepBytes, ring.Full());
      for (int row = 0; row < rows; row += kRowUnit) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const int byte = (step * kBoxes + box) * 128;
          CopyBox(stage.a[box][row], a, tile.RowOfA() + row, byte, ring.Full());
        }
      }
    }
    if (A::kBlock) CopyScalesOfA(stage, tile, step, buffers.a_scale);
    bool has_stored = CopyPartOfB<Scales>(stage, tile, step, buffers.b_scale);
    has_stored |= CopyPartOfB<Zeros>(stage, tile, step, buffers.b_zero);
    if (has_stored) {
      AwaitWords(), Arrive(ring.Full());
    } else {
      ArriveAfterWords(ring.Full());
    }
  }
}

// Waits for every product that this warpgroup has started.
template <int kCount>
MXMMA_DEVICE void AwaitSums(float (&sums)[kCount]) {
  AwaitMmaBatches<0>();
#pragma unroll
  for (float& sum : sums) Pin(sum);
}

// Where the swizzle has put a chunk of 16 bytes of one of this thread's columns.
MXMMA_DEVICE const uint4& ChunkOfColumn(const Stage& stage, int column, u32 chunk) {
  const u32 swizzle = OwnColumn(column) * kStepBytes / 128 % (kStepBytes / 16);
  return stage.b[OwnColumn(column)][chunk ^ swizzle];
}

}  // namespace mxmma
