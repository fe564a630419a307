// How the kernels with a ring of `cp.async` copy a part of a matrix to shared memory.

#pragma once

#include "common.cuh"

namespace mxmma {

// The first threads of a block only copy.
constexpr int kCopiers = 128;

// Moves up to kRows of a matrix's kAllRows to shared memory, kStageBytes of each at a time. There
// each is displaced by kSkew from the last, so that a warp reads from different banks. In the
// matrix they lie kRowStep rows apart.
template <i64 kAllRows, int kRows, int kRowBytes, int kStageBytes, int kSkew, bool kMayShuffle,
          int kRowStep = 1>
class Window {
  // Rows that are not aligned to a piece are copied from the boundary before them.
  static constexpr int kAlignment = Alignment(kRowBytes | kStageBytes);
  static constexpr int kPiece = Max(kAlignment, 4);
  static constexpr bool kIsAligned = kAlignment == kPiece;
  static constexpr int kPieces = CeilDiv(kStageBytes + kPiece - kAlignment, kPiece);
  static constexpr int kRowsAtOnce = kCopiers / kPieces;
  static_assert(kRowsAtOnce > 0, "a stage is too long");

  // Copies are much slower if padding makes them straddle lines of 128 bytes, so where it can be
  // done, the pieces of each line are shuffled instead.
  static constexpr bool kShuffles = kMayShuffle && kStageBytes % 128 == 0 && kAlignment == 16;

 public:
  static constexpr int kPitch =
      kShuffles ? kStageBytes : (CeilDiv(kPieces * kPiece, kSkew) | 1) * kSkew;
  static constexpr int kBytes = CeilDiv(kRows * kPitch, 128) * 128;

  const void* matrix;
  i64 first_row;
  int rows;

  // What lies beyond a row's end arrives as zeros. So do rows beyond `rows` if kClearsRest;
  // otherwise they are left as they were.
  template <bool kClearsRest = false>
  MXMMA_DEVICE void Fetch(u8* shared, u32 stage) const {
    constexpr bool kOverruns = !kIsAligned || kRowBytes % kStageBytes;
    // The remainder changes nothing, but tells the compiler which rows are always wanted.
    const int row = ThreadIndex() % kCopiers / kPieces, byte = ThreadIndex() % kPieces * kPiece;
    if (row >= kRowsAtOnce) return;
    const int start = stage * kStageBytes + byte;
    const u8* const bytes = static_cast<const u8*>(matrix);
    const u8* const first = bytes + (first_row + i64{row} * kRowStep) * kRowBytes + start;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int lead = Lead(row + i, stage), left = kOverruns ? kRowBytes + lead - start : kPiece;
      const int in_row = kIsAligned ? (left > 0 ? kPiece : 0) : Min(Max(left, 0), kPiece);
      const int valid = kClearsRest && row + i >= rows ? 0 : in_row;
      const u8* from = first + i64{i} * kRowStep * kRowBytes - lead;
      u8* to = shared + Place(row + i % 8, byte) + i / 8 * 8 * kPitch;
      if (row + i >= (kClearsRest ? kRows : rows)) continue;
      if (kIsAligned || from + kPiece <= bytes + kAllRows * kRowBytes) {
        StartCopy<kPiece>(to, from, valid);
      } else {  // The buffer ends before this piece does.
        for (int j = 0; j < kPiece; ++j) to[j] = j < valid ? from[j] : 0;
      }
    }
  }

  // Where a byte of the stage has arrived. That of 8 rows on lies 8 * kPitch further.
  MXMMA_DEVICE const u8* Find(const u8* shared, u32 stage, int row, int byte) const {
    return shared + Place(row, byte) + Lead(row, stage);
  }

 private:
  MXMMA_DEVICE int Lead(int row, u32 stage) const {
    if (kIsAligned) return 0;
    return (static_cast<u32>(first_row + i64{row} * kRowStep) * kRowBytes + stage * kStageBytes) %
           kPiece;
  }

  // The last term parts lanes that read 128 bytes apart.
  static MXMMA_DEVICE int Place(u32 row, u32 byte) {
    return row * kPitch + (kShuffles ? byte ^ row * kSkew % 128 ^ byte / 128 % 2 * 32 : byte);
  }
};

}  // namespace mxmma
