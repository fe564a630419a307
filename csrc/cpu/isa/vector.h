// Vector types, and what the compiler can do with them on any processor.
//
// This header and those in routes/ and quantize/ are compiled once for each instruction set. Its
// file sets MXMMA_LANES, includes this header, defines the few primitives that need real
// instructions (portable.cc describes each), and then includes the kernels.

#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "cpu/instruction_set.h"

#define MXMMA_INLINE inline __attribute__((always_inline))
#define MXMMA_BODY __attribute__((always_inline))
#define MXMMA_UNROLL _Pragma("GCC unroll 32")

namespace mxmma::cpu {
namespace {

template <typename T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <typename T, int kCount>
using Vector = typename VectorOf<T, kCount * sizeof(T)>::Type;

constexpr int kLanes = MXMMA_LANES;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Halves = Vector<uint16_t, kLanes>;

// Elements are decoded a run at a time: half of kStep, which is the shortest block.
constexpr int kRun = kStep / 2;
constexpr int kRunVectors = kRun / kLanes;
using Codes = Vector<uint16_t, kRun>;
using SignedCodes = Vector<int16_t, kRun>;
using Bytes = Vector<uint8_t, kStep>;
struct Run {
  Floats v[kRunVectors];
};

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <typename V, typename T>
MXMMA_INLINE V Splat(T value) {
  return value - V{};
}

MXMMA_INLINE Ints LaneIndex() {
  static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kIndex);
}

MXMMA_INLINE Floats Fma(Floats a, Floats b, Floats c);

// Integers stand for `scale * (element - point) + rest`. A kernel asks a decoder for the terms that
// it does not apply to whole sums.
enum Terms { kPointTerm = 1, kScaleTerm = 2, kRestTerm = 4 };

template <int kTerms>
struct Affine {
  MXMMA_INLINE Floats operator()(Floats elements) const {
    return Scale(kTerms & kPointTerm ? elements - point : elements);
  }
  MXMMA_INLINE Floats Scale(Floats centred) const {
    if (kTerms & kRestTerm) return Fma(centred, Splat<Floats>(scale), Splat<Floats>(rest));
    return kTerms & kScaleTerm ? centred * scale : centred;
  }
  int64_t table() const { return kTerms & kPointTerm ? whole_point : 0; }

  float scale, point, rest;
  int32_t whole_point;
};

template <typename V>
MXMMA_INLINE V Larger(V a, V b) {
  return a > b ? a : b;
}

template <typename V>
MXMMA_INLINE V Smaller(V a, V b) {
  return a < b ? a : b;
}

MXMMA_INLINE Ints Select(Ints mask, Ints yes, Ints no) { return mask ? yes : no; }
MXMMA_INLINE Floats Select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
MXMMA_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

// Sums the groups of four lanes as a tree.
MXMMA_INLINE Vector<float, 4> SumQuarters(Floats x) {
  auto quad = [x](int i) { return Vector<float, 4>{x[i], x[i + 1], x[i + 2], x[i + 3]}; };
  Vector<float, 4> sum = quad(0);
  if constexpr (kLanes >= 8) sum += quad(4);
  if constexpr (kLanes == 16) sum += quad(8) + quad(12);
  return sum;
}

MXMMA_INLINE float SumLanes(Floats x) {
  const Vector<float, 4> sum = SumQuarters(x);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

MXMMA_INLINE bool Any(Ints mask) { return SumLanes(ToFloats(mask)) != 0; }

template <int kTiles, typename Visitor, int... kPlaces>
MXMMA_INLINE void VisitPlaces(Visitor& visit, std::integer_sequence<int, kPlaces...>) {
  (visit(kPlaces / kTiles, kPlaces % kTiles), ...);
}

// Visits each place in a register tile. GCC can unroll a loop too late to keep a tile in registers.
template <int kRows, int kTiles, typename Visitor>
MXMMA_INLINE void ForEachSum(Visitor visit) {
  VisitPlaces<kTiles>(visit, std::make_integer_sequence<int, kRows * kTiles>());
}

// Chunks are short enough for a float to hold their integer sums exactly; the total wraps.
template <int kRows, int kTiles>
MXMMA_INLINE void AddToSums(Sums sums, const Floats (&x)[kRows][kTiles], bool integers) {
  ForEachSum<kRows, kTiles>([&](int n, int t) {
    float* to = sums.At(t * kLanes, n);
    if (integers) {
      Store(to, Load<Words>(to) + (Words) __builtin_convertvector(x[n][t], Ints));
    } else {
      Store(to, Load<Floats>(to) + x[n][t]);
    }
  });
}

template <int kRows, int kTiles>
MXMMA_INLINE void PrefetchSums(Sums sums) {
  MXMMA_UNROLL
  for (int n = 0; n < kRows; ++n) {
    for (int i = 0; i < kTiles * kLanes; i += 16) __builtin_prefetch(sums.At(i, n));
  }
}

MXMMA_INLINE void AddToSums(float* sum, float x, bool integers) {
  if (integers) return Store(sum, Load<uint32_t>(sum) + static_cast<int32_t>(x));
  *sum += x;
}

// How many bytes are fetched ahead of their use, in all of a thread's streams together.
constexpr int kAhead = 8192;

// The address may lie past the end of the buffer. Locality 3 is the L1 cache, and 2 is L2.
template <int kLocality = 3>
MXMMA_INLINE void Prefetch(const uint8_t* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// For streams, whose data is wanted much later.
MXMMA_INLINE void PrefetchFar(const uint8_t* base, int64_t offset) { Prefetch<2>(base, offset); }

// Passes a constant to a generic lambda.
template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

}  // namespace
}  // namespace mxmma::cpu
