// Lets avx512.cc run on a processor with AVX2 alone. Each 512-bit instruction that it uses is
// written out lane by lane, from its definition in Intel's manual.

#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

namespace software {

template <typename T, int kBytes = 64>
struct Lanes {
  typedef T Type __attribute__((vector_size(kBytes)));
};

// Builds a vector of type Result whose lane i, of type T, is lane(i).
template <typename Result, typename T, typename Lane>
Result Each(Lane lane) {
  typename Lanes<T, sizeof(Result)>::Type result;
  for (unsigned i = 0; i < sizeof(Result) / sizeof(T); ++i) result[i] = lane(i);
  return (Result)result;
}

template <typename T, typename V>
T At(const V& x, int i) {
  T lane;
  __builtin_memcpy(&lane, reinterpret_cast<const char*>(&x) + i * sizeof(T), sizeof(T));
  return lane;
}

template <typename From, typename To = int32_t, typename V>
__m512i Extend(V x) {
  return Each<__m512i, To>([&](int i) { return At<From>(x, i); });
}

// A mask whose bit i is test(i).
template <typename Test>
__mmask16 Where(Test test) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= bool(test(i)) << i;
  return mask;
}

template <typename V>
V LoadBytes(V others, uint64_t mask, const uint8_t* from) {
  return Each<V, uint8_t>([&](int i) { return mask >> i & 1 ? from[i] : At<uint8_t>(others, i); });
}

inline __m512i Join(__m256i low, __m256i high) {
  return Each<__m512i, int64_t>([&](int i) { return i < 4 ? low[i] : high[i - 4]; });
}

template <typename T, int kHalf>
__m512i Unpack(__m512i a, __m512i b) {
  constexpr int kCount = 16 / sizeof(T);
  return Each<__m512i, T>([&](int i) {
    return At<T>(i % 2 ? b : a, i / kCount * kCount + (kHalf * kCount + i % kCount) / 2);
  });
}

template <typename V>
__m512i Broadcast(V x) {
  return Each<__m512i, int64_t>([&](int i) { return x[i % (sizeof x / 8)]; });
}

// Each quarter of the result is that of `a` and then that of `b`, narrowed with saturation.
template <typename From, typename To>
__m512i Pack(__m512i a, __m512i b) {
  constexpr int kCount = 16 / sizeof(From), kLimit = 1 << (8 * sizeof(To) - 1);
  return Each<__m512i, To>([&](int i) {
    const From x = At<From>(i / kCount % 2 ? b : a, i / (2 * kCount) * kCount + i % kCount);
    return std::clamp<From>(x, -kLimit, kLimit - 1);
  });
}

inline __m512 FromHalves(__m256i x) {
  return Each<__m512, float>([&](int i) { return _cvtsh_ss(At<uint16_t>(x, i)); });
}

inline __m256i ToHalves(__m512 x) {
  return Each<__m256i, uint16_t>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}

inline __m512 Fma(__m512 a, __m512 b, __m512 c) {
  return Each<__m512, float>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

template <typename T, typename V>
V PermuteTwo(V low, __m512i from, V high) {
  constexpr int kCount = 64 / sizeof(T);
  return Each<V, T>([&](int i) {
    const T index = At<T>(from, i);
    return At<T>(index & kCount ? high : low, index % kCount);
  });
}

inline __m512 Blend(__mmask16 mask, __m512 no, __m512 yes) {
  return Each<__m512, float>([&](int i) { return mask >> i & 1 ? yes[i] : no[i]; });
}

inline __mmask16 Greater(__m512i a, __m512i b) {
  return Where([&](int i) { return At<int32_t>(a, i) > At<int32_t>(b, i); });
}

inline __mmask16 ShareBits(__m512i a, __m512i b) {
  return Where([&](int i) { return At<int32_t>(a, i) & At<int32_t>(b, i); });
}

// Of the classes, only the denormals, 0x20, are asked for.
inline __mmask16 InClass(__m512 x, int classes) {
  return Where([&](int i) { return classes == 0x20 && std::fpclassify(x[i]) == FP_SUBNORMAL; });
}

inline __m512 Exponents(__m512 x) {
  return Each<__m512, float>([&](int i) { return std::logb(x[i]); });
}

inline __m512 Scale(__m512 x, __m512 exponents) {
  return Each<__m512, float>(
      [&](int i) { return x[i] * std::exp2(double{std::floor(exponents[i])}); });
}

// Rounds to nearest even. Denormals become zero, and NaN is made quiet.
inline __m512i ToBfloats(__m512 high, __m512 low) {
  return Each<__m512i, uint16_t>([&](int i) {
    const float x = i < 16 ? low[i] : high[i - 16];
    const uint32_t bits = At<uint32_t>(x, 0);
    if (std::isnan(x)) return bits >> 16 | 0x40;
    return std::fabs(x) < 0x1p-126f ? bits >> 16 & 0x8000
                                    : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

inline __m512i Shuffle(__m512i table, __m512i from) {
  return Each<__m512i, int8_t>([&](int i) {
    const int8_t index = At<int8_t>(from, i);
    return index < 0 ? 0 : At<int8_t>(table, (i & 48) | (index & 15));
  });
}

inline __m512i DotBytes(__m512i sums, __m512i a, __m512i b) {
  return Each<__m512i, uint32_t>([&](int i) {
    uint32_t sum = At<uint32_t>(sums, i);
    for (int j = 4 * i; j < 4 * i + 4; ++j) sum += At<uint8_t>(a, j) * At<int8_t>(b, j);
    return sum;
  });
}

// The odd element is added first. Denormal inputs and results count as zero.
inline __m512 DotBfloats(__m512 sums, __m512bh a, __m512bh b) {
  auto flush = [](float x) { return std::fabs(x) < 0x1p-126f ? 0 : x; };
  auto widen = [&](__m512bh x, int j) { return flush(At<float>(At<uint16_t>(x, j) * 65536u, 0)); };
  return Each<__m512, float>([&](int i) {
    float sum = flush(sums[i]);
    for (int j : {2 * i + 1, 2 * i}) sum = flush(std::fma(widen(a, j), widen(b, j), sum));
    return sum;
  });
}

}  // namespace software

// Compilers define some of these as macros.
#undef _mm512_cmpgt_epi32_mask
#undef _mm512_cvtps_ph
#undef _mm512_fpclass_ps_mask
#undef _mm512_getexp_ps
#undef _mm512_inserti64x4
#undef _mm512_kor
#undef _mm512_mask_blend_ps
#undef _mm512_scalef_ps
#define _mm512_broadcast_i32x4 software::Broadcast
#define _mm512_broadcast_i64x4 software::Broadcast
#define _mm512_castsi512_si256(x) software::At<__m256i>(x, 0)
#define _mm512_cmpgt_epi32_mask software::Greater
#define _mm512_cvtepi16_epi32 software::Extend<int16_t>
#define _mm512_cvtepi8_epi32 software::Extend<int8_t>
#define _mm512_cvtepu16_epi32 software::Extend<uint16_t>
#define _mm512_cvtepu8_epi16 software::Extend<uint8_t, int16_t>
#define _mm512_cvtepu8_epi32 software::Extend<uint8_t>
#define _mm512_cvtne2ps_pbh software::ToBfloats
#define _mm512_cvtph_ps software::FromHalves
#define _mm512_cvtps_ph(x, nearest) software::ToHalves(x)
#define _mm512_dpbf16_ps software::DotBfloats
#define _mm512_dpbusd_epi32 software::DotBytes
#define _mm512_fmadd_ps software::Fma
#define _mm512_fpclass_ps_mask software::InClass
#define _mm512_getexp_ps software::Exponents
#define _mm512_inserti64x4(x, high, one) software::Join(_mm512_castsi512_si256(x), high)
#define _mm512_kor(a, b) ((a) | (b))
#define _mm512_mask_blend_ps software::Blend
#define _mm512_maskz_loadu_epi8(mask, from) software::LoadBytes(__m512i{}, mask, from)
#define _mm512_packs_epi16 software::Pack<int16_t, int8_t>
#define _mm512_packs_epi32 software::Pack<int32_t, int16_t>
#define _mm512_permutex2var_epi16 software::PermuteTwo<uint16_t>
#define _mm512_permutex2var_ps software::PermuteTwo<uint32_t>
#define _mm512_permutexvar_epi16(from, x) software::PermuteTwo<uint16_t>(x, from, x)
#define _mm512_permutexvar_ps(from, x) software::PermuteTwo<uint32_t>(x, from, x)
#define _mm512_scalef_ps software::Scale
#define _mm512_shuffle_epi8 software::Shuffle
#define _mm512_test_epi32_mask software::ShareBits
#define _mm512_unpackhi_epi32 software::Unpack<int32_t, 1>
#define _mm512_unpackhi_epi64 software::Unpack<int64_t, 1>
#define _mm512_unpacklo_epi32 software::Unpack<int32_t, 0>
#define _mm512_unpacklo_epi64 software::Unpack<int64_t, 0>
#define _mm512_zextsi256_si512(x) software::Join(x, __m256i{})
#define _mm_mask_loadu_epi8 software::LoadBytes
