// What quantising is, apart from XLA and from any instruction set. _backends/xla/quantizing.py
// defines every bit.
//
// A line is a row or a column of the input, and becomes a row of the result.

#pragma once

#include <cstdint>

#include "cpu/product.h"

namespace mxmma::cpu {

// Those of float32.
constexpr int kMantissaBits = 23;
constexpr int kNormalBits = 1 << kMantissaBits;
constexpr int kInfinityBits = 255 << kMantissaBits;

// The values that a narrow type can take. Integers count as one subnormal range.
struct Grid {
  int32_t bits;
  int32_t mantissa_bits;
  int32_t min_exponent;
  int32_t largest_code;
  float largest;
  bool is_integer;
};

constexpr int32_t kNoStream = -1;
// As an extent of a block: all that there is.
constexpr int32_t kWhole = 0;

// The part of a rounding that is one attribute of a call, since attributes cannot nest.
struct Method {
  int32_t block;
  int32_t block_lines;  // How many lines share a float32 scale: one, or as many as `block`.
  int32_t shift;
  // Added to the bits of a block's largest magnitude, this carries into the exponent exactly when
  // the scale rule rounds up.
  int32_t scale_carry;
  bool rounds_scales_up;
  int32_t rotation;  // Its size, or zero.
  int32_t sign_stream;
  int32_t stream;
};

struct Rounding : Method {
  Grid element;
  Grid scale;  // Of no bits for powers of two and for float32, which have no global scale.
  // For groups of integers, the type of their scales, and whether they are unsigned.
  Element group_scale;
  bool has_zero_point;

  bool has_groups() const { return group_scale.bits != 0; }
  bool has_global_scale() const { return scale.bits != 0; }
  bool has_float_scales() const { return has_groups() || block == kLongBlock || block == kWhole; }
  bool has_squares() const { return block_lines == kLongBlock; }
  bool has_line_peaks() const { return block == kWhole && block_lines == 1; }
  bool needs_peaks() const { return has_global_scale() || block == kWhole; }
  // How many elements share a seed.
  int run() const { return has_float_scales() ? kStep : block; }
  // The bytes of a line's scales.
  int64_t ScaleBytes(int64_t length) const {
    if (has_groups()) return group_scale.bits / 8 * CeilDiv(length, block);
    if (!has_float_scales()) return RoundUp(length, kStep) / block;
    return sizeof(float) * (block == kWhole ? 1 : CeilDiv(length, kLongBlock));
  }
};

// Lays a matrix's rows out in runs of kStep places, so that blocks can restart down its columns.
struct Cuts {
  const uint8_t* words;  // The first row of each run, and then `rows`. If null, no row moves.
  int64_t rows;
};

// The first row from that place on. `place` starts a run, or ends the last one.
static inline int64_t RowAt(const Cuts& cuts, int64_t place) {
  const int64_t row = cuts.words ? Load<uint32_t>(cuts.words + place / kStep * 4) : place;
  return Min(row, cuts.rows);
}

// Rounds to the nearest 4-bit float under a global scale, with no division. For each scale byte,
// entry `c` is the bits of the largest magnitude whose code is at most `c`.
struct Fences {
  static constexpr int kCount = 7;
  alignas(64) int32_t of_scale[128][16];  // A row fills the widest vector.
};

// The rows or the columns of one matrix, and where their results go.
struct Lines {
  Element input;
  Rounding rounding;
  bool is_columns;
  const uint8_t* x;
  int64_t row_bytes;
  int64_t length;
  Cuts cuts;

  uint32_t signs;  // Bit i negates element i of each rotation.
  // For a stream: its state plus the matrix's first row, and the matrix's first column.
  uint32_t top;
  uint32_t left;
  const uint8_t* seeds;
  float global_scale;
  const Fences* fences;  // If null, values are divided.
  // Where a float32 scale reaches beyond a patch, the bits of the largest magnitude under it.
  const uint8_t* line_peaks;
  int32_t shared_peak;

  uint8_t* data;
  uint8_t* scale;
  uint8_t* zero_point;
};

// What a kernel takes at once: the same whole steps of neighbouring lines. It cuts no block of
// kLongBlock.
struct Patch {
  int64_t line;
  int64_t start;
  int lines;
  int length;
};

// A patch stays in the L1 cache as float32.
constexpr int kPatchElements = 2048;
constexpr int kPatchColumns = 16;

// Kernels choose the scales of this many steps, and then encode them.
constexpr int kGroupSteps = 16;

// Input that is wanted next. Two pieces are fetched with each group, which keeps memory busy.
struct Lookahead {
  const uint8_t* x;
  int64_t row_bytes;
  uint32_t piece_bytes;
  uint32_t pieces_per_row;
  uint32_t pieces;
  uint32_t fetched;
};

// 2^32 over the golden ratio, whose multiples fall evenly.
constexpr uint32_t kGolden = 0x9e3779b9;

// These take one word or a vector of them.
template <typename Bits>
static Bits Mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  return (bits ^ bits >> 13) * 0xc2b2ae35;
}

template <typename Bits>
static Bits Hash(Bits bits) {
  bits = Mix(bits);
  return bits ^ bits >> 16;
}

}  // namespace mxmma::cpu
