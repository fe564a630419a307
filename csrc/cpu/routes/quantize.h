// Floats to blocks with power-of-two scales, bit for bit as _backends/xla_blocks.py does it.

#pragma once

#include "cpu/routes/decode.h"

namespace mxmma::cpu {
namespace {

constexpr int kVectors = kStep / kLanes;
constexpr int kBlockBytes = kStep * sizeof(float);
constexpr int kMantissaBits = 23;
constexpr int kInfinityBits = 255 << kMantissaBits;

// A uniform number below 1 for each position in a block.
MXMMA_INLINE Floats Thresholds(uint32_t seed, Ints positions) {
  Words bits = seed + (Words)positions * 0x9e3779b9;
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return ToFloats((Ints)(bits >> 8)) * 0x1p-24f;
}

template <bool kIntegers, bool kStochastic>
MXMMA_INLINE Bytes EncodeBlock(const Quantizer& quantizer, const uint8_t* x, float factor,
                               uint32_t seed) {
  const Rounding& rounding = quantizer.rounding;
  const int dropped_bits = kMantissaBits - rounding.mantissa_bits;
  const Ints lowest_binade = Splat<Ints>((127 + rounding.min_exponent) << kMantissaBits);
  const Floats shrink = (Floats)Splat<Ints>((127 - dropped_bits) << kMantissaBits);
  Ints codes[kVectors], signs[kVectors];
  MXMMA_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    signs[v] = Load<Ints>(x + v * sizeof(Ints));
    const Floats magnitude = (Floats)(signs[v] & 0x7fffffff) * factor;
    const Ints binade =
        kIntegers ? lowest_binade : Larger((Ints)magnitude & kInfinityBits, lowest_binade);
    Ints code;
    if (kStochastic) {
      const Floats steps = magnitude * (Floats)((Words)(((254 << kMantissaBits) - binade)) +
                                                (rounding.mantissa_bits << kMantissaBits));
      code = __builtin_convertvector(steps, Ints);
      code -= steps - ToFloats(code) > Thresholds(seed, LaneIndex() + v * kLanes);
    } else {
      // With a step shrunk to the last place of the binade, their sum rounds and counts the steps.
      code = (Ints)Fma(magnitude, shrink, (Floats)binade) - binade;
    }
    const Ints negative = signs[v] >> 31;
    codes[v] = kIntegers ? (code ^ negative) - negative
                         : code + ((binade - lowest_binade) >> dropped_bits);
  }
  if (kIntegers) return Saturate(codes);
  const Bytes sign_bit = Splat<Bytes>(static_cast<uint8_t>(1 << (quantizer.element.bits - 1)));
  return Smaller(Saturate(codes), Splat<Bytes>(static_cast<uint8_t>(rounding.largest_code))) |
         (sign_bit & (Bytes)((Vector<int8_t, kStep>)Saturate(signs) < 0));
}

// Takes up to kLanes blocks of float32, so that their scales are worked out in one vector.
template <int kBits, bool kIntegers, bool kStochastic>
void QuantizeBlocks(const Quantizer quantizer, const uint8_t* x, int blocks, const uint32_t* seeds,
                    uint8_t* data, uint8_t* scale) {
  Ints peaks[kLanes];
  MXMMA_UNROLL
  for (int b = 0; b < kLanes; ++b) {
    const uint8_t* block = x + Min(b, blocks - 1) * kBlockBytes;
    peaks[b] = Load<Ints>(block) & 0x7fffffff;
    MXMMA_UNROLL
    for (int v = 1; v < kVectors; ++v) {
      peaks[b] = Larger(peaks[b], Load<Ints>(block + v * sizeof(Ints)) & 0x7fffffff);
    }
  }
  Floats columns[kLanes];
  Transpose(peaks, kLanes, columns);
  Ints peak = {};
  for (Floats column : columns) peak = Larger(peak, (Ints)column);

  const Rounding& rounding = quantizer.rounding;
  const Ints exponent =
      (Ints)(((Words)peak + rounding.scale_carry) >> kMantissaBits) - rounding.max_exponent;
  const Ints finite_byte = Smaller(Larger(exponent, Ints{}), Splat<Ints>(254));
  const Ints byte = Select(peak < kInfinityBits, finite_byte, Splat<Ints>(255));
  // The reciprocal of 2^127 is a denormal.
  const Floats factor = (Floats)Larger((254 - finite_byte) << kMantissaBits, Splat<Ints>(1 << 22));
  for (int b = 0; b < blocks; ++b, x += kBlockBytes, data += kStep * kBits / 8) {
    scale[b] = byte[b];
    PrefetchFar(x, kAhead / kQuantizeStreams);
    PrefetchFar(x, kAhead / kQuantizeStreams + 64);
    const uint32_t seed = kStochastic ? seeds[b] : 0;
    PackBytes<kBits>(byte[b] == 255
                         ? Bytes{}
                         : EncodeBlock<kIntegers, kStochastic>(quantizer, x, factor[b], seed),
                     data);
  }
}

template <bool kStochastic>
auto ChooseQuantizer(Element element) {
  if (element.is_integer()) return QuantizeBlocks<8, true, kStochastic>;
  return element.bits == 8   ? QuantizeBlocks<8, false, kStochastic>
         : element.bits == 6 ? QuantizeBlocks<6, false, kStochastic>
                             : QuantizeBlocks<4, false, kStochastic>;
}

void Quantize(const Quantizer& quantizer, const uint8_t* x, int64_t blocks, const uint32_t* seeds,
              uint8_t* data, uint8_t* scale) {
  const auto quantize = (seeds ? ChooseQuantizer<true> : ChooseQuantizer<false>)(quantizer.element);
  WithWideDecoder(quantizer.input, [&](auto decode) {
    constexpr int kRunBytes = kRun * decltype(decode)::kBits / 8;
    const int64_t groups = CeilDiv(blocks, kQuantizeStreams * kLanes);
    for (int64_t turn = 0; turn < groups * kQuantizeStreams; ++turn) {
      const int64_t first = (turn % kQuantizeStreams * groups + turn / kQuantizeStreams) * kLanes;
      if (first >= blocks) continue;
      const int count = Min<int64_t>(kLanes, blocks - first);
      const uint8_t* from = x + 2 * first * kRunBytes;
      Run widened[2 * kLanes];
      if (kRunBytes < sizeof(Run)) {
        for (int run = 0; run < 2 * count; ++run) {
          PrefetchFar(from, kAhead / kQuantizeStreams + run * kRunBytes);
          widened[run] = decode(from, run);
        }
        from = reinterpret_cast<const uint8_t*>(widened);
      }
      quantize(quantizer, from, count, seeds ? seeds + first : nullptr,
               data + first * kStep * quantizer.element.bits / 8, scale + first);
    }
  });
}

}  // namespace
}  // namespace mxmma::cpu
