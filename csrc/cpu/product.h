// What a product is, apart from XLA and from any instruction set.

#pragma once

#include <cstdint>
#include <cstring>

namespace mxmma::cpu {

// K is a multiple of this, and no block with a scale byte is longer.
constexpr int kStep = 32;
// So many FP8 elements share a float32 scale, or fewer at the end of a row.
constexpr int kLongBlock = 128;
// As the length of a block: a whole row, however long.
constexpr int32_t kRowBlock = 1 << 30;

// Static, since each instruction set passes vectors in its own way.
template <typename T>
static T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
static void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <typename T>
constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// One scalar type. Those of at most eight bits are packed as a little-endian string of bits.
struct Element {
  int32_t bits;
  int32_t exponent_bits;  // None for an integer.
  // If every value is a whole multiple of the smallest positive one, and those counts span no more
  // than a byte, their range. Otherwise both are zero.
  int32_t min_count;
  int32_t max_count;

  bool is_integer() const { return exponent_bits == 0; }
  bool has_counts() const { return max_count > 0; }
};

// What says where zero lies among a block's unsigned elements: a byte that is taken from each, or a
// number of the scale's type that is added to each value.
enum class Zero { kNone, kPoint, kOffset };

// A row of Python's format table. A plain format has one scale, which is 1.
struct Format : Element {
  int32_t block;            // Elements to a scale, or zero if plain.
  bool has_exponent_scale;  // A scale byte is the exponent field of a float32.
  Element scale;
  Zero zero;
  alignas(64) float values[256];  // Of each code, for elements of at most eight bits.
  float scales[256];
  int8_t counts[64];  // Of each code, for elements that have counts and are narrower than a byte.
  // Each 4-bit code's value as bfloat16: the low bytes, then the high. There is a table for each
  // scale byte, or under wide scales for each zero point.
  alignas(32) uint8_t nibbles[256][2][16];
  alignas(32) uint16_t whole_nibbles[256][16];  // The same values, in one piece.

  float unit() const { return values[1]; }
  bool has_power_scales() const { return has_exponent_scale || !block; }
  bool has_wide_scales() const { return scale.bits > 8; }
  // FP8 has float32 scales, for each kLongBlock. Integers have any, as routes/affine.h describes.
  bool has_float_scales() const { return has_wide_scales() && !is_integer(); }
  bool is_affine() const { return has_wide_scales() && is_integer(); }
  bool has_zero() const { return zero != Zero::kNone; }
  bool is_by_row() const { return block == kRowBlock; }
};

struct OperandBuffers {
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;
  const uint8_t* index = nullptr;
  const float* global_scales = nullptr;
  const uint8_t* zeros = nullptr;  // Laid out as the scales are.
  int64_t scale_bytes = 0;
};

inline double HalfValue(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const double magnitude = exponent == 31  ? (mantissa ? __builtin_nan("") : __builtin_inf())
                           : exponent == 0 ? mantissa * 0x1p-24
                                           : (1024 + mantissa) * 0x1p-25 * (1 << exponent);
  return bits >> 15 ? -magnitude : magnitude;
}

// A float of 16 or 32 bits.
static inline float WideValue(const Element& type, const uint8_t* at) {
  if (type.bits == 32) return Load<float>(at);
  const uint32_t bits = Load<uint16_t>(at), widened = bits << 16;
  return type.exponent_bits == 8 ? Load<float>(&widened) : HalfValue(bits);
}

// A view of an operand from some row and some multiple of kStep along K. One that starts within a
// block reaches only to the end of that.
struct Matrix {
  const Format* format;
  const uint8_t* data;
  const uint8_t* scales;
  const uint8_t* index;  // Two bits for each kept element of a sparse operand.
  // The rows of a buffer that the operand lacks have no bytes.
  int64_t row_bytes;
  int64_t scale_row_bytes;
  int64_t index_row_bytes;
  const OperandBuffers* buffers;

  bool is_sparse() const { return index_row_bytes != 0; }
  int64_t DataBytes(int64_t k) const { return k * format->bits >> (is_sparse() ? 4 : 3); }
  int64_t ScaleBytes(int64_t k) const {
    if (!format->block || format->is_by_row()) return 0;
    return (k >> __builtin_ctz(format->block)) * (format->scale.bits >> 3);
  }
  int64_t IndexBytes(int64_t k) const { return is_sparse() ? k >> 3 : 0; }

  Matrix At(int64_t row, int64_t k = 0) const {
    return {format,
            data + row * row_bytes + DataBytes(k),
            scales + row * scale_row_bytes + ScaleBytes(k),
            index + row * index_row_bytes + IndexBytes(k),
            row_bytes,
            scale_row_bytes,
            index_row_bytes,
            buffers};
  }

  Matrix EveryNthRow(int64_t n) const {
    return {format, data, scales, index, n * row_bytes, n * scale_row_bytes, n * index_row_bytes,
            buffers};
  }

  // The scale of element k of the first row.
  float Scale(int64_t k) const {
    if (format->has_wide_scales()) return WideValue(format->scale, scales + ScaleBytes(k));
    return format->block ? format->scales[scales[ScaleBytes(k)]] : 1.0f;
  }

  // Its zero point or offset, or 0 if it has neither.
  float ZeroOf(int64_t k) const {
    if (!format->has_zero()) return 0;
    const int64_t place = scales + ScaleBytes(k) - buffers->scales;
    if (format->zero == Zero::kPoint) return buffers->zeros[place / (format->scale.bits >> 3)];
    return WideValue(format->scale, buffers->zeros + place);
  }
};

struct Product {
  const Format& a;
  const Format& b;
  Element out;
  int64_t m;
  int64_t n;
  int64_t k;
  bool sparse;
  // So many matrices of `b` take turns, row by row, as the heads of a cache do.
  int64_t interleaved = 1;

  int64_t RowOfB(int64_t matrix, int64_t row) const {
    return (matrix / interleaved * n + row) * interleaved + matrix % interleaved;
  }
};

// The operands of a product across blocks, from some row of `b` and the column of `a` that it
// meets.
struct AcrossOperands {
  Matrix a, b;
  const float* scales;  // The global scale of each row of `b`, if they have any.
  int64_t scale_stride;
};

// Its partial results, in rows that are padded to a multiple of kAcrossColumns.
constexpr int kAcrossColumns = 64;
struct AcrossSums {
  float* data;
  int64_t stride;
  bool are_new = false;  // They hold anything, and count as zero.

  AcrossSums At(int64_t row, int64_t column) const {
    return {data + row * stride + column, stride, are_new};
  }
};

// Partial results, with the rows of `a` adjacent. They hold int32 if the result is an integer.
struct Sums {
  float* data;
  int stride;

  float* At(int m, int n) const { return data + n * stride + m; }
};

// What turns a block of whole sums into results. Each vector may be null, and those along the
// columns are padded to whole vectors.
struct Epilogue {
  const float* row_scales;
  const float* column_scales;
  const float* bias;  // Holds int32 if the sums do.
  Element out;
};

// Whether a fast route's sum may be wrong, given the bits of one float or of a vector of them.
// Overflow anywhere, a NaN scale and whatever else a route cannot represent all leave a sum that is
// not finite. Underflow matters only to a tiny one.
template <typename Bits>
static auto IsSuspect(Bits bits) {
  constexpr int32_t kTiny = (127 - 96) << 23, kInfinity = 255 << 23;
  Bits magnitude = bits & 0x7fffffff;
  return (magnitude >= kInfinity) | ((magnitude < kTiny) & (magnitude != 0));
}

}  // namespace mxmma::cpu
