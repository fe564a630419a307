#include "cpu/exact.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

namespace mxmma::cpu {
namespace {

constexpr int kRows = 16;
constexpr int kChunk = kLongBlock;

double Value(const Format& format, const uint8_t* data, int i) {
  if (format.bits > 8) return WideValue(format, data + i * format.bits / 8);
  int first = i * format.bits, last = first + format.bits - 1;
  int window = data[first / 8] | data[last / 8] << 8;
  return format.values[window >> first % 8 & ((1 << format.bits) - 1)];
}

// Elements of a dense row, all of which lie in one block.
void ScaledValues(const Matrix& row, int first, int count, double* values) {
  const double scale = row.Scale(first), zero = row.ZeroOf(first);
  const bool has_offset = row.format->zero == Zero::kOffset;
  for (int i = 0; i < count; ++i) {
    const double element = Value(*row.format, row.data, first + i);
    values[i] = has_offset ? element * scale + zero : (element - zero) * scale;
  }
}

int KeptColumn(const Matrix& row, int i) { return i / 2 * 4 + (row.index[i / 4] >> i % 4 * 2 & 3); }

void DecodeRow(Matrix row, int k, double* values) {
  if (!row.is_sparse()) {
    for (int i = 0; i < k; i += kStep / 2) ScaledValues(row, i, kStep / 2, values + i);
    return;
  }
  std::fill_n(values, k, 0.0);
  for (int i = 0; i < k / 2; ++i) values[KeptColumn(row, i)] += Value(*row.format, row.data, i);
}

double Dot(const double* a, const double* b, int k) {
  constexpr int kChains = 8;
  double chains[kChains] = {};
  for (int i = 0; i < k; i += kChains) {
    for (int c = 0; c < kChains; ++c) chains[c] += a[i + c] * b[i + c];
  }
  return std::accumulate(chains, chains + kChains, 0.0);
}

double ValueAt(const Matrix& row, int64_t column) {
  const Matrix step = row.At(0, column & -kStep);
  const int i = column & (kStep - 1);
  double value = 0;
  if (!row.is_sparse()) return ScaledValues(step, i, 1, &value), value;
  for (int kept = i / 4 * 2; kept < i / 4 * 2 + 2; ++kept) {
    if (KeptColumn(step, kept) == i) value += Value(*row.format, step.data, kept);
  }
  return value;
}

// Infinity and NaN have the codes of greatest magnitude.
template <typename Code>
bool HasCodeFrom(const uint8_t* data, int64_t bytes, Code first) {
  constexpr Code kMagnitude = static_cast<Code>(-1) >> 1;
  Code carries = 0;
  for (int64_t i = 0; i < bytes; i += sizeof(Code)) {
    carries |= (Load<Code>(data + i) & kMagnitude) + (kMagnitude + 1 - first);
  }
  return carries > kMagnitude;
}

bool HasNonFiniteElement(const Matrix& row, int64_t k) {
  const Format& format = *row.format;
  const int64_t bytes = row.DataBytes(k);
  if (format.bits == 32) return HasCodeFrom<uint32_t>(row.data, bytes, 0x7f800000);
  if (format.bits == 16) {
    return HasCodeFrom<uint16_t>(row.data, bytes, format.exponent_bits == 8 ? 0x7f80 : 0x7c00);
  }
  uint8_t first = 0x80;
  while (format.bits == 8 && first > 1 && !std::isfinite(format.values[first - 1])) --first;
  return first < 0x80 && HasCodeFrom(row.data, bytes, first);
}

// Whether a row holds NaN, and where its first infinities are.
struct Infinities {
  static constexpr int kListed = 16;

  Infinities(const Matrix& row, int64_t k) {
    for (int64_t i = 0; row.format->block && i < k; i += row.format->block) {
      for (const float x : {row.Scale(i), row.ZeroOf(i)}) {
        has_nan |= std::isnan(x);
        has_infinite_scale |= std::isinf(x);
      }
    }
    if (has_nan || !HasNonFiniteElement(row, k)) return;
    for (int64_t k0 = 0; k0 < k && !has_nan && count < kListed; k0 += kStep) {
      if (!HasNonFiniteElement(row.At(0, k0), kStep)) continue;
      for (int64_t column = k0; column < k0 + kStep && count < kListed; ++column) {
        const double value = ValueAt(row, column);
        has_nan |= std::isnan(value);
        if (std::isinf(value)) listed[count++] = {column, value};
      }
    }
  }

  // Adds their products with another row, until the sum is NaN.
  double AddTerms(double sum, const Matrix& other) const {
    for (int i = 0; i < count && !std::isnan(sum); ++i) {
      sum += listed[i].value * ValueAt(other, listed[i].column);
    }
    return sum;
  }

  struct {
    int64_t column;
    double value;
  } listed[kListed];
  int count = 0;
  bool has_nan = false;
  bool has_infinite_scale = false;
};

// The rows of an operand, each searched once, when it is first needed.
class Rows {
 public:
  Rows(Matrix matrix, int rows, int64_t k) : matrix_(matrix), k_(k), found_(rows) {}

  Matrix At(int row, int64_t k = 0) const { return matrix_.At(row, k); }
  const Infinities& InfinitiesOf(int row) {
    return found_[row] ? *found_[row] : found_[row].emplace(At(row), k_);
  }

 private:
  Matrix matrix_;
  int64_t k_;
  std::vector<std::optional<Infinities>> found_;
};

// Corrects a sum that has a term which is not finite, and so needs no other. False if it cannot.
bool Settle(Rows& a, int i, Rows& b, int j, float& sum) {
  if (std::isfinite(sum)) return false;
  if (a.InfinitiesOf(i).has_nan || b.InfinitiesOf(j).has_nan) {
    sum = NAN;
    return true;
  }
  const Infinities &left = a.InfinitiesOf(i), &right = b.InfinitiesOf(j);
  // A route may apply a scale to the sum of a block, where the signs of its terms are lost.
  if (left.has_infinite_scale || right.has_infinite_scale) return false;
  if (left.count + right.count == 0) return false;
  // A route keeps the sign of each infinite term, or else makes it NaN.
  if (std::isinf(sum)) return true;
  const double terms = right.AddTerms(left.AddTerms(0, b.At(j)), a.At(i));
  const bool has_all = std::max(left.count, right.count) < Infinities::kListed;
  sum = terms;
  return has_all || std::isnan(terms);
}

void RepairTile(Rows& a, int i0, int m, Rows& b, int j0, int n, int64_t k, Sums sums,
                const WriteSum& write) {
  bool is_open[kRows][kRows], unfinished = false;
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) {
      const float found = *sums.At(i0 + i, j0 + j);
      float sum = found;
      is_open[j][i] = IsSuspect(Load<int32_t>(&sum)) && !Settle(a, i0 + i, b, j0 + j, sum);
      if (!is_open[j][i] && std::isnan(sum) != std::isnan(found)) write(i0 + i, j0 + j, sum);
      unfinished |= is_open[j][i];
    }
  }
  if (!unfinished) return;

  double exact[kRows][kRows] = {}, a_values[kRows][kChunk], b_values[kChunk];
  for (int64_t k0 = 0; k0 < k && std::exchange(unfinished, false); k0 += kChunk) {
    const int count = Min<int64_t>(kChunk, k - k0);
    bool has_a[kRows] = {};
    for (int j = 0; j < n; ++j) {
      bool has_b = false;
      for (int i = 0; i < m; ++i) {
        // A sum that is NaN stays so.
        if (!is_open[j][i] || std::isnan(exact[j][i])) continue;
        if (!std::exchange(has_a[i], true)) DecodeRow(a.At(i0 + i, k0), count, a_values[i]);
        if (!std::exchange(has_b, true)) DecodeRow(b.At(j0 + j, k0), count, b_values);
        exact[j][i] += Dot(a_values[i], b_values, count);
        unfinished = true;
      }
    }
  }
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) {
      if (is_open[j][i]) write(i0 + i, j0 + j, exact[j][i]);
    }
  }
}

// A row of `a` that has suspect sums among kStep columns, and those sums again.
struct OpenRow {
  int row;
  bool has_infinity;
  double exact[kStep];
};

void SumAcross(const AcrossOperands& x, int64_t n, int64_t column, std::vector<OpenRow>& rows) {
  for (int64_t j = 0; j < n && !rows.empty(); ++j) {
    double values[kStep];
    DecodeRow(x.b.At(j, column), kStep, values);
    for (int c = 0; x.scales && c < kStep; ++c) values[c] *= x.scales[j * x.scale_stride];
    const bool is_finite = std::isfinite(std::accumulate(values, values + kStep, 0.0));
    for (OpenRow& open : rows) {
      const double factor = WideValue(*x.a.format, x.a.At(open.row, j).data);
      // Beside an infinite term, the finite ones change nothing.
      if (open.has_infinity && is_finite && std::isfinite(factor)) continue;
      for (int c = 0; c < kStep; ++c) open.exact[c] += factor * values[c];
    }
  }
}

}  // namespace

void Widen(Element type, const uint8_t* data, int count, float* out) {
  if (type.bits == 32) return static_cast<void>(std::memcpy(out, data, count * sizeof(float)));
  for (int i = 0; i < count; ++i) out[i] = WideValue(type, data + 2 * i);
}

void RepairSums(Matrix a, int m, Matrix b, int n, int64_t k, Sums sums, const WriteSum& write) {
  Rows a_rows(a, m, k), b_rows(b, n, k);
  for (int j = 0; j < n; j += kRows) {
    for (int i = 0; i < m; i += kRows) {
      RepairTile(a_rows, i, Min(kRows, m - i), b_rows, j, Min(kRows, n - j), k, sums, write);
    }
  }
}

void RepairAcross(const AcrossOperands& x, int m, int64_t n, int64_t columns, AcrossSums sums,
                  const WriteSum& write) {
  std::vector<bool> has_nan(m), has_infinity(m);
  for (int i = 0; i < m; ++i) {
    if (!HasNonFiniteElement(x.a.At(i), n)) continue;
    for (int64_t j = 0; j < n && !has_nan[i]; ++j) {
      has_nan[i] = std::isnan(WideValue(*x.a.format, x.a.At(i, j).data));
    }
    has_infinity[i] = !has_nan[i];
  }
  std::vector<OpenRow> rows;
  for (int64_t column = 0; column < columns; column += kStep, rows.clear()) {
    auto is_suspect = [&](int i, int c) {
      return IsSuspect(Load<int32_t>(sums.At(i, column + c).data));
    };
    for (int i = 0; i < m; ++i) {
      bool is_open = false;
      for (int c = 0; c < kStep; ++c) is_open |= is_suspect(i, c);
      if (is_open && !has_nan[i]) rows.push_back({i, has_infinity[i]});
    }
    SumAcross(x, n, column, rows);
    for (const OpenRow& open : rows) {
      for (int c = 0; c < kStep; ++c) {
        if (is_suspect(open.row, c)) write(open.row, column + c, open.exact[c]);
      }
    }
  }
}

}  // namespace mxmma::cpu
