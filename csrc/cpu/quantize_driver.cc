#include "cpu/quantize_driver.h"

#include <algorithm>
#include <utility>

namespace mxmma::cpu {
namespace {

// A tile and the next one fit in half of a small L2 cache.
constexpr int64_t kTileElements = 1 << 15;
// So many 4-bit elements fill a cache line of a transposed result.
constexpr int64_t kColumnLength = kPatchElements / kPatchColumns;
// A smaller share does not repay waking a thread.
constexpr int64_t kElementsPerThread = 1 << 16;

uint32_t Word(const uint8_t* words, int64_t i) { return Load<uint32_t>(words + 4 * i); }

uint32_t StreamState(const uint8_t* keys, int64_t matrix, uint32_t stream) {
  return Hash(Hash(Word(keys, 2 * matrix) + (stream + 1) * kGolden) ^ Word(keys, 2 * matrix + 1));
}

// With it, a matrix's largest value takes the largest block scale.
float GlobalScale(const Rounding& rounding, const uint8_t* peaks, int64_t count) {
  float peak = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, Load<float>(peaks + 4 * i));
  const float ratio = peak * (1 / (rounding.element.largest * rounding.scale.largest));
  return peak > 0 ? std::max(ratio, 0x1p-126f) : 1;
}

}  // namespace

TiledJob::TiledJob(const InstructionSet& set, Sweep sweep, int64_t max_threads)
    : set_(set), sweep_(std::move(sweep)) {
  const int64_t m = sweep_.m, k = sweep_.k;
  // Rows alone are read in the order in which they lie.
  const int64_t least_height = sweep_.directions.back().is_columns ? kColumnLength : 1;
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
  std::fegetenv(&environment_);
}

TiledJob::Region TiledJob::Locate(int64_t tile) const {
  const int64_t top = tile % tiles_per_matrix_ / tiles_across_ * height_;
  const int64_t left = tile % tiles_across_ * width_;
  return {top, Min(top + height_, sweep_.m), left, Min(left + width_, sweep_.k)};
}

Lookahead TiledJob::Ahead(int64_t tile) const {
  tile = Min(tile, sweep_.matrices * tiles_per_matrix_ - 1);
  const int64_t matrix = tile / tiles_per_matrix_, size = sweep_.input.bits / 8;
  const Region region = Locate(tile);
  int64_t rows = region.bottom - region.top, columns = region.right - region.left;
  if (columns == sweep_.k) columns *= std::exchange(rows, 1);
  // The directions share the fetching.
  const uint32_t piece_bytes = kGroupSteps * kStep / 2 * size / sweep_.directions.size();
  const uint32_t pieces_per_row = CeilDiv(columns * size, piece_bytes);
  return {sweep_.x + ((matrix * sweep_.m + region.top) * sweep_.k + region.left) * size,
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
                 sweep_.LineLength(direction.is_columns)};
  if (rounding.sign_stream != kNoStream) {
    lines.signs = StreamState(sweep_.key, matrix, rounding.sign_stream);
  }
  return lines;
}

template <typename Visitor>
void TiledJob::ForEachPatch(const Direction& direction, Region region, Visitor visit) const {
  // Transposed if need be, so that lines run from left to right.
  if (direction.is_columns) region = {region.left, region.right, region.top, region.bottom};
  const int64_t end = RoundUp(region.right, kStep);
  const int length = Min(direction.is_columns ? kColumnLength : kPatchElements, end - region.left);
  const int lines = direction.is_columns ? kPatchColumns : kPatchElements / length;
  for (int64_t line = region.top; line < region.bottom; line += lines) {
    for (int64_t start = region.left; start < end; start += length) {
      visit(Patch{line, start, static_cast<int>(Min<int64_t>(lines, region.bottom - line)),
                  static_cast<int>(Min<int64_t>(length, end - start))});
    }
  }
}

void PeaksJob::Run(int64_t first, int64_t end, std::nullptr_t) const {
  std::fesetenv(&environment_);
  for (int64_t unit = first; unit < end; ++unit) {
    // Where peaks outnumber tiles, the tiles are spread among them.
    const int64_t matrix = unit / sweep_.peaks, slot = unit % sweep_.peaks;
    auto tile_at = [&](int64_t slot) { return slot * tiles_per_matrix_ / sweep_.peaks; };
    int32_t peaks[2] = {};
    for (int64_t tile = tile_at(slot); tile < tile_at(slot + 1); ++tile) {
      Lookahead ahead = Ahead(matrix * tiles_per_matrix_ + tile + 1);
      for (const Direction& direction : sweep_.directions) {
        const Lines lines = Describe(direction, matrix);
        int32_t& peak = peaks[direction.is_columns];
        ForEachPatch(direction, Locate(tile), [&](const Patch& patch) {
          peak = std::max(peak, set_.find_peak(lines, patch, ahead));
        });
      }
    }
    for (const Direction& direction : sweep_.directions) {
      Store(direction.new_peaks + 4 * unit, peaks[direction.is_columns]);
    }
  }
}

Lines QuantizeJob::DescribeWithResults(const Direction& direction, int64_t matrix) const {
  const Rounding& rounding = direction.rounding;
  Lines lines = Describe(direction, matrix);
  const int64_t before =
      matrix * sweep_.LineCount(direction.is_columns) * RoundUp(lines.length, kStep);
  lines.data = direction.data + before / 8 * rounding.element.bits;
  lines.scale = direction.scale + before / rounding.block;
  if (direction.seeds) lines.seeds = direction.seeds + before / rounding.block * 4;
  if (rounding.stream != kNoStream) {
    lines.top = StreamState(sweep_.key, matrix, rounding.stream) + Word(sweep_.origin, 2 * matrix);
    lines.left = Word(sweep_.origin, 2 * matrix + 1);
  }
  if (rounding.has_global_scale()) {
    const uint8_t* peaks = direction.peaks + 4 * matrix * sweep_.peaks;
    lines.global_scale = GlobalScale(rounding, peaks, sweep_.peaks);
  }
  return lines;
}

void QuantizeJob::Run(int64_t first, int64_t end, std::nullptr_t) const {
  std::fesetenv(&environment_);
  Lines described[2];
  for (int64_t tile = first; tile < end; ++tile) {
    const int64_t matrix = tile / tiles_per_matrix_;
    const Region region = Locate(tile);
    Lookahead ahead = Ahead(tile + 1);
    for (const Direction& direction : sweep_.directions) {
      Lines& lines = described[direction.is_columns];
      if (tile == first || tile % tiles_per_matrix_ == 0) {
        lines = DescribeWithResults(direction, matrix);
      }
      ForEachPatch(direction, region, [&](const Patch& patch) {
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
