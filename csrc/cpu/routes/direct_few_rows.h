// The route for a few rows of `a` against weights that decode straight to their scaled values: wide
// floats; 4-bit ones, whose table is chosen by the scale; and integers under wide scales. K lies
// across the lanes.

#pragma once

#include <optional>
#include <type_traits>

#include "cpu/routes/decode.h"

namespace mxmma::cpu {
namespace {

// What a decoder needs of the scales of one row's chunk. Most need only their bytes.
template <typename Decoder, int kSteps>
struct ChunkScales {
  static constexpr bool kIsAffine = false;
  const uint8_t* bytes;
};

template <int kBits, bool kHasZero, int kSteps>
struct ChunkScales<AffineDecoder<kBits, kHasZero>, kSteps> : Affines<kSteps, kHasZero> {
  static constexpr bool kIsAffine = true;
};

// A scale covers kGroup elements. With kIsTall there are so many rows that arithmetic binds, and
// not memory: a strip is then wider, since a chunk of `a` stays in the L1 cache only while that
// passes.
template <typename Decoder, int kGroup, bool kIsTall>
struct DirectFewRows {
  static constexpr bool kHasNibbles = Decoder::kBits == 4;
  static constexpr bool kIsWide = kLanes == 16;
  // A burst of prefetches keeps them out of the loop, but stalls AVX-512 on one or two rows.
  static constexpr bool kFetchesChunks = kHasNibbles && (kIsTall || !kIsWide);
  // No lane sums more than 128 terms in a row, and eight rows of a chunk fit the L1 cache.
  static constexpr int kChunk = (!kIsTall ? 128 : kIsWide ? 64 : 96) * kLanes;
  static constexpr int kStrip = kIsTall ? 32 : 4;
  static constexpr int kStepBytes = kStep * Decoder::kBits / 8;
  using Tile = Run[kChunk / kRun];
  using Scales = ChunkScales<Decoder, kChunk / kStep>;

  static void Pack(const Product&, const Matrix& a, int, int k, void* tile) {
    float* row = static_cast<float*>(tile);
    DecodeRows(a, 1, k, row, 0);
    if (kHasNibbles) OrderAsNibbles(row, k);
  }

  static MXMMA_INLINE Run Decode(const Format& format, const uint8_t* data, const Scales& scales,
                                 int64_t step, int run) {
    data += step * kStepBytes;
    if constexpr (Scales::kIsAffine) {
      return Decoder(format)(data, run, scales[step]);
    } else if constexpr (kHasNibbles) {
      return NibbleDecoder(format, scales.bytes[kGroup == kRun ? 2 * step + run : step])(data, run);
    } else {
      return Decoder(format)(data, run);
    }
  }

  using Quad = Vector<float, 4>;

  // Adds each row's four lanes to its sum.
  template <int kRows>
  static MXMMA_INLINE void AddLanes(const Quad (&x)[kRows], float* sums) {
    auto fold = [](Quad a, Quad b) {
      return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
    };
    MXMMA_UNROLL
    for (int m = 0; m < kRows / 4 * 4; m += 4) {
      Store(sums + m, Load<Quad>(sums + m) + fold(fold(x[m], x[m + 1]), fold(x[m + 2], x[m + 3])));
    }
    MXMMA_UNROLL
    for (int m = kRows / 4 * 4; m < kRows; ++m)
      sums[m] += (x[m][0] + x[m][1]) + (x[m][2] + x[m][3]);
  }

  template <int kRows, int kColumns>
  __attribute__((flatten)) static void MultiplyRows(const Tile* a, const Matrix b, int n, int k,
                                                    Sums sums) {
    // With registers to spare, columns share each load of `a`. GCC repeats it unless volatile.
    constexpr int kSharing = kIsWide ? kColumns : 1;
    using Input = std::conditional_t<kIsWide, const volatile Floats, const Floats>;
    const Format& format = *b.format;
    // The same place in the next strip, unless that is too far off to stay in cache.
    const bool fetches_strips = kIsTall && b.row_bytes <= kAhead;
    const int64_t ahead = fetches_strips ? kStrip * b.row_bytes : kAhead / 4;
    const int64_t scales_ahead = fetches_strips      ? kStrip * b.scale_row_bytes
                                 : Scales::kIsAffine ? 512
                                                     : 128;
    std::optional<BlockReader> reader;
    if (Scales::kIsAffine) reader.emplace(b, scales_ahead);
    for (int first = 0; first < n; first += kColumns) {
      const uint8_t* data[kColumns];
      Scales scales[kColumns];
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t column = Min(first + c, n - 1);
        data[c] = b.data + column * b.row_bytes;
        const uint8_t* bytes = b.scales + column * b.scale_row_bytes;
        if constexpr (Scales::kIsAffine) {
          scales[c].Read(*reader, bytes, k);
        } else if (kHasNibbles) {
          scales[c].bytes = b.scale_row_bytes ? bytes : kFirstScale;
          Prefetch(bytes, scales_ahead);
        }
        if (kFetchesChunks) {
          MXMMA_UNROLL
          for (int i = 0; i < kChunk / 2; i += 64) PrefetchFar(data[c], ahead + i);
        }
      }
      Floats total[kColumns][kRows] = {};
      const Run* x = a[0];
      for (int64_t step = 0; step < k / kStep; ++step, x += 2) {
        ForEachSum<kColumns / kSharing, 2>([&](int group, int run) {
          Run weights[kSharing];
          ForEachSum<kSharing, 1>([&](int j, int) {
            const int c = group * kSharing + j;
            for (int i = 0; !kFetchesChunks && !run && i < kStepBytes; i += 64) {
              PrefetchFar(data[c], ahead + step * kStepBytes + i);
            }
            weights[j] = Decode(format, data[c], scales[c], step, run);
          });
          // Or the compiler keeps `a` for the next column, in more registers than AVX2 has.
          if (kLanes == 8 && kRows > 1 && !run) asm("" : "+r"(x));
          ForEachSum<kRunVectors, kRows>([&](int v, int m) {
            const Floats input = static_cast<Input&>(x[m * (kChunk / kRun) + run].v[v]);
            ForEachSum<kSharing, 1>([&](int j, int) {
              Floats& sum = total[group * kSharing + j][m];
              sum = Fma(input, weights[j].v[v], sum);
            });
          });
        });
      }
      Quad quads[kColumns][kRows];
      ForEachSum<kColumns, kRows>([&](int c, int m) { quads[c][m] = SumQuarters(total[c][m]); });
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) AddLanes(quads[c], sums.At(0, first + c));
    }
  }

  static void Multiply(const Product&, const void* panel, int m, const Matrix& b, int n, int k,
                       Sums sums) {
    for (int i = 0, rows; i < m; i += rows) {
      auto multiply = MultiplyRows<1, 4>;
      rows = Min(2, m - i);
      if (rows == 2) multiply = MultiplyRows<2, 4>;
      if constexpr (kIsTall) {
        if (m - i >= 3) rows = 3, multiply = MultiplyRows<3, (kIsWide ? 4 : 2)>;
        if (m - i == 4 || m - i > 5) rows = 4, multiply = MultiplyRows<4, (kIsWide ? 4 : 2)>;
      }
      if constexpr (kIsTall && kMaxFewRows > 5) {
        if (m - i == 6) rows = 6, multiply = MultiplyRows<6, 2>;
        if (m - i >= 8) rows = 8, multiply = MultiplyRows<8, (kLanes == 8 ? 1 : 2)>;
      }
      multiply(static_cast<const Tile*>(panel) + i, b, n, k, {sums.At(i, 0), sums.stride});
    }
  }

  // Plain weights read the same scale, 1, again and again.
  static constexpr uint8_t kFirstScale[kChunk / kRun] = {};
  static constexpr Route kRoute = {1, kStrip, kChunk, sizeof(Tile), !kIsTall, Pack, Multiply};
};

template <typename Decoder, int kGroup = kStep>
Route ChooseDirectFewRows(const Product& product) {
  return product.m > 2 ? DirectFewRows<Decoder, kGroup, true>::kRoute
                       : DirectFewRows<Decoder, kGroup, false>::kRoute;
}

}  // namespace
}  // namespace mxmma::cpu
