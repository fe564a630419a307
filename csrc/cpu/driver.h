// The blocked driver: it divides a product into bands of rows, and each band into units of a few
// columns. A thread takes a range of units, and works through it a block at a time.

#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/instruction_set.h"
#include "cpu/product.h"

namespace mxmma::cpu {

struct OperandBuffers {
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;
  const uint8_t* index = nullptr;
  const float* global_scales = nullptr;
};

struct ProductBuffers {
  OperandBuffers a;
  OperandBuffers b;
  const uint8_t* bias;
  Element bias_type;
  uint8_t* out;
};

// The extents of one batch axis: those that are not 1 are equal.
struct BatchAxis {
  int64_t a;
  int64_t b;
  int64_t bias;

  int64_t size() const { return std::max({a, b, bias}); }
};

// A whole operand, with rows of `k` elements.
Matrix View(const Format& format, int64_t k, bool sparse, OperandBuffers buffers = {});

class Driver {
 public:
  // One thread's memory, whose size is bounded whatever the product's.
  struct Workspace {
    struct alignas(64) Line {
      uint8_t bytes[64];
    };
    std::unique_ptr<Line[]> panel;
    std::unique_ptr<Line[]> sums;
    std::vector<float> column_scales, bias;
    const uint8_t* packed_from = nullptr;  // Lets consecutive blocks share a panel.
  };

  Driver(const InstructionSet& set, const Product& product, std::vector<BatchAxis> batch,
         ProductBuffers buffers, int64_t max_threads);

  int64_t threads() const { return threads_; }
  int64_t units() const { return matrices_ * bands_ * units_per_band_; }
  int64_t grain() const;
  Workspace NewWorkspace() const;
  void Run(int64_t first, int64_t end, Workspace& workspace) const;

 private:
  void ChooseBlocks();
  void RunBlock(int64_t band, int64_t n0, int n, Workspace& workspace) const;
  void Accumulate(Matrix a, int m, Matrix b, int n, Workspace& workspace, Sums sums) const;
  Epilogue EpilogueAt(int64_t a_row, int64_t b_row, int64_t bias_column, int n,
                      Workspace& workspace) const;
  int64_t ChunkBytes() const { return mc_ / route_.tile_rows * route_.tile_bytes; }
  // An odd number of vectors, so that a strip of sums spreads over the cache's sets.
  int SumsStride() const { return (CeilDiv(mc_, set_.lanes) | 1) * set_.lanes; }
  int64_t SumsBytes(int n) const;

  const InstructionSet& set_;
  Product product_;
  std::vector<BatchAxis> batch_;
  ProductBuffers buffers_;
  Route route_;
  int64_t matrices_ = 1;
  int64_t threads_;
  // A block has up to mc x nc results, and packs mc x kc elements of `a` at a time.
  int64_t mc_, nc_, kc_;
  int64_t bands_, unit_columns_, units_per_band_;
};

}  // namespace mxmma::cpu
