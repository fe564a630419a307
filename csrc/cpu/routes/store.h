// The epilogue: sums to the result.

#pragma once

#include "cpu/isa/vector.h"

namespace mxmma::cpu {
namespace {

MXMMA_INLINE Halves FloatsToBfloats(Floats x) {
  const Words bits = (Words)x;
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(Select(x == x, (Ints)rounded, Splat<Ints>(0x7fc0)), Halves);
}

template <typename V>
MXMMA_INLINE void StoreLanes(uint8_t* out, V values, int count) {
  if (count >= kLanes) return Store(out, values);
  for (int i = 0; i < count; ++i) Store(out + i * sizeof values[0], values[i]);
}

MXMMA_INLINE Floats Finish(Floats sums, const Epilogue& epilogue, int row, int column) {
  if (epilogue.row_scales) sums *= epilogue.row_scales[row];
  if (epilogue.column_scales) sums *= Load<Floats>(epilogue.column_scales + column);
  if (!epilogue.bias) return sums;
  const Floats bias = Load<Floats>(epilogue.bias + column);
  return epilogue.out.is_integer() ? (Floats)((Words)sums + (Words)bias) : sums + bias;
}

// The sums that could be suspect: the largest in each lane, and the least that is not zero.
class Extremes {
 public:
  MXMMA_INLINE void Add(Floats sums) {
    const Words doubled = 2 * (Words)sums;
    largest_ = Larger(largest_, doubled);
    below_least_ = Smaller(below_least_, doubled - 1);
  }

  bool AreSuspect() const {
    return Any(IsSuspect((Ints)(largest_ / 2)) | IsSuspect((Ints)((below_least_ + 1) / 2)));
  }

 private:
  Words largest_ = {}, below_least_ = ~Words{};
};

bool StoreResult(Sums sums, int m, int n, Epilogue epilogue, uint8_t* out, int64_t out_row_bytes) {
  const Element type = epilogue.out;
  const bool is_copy =
      type.bits == 32 && !epilogue.row_scales && !epilogue.column_scales && !epilogue.bias;
  Extremes extremes;
  auto store = [&](Floats values, int row, int column) __attribute__((always_inline)) {
    uint8_t* to = out + row * out_row_bytes + column * (type.bits / 8);
    extremes.Add(values);
    values = Finish(values, epilogue, row, column);
    Prefetch(to, 256);
    if (type.bits == 32) return StoreLanes(to, values, n - column);
    StoreLanes(to, type.exponent_bits == 8 ? FloatsToBfloats(values) : FloatsToHalves(values),
               n - column);
  };
  if (sums.stride == 1) {
    for (int j = 0; j < n; j += kLanes) store(Load<Floats>(sums.At(0, j)), 0, j);
    return type.is_integer() || !extremes.AreSuspect();
  }
  for (int i = 0; i < m; i += kLanes) {
    int j = 0;
    for (; is_copy && i + kLanes <= m && j + kLanes <= n; j += kLanes) {
      Floats rows[kLanes];
      Transpose(sums.At(i, j), sums.stride, rows);
      uint8_t* to = out + i * out_row_bytes + j * sizeof(float);
      MXMMA_UNROLL
      for (int row = 0; row < kLanes; ++row, to += out_row_bytes) {
        extremes.Add(rows[row]);
        Prefetch(to, 256);
        Store(to, rows[row]);
      }
    }
    for (; j < n; j += kLanes) {
      Floats rows[kLanes];
      Transpose(sums.At(i, j), sums.stride, rows);
      for (int row = 0; row < Min(kLanes, m - i); ++row) store(rows[row], i + row, j);
    }
  }
  return type.is_integer() || !extremes.AreSuspect();
}

}  // namespace
}  // namespace mxmma::cpu
