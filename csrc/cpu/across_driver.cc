#include "cpu/across_driver.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/exact.h"
#include "cpu/float_mode.h"

namespace mxmma::cpu {
namespace {

// `b` is decoded once for each band.
constexpr int64_t kMaxBandRows = 264;
// A thread reads memory quickly if it gets this much of each row of `b`, and so many can.
constexpr int64_t kStreamBytes = 1024, kMostStreams = 64;

float* FloatsOf(const Memory& memory) { return reinterpret_cast<float*>(memory.get()); }

void Add(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

// Sums are set aside after this many terms. With a route's own chains, that keeps the worst case
// for 8192 terms under 160 roundings, and so under 1e-5.
int64_t RecentRows(const AcrossRoute& route) { return Min<int64_t>(2048, 64 * route.depth); }

// Rows that are too short to share out are summed in slices. The shape alone decides how many, so
// the result does not depend on the threads.
int64_t CountSlices(const Product& product, const Grouping& grouping) {
  if (!grouping.is_uniform) return 1;
  const int64_t streams = CeilDiv(grouping.parts * product.k * product.b.bits / 8, kStreamBytes);
  // The slices' sums take a sixty-fourth of the room that `b` does, at the most.
  const int64_t fewest_rows = 64 * product.m * 32 / product.b.bits;
  return std::max<int64_t>(1, std::min(kMostStreams / streams, product.n / fewest_rows));
}

}  // namespace

AcrossSizes::AcrossSizes(const InstructionSet& set, const Product& part, int64_t most_slices,
                         double peers, int64_t threads)
    : route(set.choose_across(part)) {
  slice_rows = RoundUp(CeilDiv(part.n, most_slices), route.depth);
  slices = CeilDiv(part.n, slice_rows);
  bands = CeilDiv(part.m, kMaxBandRows);
  // Threads that share a band each pack it, so no band is much taller than a thread's part is wide.
  while (part.m / bands > std::max<double>(64, peers * slices * bands * part.k / threads)) ++bands;
  band_rows = Min(part.m, RoundUp(CeilDiv(part.m, bands), route.tile_rows));
  bands = CeilDiv(part.m, band_rows);

  unit_columns = std::max(kStep, part.b.block % kRowBlock);
  units_per_row = CeilDiv(part.k, unit_columns);
  const int64_t padded_rows = RoundUp(band_rows, route.tile_rows);
  units_per_block = CeilDiv(set.panel_bytes / sizeof(float), padded_rows * unit_columns);
  const int64_t columns = CeilDiv(kWorkPerTask, slice_rows * (band_rows + DecodeCost(part)));
  grain = CeilDiv(std::max(columns, route.quick_columns), unit_columns);
}

AcrossDriver::AcrossDriver(const InstructionSet& set, const Product& product, Grouping grouping,
                           ProductBuffers buffers, int64_t max_threads)
    : Schedule(product, grouping, max_threads,
               [&](const Product& part, double peers, int64_t threads) {
                 return AcrossSizes(set, part, CountSlices(product, grouping), peers, threads);
               }),
      set_(set),
      product_(product),
      grouping_(std::move(grouping)),
      buffers_(buffers),
      result_size_(grouping_.parts * product.m * product.k) {
  const int64_t slices = series()[0].plan.slices;
  if (slices > 1) sliced_ = Allocate(slices * result_size_ * sizeof(float));
}

AcrossDriver::Workspace AcrossDriver::NewWorkspace() const {
  int64_t packed = 0, sums = 0;
  for (const Series& each : series()) {
    const AcrossSizes& plan = each.plan;
    const int64_t rows = RoundUp(plan.band_rows, plan.route.tile_rows);
    const int64_t units = Min(plan.units_per_block, product_.interleaved * plan.units_per_row);
    const int64_t spans = Min(units, product_.interleaved);
    packed = std::max(packed, rows * plan.route.packed_row_bytes);
    sums = std::max(sums, rows * (units * plan.unit_columns + spans * 2 * kAcrossColumns));
  }
  return {Allocate(packed), Allocate(sums * sizeof(float)), Allocate(sums * sizeof(float))};
}

void AcrossDriver::Run(int64_t from, int64_t to, Workspace& workspace) const {
  ForEachSeries(from, to, [&](const Series& series, int64_t first, int64_t end) {
    const AcrossSizes& plan = series.plan;
    // Units follow the order of memory, so matrices whose rows take turns count as one wide one.
    const int64_t width = product_.interleaved * plan.units_per_row;
    while (first < end) {
      const int64_t pass = first / width, slice = pass % plan.slices;
      const int64_t first_row = pass / plan.slices % plan.bands * plan.band_rows;
      const int64_t first_part =
          series.first_part + pass / plan.slices / plan.bands * product_.interleaved;
      const int64_t units = Min(end, (pass + 1) * width) - first;
      const int64_t block_end = first + CeilDiv(units, CeilDiv(units, plan.units_per_block));
      workspace.spans.clear();
      for (int64_t place = 0, taken; first < block_end; first += taken) {
        Subproduct part = grouping_.part(first_part + first % width / plan.units_per_row);
        part.a_row += first_row, part.out_row += first_row;
        part.m = Min(plan.band_rows, part.m - first_row);
        const int64_t unit = first % plan.units_per_row, column = unit * plan.unit_columns;
        taken = Min(block_end - first, plan.units_per_row - unit);
        if (part.k == 0) {
          // It has no matrix. Its first unit clears all of its columns.
          const int64_t row_bytes = product_.k * product_.out.bits / 8;
          if (!unit) std::memset(buffers_.out + part.out_row * row_bytes, 0, part.m * row_bytes);
          continue;
        }
        const int64_t columns = Min(taken * plan.unit_columns, product_.k - column);
        // An odd number of cache lines spreads a tile of sums over the cache's sets.
        const int64_t stride = RoundUp(columns, kAcrossColumns) + 16;
        workspace.spans.push_back({part, column, columns, place, stride});
        place += RoundUp(part.m, plan.route.tile_rows) * stride;
      }
      RunBlock(plan, slice, workspace);
    }
  });
}

AcrossOperands AcrossDriver::OperandsAt(const Span& span, int64_t row) const {
  const int64_t b_row = product_.RowOfB(span.part.matrix, row);
  const Matrix b = View(product_.b, product_.k, false, buffers_.b).At(b_row, span.column);
  const float* scales = buffers_.b.global_scales;
  return {View(product_.a, product_.n, false, buffers_.a).At(span.part.a_row, row),
          b.EveryNthRow(product_.interleaved), scales ? scales + b_row : nullptr,
          product_.interleaved};
}

void AcrossDriver::RunBlock(const AcrossSizes& plan, int64_t slice, Workspace& workspace) const {
  const AcrossRoute& route = plan.route;
  const int64_t start = slice * plan.slice_rows, end = Min(start + plan.slice_rows, product_.n);
  float* totals = FloatsOf(workspace.totals);
  for (int64_t first = start; first < end; first += RecentRows(route)) {
    float* recent = first == start ? totals : FloatsOf(workspace.recent);
    const int64_t stop = Min(first + RecentRows(route), end);
    for (int64_t row = first; row < stop; row += route.depth) {
      for (const Span& span : workspace.spans) {
        route.multiply(OperandsAt(span, row), span.part.m, Min(route.depth, stop - row),
                       span.columns, workspace.packed.get(),
                       {recent + span.place, span.stride, /*are_new=*/row == first});
      }
    }
    for (const Span& span : workspace.spans) {
      for (int64_t i = 0, at = span.place; recent != totals && i < span.part.m;
           ++i, at += span.stride) {
        Add(recent + at, span.columns, totals + at);
      }
    }
  }

  for (const Span& span : workspace.spans) {
    float* sums = totals + span.place;
    if (!sliced_) Finish(route, span, sums);
    for (int64_t i = 0; sliced_ && i < span.part.m; ++i) {
      const int64_t place = (span.part.out_row + i) * product_.k + span.column;
      std::copy_n(sums + i * span.stride, span.columns,
                  FloatsOf(sliced_) + slice * result_size_ + place);
    }
  }
}

void AcrossDriver::Complete() const {
  if (!sliced_) return;
  ScopedDenormals denormals;
  const AcrossSizes& plan = series()[0].plan;
  float* sums = FloatsOf(sliced_);
  for (int64_t i = 1; i < plan.slices; ++i) Add(sums + i * result_size_, result_size_, sums);
  for (int64_t i = 0; i < grouping_.parts; ++i) {
    const Subproduct part = grouping_.part(i);
    Finish(plan.route, {part, 0, product_.k, 0, product_.k}, sums + part.out_row * product_.k);
  }
}

void AcrossDriver::Finish(const AcrossRoute& route, const Span& span, float* sums) const {
  const int64_t out_bytes = product_.out.bits / 8, out_row_bytes = product_.k * out_bytes;
  uint8_t* out = buffers_.out + span.part.out_row * out_row_bytes + span.column * out_bytes;
  const AcrossOperands operands = OperandsAt(span, 0);
  const AcrossSums block = {sums, span.stride};
  if (route.store(operands, block, span.part.m, span.columns, product_.out, out, out_row_bytes)) {
    return;
  }
  RepairAcross(operands, span.part.m, product_.n, span.columns, block,
               [&](int i, int64_t column, double sum) {
                 StoreOne(set_, product_.out, sum, out + i * out_row_bytes + column * out_bytes);
               });
}

}  // namespace mxmma::cpu
