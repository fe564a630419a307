// The boundary between the driver and the kernels, which never allocate and never schedule.

#pragma once

#include <cstdint>

#include "cpu/product.h"

namespace mxmma::cpu {

// One way to multiply. The driver packs `a` into tiles, and passes each strip of `b` over them.
//
// A call covers at most one chunk of K, sums it in a fixed order and adds that to the sums once.
// So the result does not depend on how the driver divides M and N among threads.
struct Route {
  int tile_rows;
  int strip_rows;
  int chunk;
  int tile_bytes;
  // Whether a strip's rows lie far apart, each following on from a row of the last strip. Rows that
  // are read side by side then form long streams.
  bool spreads_strips;

  void (*pack)(const Product& product, const Matrix& a, int m, int k, void* tile);
  // Takes all the tiles that hold `m` rows. The sums are padded to whole tiles and strips.
  void (*multiply)(const Product& product, const void* tiles, int m, const Matrix& b, int n, int k,
                   Sums sums);
};

// The values that elements can take, and how a block's scale is chosen.
struct Rounding {
  int32_t mantissa_bits;
  int32_t min_exponent;
  int32_t max_exponent;
  int32_t largest_code;
  // Added to the bits of a block's largest magnitude, this carries into the exponent exactly when
  // the scale rule rounds up.
  int32_t scale_carry;
};

struct Quantizer {
  Element input;
  Element element;
  Rounding rounding;
};

struct InstructionSet {
  const char* name;
  int lanes;
  // Half of the smallest L2 cache that we expect: every strip of `b` passes over the whole panel.
  int64_t panel_bytes;

  Route (*choose_route)(const Product& product);
  // Transposes sums, padded both ways to whole vectors, into the result. False if any is suspect.
  bool (*store)(Sums sums, int m, int n, Epilogue epilogue, uint8_t* out, int64_t out_row_bytes);
  // Rounds stochastically with a seed for each block, or to nearest even if `seeds` is null.
  void (*quantize)(const Quantizer& quantizer, const uint8_t* x, int64_t blocks,
                   const uint32_t* seeds, uint8_t* data, uint8_t* scale);
};

extern const InstructionSet kPortable, kAvx2, kAvx512, kAvx512Bf16;

}  // namespace mxmma::cpu
