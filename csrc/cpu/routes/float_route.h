// The general route: both operands become floats, with their scales applied.
//
// Rows of `a` lie across the lanes and elements of `b` are broadcast. So the weights, usually the
// larger operand, are decoded straight into L1 and never transposed.

#pragma once

#include "cpu/routes/decode.h"

namespace mxmma::cpu {
namespace {

// Most instructions take a tile and a strip as they are, and leave a vector of sums for each row of
// `b`. Those that multiply small matrices want all three in another order, or in registers of their
// own.
struct RowOrder {
  static constexpr int kStrip = kFloatStrip;
  // An element of `a` may be the sum of several terms, each with words of its own in a tile.
  static constexpr int kTerms = 1;
  static constexpr bool kChainsChunks = false;
  static constexpr void (*kHoldRegisters)(bool) = nullptr;

  template <typename V>
  static MXMMA_INLINE void ArrangeTile(V* /*tile*/, int /*words*/) {}
  template <typename Strip>
  static MXMMA_INLINE void ArrangeStrip(Strip&, int /*words*/) {}
  template <int kTiles>
  static MXMMA_INLINE void ClearSums(Floats (&sums)[kStrip][kTiles]) {
    ForEachSum<kStrip, kTiles>([&](int n, int t) { sums[n][t] = Floats{}; });
  }
  template <typename Totals>
  static MXMMA_INLINE void ArrangeSums(Totals&) {}
};

template <Floats kMultiplyAdd(Floats, Floats, Floats)>
struct WordByWord : RowOrder {
  static constexpr int kStepWords = 1;

  // Adds the products of kStepWords words, from word `i` of each row on.
  template <typename Tile, typename Strip, int kRows, int kTiles>
  static MXMMA_INLINE void AddStep(const Tile* tiles, const Strip& strip, int64_t i,
                                   Floats (&sums)[kRows][kTiles]) {
    ForEachSum<kRows, kTiles>([&](int n, int t) {
      sums[n][t] = kMultiplyAdd(tiles[t][i], Splat<Floats>(strip[n][i]), sums[n][t]);
    });
  }
};

// Each 32-bit word holds one element.
struct Float32Arithmetic : WordByWord<Fma> {
  static constexpr int kPerWord = 1;
  static constexpr int kHeadroom = 0;
  // Gives the elements times 2^raise, which is at most the headroom, in rows `stride` words apart.
  static void Decode(const Matrix& x, int rows, int k, int /*raise*/, float* out, int stride) {
    DecodeRows(x, rows, k, out, stride);
  }
};

// An arithmetic whose elements are too short to take wide scales leaves those out. Its route
// then needs kScalesChains, which applies them to the sum of each block, and adds any rests.
template <typename Arithmetic, bool kScalesChains = false>
struct FloatRoute {
  static constexpr int kStrip = Arithmetic::kStrip, kTerms = Arithmetic::kTerms;
  // 256 products of bytes sum exactly in a float.
  static constexpr int kTileWords = 256;
  static constexpr int kChunk = kTileWords * Arithmetic::kPerWord;
  // No sum takes more terms than this before it is set aside. That keeps the worst case for
  // K = 8192 to 161 roundings, which is under 1e-5.
  static constexpr int kChainWords =
      (Arithmetic::kChainsChunks && !kScalesChains ? kChunk : kLongBlock) / Arithmetic::kPerWord;
  // A row's words are followed by the scale of each step. Then comes each step's rest in `b`, and
  // its sum in `a`.
  static constexpr int kSteps = kChunk / kStep, kStepWords = kStep / Arithmetic::kPerWord;
  static constexpr int kScalesAt = kTileWords, kRestsAt = kScalesAt + kSteps;
  static constexpr int kRowWords = kTileWords + (kScalesChains ? 2 * kSteps : 0);
  using Tile = Floats[kTerms * kRowWords];

  static bool LooksUp(const Format& b) { return Arithmetic::kPerWord == 1 && HasNibbles(b); }

  template <int kRows>
  static void Pad(int rows, int k, float (&out)[kRows][kRowWords]) {
    for (int row = rows; row < kRows; ++row) {
      std::memset(out[row], 0, k / Arithmetic::kPerWord * sizeof(float));
      std::memset(out[row] + kTileWords, 0, (kRowWords - kTileWords) * sizeof(float));
    }
  }

  static void ReadScales(const Matrix& x, int rows, int k, float (*out)[kRowWords]) {
    for (int row = 0; row < rows; ++row) {
      const Matrix own = x.At(row);
      for (int i = 0; i < k; i += kLongBlock) {
        const float scale = x.format->has_float_scales() ? own.Scale(i) : 1;
        Store(out[row] + kScalesAt + i / kStep, Splat<Vector<float, kLongBlock / kStep>>(scale));
      }
    }
  }

  static void SumSteps(const Matrix& a, int m, int k, float (*out)[kRowWords]) {
    DecodeRows(a, m, k, [=](int row, int64_t column, const Run(&runs)[2]) {
      Floats sum = {};
      ForEachSum<2, kRunVectors>([&](int run, int v) { sum += runs[run].v[v]; });
      out[row][kRestsAt + column / kStep] = SumLanes(sum);
    });
  }

  // The elements less their points are exact.
  template <typename Decoder>
  static void DecodeCentred(const Decoder decode, const Matrix& b, int n, int k,
                            float (*out)[kRowWords]) {
    const BlockReader reader(b, n * b.scale_row_bytes);
    Affines<kSteps> affines[kStrip];
    for (int row = 0; row < n; ++row) {
      affines[row].template Read<Decoder::kHasZero>(reader, b.scales + row * b.scale_row_bytes, k);
      for (int i = 0; i < k / kStep; i += kLanes) {
        Store(out[row] + kScalesAt + i, Load<Floats>(affines[row].scale + i));
        if (reader.has_offsets())
          Store(out[row] + kRestsAt + i, Load<Floats>(affines[row].rest + i));
      }
    }
    for (int row = 0; row < n; ++row) {
      const uint8_t* data = b.data + row * b.row_bytes;
      for (int i = 0; i < k * Decoder::kBits / 8; i += 64) Prefetch(data, n * b.row_bytes + i);
      for (int64_t step = 0; step < k / kStep; ++step, data += kStep * Decoder::kBits / 8) {
        const auto centring = affines[row].template At<Decoder::kCentring>(step);
        float* to = out[row] + step * kStepWords;
        if constexpr (Decoder::kBits == 4) {
          Arithmetic::StoreNibbles(decode.format, centring, data, to);
        } else {
          Arithmetic::StoreExact({decode(data, 0, centring), decode(data, 1, centring)}, to);
        }
      }
    }
  }

  static void Pack(const Product& product, const Matrix& a, int m, int k, void* memory) {
    for (int term = 0; term < kTerms; ++term) {
      Floats* tile = static_cast<Floats*>(memory) + term * kRowWords;
      alignas(64) float rows[kLanes][kRowWords];
      if constexpr (kTerms > 1) {
        Arithmetic::DecodeTerm(term, a, m, k, rows[0], kRowWords);
      } else {
        Arithmetic::Decode(a, m, k, Arithmetic::kHeadroom, rows[0], kRowWords);
      }
      for (int row = 0; row < m && LooksUp(product.b); ++row) OrderAsNibbles(rows[row], k);
      if constexpr (kScalesChains) {
        ReadScales(a, m, k, rows);
        if (product.b.zero == Zero::kOffset) SumSteps(a, m, k, rows);
      }
      Pad(m, k, rows);
      auto transpose = [&](int i) { Transpose(&rows[0][i], kRowWords, tile + i); };
      for (int i = 0; i < k / Arithmetic::kPerWord; i += kLanes) transpose(i);
      for (int i = kTileWords; i < kRowWords; i += kLanes) transpose(i);
      Arithmetic::ArrangeTile(tile, k / Arithmetic::kPerWord);
    }
  }

  using Strip = float[kStrip][kRowWords];

  template <int kTiles>
  static MXMMA_INLINE void SumChain(const Tile* tiles, const Strip& strip, int64_t i, int64_t end,
                                    Floats (&chain)[kStrip][kTiles]) {
    Arithmetic::ClearSums(chain);
    do {
      Arithmetic::AddStep(tiles, strip, i, chain);
    } while ((i += Arithmetic::kStepWords) < end);
    Arithmetic::ArrangeSums(chain);
  }

  template <int kTiles>
  static void MultiplyTiles(const Product& product, const Tile* tiles, const Strip& strip,
                            int words, Sums sums) {
    PrefetchSums<kStrip, kTiles>(sums);
    // Terms that are centred may be twice the size of their values, so their chains are shorter.
    const bool has_rests = product.b.zero == Zero::kOffset;
    const int longest = has_rests ? kLongBlock / 2 : kLongBlock;
    const int chain_words = kScalesChains && product.b.is_affine()
                                ? Min(product.b.block, longest) / Arithmetic::kPerWord
                                : kChainWords;
    Floats total[kStrip][kTiles], chain[kStrip][kTiles];
    for (int64_t start = 0;; start += chain_words) {
      const int64_t end = Min<int64_t>(start + chain_words, words);
      SumChain(tiles, strip, start, end, chain);
      if constexpr (kScalesChains) {
        // The product of the two scales alone could underflow. With the headroom, this one cannot.
        const int64_t scale = kScalesAt + start / kStepWords;
        if (product.a.has_float_scales()) {
          ForEachSum<kStrip, kTiles>([&](int n, int t) {
            chain[n][t] =
                Fma(chain[n][t] * strip[n][scale], tiles[t][scale], start ? total[n][t] : Floats{});
          });
        } else {
          ForEachSum<kStrip, kTiles>([&](int n, int t) {
            chain[n][t] =
                Fma(chain[n][t], Splat<Floats>(strip[n][scale]), start ? total[n][t] : Floats{});
          });
        }
      } else if (start) {
        ForEachSum<kStrip, kTiles>([&](int n, int t) { chain[n][t] += total[n][t]; });
      }
      if (end == words) break;
      ForEachSum<kStrip, kTiles>([&](int n, int t) { total[n][t] = chain[n][t]; });
      // The chains need every register, so the totals must stay in memory.
      asm("" : "+m"(total));
    }
    ForEachSum<kStrip, kTiles>(
        [&](int n, int t) { chain[n][t] /= uint64_t{1} << Arithmetic::kHeadroom; });
    if constexpr (kScalesChains) {
      for (int64_t i = kRestsAt; has_rests && i < kRestsAt + words / kStepWords; ++i)
        WordByWord<Fma>::AddStep(tiles, strip, i, chain);
    }
    AddToSums(sums, chain, product.out.is_integer());
  }

  static void DecodeStrip(const Matrix& b, int n, int k, Strip& strip) {
    if constexpr (kScalesChains) {
      if (b.format->is_affine()) {
        return WithAffineDecoder(*b.format,
                                 [&](auto decode) { DecodeCentred(decode, b, n, k, strip); });
      }
      ReadScales(b, n, k, strip);
    }
    if (LooksUp(*b.format)) {
      DecodeNibbles(b, n, k, strip[0], kRowWords);
    } else {
      Arithmetic::Decode(b, n, k, 0, strip[0], kRowWords);
    }
  }

  static void Multiply(const Product& product, const void* panel, int m, const Matrix& b, int n,
                       int k, Sums sums) {
    alignas(64) Strip strip;
    DecodeStrip(b, n, k, strip);
    Pad(n, k, strip);
    Arithmetic::ArrangeStrip(strip, k / Arithmetic::kPerWord);
    for (int i = 0; i < m; i += 2 * kLanes) {
      (m - i > kLanes ? MultiplyTiles<2>
                      : MultiplyTiles<1>)(product, static_cast<const Tile*>(panel) + i / kLanes,
                                          strip, k / Arithmetic::kPerWord,
                                          {sums.At(i, 0), sums.stride});
    }
  }

  static constexpr Route kRoute = {kLanes,       kStrip, kChunk,
                                   sizeof(Tile), false,  Pack,
                                   Multiply,     false,  Arithmetic::kHoldRegisters};
};

}  // namespace
}  // namespace mxmma::cpu
