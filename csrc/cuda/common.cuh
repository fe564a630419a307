// Small helpers for every kernel. Include primitives.cuh first.

#pragma once

namespace mxmma {

template <class T>
MXMMA_DEVICE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
MXMMA_DEVICE constexpr T Max(T a, T b) {
  return a > b ? a : b;
}
MXMMA_DEVICE constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }
MXMMA_DEVICE constexpr int Alignment(int bytes) { return Min(bytes & -bytes, 16); }

template <class T>
MXMMA_DEVICE T Load(const u8* address) {
  return *reinterpret_cast<const T*>(address);
}

constexpr u32 kInfinityBits = 0x7F800000, kMantissaMask = 0x7FFFFF;

// For exponents from -126 to 127.
MXMMA_DEVICE float PowerOfTwo(int exponent) { return FloatWithBits((127 + exponent) << 23); }
// From 1 to 2, whatever the sign and the exponent.
MXMMA_DEVICE float Significand(float value) {
  return FloatWithBits((BitsOfFloat(value) & kMantissaMask) | 0x3F800000);
}

// These work on words that hold a pair of bfloat16.

MXMMA_DEVICE constexpr u32 Twice(u32 half) { return half * 0x10001; }
MXMMA_DEVICE constexpr u32 TwoToThe(int exponent) { return (127 + exponent) * Twice(0x80); }
MXMMA_DEVICE float WidenHalf(u32 pair, int half) {
  return FloatWithBits(half ? pair & 0xFFFF0000 : pair << 16);
}
MXMMA_DEVICE u32 MultiplyPairs(u32 a, u32 b) { return FmaPairs(a, b, Twice(0x8000)); }
// Infinity becomes NaN.
MXMMA_DEVICE u32 SpoilInfinity(u32 pair) { return FmaPairs(pair, 0, pair); }
constexpr u32 kNans = 0x7FC07FC0;

struct alignas(16) EightValues {
  u32 pairs[4];
};

// Where a row lies in a stack of matrices of kRows, if each kTurns of them take turns row by row.
template <int kRows, int kTurns>
MXMMA_DEVICE i64 RowInStack(int matrix, int row) {
  return (i64{matrix / kTurns} * kRows + row) * kTurns + matrix % kTurns;
}

}  // namespace mxmma
