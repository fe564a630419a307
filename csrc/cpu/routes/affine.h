// Integers under wide scales, which may have a zero point or an offset too.
//
// Their blocks differ in length, and their scales in type. A kernel sees neither: it asks for a
// vector of steps at a time, and gets floats.

#pragma once

#include "cpu/routes/decoders.h"

namespace mxmma::cpu {
namespace {

// A lane for each of some steps. `zero` holds zero points or offsets, as they are stored.
struct BlockLanes {
  Floats scale, zero;
};

// The same as `scale * (element - point) + rest`, where a point is one of the elements. No value is
// smaller than its rest, so the two terms may be summed apart and never cancel.
struct CentredLanes {
  Floats scale, point, rest;
};

// Reads the blocks of one operand's rows.
class BlockReader {
 public:
  // It prefetches those that lie `ahead` bytes of scales further on.
  BlockReader(const Matrix& x, int64_t ahead)
      : type_(x.format->scale),
        zero_(x.format->zero),
        size_shift_(type_.bits / 16),
        step_shift_(x.format->is_by_row() ? 0 : __builtin_ctz(x.format->block / kStep)),
        step_mask_(x.format->is_by_row() ? 0 : -1),
        top_(x.format->max_count),
        ahead_(ahead),
        buffers_(*x.buffers) {}

  // Lane i is for step `steps[i]` of the row with these `scales`. Those lie from `first` on, and
  // within kLanes of it. Lanes beyond the row's end may hold anything.
  MXMMA_INLINE BlockLanes Read(const uint8_t* scales, int first, Ints steps) const {
    const int block = first >> step_shift_ & step_mask_;
    const Ints from = (steps >> step_shift_ & step_mask_) - block;
    const int64_t place = scales - buffers_.scales + block * (1 << size_shift_);
    BlockLanes lanes = {Permute(Wide(buffers_.scales, place), from), Floats{}};
    if (zero_ == Zero::kOffset) lanes.zero = Permute(Wide(buffers_.zeros, place), from);
    if (zero_ == Zero::kPoint) lanes.zero = Permute(Points(place >> size_shift_), from);
    return lanes;
  }

  MXMMA_INLINE CentredLanes ReadCentred(const uint8_t* scales, int first, Ints steps) const {
    const auto [scale, zero] = Read(scales, first, steps);
    if (zero_ == Zero::kNone) return {scale, Floats{}, Floats{}};
    const Floats top = Splat<Floats>(top_);
    if (zero_ == Zero::kPoint) {
      return {scale, Smaller(zero, top), (Smaller(zero, top) - zero) * scale};
    }
    // A quotient that is NaN gives 0.
    const Floats near = Smaller(Larger(0.5f - zero / scale, Floats{}), top);
    const Floats point = ToFloats(__builtin_convertvector(near, Ints));
    // The offset cancels most of a product, so that must be exact. It is, with part of the scale.
    const Floats coarse = (Floats)((Ints)scale & -256);
    return {scale, point, Fma(point, scale - coarse, Fma(point, coarse, zero))};
  }

 private:
  // What a decoder reads for one run, at the most.
  static constexpr int kReach = kRun * sizeof(float);

  template <typename Decode>
  static MXMMA_INLINE Floats Within(const uint8_t* at, int64_t left, Decode decode) {
    if (__builtin_expect(left >= kReach, true)) return decode(at).v[0];
    uint8_t padded[kReach] = {};
    std::memcpy(padded, at, left);
    return decode(padded).v[0];
  }

  MXMMA_INLINE Floats Wide(const uint8_t* buffer, int64_t place) const {
    Prefetch(buffer, place + ahead_);
    return Within(buffer + place, buffers_.scale_bytes - place, [&](const uint8_t* at) MXMMA_BODY {
      return WithWideDecoder(type_, [at](auto decode) MXMMA_BODY { return decode(at, 0); });
    });
  }

  MXMMA_INLINE Floats Points(int64_t block) const {
    Prefetch(buffers_.zeros, block + (ahead_ >> size_shift_));
    const int64_t left = (buffers_.scale_bytes >> size_shift_) - block;
    return Within(buffers_.zeros + block, left, [](const uint8_t* at) MXMMA_BODY {
      return ShortsToFloats((SignedCodes)(Spread<8>(at, 0) >> 8));
    });
  }

  Element type_;
  Zero zero_;
  int size_shift_, step_shift_, step_mask_;
  float top_;
  int64_t ahead_;
  OperandBuffers buffers_;
};

// What each of up to kSteps steps of a row stands for, where kernels can broadcast it from.
template <int kSteps, bool kHasZero>
struct Affines {
  MXMMA_INLINE void Read(const BlockReader& reader, const uint8_t* scales, int k) {
    for (int first = 0; first < k / kStep; first += kLanes) {
      const CentredLanes lanes = reader.ReadCentred(scales, first, LaneIndex() + first);
      Store(scale + first, lanes.scale);
      if constexpr (kHasZero) {
        Store(point + first, lanes.point), Store(rest + first, lanes.rest);
        Store(table + first, __builtin_convertvector(lanes.point, Ints));
      }
    }
  }

  MXMMA_INLINE Affine<kHasZero> operator[](int64_t step) const {
    if constexpr (kHasZero) return {scale[step], point[step], rest[step], table[step]};
    return {scale[step]};
  }

  static constexpr int kSize = RoundUp(kSteps, kLanes);
  alignas(64) float scale[kSize], point[kSize], rest[kSize];
  int32_t table[kSize];
};

// The elements less their point are looked up. As the wider template, this gives way to an
// instruction set's own.
template <typename AnyAffine>
MXMMA_INLINE Run DecodeAffineNibbles(const Format& format, AnyAffine affine, const uint8_t* data,
                                     int run) {
  Run values = NibbleDecoder(format, affine.table)(data, run);
  for (Floats& x : values.v) x = affine.Scale(x);
  return values;
}

// Gives a run's values, each rounded at most twice. Nibbles come in the order of NibbleSource.
template <int kWidth, bool kZero>
struct AffineDecoder {
  static constexpr int kBits = kWidth;
  static constexpr bool kHasZero = kZero;

  explicit AffineDecoder(const Format& format) : format(format) {}

  MXMMA_INLINE Run operator()(const uint8_t* data, int run, Affine<kHasZero> affine) const {
    if constexpr (kBits == 4) return DecodeAffineNibbles(format, affine, data, run);
    Run values = BytesToFloats<!kHasZero>(data + run * kRun);
    for (Floats& x : values.v) x = affine.Scale(affine.Centre(x));
    return values;
  }

  const Format& format;
};

template <typename Visitor>
auto WithAffineDecoder(const Format& format, Visitor visit) {
  if (format.has_zero()) {
    return format.bits == 4 ? visit(AffineDecoder<4, true>(format))
                            : visit(AffineDecoder<8, true>(format));
  }
  return format.bits == 4 ? visit(AffineDecoder<4, false>(format))
                          : visit(AffineDecoder<8, false>(format));
}

// Calls `visit(row, step, data, affine)` for each step of `rows` x `k` elements. The rows that
// follow are prefetched.
template <typename Decoder, typename Visitor>
MXMMA_INLINE void ForEachAffineStep(const Matrix& x, int rows, int k, Visitor visit) {
  constexpr int kSteps = 16, kStepBytes = kStep * Decoder::kBits / 8;
  const BlockReader reader(x, rows * x.scale_row_bytes);
  for (int first = 0; first < k; first += kSteps * kStep) {
    const Matrix part = x.At(0, first);
    const int count = Min(kSteps * kStep, k - first);
    for (int row = 0; row < rows; ++row) {
      const uint8_t* data = part.data + row * x.row_bytes;
      Affines<kSteps, Decoder::kHasZero> affines;
      affines.Read(reader, part.scales + row * x.scale_row_bytes, count);
      for (int i = 0; i < count / kStep * kStepBytes; i += 64)
        Prefetch(data, rows * x.row_bytes + i);
      for (int64_t step = 0; step < count / kStep; ++step)
        visit(row, first / kStep + step, data + step * kStepBytes, affines[step]);
    }
  }
}

}  // namespace
}  // namespace mxmma::cpu
