// The route for a few rows of `a` against other weights than those of direct_few_rows.h. They go
// from memory to registers and are used there, with K across the lanes, and each block is scaled
// once.

#pragma once

#include <type_traits>

#include "cpu/routes/direct_few_rows.h"

namespace mxmma::cpu {
namespace {

// A quicker decoder of FP8: run 0 is the even elements and run 1 the odd ones. It takes the top
// code for a number, so the kernel must look out for that if it means NaN.
struct InterleavedDecoder : MinifloatDecoder<8> {
  using MinifloatDecoder::MinifloatDecoder;

  MXMMA_INLINE Run operator()(const uint8_t* data, int run) const {
    const Codes codes = run ? Load<Codes>(data) : Load<Codes>(data) << 8;
    return HalvesToFloats((Codes)((SignedCodes)codes >> shift) & fields);
  }

  // `doubled` holds the largest of each byte times two, which drops the sign.
  static MXMMA_INLINE Bytes Watch(Bytes doubled, const uint8_t* data) {
    return Larger(doubled, Load<Bytes>(data) + Load<Bytes>(data));
  }

  bool SawNan(Bytes doubled) const {
    const auto words = (Vector<uint64_t, kStep / 8>)(doubled == 0xfe);
    return (words[0] | words[1] | words[2] | words[3]) && nan_carry[0];
  }

  bool HasNan(const uint8_t* data, int k) const {
    Bytes doubled = {};
    for (int i = 0; i < k; i += kStep) doubled = Watch(doubled, data + i);
    return SawNan(doubled);
  }
};

// kGroup is the number of elements that share a scale, or zero for sparse weights.
template <typename Decoder, int kGroup>
struct FloatFewRows {
  static constexpr bool kSparse = kGroup == 0;
  static constexpr bool kInterleaved = std::is_same_v<Decoder, InterleavedDecoder>;
  static constexpr int kChunk = 2048;
  static constexpr int kStrip = 4;
  static constexpr int kStepBytes = (kSparse ? kRun : kStep) * Decoder::kBits / 8;
  // Products are formed before their scale applies. Raising `a` by this keeps them from
  // underflowing there.
  static constexpr float kHeadroom = Decoder::kBits <= 8 ? 0x1p24f : 1;
  using Tile = Run[kChunk / kRun];

  // Which of kStep elements of `a` the kernel wants in each place.
  static constexpr int Source(int i) {
    const int run = i / kRun, place = i % kRun;
    if (kInterleaved) return 2 * place + run;
    if (kSparse) return run * kRun + KeptSource(place);
    return i;
  }

  static void Pack(const Product&, const Matrix& a, int, int k, void* tile) {
    float* row = static_cast<float*>(tile);
    DecodeRows(a, 1, k, row, 0);
    Floats zeros = {};
    for (int i = 0; i < k; i += kStep) {
      float step[kStep];
      MXMMA_UNROLL
      for (int j = 0; j < kStep; ++j) step[j] = row[i + Source(j)] * kHeadroom;
      std::memcpy(row + i, step, sizeof step);
      if (kSparse) {
        for (int j = 0; j < kStep; j += kLanes) zeros += Load<Floats>(step + j) * 0;
      }
    }
    // Infinity times a pruned zero is NaN, but the kernel would skip it.
    if (SumLanes(zeros) != 0) {
      for (int i = 0; i < k; ++i) row[i] = kNan;
    }
  }

  // Blocks of one step start their sums here.
  template <int kRows>
  static MXMMA_INLINE void AddRuns(const Decoder& decode, const Tile* a, int64_t step,
                                   const uint8_t* data, Floats (&sum)[kRows]) {
    MXMMA_UNROLL
    for (int run = 0; run < 2; ++run) {
      const Run weights = decode(data, run);
      MXMMA_UNROLL
      for (int v = 0; v < kRunVectors; ++v) {
        MXMMA_UNROLL
        for (int m = 0; m < kRows; ++m) {
          const Floats x = a[m][2 * step + run].v[v];
          const bool starts = kGroup == kStep && run == 0 && v == 0;
          sum[m] = starts ? x * weights.v[v] : Fma(x, weights.v[v], sum[m]);
        }
      }
    }
  }

  template <int kRows>
  static MXMMA_INLINE void AddKept(const Decoder& decode, const Tile* a, int64_t step,
                                   const uint8_t* data, uint32_t index, Floats (&sum)[kRows]) {
    const Run weights = decode(data, 0);
    MXMMA_UNROLL
    for (int v = 0; v < kRunVectors; ++v) {
      const Ints positions = (Ints)(Splat<Words>(index) >> (Words)(2 * (LaneIndex() + v * kLanes)));
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const Floats* x = reinterpret_cast<const Floats*>(a[m] + 2 * step) + 2 * v;
        sum[m] = Fma(GatherKept(x[0], x[1], positions), weights.v[v], sum[m]);
      }
    }
  }

  template <int kRows, int kColumns>
  static MXMMA_INLINE void MultiplyRows(const Decoder& decode, const Tile* a, const Matrix& b,
                                        int n, int k, Sums sums, bool integers) {
    // Plain weights read the same scale, 1, again and again.
    static constexpr uint8_t kFirstScale[kChunk / kStep] = {};

    const float* scales = b.format->scales;
    const uint8_t *data[kColumns], *scale_bytes[kColumns], *index[kColumns];
    for (int c = 0; c < kColumns; ++c) {
      const Matrix row = b.At(Min(c, n - 1));
      data[c] = row.data;
      scale_bytes[c] = b.scale_row_bytes ? row.scales : kFirstScale;
      index[c] = row.index;
      Prefetch(kSparse ? row.index : row.scales, 128);
    }
    Floats total[kColumns][kRows] = {};
    Bytes doubled = {};
    Floats block[kColumns][kRows] = {};
    for (int64_t step = 0; step < k / kStep; ++step) {
      MXMMA_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const uint8_t* weights = data[c] + step * kStepBytes;
        PrefetchFar(weights, kAhead / kStrip);
        if constexpr (kInterleaved) doubled = Decoder::Watch(doubled, weights);
        if constexpr (kSparse) {
          AddKept(decode, a, step, weights, Load<uint32_t>(index[c] + 4 * step), total[c]);
        } else if constexpr (kGroup == kLongBlock) {
          AddRuns(decode, a, step, weights, block[c]);
        } else {
          Floats group[kRows];
          AddRuns(decode, a, step, weights, group);
          const float scale = scales[scale_bytes[c][step]];
          MXMMA_UNROLL
          for (int m = 0; m < kRows; ++m)
            total[c][m] = Fma(group[m], Splat<Floats>(scale), total[c][m]);
        }
      }
      constexpr int kSteps = kLongBlock / kStep;
      if (kGroup == kLongBlock && ((step + 1) % kSteps == 0 || step + 1 == k / kStep)) {
        ForEachSum<kColumns, kRows>([&](int c, int m) {
          const float scale = Load<float>(scale_bytes[c] + step / kSteps * sizeof(float));
          total[c][m] = Fma(block[c][m], Splat<Floats>(scale), total[c][m]);
          block[c][m] = Floats{};
        });
      }
    }
    MXMMA_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      float factor = decode.factor / kHeadroom;
      // Which columns share `doubled` depends on the threads, so it must not decide alone.
      if constexpr (kInterleaved) {
        if (decode.SawNan(doubled) && decode.HasNan(data[c], k)) factor = kNan;
      }
      MXMMA_UNROLL
      for (int m = 0; m < kRows; ++m) {
        AddToSums(sums.At(m, c), SumLanes(total[c][m]) * factor, integers);
      }
    }
  }

  // Four sums are enough to hide the latency of their additions.
  template <int kRows>
  static void MultiplyStrip(const Tile* a, const Matrix& b, int n, int k, Sums sums,
                            bool integers) {
    constexpr int kColumns = 4 / kRows;
    const Decoder decode(*b.format);
    for (int j = 0; j < n; j += kColumns) {
      MultiplyRows<kRows, kColumns>(decode, a, b.At(j), n - j, k, {sums.At(0, j), sums.stride},
                                    integers);
    }
  }

  static void Multiply(const Product& product, const void* panel, int m, const Matrix& b, int n,
                       int k, Sums sums) {
    for (int i = 0; i < m;) {
      const int rows = m - i >= 4 ? 4 : Min(2, m - i);
      (rows == 4   ? MultiplyStrip<4>
       : rows == 2 ? MultiplyStrip<2>
                   : MultiplyStrip<1>)(static_cast<const Tile*>(panel) + i, b, n, k,
                                       {sums.At(i, 0), sums.stride}, product.out.is_integer());
      i += rows;
    }
  }

  static Route For(const Product& product) {
    // 256 products of bytes sum exactly in a float.
    return {1, kStrip, product.out.is_integer() ? 256 : kChunk, sizeof(Tile), true, Pack, Multiply};
  }
};

bool SuitsFloatFewRows(const Product& product) {
  return product.b.block != kRun || (product.b.bits == 4 && !product.b.is_integer());
}

Route ChooseFloatFewRows(const Product& product) {
  if (product.b.is_affine()) {
    return WithAffineDecoder(
        product.b, [&](auto decode) { return ChooseDirectFewRows<decltype(decode)>(product); });
  }
  if (product.b.has_float_scales())
    return FloatFewRows<InterleavedDecoder, kLongBlock>::For(product);
  return WithDecoder(product.b, [&](auto decode) {
    using Decoder = decltype(decode);
    if constexpr (std::is_same_v<Decoder, MinifloatDecoder<4>>) {
      return product.b.block == kRun ? ChooseDirectFewRows<NibbleDecoder, kRun>(product)
                                     : ChooseDirectFewRows<NibbleDecoder>(product);
    } else {
      if constexpr (Decoder::kBits != 6) {
        if (product.sparse) return FloatFewRows<Decoder, 0>::For(product);
      }
      if constexpr (Decoder::kBits == 8) {
        // In short rows, such as a cache's keys, the cost is in starting and ending each sum.
        // With AVX-512's registers, three rows or more gain at any length.
        if (product.b.block == kStep && (product.k <= 128 || (product.m > 2 && kLanes == 16))) {
          return DirectFewRows<Decoder, kStep, true>::kRoute;
        }
      }
      if constexpr (Decoder::kBits > 8) {
        return ChooseDirectFewRows<Decoder>(product);
      } else {
        constexpr bool kIsFp8 = std::is_same_v<Decoder, MinifloatDecoder<8>>;
        return FloatFewRows<std::conditional_t<kIsFp8, InterleavedDecoder, Decoder>, kStep>::For(
            product);
      }
    }
  });
}

}  // namespace
}  // namespace mxmma::cpu
