// The float route's arithmetics on Arm, whose instructions take `b` a whole vector at a time.

#pragma once

#include "cpu/routes/float_route.h"

namespace mxmma::cpu {
namespace {

struct Float32ByLane : Float32Arithmetic {
  static constexpr int kStepWords = kLanes;

  template <typename Tile, typename Strip, int kTiles>
  static MXMMA_INLINE void AddStep(const Tile* tiles, const Strip& strip, int64_t i,
                                   Floats (&sums)[kFloatStrip][kTiles]) {
    Floats a[kTiles][kStepWords];
    ForEachSum<kTiles, kStepWords>([&](int t, int word) { a[t][word] = tiles[t][i + word]; });
    MXMMA_UNROLL
    for (int n = 0; n < kFloatStrip; n += 2) {
      const Floats b[] = {Load<Floats>(&strip[n][i]), Load<Floats>(&strip[n + 1][i])};
      auto add = [&](auto word) {
        ForEachSum<2, kTiles>([&](int row, int t) {
          sums[n + row][t] =
              AddFloatsByLane<word.value>(sums[n + row][t], a[t][word.value], b[row]);
        });
      };
      add(Constant<0>()), add(Constant<1>()), add(Constant<2>()), add(Constant<3>());
    }
  }
};

// Two vectors become their first halves and their second halves. Doing it again undoes it.
template <typename V>
MXMMA_INLINE void PairHalves(V& first, V& second) {
  const V halves[] = {Zip<8>(0, first, second), Zip<8>(1, first, second)};
  first = halves[0], second = halves[1];
}

// A matrix instruction takes two words of two rows from each side.
struct MatrixOrder : RowOrder {
  // Two words of four rows become those of rows 0 and 1, and those of rows 2 and 3.
  template <typename V>
  static MXMMA_INLINE void ArrangeTile(V* tile, int words) {
    for (int i = 0; i < words; i += 2) {
      const V rows[] = {Zip<4>(0, tile[i], tile[i + 1]), Zip<4>(1, tile[i], tile[i + 1])};
      tile[i] = rows[0], tile[i + 1] = rows[1];
    }
  }

  template <int kRows, int kWords>
  static MXMMA_INLINE void ArrangeStrip(float (&strip)[kRows][kWords], int words) {
    for (int i = 0; i < words; i += kLanes) {
      MXMMA_UNROLL
      for (int n = 0; n < kRows; n += 2) {
        Floats first = Load<Floats>(&strip[n][i]), second = Load<Floats>(&strip[n + 1][i]);
        PairHalves(first, second);
        Store(&strip[n][i], first), Store(&strip[n + 1][i], second);
      }
    }
  }

  template <int kRows, int kTiles>
  static MXMMA_INLINE void ArrangeSums(Floats (&sums)[kRows][kTiles]) {
    ForEachSum<kRows / 2, kTiles>(
        [&](int pair, int t) { PairHalves(sums[2 * pair][t], sums[2 * pair + 1][t]); });
  }
};

// A word holds two adjacent elements. The instruction rounds to odd, which errs twice as much as
// rounding to nearest, but it adds to a chain once for two terms, so the worst case is the same.
struct BfloatMatrices : MatrixOrder {
  static constexpr int kPerWord = 2;
  static constexpr int kStepWords = kLanes;
  // The instruction flushes small products to zero. With `a` raised by this many binades, those
  // that it loses cannot add up to a normal number.
  static constexpr int kHeadroom = 32;

  template <typename Tile, typename Strip, int kTiles>
  static MXMMA_INLINE void AddStep(const Tile* tiles, const Strip& strip, int64_t i,
                                   Floats (&sums)[kFloatStrip][kTiles]) {
    MXMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats a[kTiles][2];
      ForEachSum<kTiles, 2>([&](int t, int rows) { a[t][rows] = tiles[t][i + 2 * half + rows]; });
      MXMMA_UNROLL
      for (int n = 0; n < kFloatStrip; n += 2) {
        const Floats b = Load<Floats>(&strip[n + half][i]);
        ForEachSum<kTiles, 2>([&](int t, int rows) {
          sums[n + rows][t] = AddBfloatMatrices(sums[n + rows][t], a[t][rows], b);
        });
      }
    }
  }

  static bool HasTable(const Format& x) { return HasNibbles(x); }

  // Float32 scales are left out.
  static void Decode(const Matrix& x, int rows, int k, int raise, float* out, int stride) {
    if (raise || !HasTable(*x.format)) return DecodeThroughFloats(x, rows, k, raise, out, stride);
    (x.format->block == kRun ? DecodeByTable<kRun> : DecodeByTable<kStep>)(x, rows, k, out, stride);
  }

  // These two write a step of integers less their point.
  template <typename AnyAffine>
  static MXMMA_INLINE void StoreNibbles(const Format& format, AnyAffine affine, const uint8_t* data,
                                        float* out) {
    const NibbleDecoder decode(format, affine.table());
    Ints values[2][2];
    ForEachSum<2, 2>(
        [&](int run, int half) { values[run][half] = decode.Bfloats(data, run, half); });
    ForEachSum<2, 2>(
        [&](int run, int half) { Store(out + (2 * run + half) * kLanes, values[run][half]); });
  }

  static MXMMA_INLINE void StoreExact(const Run (&runs)[2], float* out) {
    ForEachSum<2, 2>([&](int run, int half) {
      Store(out + (2 * run + half) * kLanes,
            Unzip<2>(1, runs[run].v[2 * half], runs[run].v[2 * half + 1]));
    });
  }

 private:
  using Bfloats = Vector<uint16_t, 2 * kLanes>;
  static constexpr int kMantissaBits = 7;

  template <int kBlock>
  static void DecodeByTable(const Matrix x, int rows, int k, float* out, int stride) {
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t *data = x.data + row * x.row_bytes,
                    *scales = x.scales + row * x.scale_row_bytes;
      Prefetch(scales, rows * x.scale_row_bytes);
      for (int i = 0; i < k / 2; i += 64) Prefetch(data, rows * x.row_bytes + i);
      for (int64_t step = 0; step < k / kStep; ++step, data += kStep / 2) {
        Ints values[2][2];
        ForEachSum<2, 2>([&](int run, int half) {
          const NibbleDecoder decode(*x.format, scales[kBlock == kRun ? 2 * step + run : step]);
          values[run][half] = decode.Bfloats(data, run, half);
        });
        ForEachSum<2, 2>([&](int run, int half) {
          Store(out + (4 * step + 2 * run + half) * kLanes, values[run][half]);
        });
      }
    }
  }

  static void DecodeThroughFloats(const Matrix& x, int rows, int k, int raise, float* out,
                                  int stride) {
    const float factor = uint64_t{1} << raise;
    auto store = [=](int row, int64_t column, const Run(&runs)[2]) {
      float* to = out + row * stride + (column >> 1);
      MXMMA_UNROLL
      for (int v = 0; v < kStep / kLanes; v += 2) {
        const Floats* values = &runs[v / kRunVectors].v[v % kRunVectors];
        Store(to + v / 2 * kLanes, Checked(values[0] * factor, values[1] * factor));
      }
    };
    if (!x.format->has_float_scales()) return DecodeRows(x, rows, k, store);
    DecodeRowsWith<0>(MinifloatDecoder<8>(*x.format), x, rows, k, store);
  }

  // What would be rounded, or flushed as a denormal, becomes NaN and so suspect.
  static MXMMA_INLINE Bfloats Checked(Floats first, Floats second) {
    const Bfloats kept = (Bfloats)Unzip<2>(1, first, second);
    const Bfloats dropped = (Bfloats)Unzip<2>(0, first, second);
    return kept | (Bfloats)((dropped != 0) | (kept + kept - 1 < (2 << kMantissaBits) - 1));
  }
};

}  // namespace
}  // namespace mxmma::cpu
