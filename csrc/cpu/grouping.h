// The one place that knows which rows meet which matrix. Tables come from run time, so whatever
// they hold gives parts that lie inside the buffers and cover the result once.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace mxmma::cpu {

// One dense product within a call. With no K it gives zeros, and reads nothing.
struct Subproduct {
  int64_t a_row;
  int64_t out_row;
  int64_t m;
  int64_t matrix;  // Of `b`.
  int64_t bias;
  int64_t k0;
  int64_t k;
};

struct Grouping {
  int64_t parts;
  bool is_uniform;  // All parts have the same size, but for those with no K.
  std::function<Subproduct(int64_t)> part;
};

// The extents of one batch axis: those that are not 1 are equal.
struct BatchAxis {
  int64_t a;
  int64_t b;
  int64_t bias;

  int64_t size() const { return std::max({a, b, bias}); }
};

// How many matrices `b` has, and how many rows the bias: one, or as many.
struct Stack {
  int64_t matrices;
  int64_t biases;
};

Grouping Listed(std::vector<Subproduct> parts);
Grouping Batched(std::vector<BatchAxis> batch, int64_t m, int64_t k);
// `index` takes the place of `b` in the batch.
Grouping Indexed(Grouping batched, const int32_t* index, Stack stack);
Grouping RaggedRows(const int32_t* ends, const int32_t* matrices, int64_t segments, Stack stack,
                    int64_t m, int64_t k);
// A span starts at a multiple of `unit`, which is a power of two and at least kStep.
Grouping RaggedContraction(const int32_t* spans, int64_t groups, int64_t m, int64_t k, int unit);

}  // namespace mxmma::cpu
