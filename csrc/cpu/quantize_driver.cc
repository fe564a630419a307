#include "cpu/quantize_driver.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace mxmma::cpu {
namespace {

// A tile and the next one fit in half of a small L2 cache.
constexpr int64_t kTileElements = 1 << 15;
// So many 4-bit elements fill a cache line of a transposed result.
constexpr int64_t kColumnLength = kPatchElements / kPatchColumns;
static_assert(kColumnLength == kLongBlock, "no tile or patch may cut a block");
// A smaller share does not repay waking a thread.
constexpr int64_t kElementsPerThread = 1 << 16;
// A smaller matrix does not repay placing `Fences`.
constexpr int64_t kElementsForFences = 1 << 14;
// Under this, every value counts towards a peak as it is.
constexpr Rounding kUnblocked = {{kWhole, kWhole, 0, 0, false, 0, kNoStream, kNoStream}};

uint32_t Word(const uint8_t* words, int64_t i) { return Load<uint32_t>(words + 4 * i); }

uint32_t StreamState(const uint8_t* keys, int64_t matrix, uint32_t stream) {
  return Hash(Hash(Word(keys, 2 * matrix) + (stream + 1) * kGolden) ^ Word(keys, 2 * matrix + 1));
}

float Largest(const uint8_t* peaks, int64_t count) {
  float peak = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, Load<float>(peaks + 4 * i));
  return peak;
}

// With it, a matrix's largest value takes the largest block scale.
float GlobalScale(const Rounding& rounding, float peak) {
  const float ratio = peak * (1 / (rounding.element.largest * rounding.scale.largest));
  return peak > 0 ? std::max(ratio, 0x1p-126f) : 1;
}

// The values of the first codes.
template <int kCount>
std::array<float, kCount> ValuesOf(const Grid& grid) {
  std::array<float, kCount> values = {};
  float step = std::ldexp(1.0f, grid.min_exponent - grid.mantissa_bits);
  for (int code = 1, binade = 1 << grid.mantissa_bits; code < kCount; ++code) {
    values[code] = values[code - 1] + step;
    if (code > binade && (code & (binade - 1)) == 0) step *= 2;
  }
  return values;
}

// A code is the one nearest to `x / global_scale / scale`, where each quotient is a float32. The
// second one is a tie only if the first is exactly `tie * scale`, a number of few bits. So a code
// changes where the first starts or stops rounding to that, which a double holds exactly.
void PlaceFences(const Rounding& rounding, double global_scale, Fences& fences) {
  const auto elements = ValuesOf<Fences::kCount + 1>(rounding.element);
  const auto scales = ValuesOf<128>(rounding.scale);
  constexpr int kExtraBits = 52 - kMantissaBits;
  fences = {};
  for (int byte = 0; byte < 128; ++byte) {
    for (int code = 0; code < Fences::kCount; ++code) {
      double fence = double{elements[code] + elements[code + 1]} / 2 * scales[byte];
      // Half a float32's step moves it to the side that leaves the tie to the even code.
      Store(&fence, Load<uint64_t>(&fence) + (code % 2 ? -1 : 1) * (1 << (kExtraBits - 1)));
      fence *= global_scale;
      const int64_t bits =
          (Load<int64_t>(&fence) >> kExtraBits) - int64_t{1023 - 127} * kNormalBits;
      fences.of_scale[byte][code] = std::clamp<int64_t>(bits, kNormalBits - 1, INT32_MAX);
    }
  }
}

}  // namespace

TiledJob::TiledJob(const InstructionSet& set, Sweep sweep, int64_t max_threads)
    : set_(set), sweep_(std::move(sweep)) {
  const int64_t m = sweep_.Places(), k = sweep_.k;
  // Rows alone are read in the order in which they lie.
  const Direction& last = sweep_.directions.back();
  const int64_t least_height = last.is_columns || last.rounding.has_squares() ? kColumnLength : 1;
  const int64_t widest = kTileElements / Min(least_height, RoundUp(m, kStep));
  width_ = RoundUp(CeilDiv(k, CeilDiv(k, widest)), kColumnLength);
  height_ = RoundUp(kTileElements / Min(width_, RoundUp(k, kStep)), least_height);
  tiles_across_ = CeilDiv(k, width_);
  tiles_per_matrix_ = CeilDiv(m, height_) * tiles_across_;
  int64_t work = 0;
  for (const Direction& direction : sweep_.directions) {
    const int64_t length = RoundUp(sweep_.LineLength(direction.is_columns), kStep);
    const int64_t elements = sweep_.LineCount(direction.is_columns) * length;
    work += sweep_.matrices * RoundUp(elements, kGroupSteps * kStep);
  }
  threads_ = std::max<int64_t>(1, Min(max_threads, CeilDiv(work, kElementsPerThread)));
}

TiledJob::Region TiledJob::Locate(int64_t tile) const {
  const int64_t top = tile % tiles_per_matrix_ / tiles_across_ * height_;
  const int64_t left = tile % tiles_across_ * width_;
  return {top, Min(top + height_, sweep_.Places()), left, Min(left + width_, sweep_.k)};
}

Lookahead TiledJob::Ahead(int64_t tile) const {
  tile = std::clamp<int64_t>(tile, 0, sweep_.matrices * tiles_per_matrix_ - 1);
  const int64_t matrix = tile / tiles_per_matrix_, size = sweep_.input.bits / 8;
  const Region region = Locate(tile);
  const Cuts cuts = sweep_.CutsOf(matrix);
  const int64_t top = RowAt(cuts, region.top);
  int64_t rows = RowAt(cuts, region.bottom) - top, columns = region.right - region.left;
  if (columns == sweep_.k) columns *= std::exchange(rows, 1);
  // The directions share the fetching.
  const uint32_t piece_bytes = kGroupSteps * kStep / 2 * size / sweep_.directions.size();
  const uint32_t pieces_per_row = CeilDiv(columns * size, piece_bytes);
  return {sweep_.x + ((matrix * sweep_.m + top) * sweep_.k + region.left) * size,
          sweep_.k * size,
          piece_bytes,
          pieces_per_row,
          static_cast<uint32_t>(rows * pieces_per_row),
          0};
}

Lines TiledJob::Describe(const Direction& direction, int64_t matrix) const {
  const Rounding& rounding = direction.rounding;
  const int64_t row_bytes = sweep_.k * (sweep_.input.bits / 8);
  Lines lines = {sweep_.input,
                 rounding,
                 direction.is_columns,
                 sweep_.x + matrix * sweep_.m * row_bytes,
                 row_bytes,
                 sweep_.LineLength(direction.is_columns),
                 sweep_.CutsOf(matrix)};
  if (rounding.sign_stream != kNoStream) {
    lines.signs = StreamState(sweep_.key, matrix, rounding.sign_stream);
  }
  return lines;
}

template <typename Visitor>
void TiledJob::ForEachPatch(const Lines& lines, Region region, Visitor visit) const {
  // Transposed if need be, so that lines run from left to right.
  region = lines.is_columns ? Region{region.left, region.right, region.top, region.bottom}
                            : Region{RowAt(lines.cuts, region.top),
                                     RowAt(lines.cuts, region.bottom), region.left, region.right};
  const int64_t end = RoundUp(region.right, kStep);
  const int length = Min(lines.is_columns ? kColumnLength : kPatchElements, end - region.left);
  const int count = lines.is_columns ? kPatchColumns : kPatchElements / length;
  for (int64_t line = region.top; line < region.bottom; line += count) {
    for (int64_t start = region.left; start < end; start += length) {
      visit(Patch{line, start, static_cast<int>(Min<int64_t>(count, region.bottom - line)),
                  static_cast<int>(Min<int64_t>(length, end - start))});
    }
  }
}

int32_t TiledJob::FindPeak(const Direction& direction, int64_t matrix, Region region,
                           Lookahead& ahead) const {
  auto find = [&](const Direction& direction) {
    const Lines lines = Describe(direction, matrix);
    int32_t peak = 0;
    ForEachPatch(lines, region, [&](const Patch& patch) {
      peak = std::max(peak, set_.find_peak(lines, patch, ahead));
    });
    return peak;
  };
  if (direction.rounding.rotation) return find(direction);
  // Blocks, and so their direction, matter only to a global scale, and only if one is not finite.
  const int32_t peak = find({false, kUnblocked});
  return peak < kInfinityBits || !direction.rounding.has_global_scale() ? peak : find(direction);
}

PeaksJob::PeaksJob(const InstructionSet& set, Sweep sweep, int64_t max_threads)
    : TiledJob(set, std::move(sweep), max_threads) {
  for (const Direction& direction : sweep_.directions) {
    (direction.rounding.has_line_peaks() ? by_line_ : shared_).push_back(direction);
  }
  slots_ = shared_.empty() ? tiles_per_matrix_ : sweep_.peaks;
}

void PeaksJob::FindSharedPeaks(int64_t matrix, int64_t slot) const {
  // Where peaks outnumber tiles, the tiles are spread among them.
  auto tile_at = [&](int64_t slot) { return slot * tiles_per_matrix_ / slots_; };
  int32_t peaks[2] = {};
  for (int64_t tile = tile_at(slot + 1) - 1; tile >= tile_at(slot); --tile) {
    Lookahead ahead = Ahead(matrix * tiles_per_matrix_ + tile - 1);
    for (const Direction& direction : shared_) {
      int32_t& peak = peaks[direction.is_columns];
      peak = std::max(peak, FindPeak(direction, matrix, Locate(tile), ahead));
    }
  }
  for (const Direction& direction : shared_) {
    Store(direction.new_peaks + 4 * (matrix * slots_ + slot), peaks[direction.is_columns]);
  }
}

void PeaksJob::FindLinePeaks(const Direction& direction, int64_t matrix, int64_t slot) const {
  // A band is the tiles that hold the same lines.
  const bool is_columns = direction.is_columns;
  const int64_t bands = is_columns ? tiles_across_ : tiles_per_matrix_ / tiles_across_;
  const int64_t stride = is_columns ? tiles_across_ : 1;
  const Lines lines = Describe(direction, matrix);
  uint8_t* peaks = direction.new_peaks + 4 * matrix * sweep_.LineCount(is_columns);
  for (int64_t band = slot * bands / slots_; band < (slot + 1) * bands / slots_; ++band) {
    int64_t tile = is_columns ? band : band * tiles_across_;
    for (int64_t i = 0; i < tiles_per_matrix_ / bands; ++i, tile += stride) {
      Lookahead ahead = Ahead(matrix * tiles_per_matrix_ + tile + stride);
      ForEachPatch(lines, Locate(tile),
                   [&](const Patch& patch) { set_.find_line_peaks(lines, patch, ahead, peaks); });
    }
  }
}

void PeaksJob::Run(int64_t first, int64_t end, std::nullptr_t) const {
  SetFloatMode(mode_);
  // Backwards, so that the second pass starts with what is still in cache.
  for (int64_t unit = units() - 1 - first; unit >= units() - end; --unit) {
    const int64_t matrix = unit / slots_, slot = unit % slots_;
    if (!shared_.empty()) FindSharedPeaks(matrix, slot);
    for (const Direction& direction : by_line_) FindLinePeaks(direction, matrix, slot);
  }
}

Lines QuantizeJob::DescribeWithResults(const Direction& direction, int64_t matrix,
                                       Fences& fences) const {
  const Rounding& rounding = direction.rounding;
  Lines lines = Describe(direction, matrix);
  const int64_t lines_before = matrix * sweep_.LineCount(direction.is_columns);
  const int64_t before = lines_before * RoundUp(lines.length, kStep);
  lines.data = direction.data + before / 8 * rounding.element.bits;
  lines.scale = direction.scale + lines_before * rounding.ScaleBytes(lines.length);
  if (direction.zero_point)
    lines.zero_point = direction.zero_point + lines_before * CeilDiv(lines.length, rounding.block);
  if (direction.seeds) lines.seeds = direction.seeds + before / rounding.run() * 4;
  if (rounding.stream != kNoStream) {
    lines.top = StreamState(sweep_.key, matrix, rounding.stream) + Word(sweep_.origin, 2 * matrix);
    lines.left = Word(sweep_.origin, 2 * matrix + 1);
  }
  if (rounding.has_line_peaks()) {
    lines.line_peaks = direction.peaks + 4 * lines_before;
  } else if (rounding.needs_peaks()) {
    const float peak = Largest(direction.peaks + 4 * matrix * sweep_.peaks, sweep_.peaks);
    lines.shared_peak = Load<int32_t>(&peak);
    if (rounding.has_global_scale()) lines.global_scale = GlobalScale(rounding, peak);
  }
  const bool is_nearest = !direction.seeds && rounding.stream == kNoStream;
  if (rounding.has_global_scale() && is_nearest && set_.lanes >= Fences::kCount &&
      sweep_.m * sweep_.k >= kElementsForFences) {
    PlaceFences(rounding, lines.global_scale, fences);
    lines.fences = &fences;
  }
  return lines;
}

void QuantizeJob::QuantizeSquares(const Direction& direction, int64_t matrix, Region region,
                                  Lines& lines, Lookahead& ahead) const {
  for (int64_t top = region.top; top < region.bottom; top += kLongBlock) {
    for (int64_t left = region.left; left < region.right; left += kLongBlock) {
      const Region square = {top, Min(top + kLongBlock, region.bottom), left,
                             Min(left + kLongBlock, region.right)};
      lines.shared_peak = FindPeak(direction, matrix, square, ahead);
      ForEachPatch(lines, square, [&](const Patch& patch) { set_.quantize(lines, patch, ahead); });
    }
  }
}

void QuantizeJob::Run(int64_t first, int64_t end, std::nullptr_t) const {
  SetFloatMode(mode_);
  Lines described[2];
  Fences fences[2];
  for (int64_t tile = first; tile < end; ++tile) {
    const int64_t matrix = tile / tiles_per_matrix_;
    const Region region = Locate(tile);
    Lookahead ahead = Ahead(tile + 1);
    for (const Direction& direction : sweep_.directions) {
      Lines& lines = described[direction.is_columns];
      if (tile == first || tile % tiles_per_matrix_ == 0) {
        lines = DescribeWithResults(direction, matrix, fences[direction.is_columns]);
      }
      if (direction.rounding.has_squares()) {
        QuantizeSquares(direction, matrix, region, lines, ahead);
        continue;
      }
      ForEachPatch(lines, region, [&](const Patch& patch) {
        set_.quantize(lines, patch, ahead);
        if (!direction.global_scale || patch.start != 0) return;
        const int64_t line = matrix * sweep_.LineCount(direction.is_columns) + patch.line;
        for (int i = 0; i < patch.lines; ++i) {
          Store(direction.global_scale + 4 * (line + i), lines.global_scale);
        }
      });
    }
  }
}

}  // namespace mxmma::cpu
