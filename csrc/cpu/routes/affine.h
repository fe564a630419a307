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
        block_(x.format->block),
        size_shift_(type_.bits / 16),
        step_shift_(x.format->is_by_row() ? 0 : __builtin_ctz(x.format->block / kStep)),
        step_mask_(x.format->is_by_row() ? 0 : -1),
        top_(x.format->max_count),
        ahead_(ahead),
        buffers_(*x.buffers) {}

  // Lane i is for step `steps[i]` of the row with these `scales`. Those lie from `first` on, in at
  // most kLanes blocks. Lanes beyond the row's end may hold anything.
  MXMMA_INLINE BlockLanes Read(const uint8_t* scales, int first, Ints steps) const {
    const int block = first >> step_shift_ & step_mask_;
    const Ints from = (steps >> step_shift_ & step_mask_) - block;
    const BlockLanes lanes = ReadBlocks(scales, block);
    return {Permute(lanes.scale, from), Permute(lanes.zero, from)};
  }

  // The same for consecutive groups of kGroup elements, from group `first` on.
  template <int kGroup>
  MXMMA_INLINE BlockLanes ReadGroups(const uint8_t* scales, int first) const {
    if (block_ == kGroup) return ReadBlocks(scales, first);
    return Read(scales, first * kGroup / kStep,
                (Ints)((Words)(LaneIndex() + first) * kGroup / kStep));
  }

  MXMMA_INLINE CentredLanes Centre(BlockLanes lanes) const {
    const auto [scale, zero] = lanes;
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

  Zero zero() const { return zero_; }
  bool has_offsets() const { return zero_ == Zero::kOffset; }

 private:
  // What a decoder reads for one run, at the most.
  static constexpr int kReach = kRun * sizeof(float);

  MXMMA_INLINE BlockLanes ReadBlocks(const uint8_t* scales, int64_t first) const {
    const int64_t place = scales - buffers_.scales + first * (1 << size_shift_);
    const Floats scale = Wide(buffers_.scales, place);
    if (zero_ == Zero::kNone) return {scale, Floats{}};
    return {scale, has_offsets() ? Wide(buffers_.zeros, place) : Points(place >> size_shift_)};
  }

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
    return Within(buffers_.zeros + block, left,
                  [](const uint8_t* at) MXMMA_BODY { return BytesToFloats<false>(at); });
  }

  Element type_;
  Zero zero_;
  int block_, size_shift_, step_shift_, step_mask_;
  float top_;
  int64_t ahead_;
  OperandBuffers buffers_;
};

// The terms of up to kGroups groups of a row, where kernels can broadcast them from. Each group has
// kGroup elements, and lies within a block.
template <int kGroups, int kGroup = kStep>
struct Affines {
  // Zero points stay as they are, and leave rests of zero. So do the groups beyond `k`.
  template <bool kHasZero>
  MXMMA_INLINE void Read(const BlockReader reader, const uint8_t* scales, int k) {
    for (int first = 0; first < k / kGroup; first += kLanes) {
      const BlockLanes stored = reader.ReadGroups<kGroup>(scales, first);
      CentredLanes lanes = {stored.scale, stored.zero, Floats{}};
      if (kHasZero && reader.has_offsets()) {
        lanes = reader.Centre(stored);
        lanes.rest = Select(LaneIndex() + first < k / kGroup, lanes.rest, Floats{});
      }
      Store(scale + first, lanes.scale);
      if (!kHasZero) continue;
      Store(point + first, lanes.point), Store(rest + first, lanes.rest);
      if (kLanes < 16) Store(whole_point + first, __builtin_convertvector(lanes.point, Ints));
    }
  }

  template <int kTerms>
  MXMMA_INLINE Affine<kTerms> At(int64_t group) const {
    Affine<kTerms> affine = {scale[group]};
    if (kTerms & kPointTerm) affine.point = point[group];
    if (kTerms & kPointTerm && kLanes < 16) affine.whole_point = whole_point[group];
    if (kTerms & kRestTerm) affine.rest = rest[group];
    return affine;
  }

  static constexpr int kSize = RoundUp(kGroups, kLanes);
  alignas(64) float scale[kSize], point[kSize], rest[kSize];
  int32_t whole_point[kSize];  // AVX-512 needs no tables, and so no index.
};

// The elements less their point are looked up. As the wider template, this gives way to an
// instruction set's own.
template <typename AnyAffine>
MXMMA_INLINE Run DecodeAffineNibbles(const Format& format, AnyAffine affine, const uint8_t* data,
                                     int run) {
  Run values = NibbleDecoder(format, affine.table())(data, run);
  for (Floats& x : values.v) x = affine.Scale(x);
  return values;
}

// Gives a run's values, each rounded at most twice. Nibbles come in the order of NibbleSource.
template <int kWidth, bool kZero>
struct AffineDecoder {
  static constexpr int kBits = kWidth;
  static constexpr bool kHasZero = kZero;
  static constexpr int kCentring = kZero ? kPointTerm : 0;

  explicit AffineDecoder(const Format& format) : format(format) {}

  template <int kTerms>
  MXMMA_INLINE Run operator()(const uint8_t* data, int run, Affine<kTerms> affine) const {
    if constexpr (kBits == 4) return DecodeAffineNibbles(format, affine, data, run);
    Run values = BytesToFloats<!kHasZero>(data + run * kRun);
    for (Floats& x : values.v) x = affine(x);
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

}  // namespace
}  // namespace mxmma::cpu
