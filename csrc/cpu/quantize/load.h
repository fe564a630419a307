// A patch of the input to float32, a line after another, padded and rotated.

#pragma once

#include "cpu/routes/decode.h"

namespace mxmma::cpu {
namespace {

constexpr int kVectors = kStep / kLanes;

static_assert(kPatchColumns == kRun, "one run of a row reaches across a patch of columns");

// Zeros follow the first `count` elements.
template <typename Decoder>
MXMMA_INLINE Run LoadRun(Decoder decode, const uint8_t* x, int count) {
  if (count >= kRun) return decode(x, 0);
  uint8_t padded[sizeof(Run)] = {};
  std::memcpy(padded, x, count * Decoder::kBits / 8);
  return decode(padded, 0);
}

template <typename Decoder>
void LoadRows(Decoder decode, const Lines& lines, const Patch& patch, float* out) {
  constexpr int kBytes = Decoder::kBits / 8;
  const int count = Min<int64_t>(patch.length, lines.length - patch.start);
  for (int row = 0; row < patch.lines; ++row, out += patch.length) {
    const uint8_t* x = lines.x + (patch.line + row) * lines.row_bytes + patch.start * kBytes;
    for (int i = 0; i < patch.length; i += kStep) {
      const bool is_whole = i + kStep <= count;
      MXMMA_UNROLL
      for (int j = i; j < i + kStep; j += kRun) {
        const Run run = is_whole    ? decode(x + j * kBytes, 0)
                        : j < count ? LoadRun(decode, x + j * kBytes, count - j)
                                    : Run{};
        for (int v = 0; v < kRunVectors; ++v) Store(out + j + v * kLanes, run.v[v]);
      }
    }
  }
}

template <typename Decoder>
void LoadColumns(Decoder decode, const Lines& lines, const Patch& patch, float* out) {
  const int64_t row_bytes = lines.row_bytes;
  Floats rows[kPatchElements / kPatchColumns][kRunVectors];
  for (int first = 0; first < patch.length; first += kStep) {
    const int64_t top = RowAt(lines.cuts, patch.start + first);
    const int count = RowAt(lines.cuts, patch.start + first + kStep) - top;
    const uint8_t* x = lines.x + top * row_bytes + patch.line * (Decoder::kBits / 8);
    for (int i = 0; i < kStep; ++i) {
      const Run run = i < count ? LoadRun(decode, x + i * row_bytes, patch.lines) : Run{};
      for (int v = 0; v < kRunVectors; ++v) rows[first + i][v] = run.v[v];
    }
  }
  for (int first = 0; first < patch.lines; first += kLanes) {
    for (int i = 0; i < patch.length; i += kLanes) {
      Floats columns[kLanes];
      Transpose(&rows[i][first / kLanes], kRun, columns);
      MXMMA_UNROLL
      for (int c = 0; c < kLanes; ++c) Store(out + (first + c) * patch.length + i, columns[c]);
    }
  }
}

// Sylvester's matrix, in the order of sums that the bits depend on.
template <int kSize>
void Rotate(const float* x, int count, uint32_t signs, float* out) {
  constexpr int kCount = kSize / kLanes;
  Words flips[kCount];
  for (int v = 0; v < kCount; ++v) flips[v] = signs >> (Words)(LaneIndex() + v * kLanes) << 31;
  for (int first = 0; first < count; first += kSize) {
    Floats y[kCount];
    MXMMA_UNROLL
    for (int v = 0; v < kCount; ++v) {
      y[v] = (Floats)(Load<Words>(x + first + v * kLanes) ^ flips[v]);
      MXMMA_UNROLL
      for (int level = 0; level < __builtin_ctz(kLanes); ++level) {
        const Floats sign = ToFloats(1 - 2 * (LaneIndex() >> level & 1));
        y[v] = Fma(y[v], sign, Permute(y[v], LaneIndex() ^ 1 << level));
      }
    }
    MXMMA_UNROLL
    for (int level = 0; level < __builtin_ctz(kCount); ++level) {
      MXMMA_UNROLL
      for (int low = 0; low < kCount; ++low) {
        const int high = low ^ 1 << level;
        if (high < low) continue;
        const Floats sum = y[low] + y[high];
        y[high] = y[low] - y[high];
        y[low] = sum;
      }
    }
    MXMMA_UNROLL
    for (int v = 0; v < kCount; ++v) {
      Store(out + first + v * kLanes, y[v] * (kSize == 16 ? 0.25f : 0.17677669529663687f));
    }
  }
}

// Returns `scratch`, or the input itself if that needs no change.
const float* LoadPatch(const Lines& lines, const Patch& patch, float* scratch) {
  const float* x = scratch;
  const bool is_gapless = patch.lines == 1 ? patch.start + patch.length <= lines.length
                                           : patch.start == 0 && patch.length == lines.length;
  if (!lines.is_columns && lines.input.bits == 32 && is_gapless) {
    x = reinterpret_cast<const float*>(lines.x + patch.line * lines.row_bytes) + patch.start;
  } else {
    WithWideDecoder(lines.input, [&](auto decode) {
      if (lines.is_columns) return LoadColumns(decode, lines, patch, scratch);
      LoadRows(decode, lines, patch, scratch);
    });
  }
  if (!lines.rounding.rotation) return x;
  const auto rotate = lines.rounding.rotation == kStep ? Rotate<kStep> : Rotate<kRun>;
  rotate(x, patch.lines * patch.length, lines.signs, scratch);
  return scratch;
}

// Where one of a patch's lines starts in the result, in elements.
MXMMA_INLINE uint64_t Position(const Lines& lines, const Patch& patch, int line) {
  return (patch.line + line) * ((lines.length + kStep - 1) & -kStep) + patch.start;
}

// Fetches a group's share of what is wanted next, a little with each step.
class Fetcher {
 public:
  explicit Fetcher(Lookahead& ahead)
      : pace_(ahead.piece_bytes / kGroupSteps), pieces_{NextPiece(ahead), NextPiece(ahead)} {}

  MXMMA_INLINE void operator()(int step) const {
    for (const uint8_t* piece : pieces_) PrefetchFar(piece, step * pace_);
  }

 private:
  static const uint8_t* NextPiece(Lookahead& ahead) {
    const uint32_t turn = ahead.fetched++, share = CeilDiv(ahead.pieces, kQuantizeStreams);
    const uint32_t piece = turn % kQuantizeStreams * share + turn / kQuantizeStreams;
    if (piece >= ahead.pieces) return ahead.x;
    return ahead.x + piece / ahead.pieces_per_row * ahead.row_bytes +
           piece % ahead.pieces_per_row * ahead.piece_bytes;
  }

  int pace_;
  const uint8_t* pieces_[2];
};

}  // namespace
}  // namespace mxmma::cpu
