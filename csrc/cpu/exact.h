#pragma once

#include "cpu/product.h"

namespace mxmma::cpu {

// Wide floats to float32. Elements of 32 bits, integers too, keep theirs.
void Widen(Element type, const uint8_t* data, int count, float* out);

// The slow route: recomputes each suspect sum in float64, which no scale can overflow or underflow.
// Those that infinity or NaN decide are settled from those terms alone. The others keep their bits.
void RepairSums(Matrix a, int m, Matrix b, int n, int64_t k, Sums sums);

}  // namespace mxmma::cpu
