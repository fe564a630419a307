// Cuts matrices into tiles that stay in cache for both directions, and tiles into patches.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/float_mode.h"
#include "cpu/instruction_set.h"

namespace mxmma::cpu {

// The rows or the columns of a batch. A buffer that it does not use is null.
struct Direction {
  bool is_columns;
  Rounding rounding;
  const uint8_t* seeds;
  const uint8_t* peaks;
  uint8_t* new_peaks;
  uint8_t* data;
  uint8_t* scale;
  uint8_t* global_scale;
  uint8_t* zero_point;
};

// One read of `x[matrices, m, k]`.
struct Sweep {
  Element input;
  int64_t matrices;
  int64_t m;
  int64_t k;
  int64_t peaks;  // For each matrix, unless each line has its own.
  int64_t runs;   // Of each column, if there are `cuts`.
  const uint8_t* x;
  const uint8_t* cuts;
  const uint8_t* key;
  const uint8_t* origin;
  std::vector<Direction> directions;

  int64_t LineCount(bool is_columns) const { return is_columns ? k : m; }
  int64_t LineLength(bool is_columns) const { return is_columns ? Places() : k; }
  int64_t Places() const { return runs ? runs * kStep : m; }
  Cuts CutsOf(int64_t matrix) const { return {runs ? cuts + matrix * (runs + 1) * 4 : nullptr, m}; }
};

// What both jobs for `RunInParallel` share. Their only workspace is on the stack.
class TiledJob {
 public:
  TiledJob(const InstructionSet& set, Sweep sweep, int64_t max_threads);

  int64_t threads() const { return threads_; }
  int64_t grain() const { return 1; }
  std::nullptr_t NewWorkspace() const { return nullptr; }

 protected:
  // `top` and `bottom` count places.
  struct Region {
    int64_t top, bottom, left, right;
  };

  // Tiles are numbered through the whole batch.
  Region Locate(int64_t tile) const;
  Lookahead Ahead(int64_t tile) const;
  Lines Describe(const Direction& direction, int64_t matrix) const;
  template <typename Visitor>
  void ForEachPatch(const Lines& lines, Region region, Visitor visit) const;
  int32_t FindPeak(const Direction& direction, int64_t matrix, Region region,
                   Lookahead& ahead) const;

  const InstructionSet& set_;
  const Sweep sweep_;
  int64_t height_, width_, tiles_across_, tiles_per_matrix_, threads_;
  // That of XLA's own arithmetic, whose bits we must give.
  const FloatMode mode_ = CurrentFloatMode();
};

// A unit is one of a matrix's peaks, which covers a share of its tiles. Where each line has a peak,
// it covers a share of the lines instead, so that no two threads meet.
class PeaksJob : public TiledJob {
 public:
  PeaksJob(const InstructionSet& set, Sweep sweep, int64_t max_threads);

  int64_t units() const { return sweep_.matrices * slots_; }
  void Run(int64_t first, int64_t end, std::nullptr_t) const;

 private:
  void FindSharedPeaks(int64_t matrix, int64_t slot) const;
  void FindLinePeaks(const Direction& direction, int64_t matrix, int64_t slot) const;

  std::vector<Direction> shared_, by_line_;
  int64_t slots_;
};

// A unit is a tile.
class QuantizeJob : public TiledJob {
 public:
  using TiledJob::TiledJob;

  int64_t units() const { return sweep_.matrices * tiles_per_matrix_; }
  void Run(int64_t first, int64_t end, std::nullptr_t) const;

 private:
  Lines DescribeWithResults(const Direction& direction, int64_t matrix, Fences& fences) const;
  void QuantizeSquares(const Direction& direction, int64_t matrix, Region region, Lines& lines,
                       Lookahead& ahead) const;
};

}  // namespace mxmma::cpu
