// The route for a few rows of `a` against weights that decode straight to their scaled values: wide
// floats; 4-bit ones, whose table is chosen by the scale; integers under wide scales; and some
// 8-bit MX ones. K lies across the lanes.

#pragma once

#include <optional>
#include <type_traits>

#include "cpu/routes/decode.h"

namespace mxmma::cpu {
namespace {

template <typename Decoder>
constexpr bool kIsAffineDecoder = false;
template <int kBits, bool kHasZero>
constexpr bool kIsAffineDecoder<AffineDecoder<kBits, kHasZero>> = true;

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
  static constexpr bool kIsAffine = kIsAffineDecoder<Decoder>;
  static constexpr bool kHasScaleBytes = Decoder::kBits <= 8 && !kIsAffine;
  // The loop takes this many steps at a time.
  static constexpr int kSpan = CeilDiv(kGroup, kStep);
  // A look-up cannot apply a wide scale. With few rows it then costs less on a group's sums.
  static constexpr bool kScalesSums = kIsAffine && !kIsTall && !(kIsWide && kHasNibbles);
  // A row's elements are followed by the sum of each group, which meets the weights' rests.
  static constexpr int kSumsAt = kChunk / kRun;
  static constexpr int kTileRuns = kSumsAt + (kIsAffine ? CeilDiv(kChunk / kGroup, kRun) : 0);
  using Tile = Run[kTileRuns];
  using Scales = std::conditional_t<kIsAffine, Affines<kChunk / kGroup, kGroup>, const uint8_t*>;

  static void Pack(const Product& product, const Matrix& a, int, int k, void* tile) {
    float* row = static_cast<float*>(tile);
    DecodeRows(a, 1, k, row, 0);
    if (kHasNibbles) OrderAsNibbles(row, k);
    if (!kIsAffine || product.b.zero != Zero::kOffset) return;
    std::memset(row + kChunk, 0, (kTileRuns - kSumsAt) * sizeof(Run));
    for (int group = 0; group < k / kGroup; ++group) {
      Floats sum = {};
      for (int i = 0; i < kGroup; i += kLanes) sum += Load<Floats>(row + group * kGroup + i);
      row[kChunk + group] = SumLanes(sum);
    }
  }

  // `run` counts from the start of the span.
  template <typename Reader>
  static MXMMA_INLINE Run Decode(const Reader& format, const uint8_t* data, const Scales& scales,
                                 int64_t span, int run) {
    data += (span * kSpan + run / 2) * kStepBytes;
    if constexpr (kIsAffine) {
      constexpr int kTerms = Decoder::kCentring | (kScalesSums ? 0 : kScaleTerm);
      return Decoder(format)(data, run % 2, scales.template At<kTerms>(span));
    } else if constexpr (kHasNibbles) {
      return NibbleDecoder(format, scales[kGroup == kRun ? 2 * span + run : span])(data, run);
    } else if constexpr (kHasScaleBytes) {
      Run values = format.decode(data, run);
      for (Floats& x : values.v)
        x *= Splat<Floats>(format.scales[scales[span]]) * format.decode.factor;
      return values;
    } else {
      return Decoder(format)(data, run);
    }
  }

  // A decoder of bytes takes too long to make for each run.
  struct ByteReader {
    ByteReader(const Format& format) : decode(format), scales(format.scales) {}

    Decoder decode;
    const float* scales;
  };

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
    const std::conditional_t<kHasScaleBytes && !kHasNibbles, ByteReader, const Format&> format =
        *b.format;
    // The same place in the next strip, unless that is too far off to stay in cache.
    const bool fetches_strips = kIsTall && b.row_bytes <= kAhead;
    const int64_t ahead = fetches_strips ? kStrip * b.row_bytes : kAhead / 4;
    const int64_t scales_ahead = fetches_strips ? kStrip * b.scale_row_bytes
                                 : kIsAffine    ? 512
                                                : 128;
    std::optional<BlockReader> reader;
    if (kIsAffine) reader.emplace(b, scales_ahead);
    for (int first = 0; first < n; first += kColumns) {
      const uint8_t* data[kColumns];
      Scales scales[kColumns];
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t column = Min(first + c, n - 1);
        data[c] = b.data + column * b.row_bytes;
        const uint8_t* bytes = b.scales + column * b.scale_row_bytes;
        if constexpr (kIsAffine) {
          scales[c].template Read<Decoder::kHasZero>(*reader, bytes, k);
        } else if (kHasScaleBytes) {
          scales[c] = b.scale_row_bytes ? bytes : kFirstScale;
          Prefetch(bytes, scales_ahead);
        }
        if (kFetchesChunks) {
          MXMMA_UNROLL
          for (int i = 0; i < kChunk / 2; i += 64) PrefetchFar(data[c], ahead + i);
        }
      }
      Floats total[kColumns][kRows] = {};
      if constexpr (kIsAffine) {
        for (int i = 0; reader->has_offsets() && i < k / kGroup; i += kLanes) {
          ForEachSum<kColumns, kRows>([&](int c, int m) {
            const Floats group_sums =
                Load<Floats>(reinterpret_cast<const float*>(a[m] + kSumsAt) + i);
            total[c][m] = Fma(group_sums, Load<Floats>(scales[c].rest + i), total[c][m]);
          });
        }
      }
      const Run* x = a[0];
      for (int64_t span = 0; span < k / (kSpan * kStep); ++span, x += 2 * kSpan) {
        // A longer sum would wait for its own additions.
        constexpr int kRuns = Min(2 * kSpan, 4);
        Floats unscaled[kSharing][kRows];
        ForEachSum<kColumns / kSharing, 2 * kSpan>([&](int group, int run) {
          Run weights[kSharing];
          ForEachSum<kSharing, 1>([&](int j, int) {
            const int c = group * kSharing + j;
            for (int i = 0; !kFetchesChunks && !run && i < kSpan * kStepBytes; i += 64) {
              PrefetchFar(data[c], ahead + span * kSpan * kStepBytes + i);
            }
            weights[j] = Decode(format, data[c], scales[c], span, run);
          });
          // Or the compiler keeps `a` for the next column, in more registers than AVX2 has.
          if (kLanes == 8 && (kRows > 1 || kSpan > 1) && !run) asm("" : "+r"(x));
          ForEachSum<kRunVectors, kRows>([&](int v, int m) {
            const Floats input = static_cast<Input&>(x[m * kTileRuns + run].v[v]);
            ForEachSum<kSharing, 1>([&](int j, int) {
              const int c = group * kSharing + j;
              Floats& sum = kScalesSums ? unscaled[j][m] : total[c][m];
              const bool starts = kScalesSums && run % kRuns == 0 && !v;
              sum = starts ? input * weights[j].v[v] : Fma(input, weights[j].v[v], sum);
              if constexpr (kScalesSums) {
                if (run % kRuns < kRuns - 1 || v < kRunVectors - 1) return;
                total[c][m] = Fma(sum, Splat<Floats>(scales[c].scale[span]), total[c][m]);
              }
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
      // AVX2 has too few registers for so many rows beside a table that changes, and a scale.
      constexpr bool kIsCramped = kLanes == 8 && std::is_same_v<Decoder, AffineDecoder<4, true>>;
      if constexpr (kIsTall && kMaxFewRows > 5 && !kIsCramped) {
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
  // Shorter vectors would need too many registers for groups of several steps.
  if constexpr (kIsAffineDecoder<Decoder> && Decoder::kBits == 4 && kLanes >= 8) {
    auto suits = [&](int group) {
      return product.m <= 2 && product.b.block >= group && product.k % group == 0;
    };
    if (suits(4 * kStep)) return DirectFewRows<Decoder, 4 * kStep, false>::kRoute;
    if (suits(2 * kStep)) return DirectFewRows<Decoder, 2 * kStep, false>::kRoute;
  }
  return product.m > 2 ? DirectFewRows<Decoder, kGroup, true>::kRoute
                       : DirectFewRows<Decoder, kGroup, false>::kRoute;
}

}  // namespace
}  // namespace mxmma::cpu
