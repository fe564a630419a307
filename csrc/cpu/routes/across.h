// The routes across the blocks of `b`. Its rows are decoded as they lie, so its columns lie across
// the lanes, elements of `a` are broadcast, and nothing is transposed.

#pragma once

#include <array>

#include "cpu/routes/decode.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {
namespace {

// Global scales are applied to `a`. Raised by this too, what underflows there cannot matter.
constexpr float kAcrossHeadroom = 0x1p32f;

// A panel of kDepth x kWidth elements of `b` is decoded at a time. A shallow one makes few streams
// from memory and stays in the L1 cache. A deep one seldom adds to the sums, which suits many rows.
template <int kDepth, int kWidth>
struct Across {
  static constexpr int kPanelStride = kWidth + kRun;
  static constexpr int kPadded = RoundUp(kDepth, kRun);
  using Row = float[kPadded];
  using Panel = float[kDepth][kPanelStride];

  static void Pack(const AcrossOperands& x, int m, int depth, Row* out) {
    alignas(64) Row factors;
    for (int j = 0; x.scales && j < kPadded; ++j) {
      factors[j] = j < depth ? x.scales[j * x.scale_stride] * kAcrossHeadroom : 0;
    }
    WithWideDecoder(*x.a.format, [&](auto decode) {
      constexpr int kBytes = decode.kBits / 8;
      for (int i = 0; i < m; ++i) {
        const uint8_t* data = x.a.data + i * x.a.row_bytes;
        uint8_t padded[kPadded * kBytes];
        if (depth < kPadded) {
          std::memset(padded, 0, sizeof padded);
          data = static_cast<uint8_t*>(std::memcpy(padded, data, depth * kBytes));
        }
        for (int j = 0; j < depth; j += kRun) {
          PrefetchFar(data, (kDepth + j) * kBytes);
          const Run run = decode(data, j / kRun);
          ForEachSum<kRunVectors, 1>([&](int v, int) {
            const int at = j + v * kLanes;
            Store(out[i] + at, x.scales ? run.v[v] * Load<Floats>(factors + at) : run.v[v]);
          });
        }
      }
    });
  }

  template <int kRows>
  static void MultiplyTiles(const Row* a, const Panel& b, int depth, int columns, AcrossSums sums) {
    constexpr int kVectors = kRows <= kFloatStrip / 2 ? 4 : 2;
    for (int first = 0; first < columns; first += kVectors * kLanes) {
      Floats chain[kRows][kVectors];
      auto place = [&](int i, int v) { return sums.data + i * sums.stride + first + v * kLanes; };
      ForEachSum<kRows, kVectors>([&](int i, int v) {
        chain[i][v] = Floats{};
        if (kDepth == kLongBlock && v * kLanes % 16 == 0) __builtin_prefetch(place(i, v));
      });
      int64_t j = 0;
      do {
        Floats row[kVectors];
        ForEachSum<kVectors, 1>(
            [&](int v, int) { row[v] = Load<Floats>(&b[j][first + v * kLanes]); });
        ForEachSum<kRows, kVectors>(
            [&](int i, int v) { chain[i][v] = Fma(row[v], Splat<Floats>(a[i][j]), chain[i][v]); });
      } while (++j < depth);
      if (!sums.are_new) {
        ForEachSum<kRows, kVectors>(
            [&](int i, int v) { chain[i][v] += Load<Floats>(place(i, v)); });
      }
      ForEachSum<kRows, kVectors>([&](int i, int v) { Store(place(i, v), chain[i][v]); });
    }
  }

  template <int... kIndex>
  static constexpr auto ListKernels(std::integer_sequence<int, kIndex...>) {
    return std::array{MultiplyTiles<kIndex + 1>...};
  }

  static void Multiply(const AcrossOperands& x, int m, int depth, int64_t columns, void* packed,
                       AcrossSums sums) {
    static constexpr auto kKernels = ListKernels(std::make_integer_sequence<int, kFloatStrip>());
    Row* a = static_cast<Row*>(packed);
    Pack(x, m, depth, a);
    alignas(64) Panel panel;
    for (int64_t first = 0; first < columns; first += kWidth) {
      const int count = Min<int64_t>(kWidth, columns - first);
      if (HasNibbles(*x.b.format)) {
        DecodeNibbles(x.b.At(0, first), depth, count, panel[0], kPanelStride);
      } else {
        DecodeRows(x.b.At(0, first), depth, count, panel[0], kPanelStride);
      }
      for (int j = 0; count % (4 * kLanes) && j < depth; ++j) {
        std::memset(panel[j] + count, 0, kStep * sizeof(float));
      }
      // The last two tiles share their rows evenly, since a tile of one or two is slow.
      for (int i = 0, rows; i < m; i += rows) {
        rows = m - i >= 2 * kFloatStrip ? kFloatStrip : CeilDiv(m - i, CeilDiv(m - i, kFloatStrip));
        kKernels[rows - 1](a + i, panel, depth, count,
                           {sums.data + i * sums.stride + first, sums.stride, sums.are_new});
      }
    }
  }

  static bool StoreSums(const AcrossOperands& x, AcrossSums sums, int m, int64_t columns,
                        Element type, uint8_t* out, int64_t out_row_bytes) {
    const float lowering = 1 / kAcrossHeadroom;
    const Epilogue epilogue = {x.scales ? &lowering : nullptr, nullptr, nullptr, type};
    bool is_sound = true;
    for (int i = 0; i < m; ++i) {
      float* row = sums.data + i * sums.stride;
      if (HasNibbles(*x.b.format)) OrderAsNibbles</*kIsUndone=*/true>(row, columns);
      is_sound &= StoreResult({row, 1}, 1, columns, epilogue, out + i * out_row_bytes, 0);
    }
    return is_sound;
  }

  static constexpr AcrossRoute For(int64_t quick_columns) {
    return {1, kDepth, sizeof(Row), quick_columns, Multiply, StoreSums};
  }
};

AcrossRoute ChooseAcross(const Product& product) {
  const int64_t stream = 1024 * 8 / product.b.bits;
  if (product.m > 16) return Across<kLongBlock, kLongBlock>::For(256);
  return product.m > 3 ? Across<16, 256>::For(stream) : Across<8, 512>::For(stream);
}

}  // namespace
}  // namespace mxmma::cpu
