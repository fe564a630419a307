#include "cpu/driver.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/exact.h"

namespace mxmma::cpu {
namespace {

// `b` is decoded once for each band, and `a` is packed once for each block of a band, so both are
// as large as the caches allow. In the routes for many rows, one chunk of a row packs into about
// this many bytes for each of its terms.
constexpr int64_t kChunkRowBytes = 1024;
constexpr int64_t kMaxNc = 1024;
constexpr int kMostLanes = 16;
// Columns that repay packing `a` again.
constexpr int64_t kColumnsPerPacking = 256;
// Sums that stay in the L2 cache beside a panel.
constexpr int64_t kCachedSums = 1 << 14;

// Two operands with global scales have sums from 2^-20 to 2^52. Only such a row scale, which comes
// first, can take one out of float32's range.
bool IsExtreme(float scale) {
  return std::abs(scale) > 0x1p72f || (scale != 0 && std::abs(scale) < 0x1p-72f);
}

}  // namespace

Matrix View(const Format& format, int64_t k, bool sparse, const OperandBuffers& buffers) {
  // Kernels prefetch scales without asking whether there are any, so those point at real memory.
  const uint8_t* scales = format.block ? buffers.scales : buffers.data;
  Matrix view = {&format, buffers.data, scales, buffers.index, 0, 0, sparse ? k / 8 : 0, &buffers};
  view.row_bytes = view.DataBytes(k);
  view.scale_row_bytes = format.is_by_row()
                             ? format.scale.bits / 8
                             : view.ScaleBytes(RoundUp(k, std::max(format.block, kStep)));
  return view;
}

void StoreOne(const InstructionSet& set, Element type, double result, uint8_t* out) {
  float padded[kMostLanes] = {static_cast<float>(result)};
  set.store({padded, 1}, 1, 1, {nullptr, nullptr, nullptr, type}, out, 0);
}

Grouping WithSpareRowsApart(const InstructionSet& set, Product product, Grouping grouping) {
  // With more tiles, one more hardly shows. With fewer weights, another part costs what it saves.
  constexpr int64_t kMostTiles = 6, kFewestWeights = 1 << 17;
  auto spare_rows = [&](const Subproduct& part) -> int64_t {
    const int64_t spare = part.m % set.lanes;
    if (spare == 0 || spare > set.spare_rows || spare == part.m) return 0;
    if (part.m > kMostTiles * set.lanes || product.n * part.k < kFewestWeights) return 0;
    auto is_tiled = [&](int64_t m) {
      product.m = m, product.k = part.k;
      return set.choose_route(product).tile_rows > 1;
    };
    return is_tiled(part.m) && !is_tiled(spare) ? spare : 0;
  };
  if (grouping.is_uniform && !spare_rows(grouping.part(0))) return grouping;
  std::vector<Subproduct> parts;
  for (int64_t i = 0; i < grouping.parts; ++i) {
    Subproduct part = grouping.part(i);
    const int64_t spare = spare_rows(part);
    part.m -= spare;
    parts.push_back(part);
    part.a_row += part.m, part.out_row += part.m, part.m = spare;
    if (spare) parts.push_back(part);
  }
  return Listed(std::move(parts));
}

BlockSizes::BlockSizes(const InstructionSet& set, const Product& part, double peers,
                       int64_t threads)
    : route(set.choose_route(part)), lanes(set.lanes) {
  // Kernels take tiles two at a time.
  const int64_t m_unit = std::min<int64_t>(2, CeilDiv(part.m, route.tile_rows)) * route.tile_rows;
  const int64_t terms =
      route.tile_rows > 1 ? route.tile_bytes / route.tile_rows / kChunkRowBytes : 1;
  bands = CeilDiv(part.m * std::max<int64_t>(terms, 1), set.panel_bytes / kChunkRowBytes);
  // Threads that share a band each pack it, so no band is much taller than a thread's part is wide.
  auto is_tall = [&] {
    return part.m / bands > std::max<double>(4 * m_unit, peers * bands * part.n / threads);
  };
  auto has_few_strips = [&] {
    return part.m / bands >= 2 * m_unit && peers * bands * part.n < 2 * route.strip_rows * threads;
  };
  while (threads > 1 && (is_tall() || has_few_strips())) ++bands;
  mc = RoundUp(CeilDiv(part.m, bands), m_unit);
  bands = CeilDiv(part.m, mc);
  const int64_t chunks = std::max<int64_t>(1, set.panel_bytes / ChunkBytes());
  kc = std::min(chunks, CeilDiv(part.k, route.chunk)) * route.chunk;

  // Units of whole vectors are stored quicker, but narrow products need finer ones.
  const int64_t aligned = std::lcm(route.strip_rows, lanes);
  const bool is_wide = peers * bands * part.n >= 16 * aligned * threads;
  unit_columns = is_wide ? aligned : route.strip_rows;
  units_per_band = CeilDiv(part.n, unit_columns);
  // Small blocks cost nothing if they share a panel.
  const bool shares_panel = kc >= part.k;
  const int64_t widest = shares_panel ? CeilDiv(kCachedSums, mc) : kMaxNc;
  nc = CeilDiv(units_per_band, CeilDiv(part.n, widest)) * unit_columns;
  const int64_t columns = CeilDiv(kWorkPerTask, part.k * (mc + DecodeCost(part)));
  grain = CeilDiv(std::max(columns, shares_panel ? lanes : kColumnsPerPacking), unit_columns);
}

int64_t BlockSizes::SumsBytes(int n) const {
  return RoundUp(RoundUp(n, route.strip_rows), lanes) * SumsStride() * sizeof(float);
}

Driver::Driver(const InstructionSet& set, const Product& product, Grouping grouping,
               ProductBuffers buffers, int64_t max_threads)
    : Schedule(product, grouping, max_threads,
               [&](const Product& part, double peers, int64_t threads) {
                 return BlockSizes(set, part, peers, threads);
               }),
      set_(set),
      product_(product),
      grouping_(std::move(grouping)),
      buffers_(buffers) {}

Reading Driver::WhatItReads() const {
  const int64_t parts = grouping_.parts, rows = parts * product_.n;
  if (series().size() > 1 || series()[0].plan.bands > 1 || product_.interleaved > 1) return {};
  const int64_t first = grouping_.part(0).matrix;
  if (parts > 1 && grouping_.part(parts - 1).matrix != first + parts - 1) return {};
  const Matrix b = View(product_.b, product_.k, product_.sparse, buffers_.b).At(first * product_.n);
  return {reinterpret_cast<uintptr_t>(b.data), reinterpret_cast<uintptr_t>(b.scales),
          rows * b.row_bytes, rows * b.scale_row_bytes, Min(threads(), units())};
}

Driver::Workspace Driver::NewWorkspace() const {
  int64_t panel_bytes = 0, sums_bytes = 0, columns = 0;
  for (const Series& parts : series()) {
    const BlockSizes& each = parts.plan;
    panel_bytes = std::max(panel_bytes, each.kc / each.route.chunk * each.ChunkBytes());
    sums_bytes = std::max(sums_bytes, each.SumsBytes(each.nc));
    columns = std::max(columns, RoundUp(each.nc, set_.lanes));
  }
  return {Allocate(panel_bytes), Allocate(sums_bytes),
          std::vector<float>(buffers_.b.global_scales ? columns : 0),
          std::vector<float>(buffers_.bias ? columns : 0)};
}

void Driver::Run(int64_t from, int64_t to, Workspace& workspace) const {
  ForEachSeries(from, to, [&](const Series& series, int64_t first, int64_t end) {
    const BlockSizes& blocking = series.plan;
    while (first < end) {
      const int64_t band = first / blocking.units_per_band;
      const int64_t n0 = first % blocking.units_per_band * blocking.unit_columns;
      const int64_t units = Min(end, (band + 1) * blocking.units_per_band) - first;
      const int64_t taken = CeilDiv(units, CeilDiv(units * blocking.unit_columns, blocking.nc));
      const Subproduct part = grouping_.part(series.first_part + band / blocking.bands);
      const int n = Min(taken * blocking.unit_columns, product_.n - n0);
      RunBlock(blocking, part, band % blocking.bands, n0, n, workspace);
      first += taken;
    }
  });
}

void Driver::RunBlock(const BlockSizes& blocking, Subproduct part, int64_t band, int64_t n0, int n,
                      Workspace& workspace) const {
  const int64_t m0 = band * blocking.mc;
  const int m = Min(blocking.mc, part.m - m0);
  const int64_t out_bytes = product_.out.bits / 8, out_row_bytes = product_.n * out_bytes;
  uint8_t* out = buffers_.out + (part.out_row + m0) * out_row_bytes + n0 * out_bytes;
  if (part.k == 0) {
    for (int i = 0; i < m; ++i) std::memset(out + i * out_row_bytes, 0, n * out_bytes);
    return;
  }

  const int64_t a_row = part.a_row + m0, b_row = product_.RowOfB(part.matrix, n0);
  Matrix a = View(product_.a, product_.k, false, buffers_.a).At(a_row, part.k0);
  Matrix b = View(product_.b, product_.k, product_.sparse, buffers_.b)
                 .At(b_row, part.k0)
                 .EveryNthRow(product_.interleaved);
  Sums sums = {reinterpret_cast<float*>(workspace.sums.get()), blocking.SumsStride()};
  std::memset(sums.data, 0, blocking.SumsBytes(n));
  Accumulate(blocking, a, m, b, n, part.k, workspace, sums, out);

  const Epilogue epilogue = EpilogueAt(a_row, b_row, part.bias * product_.n + n0, n, workspace);
  const bool is_sound = set_.store(sums, m, n, epilogue, out, out_row_bytes);
  const auto store_again = [&](int i, int j, double sum) {
    if (epilogue.row_scales) sum *= epilogue.row_scales[i];
    if (epilogue.column_scales) sum *= epilogue.column_scales[j];
    if (epilogue.bias) sum += epilogue.bias[j];
    StoreOne(set_, product_.out, sum, out + i * out_row_bytes + j * out_bytes);
  };
  for (int i = 0; epilogue.row_scales && epilogue.column_scales && i < m; ++i) {
    if (!IsExtreme(epilogue.row_scales[i])) continue;
    for (int j = 0; j < n; ++j) store_again(i, j, *sums.At(i, j));
  }
  if (!is_sound) RepairSums(a, m, b, n, part.k, sums, store_again);
}

Epilogue Driver::EpilogueAt(int64_t a_row, int64_t b_row, int64_t bias_column, int n,
                            Workspace& workspace) const {
  Epilogue epilogue = {nullptr, nullptr, nullptr, product_.out};
  if (buffers_.a.global_scales) epilogue.row_scales = buffers_.a.global_scales + a_row;
  if (buffers_.b.global_scales) {
    for (int j = 0; j < n; ++j) {
      workspace.column_scales[j] = buffers_.b.global_scales[b_row + j * product_.interleaved];
    }
    epilogue.column_scales = workspace.column_scales.data();
  }
  if (buffers_.bias) {
    const Element type = buffers_.bias_type;
    Widen(type, buffers_.bias + bias_column * type.bits / 8, n, workspace.bias.data());
    epilogue.bias = workspace.bias.data();
  }
  return epilogue;
}

void Driver::Accumulate(const BlockSizes& blocking, Matrix a, int m, Matrix b, int n, int64_t depth,
                        Workspace& workspace, Sums sums, const uint8_t* out) const {
  const Route& route = blocking.route;
  if (route.hold_registers) route.hold_registers(true);
  for (int64_t k0 = 0; k0 < depth; k0 += blocking.kc) {
    auto for_each_chunk = [&, end = std::min(k0 + blocking.kc, depth)](auto visit) {
      auto* tiles = reinterpret_cast<uint8_t*>(workspace.panel.get());
      for (int64_t k = k0; k < end; k += route.chunk, tiles += blocking.ChunkBytes()) {
        visit(k, Min<int64_t>(route.chunk, end - k), tiles);
      }
    };
    const std::pair panel(a.At(0, k0).data, depth - k0);
    if (std::exchange(workspace.packed, panel) != panel) {
      for (int i = 0; i < m; i += route.tile_rows) {
        for_each_chunk([&](int64_t k, int count, uint8_t* tiles) {
          route.pack(product_, a.At(i, k), Min(route.tile_rows, m - i), count,
                     tiles + i / route.tile_rows * route.tile_bytes);
        });
      }
    }
    const int strip_rows = route.takes_every_strip ? n : route.strip_rows;
    const int strips = CeilDiv(n, strip_rows), gap = route.spreads_strips ? strips : 1;
    const int64_t out_bytes = product_.out.bits / 8;
    const int64_t rows_per_strip = m * n <= 2 * kCachedSums ? CeilDiv(m, strips) : 0;
    for (int strip = 0; strip < strips; ++strip) {
      // Another core often holds the result's memory, and hands it over while this one multiplies.
      for (int i = strip * rows_per_strip; i < Min<int>(m, (strip + 1) * rows_per_strip); ++i) {
        for (int at = 0; at < n * out_bytes; at += sizeof(Line))
          PrefetchToWrite(out + i * product_.n * out_bytes + at);
      }
      const int j = route.spreads_strips ? strip : strip * strip_rows;
      const int rows = Min<int>(strip_rows, CeilDiv(n - j, gap));
      for_each_chunk([&](int64_t k, int count, uint8_t* tiles) {
        route.multiply(product_, tiles, m, b.At(j, k).EveryNthRow(gap), rows, count,
                       {sums.At(0, j), gap * sums.stride});
      });
    }
  }
  if (route.hold_registers) route.hold_registers(false);
}

}  // namespace mxmma::cpu
