#pragma once

#include <functional>

#include "cpu/product.h"

namespace mxmma::cpu {

// Wide floats to float32. Elements of 32 bits, integers too, keep theirs.
void Widen(Element type, const uint8_t* data, int count, float* out);

// Takes a row, a column and their sum, which may lie beyond float32.
using WriteSum = std::function<void(int, int64_t, double)>;

// The slow route: recomputes each suspect sum in float64, which no scale can overflow or underflow.
// Those that infinity or NaN decide are settled from those terms alone, and written if they change.
void RepairSums(Matrix a, int m, Matrix b, int n, int64_t k, Sums sums, const WriteSum& write);

// The same across blocks, for sums of `n` terms. Where a row of `a` holds NaN, its sums are right.
void RepairAcross(const AcrossOperands& x, int m, int64_t n, int64_t columns, AcrossSums sums,
                  const WriteSum& write);

}  // namespace mxmma::cpu
