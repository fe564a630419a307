// The boundary between the driver and the kernels, which never allocate and never schedule.

#pragma once

#include <cstdint>

#include "cpu/product.h"
#include "cpu/quantize.h"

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
  // Whether that takes all the strips of a block at once, because one can be too short for a call.
  bool takes_every_strip = false;
  // Readies a thread for `multiply`, and undoes that. Most routes need neither.
  void (*hold_registers)(bool) = nullptr;
};

// One way to multiply across the blocks of `b`. Its result does not depend on the threads either.
struct AcrossRoute {
  int64_t tile_rows;  // The sums and the packed rows of `a` are padded to a multiple of this.
  int64_t depth;      // The most rows of `b` that one call takes.
  int64_t packed_row_bytes;  // The room that it needs for each row of `a`.
  int64_t quick_columns;     // It is slower with fewer.

  void (*multiply)(const AcrossOperands& x, int m, int depth, int64_t columns, void* packed,
                   AcrossSums sums);
  // Puts whole sums in order, and writes the result. False if any is suspect.
  bool (*store)(const AcrossOperands& x, AcrossSums sums, int m, int64_t columns, Element type,
                uint8_t* out, int64_t out_row_bytes);
};

struct InstructionSet {
  const char* name;
  int lanes;
  // Half of the smallest L2 cache that we expect: every strip of `b` passes over the whole panel.
  int64_t panel_bytes;

  Route (*choose_route)(const Product& product);
  AcrossRoute (*choose_across)(const Product& product);
  // Transposes sums, padded both ways to whole vectors, into the result. False if any is suspect.
  bool (*store)(Sums sums, int m, int n, Epilogue epilogue, uint8_t* out, int64_t out_row_bytes);
  // The bits of the largest magnitude in the patch's finite blocks. Under float32 scales the other
  // blocks count too, as infinity.
  int32_t (*find_peak)(const Lines& lines, const Patch& patch, Lookahead& ahead);
  // The same for each line, up to the patch's end. Its earlier patches must come first.
  void (*find_line_peaks)(const Lines& lines, const Patch& patch, Lookahead& ahead, uint8_t* peaks);
  void (*quantize)(const Lines& lines, const Patch& patch, Lookahead& ahead);
  // So many rows past the last whole tile are quicker by a route for few rows than in one more
  // tile.
  int spare_rows = 0;
};

extern const InstructionSet kPortable, kAvx2, kAvx512, kAvx512Bf16, kAmx;
extern const InstructionSet kNeon, kNeonDot, kNeonI8mm, kNeonBf16;

}  // namespace mxmma::cpu
