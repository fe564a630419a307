// The integer route for one row of floats against 4-bit weights.
//
// Each block of the row becomes integers of 24 bits under a power of two, whose three bytes go
// through the byte dot products. That loses the last bits of a block's small elements, which
// matters only where the weights pass over its large ones. So each sum comes with a bound on what
// it lost, and one on its terms' magnitudes. If those do not prove it accurate, what was lost is
// multiplied in the same way. If there is still doubt, the sum becomes NaN, and so suspect.

#pragma once

#include "cpu/routes/decode.h"
#include "cpu/routes/nibble_strip.h"

namespace mxmma::cpu {
namespace {

template <int kStreams, bool kIsAffine = false>
struct SplitRow {
  using Strip = NibbleStrip<kStreams, kIsAffine>;
  using Quad = Vector<float, kColumns>;
  static constexpr int kChunk = 16384, kSteps = kChunk / kWidth;
  // A sum may be wrong by 1e-5 of its terms' magnitudes. Each element may lose the first share of
  // itself, and all together the second beyond that. The rest is for 42 roundings, at K = 8192.
  static constexpr float kOwnShare = 2e-6f, kCommonShare = 5e-6f;

  struct Step {
    Nibbles digits[3];
    Ints excess;  // What the offset of the weights' counts adds.
    Floats scale;
    Floats doubt;  // The most that a block loses under a weight's scale of 1, over kCommonShare.
  };
  struct Tile {
    // A short last chunk reaches back into the zeros before it.
    float zeros[kWidth], row[kChunk];
    Step steps[kSteps];
  };
  // Each 128 bits are a block, and lane i of vector r is its element 8i + r.
  using Elements = Floats[8];

  static MXMMA_INLINE Floats Magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

  template <typename Fold>
  static MXMMA_INLINE Floats OverBlocks(Floats x, Fold fold) {
    x = fold(ZipQuads(0, x, x), ZipQuads(1, x, x));
    return fold(ZipQuads(0, x, x), ZipQuads(1, x, x));
  }

  static MXMMA_INLINE void LoadStep(const float* row, int first, int k, Elements& x) {
    const int start = Min(first, k - kWidth);
    const Ints is_new = LaneIndex() / kColumns >= (first - start) / kStep;
    MXMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats quads[4];
      MXMMA_UNROLL
      for (int i = 0; i < 4; ++i) quads[i] = LoadQuads(row + start + 8 * i + 4 * half, kStep);
      TransposeQuads(quads);
      MXMMA_UNROLL
      for (int r = 0; r < 4; ++r) x[4 * half + r] = (Floats)((Ints)quads[r] & is_new);
    }
  }

  // Leaves in `x` exactly what the step lacks. Infinity and NaN make the doubt NaN.
  static MXMMA_INLINE Step Split(const Format& b, Elements& x) {
    const auto add = [](Floats x, Floats y) { return x + y; };
    const auto larger = [](Floats x, Floats y) { return Larger(x, y); };
    const float most = -b.min_count;
    Floats largest = {}, sum = {};
    MXMMA_UNROLL
    for (Floats each : x) largest = Larger(largest, Magnitude(each)), sum += Magnitude(each);
    // Three signed bytes reach 0x7f7f7f, and a block's dot product must fit 32 bits.
    const Floats reach =
        Larger(OverBlocks(largest, larger), OverBlocks(sum, add) * (most / 256)) * 1.005f;
    const Floats unit = (Floats)Larger((Ints)reach & 255 << 23, Splat<Ints>(27 << 23)) * 0x1p-22f;
    const Floats inverse = (Floats)((254 << 23) - (Ints)unit);

    Words digits[3][2] = {};
    Floats lost = {};
    MXMMA_UNROLL
    for (int r = 0; r < 8; ++r) {
      const Floats half = (Floats)(((Ints)x[r] & INT32_MIN) | (Ints)Splat<Floats>(0.5f));
      const Ints whole = __builtin_convertvector(Fma(x[r], inverse, half), Ints);
      const Floats left = Fma(-ToFloats(whole), unit, x[r]);
      lost += Larger(Floats{}, Fma(Magnitude(x[r]), Splat<Floats>(-kOwnShare), Magnitude(left)));
      x[r] = left;
      MXMMA_UNROLL
      for (int d = 0; d < 3; ++d)
        digits[2 - d][r % 2] |= (((Words)whole + 0x808080) >> 8 * d & 255) << r / 2 * 8;
    }
    Step step;
    MXMMA_UNROLL
    for (int d = 0; d < 3; ++d)
      step.digits[d] = {(Ints)(digits[d][0] ^ 0x80808080), (Ints)(digits[d][1] ^ 0x80808080)};
    const Ints excess = DigitDots(Nibbles{OffsetBytes(b), OffsetBytes(b)}, step.digits);
    step.excess = SumQuads({excess, excess, excess, excess});
    step.scale = unit * b.unit();
    step.doubt = OverBlocks(lost, add) * (most * b.unit() / kCommonShare);
    return step;
  }

  // With a `depth` of 2 the steps hold what the first ones lack.
  static void SplitSteps(const Format& b, const float* row, int k, int depth, Step* steps) {
    for (int first = 0; first < k; first += kWidth, ++steps) {
      Elements x;
      LoadStep(row, first, k, x);
      for (int i = 0; i < depth; ++i) *steps = Split(b, x);
    }
  }

  static void Pack(const Product& product, const Matrix& a, int, int k, void* memory) {
    Tile& tile = *static_cast<Tile*>(memory);
    std::memset(tile.zeros, 0, sizeof tile.zeros);
    DecodeRows(a, 1, k, tile.row, 0);
    SplitSteps(product.b, tile.row, k, 1, tile.steps);
  }

  struct Estimate {
    Quad sum;
    Quad size;  // Of the blocks' sums, which is no more than that of their terms.
    Quad doubt;
  };

  static MXMMA_INLINE Estimate Dots(const Step* step, const Strip& strip, int k) {
    // So small a doubt matters only to a sum that is suspect anyway, or below the normal range.
    Floats sum[1] = {}, size = Splat<Floats>(0x1p-114f), doubt = {};
    strip.Sum(k / kStep, sum, [&](int64_t byte, BlockLanes blocks, auto& partial) MXMMA_BODY {
      Ints dots[kColumns];
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) dots[c] = DigitDots(strip.Counts(c, byte), step->digits);
      const Floats x = ToFloats((Ints)((Words)SumQuads(dots) - (Words)step->excess)) * blocks.scale;
      partial[0] = Fma(x, step->scale, partial[0]);
      size = Fma(Magnitude(x), step->scale, size);
      doubt = Fma(kIsAffine ? Magnitude(blocks.scale) : blocks.scale, step->doubt, doubt);
      ++step;
    });
    return {SumQuarters(sum[0]), SumQuarters(size), SumQuarters(doubt)};
  }

  // Which columns share a strip depends on the threads, so the proven ones keep their sums.
  static __attribute__((noinline)) Quad Refine(Estimate first, const Step* rests, const Strip strip,
                                               int k) {
    const Estimate second = Dots(rests, strip, k);
    const Quad refined = second.doubt <= first.size ? first.sum + second.sum : Splat<Quad>(kNan);
    return first.doubt <= first.size ? first.sum : refined;
  }

  static void Multiply(const Product& product, const void* panel, int, const Matrix& weights, int n,
                       int k, Sums sums) {
    const Tile& tile = *static_cast<const Tile*>(panel);
    const Matrix b = weights;
    const Ints table = Strip::Table(product.b);
    Step rests[kSteps];
    bool has_rests = false;
    for (int64_t i = 0; i < CeilDiv(n, kColumns); ++i) {
      const Strip strip(b, n, i, table);
      Estimate found = Dots(tile.steps, strip, k);
      if (_mm_movemask_ps((__m128)(found.doubt <= found.size)) != 15) {
        if (!std::exchange(has_rests, true)) SplitSteps(product.b, tile.row, k, 2, rests);
        found.sum = Refine(found, rests, Strip(weights, n, i, table), k);
      }
      strip.AddTo(sums, 0, found.sum);
    }
  }

  static constexpr Route kRoute = {1, kColumns, kChunk, sizeof(Tile), false, Pack, Multiply, true};
};

// Null if none serves.
template <int kStreams>
const Route* FindSplitRow(const Product& product) {
  const Format& b = product.b;
  if (product.m > 1 || product.k < kWidth || b.bits != 4 || b.has_zero()) return nullptr;
  if (b.block == kStep && b.has_exponent_scale) return &SplitRow<kStreams>::kRoute;
  return b.is_affine() ? &SplitRow<4, true>::kRoute : nullptr;
}

}  // namespace
}  // namespace mxmma::cpu
