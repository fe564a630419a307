// The primitives that AVX2 and AVX-512 share.

#pragma once

#include <immintrin.h>

#include "cpu/isa/vector.h"

namespace mxmma::cpu {
namespace {

MXMMA_INLINE __m256i Repeat16(const void* bytes) {
  return _mm256_broadcastsi128_si256(Load<__m128i>(bytes));
}

// Byte dot products take one side unsigned.
constexpr bool kDotsAreSigned = false;

MXMMA_INLINE Ints LookUp(Ints table, Ints codes);

// A look-up of each byte in four tables of 16.
MXMMA_INLINE Ints LookUp(const Ints (&tables)[4], Ints codes) {
  auto has_bit = [codes](int bit) {
    return (Vector<int8_t, sizeof codes>)((Words)codes << (7 - bit)) < 0;
  };
  auto part = [&](int i) { return (Vector<uint8_t, sizeof codes>)LookUp(tables[i], codes); };
  return (Ints)(has_bit(5) ? (has_bit(4) ? part(3) : part(2)) : (has_bit(4) ? part(1) : part(0)));
}

// Interleaves the first or the second halves of each 128 bits.
MXMMA_INLINE Floats ZipQuads(int half, Floats a, Floats b);

// The same for pairs of lanes.
MXMMA_INLINE Ints ZipPairs(int half, Ints a, Ints b);

MXMMA_INLINE Ints SumPairs(Ints a, Ints b) {
  return (Ints)((Words)ZipPairs(0, a, b) + (Words)ZipPairs(1, a, b));
}

// Within each 128 bits, lane i is the sum of the four lanes of x[i]. It wraps.
MXMMA_INLINE Ints SumQuads(const Ints (&x)[4]) {
  auto fold = [](Ints a, Ints b) {
    return (Ints)((Words)ZipQuads(0, (Floats)a, (Floats)b) +
                  (Words)ZipQuads(1, (Floats)a, (Floats)b));
  };
  return SumPairs(fold(x[0], x[1]), fold(x[2], x[3]));
}

// Transposes a square of four in each 128 bits.
MXMMA_INLINE void TransposeQuads(Floats (&x)[4]) {
  const Floats pairs[2][2] = {{ZipQuads(0, x[0], x[2]), ZipQuads(0, x[1], x[3])},
                              {ZipQuads(1, x[0], x[2]), ZipQuads(1, x[1], x[3])}};
  MXMMA_UNROLL
  for (int i = 0; i < 4; ++i) x[i] = ZipQuads(i % 2, pairs[i / 2][0], pairs[i / 2][1]);
}

// Which two bytes hold each code of a run, and the factor that moves it to the top of them.
struct SpreadPattern {
  constexpr SpreadPattern(int bits, int first_byte) {
    for (int i = 0; i < kRun; ++i) {
      const int first = i * bits, last = first + bits - 1;
      bytes[2 * i] = first / 8 == last / 8 ? -1 : first_byte + first / 8;
      bytes[2 * i + 1] = first_byte + last / 8;
      factors[i] = 1 << (7 - last % 8);
    }
  }

  int8_t bytes[2 * kRun] = {};
  uint16_t factors[kRun] = {};
};

template <int kBits>
MXMMA_INLINE Codes Spread(const uint8_t* data, int run) {
  // The second run of 6-bit codes is loaded early, so as to end where the block does.
  constexpr int kEarly = kBits == 6 ? 4 : 0;
  static constexpr SpreadPattern kPatterns[] = {{kBits, 0}, {kBits, kEarly}};
  data += run * (kRun * kBits / 8 - kEarly);
  const __m256i bytes = kBits == 4 ? _mm256_set1_epi64x(Load<int64_t>(data)) : Repeat16(data);
  const Codes codes = (Codes)_mm256_shuffle_epi8(bytes, Load<__m256i>(kPatterns[run].bytes));
  if (kBits == 8) return codes;
  return (Codes)_mm256_mullo_epi16((__m256i)codes, Load<__m256i>(kPatterns[run].factors));
}

template <int kBits>
MXMMA_INLINE void PackBytes(Bytes codes, uint8_t* out) {
  if (kBits == 8) return Store(out, codes);
  const __m256i pairs =
      _mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi16(kBits == 4 ? 0x1001 : 0x4001));
  if (kBits == 4) {
    return Store(
        out, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
  }
  static constexpr int8_t kLowThreeBytes[16] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
  const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(0x10000001));
  const __m256i packed =
      _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(fours, Repeat16(kLowThreeBytes)),
                                  _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
  Store(out, _mm256_castsi256_si128(packed));
  Store(out + 16, _mm256_extract_epi64(packed, 2));
}

}  // namespace
}  // namespace mxmma::cpu
