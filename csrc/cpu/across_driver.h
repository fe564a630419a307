// The driver of products across blocks: out[i, column] is the sum over j of a[i, j] * b[j, column].
//
// A unit is a few columns of a band of rows, summed over one slice of j. A thread takes a range of
// units, and passes down the rows of `b` once for each block of them.

#pragma once

#include <cstdint>
#include <vector>

#include "cpu/driver.h"

namespace mxmma::cpu {

struct AcrossSizes {
  // The whole call has as much work as `peers` such parts. It makes at most `slices` of each sum.
  AcrossSizes(const InstructionSet& set, const Product& part, int64_t slices, double peers,
              int64_t threads);

  int64_t units() const { return bands * slices * units_per_row; }

  AcrossRoute route;
  int64_t bands, band_rows;
  int64_t slices, slice_rows;
  int64_t unit_columns, units_per_row, units_per_block;
  int64_t grain;
};

class AcrossDriver : public Schedule<AcrossSizes> {
 public:
  // The columns that a block has of one part. Several heads of a cache share a block.
  struct Span {
    Subproduct part;  // Narrowed to the band's rows.
    int64_t column, columns;
    int64_t place;  // Where its sums start in a workspace, in rows that are `stride` apart.
    int64_t stride;
  };

  struct Workspace {
    Memory packed, recent, totals;
    std::vector<Span> spans;
  };

  AcrossDriver(const InstructionSet& set, const Product& product, Grouping grouping,
               ProductBuffers buffers, int64_t max_threads);

  Workspace NewWorkspace() const;
  void Run(int64_t from, int64_t to, Workspace& workspace) const;
  // Adds up the slices, if there are several. It follows the last Run.
  void Complete() const;

 private:
  void RunBlock(const AcrossSizes& plan, int64_t slice, Workspace& workspace) const;
  void Finish(const AcrossRoute& route, const Span& span, float* sums) const;
  AcrossOperands OperandsAt(const Span& span, int64_t row) const;

  const InstructionSet& set_;
  Product product_;
  Grouping grouping_;
  ProductBuffers buffers_;
  // A whole result for each slice, and how many floats that is.
  Memory sliced_;
  int64_t result_size_;
};

}  // namespace mxmma::cpu
