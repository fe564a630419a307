// Quantises a matrix along its rows, its columns or both from one read, or finds its peaks.
//
// A block takes a tile of 128 x 128, and each thread holds a square of 8 x 8 in registers. That is
// a piece of 8 lines in either direction, and four lanes of a warp hold a run of 32 of each.
// jax_mxmma/_cuda/quantize.py writes Input, the sizes, and a struct for each direction's rounding.

#pragma once

#include "quantize/encode.cuh"

namespace mxmma {

constexpr int kSide = 128, kWarps = 8;
// With kRuns, rows are laid out in so many runs of 32 places, and columns are quantised so.
constexpr int kPlaces = kRuns ? 32 * kRuns : kM;
constexpr int kTilesDown = CeilDiv(kPlaces, kSide), kTilesAcross = CeilDiv(kK, kSide);

struct Buffers {
  const Input::Stored* x;   // [batch, M, K]
  const u32 *key, *origin;  // [batch, 2]
  const int* cuts;          // [batch, kRuns + 1]: the first row of each run, and then kM
  const u32 *rows_seeds, *columns_seeds;
  const float *rows_peak, *columns_peak;  // Of each matrix, or of each line.
  u8 *rows, *rows_scale, *columns, *columns_scale;
  float *rows_global_scale, *columns_global_scale;
  u32 *rows_peaks, *columns_peaks;  // [batch, tiles, 1], or [batch, tiles along a line, lines]
};

struct Square {
  Input::Codes rows[8] = {};
  i64 matrix;
  int place, row, column;  // Of its corner.
  int end = kM;            // Of the rows that its run has.

  MXMMA_DEVICE explicit Square(const Buffers& buffers) {
    const u32 warp = ThreadIndex() / 32, lane = ThreadIndex() % 32;
    matrix = BlockX() / kTilesAcross / kTilesDown;
    row = place = BlockX() / kTilesAcross % kTilesDown * kSide + warp / 2 * 32 + lane / 8 * 8;
    column = BlockX() % kTilesAcross * kSide + warp % 2 * 64 + lane % 8 * 8;
    if (kRuns) {
      const int* cuts = buffers.cuts + matrix * (kRuns + 1);
      row = cuts[Min(place / 32, kRuns)] + place % 32;
      end = cuts[Min(place / 32 + 1, kRuns)];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (row + i >= end || column >= kK) continue;
      const Input::Stored* first = buffers.x + (matrix * kM + row + i) * kK + column;
      if (kK % 8 == 0) rows[i] = *reinterpret_cast<const Input::Codes*>(first);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (kK % 8 && column + j < kK) rows[i].each[j] = first[j];
      }
    }
  }
};

// A square's share of one direction's work. Peaks are the bits of magnitudes, with NaN on top.
template <class R, bool kIsRows>
class Direction {
  using Grid = typename R::Grid;
  using Piece = float[8];

  static constexpr int kLines = kIsRows ? kM : kK,
                       kLength = CeilDiv(kIsRows ? kK : kPlaces, 32) * 32;
  static constexpr int kLaneStep = kIsRows ? 1 : 8;  // To the lane that has the next piece.

  struct Shared {
    uint4 runs[kSide];
    u32 warps[kWarps];
  };
  static_assert(2 * sizeof(Shared) <= kSharedBytes);

 public:
  MXMMA_DEVICE Direction(const Buffers& buffers, const Square& square)
      : buffers_(buffers),
        square_(square),
        line_(kIsRows ? square.row : square.column),
        start_(kIsRows ? square.column : square.place) {}

  // Those of this tile, for a second pass.
  MXMMA_DEVICE void WritePeaks() const {
    u32 *out = kIsRows ? buffers_.rows_peaks : buffers_.columns_peaks, peaks[8];
    PoolPeaks(peaks);
    if (R::kSharesScales) {
      if (ThreadIndex() == 0) out[BlockX()] = peaks[0];
      return;
    }
    const i64 first = (square_.matrix * CeilDiv(kLength, kSide) + start_ / kSide) * kLines + line_;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (start_ % kSide == 0 && line_ + i < kLines) out[first + i] = peaks[i];
    }
  }

  MXMMA_DEVICE void Round() const {
    u32 peaks[8];
    if (R::kScaling == Scaling::kFloat32 && R::kBlock) PoolPeaks(peaks);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Piece x;
      Read(i, x);
      const u32 peak = R::kScaling != Scaling::kFloat32 ? RunPeak(x)
                       : R::kBlock                      ? peaks[i]
                                                        : BitsOfFloat(KnownPeak(i));
      if constexpr (R::kScaling == Scaling::kPowers) {
        ScaleByPower(i, x, peak);
      } else if constexpr (R::kScaling == Scaling::kFloat8) {
        ScaleTwice(i, x, peak);
      } else {
        ScaleByFloat(i, x, peak);
      }
      // The codes under a scale of NaN are zeros.
      if (IsInside(i)) WriteCodes(i, Codes(i, x) & -u64{peak < kInfinityBits});
    }
  }

 private:
  MXMMA_DEVICE bool IsInside(int i) const {
    return line_ + i < (kIsRows ? square_.end : kK) && start_ < kLength;
  }
  // Among the lines of the tile.
  MXMMA_DEVICE int Slot(int i) const { return (kIsRows ? square_.place : line_) % kSide + i; }
  // Among the lines of all matrices.
  MXMMA_DEVICE i64 Line(int i) const { return square_.matrix * kLines + line_ + i; }
  MXMMA_DEVICE const u32* Key() const { return buffers_.key + 2 * square_.matrix; }

  MXMMA_DEVICE float KnownPeak(int i) const {
    const float* peaks = kIsRows ? buffers_.rows_peak : buffers_.columns_peak;
    return R::kSharesScales ? peaks[square_.matrix] : IsInside(i) ? peaks[Line(i)] : 0;
  }

  MXMMA_DEVICE void Read(int i, Piece& x) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      x[j] = Input::Widen(kIsRows ? square_.rows[i].each[j] : square_.rows[j].each[i]);
    }
    if constexpr (R::kRotation > 0) Rotate(x);
  }

  MXMMA_DEVICE void Rotate(Piece& x) const {
    if (R::kSignStream >= 0) {
      const u32 signs = StreamState(Key(), R::kSignStream) >> start_ % R::kRotation;
#pragma unroll
      for (int j = 0; j < 8; ++j) x[j] = FloatWithBits(BitsOfFloat(x[j]) ^ signs >> j << 31);
    }
#pragma unroll
    for (int stride = 1; stride < R::kRotation; stride *= 2) {
      Piece others;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        others[j] = stride < 8
                        ? x[j ^ stride % 8]
                        : FloatWithBits(ShuffleXor(BitsOfFloat(x[j]), stride / 8 * kLaneStep));
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        x[j] = AddFlushing(others[j], (stride < 8 ? j : start_) & stride ? -x[j] : x[j]);
      }
    }
    for (float& value : x) value = MultiplyFlushing(value, R::kRotationScale);
  }

  // That of the run which `x` is a piece of. Only E8M0 scales heed subnormal values.
  static MXMMA_DEVICE u32 RunPeak(const Piece& x) {
    u32 peak = 0;
    for (const float value : x) peak = Max(peak, BitsOfFloat(value) & 0x7FFFFFFF);
#pragma unroll
    for (int pieces = 1; pieces < R::kRun / 8; pieces *= 2) {
      peak = Max(peak, ShuffleXor(peak, pieces * kLaneStep));
    }
    return R::kScaling == Scaling::kPowers || peak > kMantissaMask ? peak : 0;
  }

  // For each line, the peak of its part of the tile, or of the whole tile if lines share scales.
  // A run that is not finite has no say in a global scale.
  MXMMA_DEVICE void PoolPeaks(u32 (&peaks)[8]) const {
    Shared& shared = reinterpret_cast<Shared*>(SharedMemory())[kIsRows];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Piece x;
      Read(i, x);
      u32 peak = RunPeak(x);
      if (peak >= kInfinityBits) peak = R::kScaling == Scaling::kFloat32 ? kInfinityBits : 0;
      largest = Max(largest, peak);
      u32* runs = &shared.runs[Slot(i)].x;
      if (!R::kSharesScales && start_ % 32 == 0) runs[start_ % kSide / 32] = peak;
    }
    if (R::kSharesScales) {
      for (int lanes = 1; lanes < 32; lanes *= 2)
        largest = Max(largest, ShuffleXor(largest, lanes));
      if (ThreadIndex() % 32 == 0) shared.warps[ThreadIndex() / 32] = largest;
    }
    SyncBlock();
    for (int warp = 0; warp < kWarps && R::kSharesScales; ++warp) {
      largest = Max(largest, shared.warps[warp]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4& runs = shared.runs[Slot(i)];
      peaks[i] = R::kSharesScales ? largest : Max(Max(runs.x, runs.y), Max(runs.z, runs.w));
    }
  }

  // The next three write a scale, and leave `x` in units of it.

  MXMMA_DEVICE void ScaleByPower(int i, Piece& x, u32 peak) const {
    const int field = (Min(peak, kInfinityBits) + R::kScaleCarry) >> 23;
    const int scale = Min(Max(field - R::kTopExponent, 0), 254), exponent = 127 - R::kShift - scale;
    if (R::kMayPassFloat && peak > R::kLimitBits) {  // It could round to 2^128.
      const float limit = FloatWithBits(R::kLimitBits);
      for (float& value : x) value = fminf(fmaxf(value, -limit), limit);
    }
    for (float& value : x) {
      value *= PowerOfTwo(Min(exponent, 127));
      if (R::kShift) value *= PowerOfTwo(Max(exponent - 127, 0));
    }
    WriteScale<u8>(i, peak < kInfinityBits ? scale : 255);
  }

  MXMMA_DEVICE void ScaleTwice(int i, Piece& x, u32 peak) const {
    using ScaleGrid = typename R::ScaleGrid;
    const float top = KnownPeak(i), ratio = top * R::kGlobalScaleOfOne;
    const float global_scale = top > 0 ? fmaxf(ratio, 0x1p-126f) : 1;
    const Divider by_global_scale(global_scale);

    const float wanted = MultiplyFlushing(by_global_scale(FloatWithBits(peak)), R::kScaleOfOne);
    const u32 code = R::kRoundsScalesUp ? Encode<ScaleGrid>(wanted, 0) : Encode<ScaleGrid>(wanted);
    const u8 scale = Max(code & 0x7F, 1u);
    const Divider by_scale(E4M3Scale::Widen(scale));
    for (float& value : x) value = by_scale(by_global_scale(value));
    WriteScale<u8>(i, peak >= kInfinityBits ? 0x7F : peak ? scale : 0);
    float* global_scales = kIsRows ? buffers_.rows_global_scale : buffers_.columns_global_scale;
    if (start_ == 0 && IsInside(i)) global_scales[Line(i)] = global_scale;
  }

  MXMMA_DEVICE void ScaleByFloat(int i, Piece& x, u32 peak) const {
    const float scale = fmaxf(FloatWithBits(peak) / Grid::kLargest, 0x1p-126f);
    const Divider by_scale(scale);
    for (float& value : x) value = by_scale(value);
    WriteScale<u32>(i, peak >= kInfinityBits ? 0x7FC00000 : peak ? BitsOfFloat(scale) : 0);
  }

  template <class T>
  MXMMA_DEVICE void WriteScale(int i, T scale) const {
    constexpr int kBlock = R::kBlock ? R::kBlock : kLength;
    T* scales = reinterpret_cast<T*>(kIsRows ? buffers_.rows_scale : buffers_.columns_scale);
    if (start_ % kBlock || !IsInside(i)) return;
    scales[Line(i) * CeilDiv(kLength, kBlock) + start_ / kBlock] = scale;
  }

  // What the draws of this piece's run follow from.
  MXMMA_DEVICE u32 Seed(int i) const {
    if (R::kIsSeeded) {
      const u32* seeds = kIsRows ? buffers_.rows_seeds : buffers_.columns_seeds;
      return seeds[Line(i) * (kLength / R::kRun) + start_ / R::kRun];
    }
    const u32 *origin = buffers_.origin + 2 * square_.matrix, start = start_ / R::kRun * R::kRun;
    const u32 row = kIsRows ? line_ + i : start, column = kIsRows ? start : line_ + i;
    return Hash(Hash(StreamState(Key(), R::kStream) + origin[0] + row) + origin[1] + column);
  }

  // Four at a time, since arithmetic on 64 bits costs twice as much.
  MXMMA_DEVICE u64 Codes(int i, const Piece& x) const {
    constexpr bool kIsRandom = R::kIsSeeded || R::kStream >= 0;
    const u32 first = kIsRandom ? Seed(i) + start_ % R::kRun * kGolden : 0;
    u32 fours[2] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      u32 code = 0;
      if constexpr (kIsRandom) {
        const u32 bits = first + j * kGolden;
        code = Encode<Grid>(x[j], (R::kIsSeeded ? Mix(bits) : bits) >> 8);
      } else if constexpr (kRoundsToFloat8 && Grid::kBits == 8 && !Grid::kIsInteger) {
        if (j % 2 == 0) code = RoundToFloat8s<Grid::kMantissaBits>(x[j], x[j | 1]);
      } else {
        code = Encode<Grid>(x[j]);
      }
      fours[j / 4] += code << j % 4 * Grid::kBits;
    }
    return fours[0] | u64{fours[1]} << 4 * Grid::kBits;
  }

  MXMMA_DEVICE void WriteCodes(int i, u64 codes) const {
    u8* out = kIsRows ? buffers_.rows : buffers_.columns;
    out += (Line(i) * (kLength / 8) + start_ / 8) * Grid::kBits;
    if (Grid::kBits == 8) *reinterpret_cast<u64*>(out) = codes;
    if (Grid::kBits == 4) *reinterpret_cast<u32*>(out) = codes;
    for (int j = 0; j < 3 && Grid::kBits == 6; ++j)
      reinterpret_cast<u16*>(out)[j] = codes >> 16 * j;
  }

  const Buffers& buffers_;
  const Square& square_;
  const int line_, start_;  // The first of its lines, and where its pieces lie along them.
};

template <class R, bool kIsRows>
MXMMA_DEVICE void Visit(const Buffers& buffers, const Square& square) {
  if constexpr (R::kScaling != Scaling::kNone) {
    const Direction<R, kIsRows> direction(buffers, square);
    kFindsPeaks ? direction.WritePeaks() : direction.Round();
  }
}

MXMMA_DEVICE void Main(const Buffers& buffers) {
  const Square square(buffers);
  Visit<Rows, true>(buffers, square);
  Visit<Columns, false>(buffers, square);
}

}  // namespace mxmma
