// The routes across the blocks of `b`. Its rows are decoded as they lie, so its columns lie across
// the lanes, elements of `a` are broadcast, and nothing is transposed.

#pragma once

#include <array>

#include "cpu/routes/float_few_rows.h"
#include "cpu/routes/store.h"

namespace mxmma::cpu {
namespace {

// Global scales are applied to `a`. Raised by this too, what underflows there cannot matter.
constexpr float kAcrossHeadroom = 0x1p32f;

// Widens kDepth elements of each row of `a`, with zeros beyond `depth`.
template <int kDepth>
void PackAcross(const AcrossOperands& x, int m, int depth, float (*out)[kDepth]) {
  alignas(64) float factors[kDepth];
  for (int j = 0; x.scales && j < kDepth; ++j) {
    factors[j] = j < depth ? x.scales[j * x.scale_stride] * kAcrossHeadroom : 0;
  }
  WithWideDecoder(*x.a.format, [&](auto decode) {
    constexpr int kBytes = decltype(decode)::kBits / 8;
    for (int i = 0; i < m; ++i) {
      const uint8_t* data = x.a.data + i * x.a.row_bytes;
      uint8_t padded[kDepth * kBytes];
      if (depth < kDepth) {
        std::memset(padded, 0, sizeof padded);
        data = static_cast<uint8_t*>(std::memcpy(padded, data, depth * kBytes));
      }
      for (int j = 0; j < kDepth; j += kRun) {
        PrefetchFar(data, (kLongBlock + j) * kBytes);
        const Run run = decode(data, j / kRun);
        ForEachSum<kRunVectors, 1>([&](int v, int) {
          const int at = j + v * kLanes;
          Store(out[i] + at, x.scales ? run.v[v] * Load<Floats>(factors + at) : run.v[v]);
        });
      }
    }
  });
}

template <int kRows, int kVectors>
MXMMA_INLINE void AddToSums(AcrossSums sums, Floats (&chain)[kRows][kVectors]) {
  auto place = [&](int i, int v) { return sums.At(i, v * kLanes).data; };
  if (!sums.are_new) {
    ForEachSum<kRows, kVectors>([&](int i, int v) { chain[i][v] += Load<Floats>(place(i, v)); });
  }
  ForEachSum<kRows, kVectors>([&](int i, int v) { Store(place(i, v), chain[i][v]); });
}

constexpr int InOrder(int i) { return i; }
constexpr int InNibbleOrder(int i) { return i / kRun * kRun + NibbleSource(i % kRun); }
constexpr int EvenThenOdd(int i) { return i % kRun * 2 + i / kRun; }

// Place i of a step's sums is that of column kSource(i).
template <int kSource(int)>
bool StoreAcross(const AcrossOperands& x, AcrossSums sums, int m, int64_t columns, Element type,
                 uint8_t* out, int64_t out_row_bytes) {
  const float lowering = 1 / kAcrossHeadroom;
  const Epilogue epilogue = {x.scales ? &lowering : nullptr, nullptr, nullptr, type};
  bool is_sound = true;
  for (int i = 0; i < m; ++i) {
    float* row = sums.At(i, 0).data;
    for (int64_t first = 0; kSource != InOrder && first < columns; first += kStep) {
      float step[kStep];
      MXMMA_UNROLL
      for (int j = 0; j < kStep; ++j) step[kSource(j)] = row[first + j];
      std::memcpy(row + first, step, sizeof step);
    }
    is_sound &= StoreResult({row, 1}, 1, columns, epilogue, out + i * out_row_bytes, 0);
  }
  return is_sound;
}

// Lists a route's kernel for each number of rows, from one on.
template <typename AnyRoute, int... kIndex>
constexpr auto ListKernels(std::integer_sequence<int, kIndex...>) {
  return std::array{AnyRoute::template MultiplyRows<kIndex + 1>...};
}

// The route for any format: it decodes a panel of kDepth x kWidth elements at a time. A shallow one
// makes few streams from memory and stays in the L1 cache. A deep one seldom adds to the sums,
// which suits many rows.
template <int kDepth, int kWidth>
struct AcrossPanels {
  static constexpr int kPanelStride = kWidth + kRun;
  using Row = float[kDepth];
  using Panel = float[kDepth][kPanelStride];

  template <int kRows>
  static void MultiplyRows(const Row* a, const Panel& b, int depth, int columns, AcrossSums sums) {
    constexpr int kVectors = kRows <= kFloatStrip / 2 ? 4 : 2;
    for (int first = 0; first < columns; first += kVectors * kLanes) {
      Floats chain[kRows][kVectors];
      ForEachSum<kRows, kVectors>([&](int i, int v) {
        chain[i][v] = Floats{};
        if (kDepth == kLongBlock && v * kLanes % 16 == 0) {
          __builtin_prefetch(sums.At(i, first + v * kLanes).data);
        }
      });
      int64_t j = 0;
      do {
        Floats row[kVectors];
        ForEachSum<kVectors, 1>(
            [&](int v, int) { row[v] = Load<Floats>(&b[j][first + v * kLanes]); });
        ForEachSum<kRows, kVectors>(
            [&](int i, int v) { chain[i][v] = Fma(row[v], Splat<Floats>(a[i][j]), chain[i][v]); });
      } while (++j < depth);
      AddToSums(sums.At(0, first), chain);
    }
  }

  static void Multiply(const AcrossOperands& x, int m, int depth, int64_t columns, void* packed,
                       AcrossSums sums) {
    static constexpr auto kKernels =
        ListKernels<AcrossPanels>(std::make_integer_sequence<int, kFloatStrip>());
    Row* a = static_cast<Row*>(packed);
    PackAcross(x, m, depth, a);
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
        kKernels[rows - 1](a + i, panel, depth, count, sums.At(i, first));
      }
    }
  }

  static AcrossRoute For(const Format& b, int64_t quick_columns) {
    const auto store = HasNibbles(b) ? StoreAcross<InNibbleOrder> : StoreAcross<InOrder>;
    return {1, kDepth, sizeof(Row), quick_columns, Multiply, store};
  }
};

// The route for a few rows against FP4 or FP8 under scale bytes, which go from memory to registers
// and are used there.
template <int kBits, int kBlock>
struct AcrossDirect {
  static constexpr int kDepth = 16, kMostRows = kLanes == 16 ? 8 : 2;
  static constexpr int kStepBytes = kStep * kBits / 8, kVectors = kStep / kLanes;
  using Row = float[kDepth];

  template <int kRows>
  static void MultiplyRows(const Row* a, const Matrix b, int depth, int64_t columns,
                           AcrossSums sums) {
    const Format& format = *b.format;
    std::optional<InterleavedDecoder> bytes;
    if (kBits == 8) bytes.emplace(format);
    for (int64_t step = 0, later = 2 * kDepth, fetched = 0; step < columns / kStep; ++step) {
      const uint8_t *data = b.data + step * kStepBytes, *scales = b.scales + step * kStep / kBlock;
      // Each step fetches its share of later rows, in the order of memory.
      for (int i = 0; i < kDepth * kStepBytes; i += 64, fetched += 64) {
        if (fetched >= columns * kBits / 8) fetched = 0, ++later;
        if (fetched % (32 * kBlock * kBits / 8) == 0) {
          PrefetchFar(b.scales, later * b.scale_row_bytes + fetched * 8 / (kBits * kBlock));
        }
        PrefetchFar(b.data, later * b.row_bytes + fetched);
      }
      Floats chain[kRows][kVectors] = {};
      Bytes doubled = {};
      for (int64_t j = 0; j < depth; ++j, data += b.row_bytes, scales += b.scale_row_bytes) {
        if (kBits == 8) doubled = InterleavedDecoder::Watch(doubled, data);
        ForEachSum<2, 1>([&](int run, int) {
          const int scale = scales[run * kRun / kBlock];
          Run values = kBits == 8 ? (*bytes)(data, run) : NibbleDecoder(format, scale)(data, run);
          for (Floats& x : values.v) x *= kBits == 8 ? format.scales[scale] : 1;
          ForEachSum<kRunVectors, kRows>([&](int v, int i) {
            Floats& sum = chain[i][run * kRunVectors + v];
            sum = Fma(values.v[v], Splat<Floats>(a[i][j]), sum);
          });
        });
      }
      if (kBits == 8) {
        const float factor = bytes->SawNan(doubled) ? kNan : bytes->factor;
        ForEachSum<kRows, kVectors>([&](int i, int v) { chain[i][v] *= factor; });
      }
      AddToSums(sums.At(0, step * kStep), chain);
    }
  }

  static void Multiply(const AcrossOperands& x, int m, int depth, int64_t columns, void* packed,
                       AcrossSums sums) {
    static constexpr auto kKernels =
        ListKernels<AcrossDirect>(std::make_integer_sequence<int, kMostRows>());
    PackAcross(x, m, depth, static_cast<Row*>(packed));
    kKernels[m - 1](static_cast<Row*>(packed), x.b, depth, columns, sums);
  }

  static AcrossRoute For(int64_t quick_columns) {
    constexpr auto kOrder = kBits == 8 ? EvenThenOdd : InNibbleOrder;
    return {1, kDepth, sizeof(Row), quick_columns, Multiply, StoreAcross<kOrder>};
  }
};

AcrossRoute ChooseAcross(const Product& product) {
  const Format& b = product.b;
  if (product.m > 16) return AcrossPanels<kLongBlock, kLongBlock>::For(b, 256);
  const int64_t stream = 1024 * 8 / b.bits;
  if (product.m <= AcrossDirect<4, kStep>::kMostRows && !b.is_integer() && b.scale.bits == 8) {
    if (b.bits == 8 && b.block == kStep) return AcrossDirect<8, kStep>::For(stream);
    if (b.bits == 4 && b.block == kStep) return AcrossDirect<4, kStep>::For(stream);
    if (b.bits == 4) return AcrossDirect<4, kRun>::For(stream);
  }
  return AcrossPanels<16, 256>::For(b, stream);
}

}  // namespace
}  // namespace mxmma::cpu
