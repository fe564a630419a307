// The blocked driver: it divides each part of a call into bands of rows, and each band into units
// of a few columns. A thread takes a range of units, and works through it a block at a time.

#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/forecast.h"
#include "cpu/grouping.h"
#include "cpu/instruction_set.h"
#include "cpu/memory.h"
#include "cpu/product.h"
#include "cpu/schedule.h"

namespace mxmma::cpu {

struct ProductBuffers {
  OperandBuffers a;
  OperandBuffers b;
  const uint8_t* bias;
  Element bias_type;
  uint8_t* out;
};

// A whole operand, with rows of `k` elements. It must not outlive `buffers`.
Matrix View(const Format& format, int64_t k, bool sparse, const OperandBuffers& buffers);

// Rounds one result to its type.
void StoreOne(const InstructionSet& set, Element type, double result, uint8_t* out);

// Makes a part of their own of the few rows that would leave a part's last tile nearly empty.
Grouping WithSpareRowsApart(const InstructionSet& set, Product product, Grouping grouping);

// How parts of one size are multiplied.
struct BlockSizes {
  // The whole call has as much work as `peers` such parts.
  BlockSizes(const InstructionSet& set, const Product& part, double peers, int64_t threads);

  int64_t units() const { return bands * units_per_band; }
  int64_t ChunkBytes() const { return mc / route.tile_rows * route.tile_bytes; }
  // An odd number of vectors, so that a strip of sums spreads over the cache's sets.
  int SumsStride() const { return mc == 1 ? 1 : (CeilDiv(mc, lanes) | 1) * lanes; }
  int64_t SumsBytes(int n) const;

  Route route;
  int lanes;
  // A block has up to mc x nc results, and packs mc x kc elements of `a` at a time.
  int64_t mc, nc, kc;
  int64_t bands, unit_columns, units_per_band;
  int64_t grain;  // The fewest units that repay a task.
};

class Driver : public Schedule<BlockSizes> {
 public:
  // One thread's memory, whose size is bounded whatever the product's.
  struct Workspace {
    Memory panel, sums;
    std::vector<float> column_scales, bias;
    // Where the panel starts in `a`, and its length. This lets consecutive blocks share it.
    std::pair<const uint8_t*, int64_t> packed = {};
  };

  Driver(const InstructionSet& set, const Product& product, Grouping grouping,
         ProductBuffers buffers, int64_t max_threads);

  // It has no threads unless the call passes once over consecutive matrices.
  Reading WhatItReads() const;
  Workspace NewWorkspace() const;
  void Run(int64_t first, int64_t end, Workspace& workspace) const;

 private:
  void RunBlock(const BlockSizes& blocking, Subproduct part, int64_t band, int64_t n0, int n,
                Workspace& workspace) const;
  void Accumulate(const BlockSizes& blocking, Matrix a, int m, Matrix b, int n, int64_t depth,
                  Workspace& workspace, Sums sums, const uint8_t* out) const;
  Epilogue EpilogueAt(int64_t a_row, int64_t b_row, int64_t bias_column, int n,
                      Workspace& workspace) const;

  const InstructionSet& set_;
  Product product_;
  Grouping grouping_;
  ProductBuffers buffers_;
};

}  // namespace mxmma::cpu
