#include "cpu/exact.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace mxmma::cpu {
namespace {

constexpr int kRows = 16;
constexpr int kChunk = 128;

double HalfValue(uint16_t bits) {
  int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  double magnitude = exponent == 31  ? (mantissa ? NAN : INFINITY)
                     : exponent == 0 ? mantissa * 0x1p-24
                                     : (1024 + mantissa) * 0x1p-25 * (1 << exponent);
  return bits >> 15 ? -magnitude : magnitude;
}

double Value(const Format& format, const uint8_t* data, int i) {
  if (format.bits == 32) return Load<float>(data + 4 * i);
  if (format.bits == 16) {
    uint16_t bits = Load<uint16_t>(data + 2 * i);
    uint32_t widened = uint32_t{bits} << 16;
    return format.exponent_bits == 8 ? Load<float>(&widened) : HalfValue(bits);
  }
  int first = i * format.bits, last = first + format.bits - 1;
  int window = data[first / 8] | data[last / 8] << 8;
  return format.values[window >> first % 8 & ((1 << format.bits) - 1)];
}

void DecodeRow(Matrix row, int k, double* values) {
  if (!row.is_sparse()) {
    for (int i = 0; i < k; ++i) values[i] = Value(*row.format, row.data, i) * row.Scale(i);
    return;
  }
  std::fill_n(values, k, 0.0);
  for (int i = 0; i < k / 2; ++i) {
    int position = row.index[i / 4] >> i % 4 * 2 & 3;
    values[i / 2 * 4 + position] += Value(*row.format, row.data, i);
  }
}

double Dot(const double* a, const double* b, int k) {
  constexpr int kChains = 8;
  double chains[kChains] = {};
  for (int i = 0; i < k; i += kChains) {
    for (int c = 0; c < kChains; ++c) chains[c] += a[i + c] * b[i + c];
  }
  return std::accumulate(chains, chains + kChains, 0.0);
}

void RepairTile(Matrix a, int m, Matrix b, int n, int64_t k, Sums sums) {
  auto is_suspect = [&](int i, int j) { return IsSuspect(Load<int32_t>(sums.At(i, j))); };
  double exact[kRows][kRows] = {}, a_values[kRows][kChunk], b_values[kChunk];
  bool unfinished = true;
  for (int64_t k0 = 0; k0 < k && std::exchange(unfinished, false); k0 += kChunk) {
    const int count = Min<int64_t>(kChunk, k - k0);
    bool has_a[kRows] = {};
    for (int j = 0; j < n; ++j) {
      bool has_b = false;
      for (int i = 0; i < m; ++i) {
        // A sum that is NaN stays so.
        if (!is_suspect(i, j) || std::isnan(exact[j][i])) continue;
        if (!std::exchange(has_a[i], true)) DecodeRow(a.At(i, k0), count, a_values[i]);
        if (!std::exchange(has_b, true)) DecodeRow(b.At(j, k0), count, b_values);
        exact[j][i] += Dot(a_values[i], b_values, count);
        unfinished = true;
      }
    }
  }
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) {
      if (is_suspect(i, j)) *sums.At(i, j) = static_cast<float>(exact[j][i]);
    }
  }
}

}  // namespace

void RepairSums(Matrix a, int m, Matrix b, int n, int64_t k, Sums sums) {
  for (int j = 0; j < n; j += kRows) {
    for (int i = 0; i < m; i += kRows) {
      RepairTile(a.At(i), Min(kRows, m - i), b.At(j), Min(kRows, n - j), k,
                 {sums.At(i, j), sums.stride});
    }
  }
}

}  // namespace mxmma::cpu
