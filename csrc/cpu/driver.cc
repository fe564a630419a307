#include "cpu/driver.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/exact.h"

namespace mxmma::cpu {
namespace {

// `b` is decoded once for each band, and `a` is packed once for each block of a band, so both are
// as large as the caches allow. In the routes for many rows, one chunk of a row packs into at most
// this many bytes.
constexpr int64_t kChunkRowBytes = 1024;
constexpr int64_t kMaxNc = 1024;
// Columns that repay packing `a` again.
constexpr int64_t kColumnsPerPacking = 256;
// Multiply-adds that repay waking a thread. Decoding a row of `b` costs about as much as
// multiplying it by kDecodeCost rows of `a`.
constexpr double kWorkPerThread = 400e3;
constexpr int kDecodeCost = 2;

}  // namespace

Matrix View(const Format& format, int64_t k, bool sparse, OperandBuffers buffers) {
  // Kernels prefetch scales without asking whether there are any, so those point at real memory.
  const uint8_t* scales = format.block ? buffers.scales : buffers.data;
  Matrix view = {&format, buffers.data, scales, buffers.index, 0, 0, sparse ? k / 8 : 0};
  view.row_bytes = view.DataBytes(k);
  view.scale_row_bytes = view.ScaleBytes(k);
  return view;
}

Driver::Driver(const InstructionSet& set, const Product& product, std::vector<BatchAxis> batch,
               ProductBuffers buffers, int64_t max_threads)
    : set_(set),
      product_(product),
      batch_(std::move(batch)),
      buffers_(buffers),
      route_(set.choose_route(product)) {
  for (BatchAxis axis : batch_) matrices_ *= axis.size();
  double work = 1.0 * matrices_ * (product.m + kDecodeCost) * product.n * product.k;
  threads_ = std::max(1.0, std::min<double>(work / kWorkPerThread, max_threads));
  ChooseBlocks();
}

void Driver::ChooseBlocks() {
  // Kernels take tiles two at a time.
  const int64_t m_unit =
      std::min<int64_t>(2, CeilDiv(product_.m, route_.tile_rows)) * route_.tile_rows;
  bands_ = CeilDiv(product_.m, set_.panel_bytes / kChunkRowBytes);
  // Threads that share a band each pack it, so no band is much taller than a thread's part is wide.
  auto is_tall = [&] {
    return product_.m / bands_ > std::max(4 * m_unit, matrices_ * bands_ * product_.n / threads_);
  };
  while (threads_ > 1 && is_tall()) ++bands_;
  mc_ = RoundUp(CeilDiv(product_.m, bands_), m_unit);
  bands_ = CeilDiv(product_.m, mc_);
  kc_ = std::max<int64_t>(1, set_.panel_bytes / ChunkBytes()) * route_.chunk;

  // Units of whole vectors are stored quicker, but narrow products need finer ones.
  const int64_t aligned = std::lcm(route_.strip_rows, set_.lanes);
  const bool is_wide = matrices_ * bands_ * product_.n >= 16 * aligned * threads_;
  unit_columns_ = is_wide ? aligned : route_.strip_rows;
  units_per_band_ = CeilDiv(product_.n, unit_columns_);
  nc_ = CeilDiv(units_per_band_, CeilDiv(product_.n, kMaxNc)) * unit_columns_;
}

int64_t Driver::grain() const {
  // Small blocks cost nothing if they share a panel.
  return CeilDiv(kc_ >= product_.k ? set_.lanes : kColumnsPerPacking, unit_columns_);
}

int64_t Driver::SumsBytes(int n) const {
  return RoundUp(RoundUp(n, route_.strip_rows), set_.lanes) * SumsStride() * sizeof(float);
}

Driver::Workspace Driver::NewWorkspace() const {
  using Line = Workspace::Line;
  auto allocate = [](int64_t bytes) {
    return std::unique_ptr<Line[]>(new Line[CeilDiv(bytes, sizeof(Line))]);
  };
  return {allocate(CeilDiv(std::min(kc_, product_.k), route_.chunk) * ChunkBytes()),
          allocate(SumsBytes(nc_)),
          std::vector<float>(buffers_.b.global_scales ? RoundUp(nc_, set_.lanes) : 0),
          std::vector<float>(buffers_.bias ? RoundUp(nc_, set_.lanes) : 0)};
}

void Driver::Run(int64_t first, int64_t end, Workspace& workspace) const {
  while (first < end) {
    const int64_t band = first / units_per_band_, n0 = first % units_per_band_ * unit_columns_;
    const int64_t units = Min(end, (band + 1) * units_per_band_) - first;
    const int64_t taken = CeilDiv(units, CeilDiv(units * unit_columns_, nc_));
    RunBlock(band, n0, Min(taken * unit_columns_, product_.n - n0), workspace);
    first += taken;
  }
}

void Driver::RunBlock(int64_t band, int64_t n0, int n, Workspace& workspace) const {
  const int64_t matrix = band / bands_, m0 = band % bands_ * mc_;
  const int m = Min(mc_, product_.m - m0);

  int64_t a_row = m0, b_row = n0, bias_column = n0;
  int64_t rest = matrix, a_stride = product_.m, b_stride = product_.n, bias_stride = product_.n;
  for (auto axis = batch_.rbegin(); axis != batch_.rend(); ++axis) {
    int64_t index = rest % axis->size();
    rest /= axis->size();
    a_row += index % axis->a * a_stride;
    b_row += index % axis->b * b_stride;
    bias_column += index % axis->bias * bias_stride;
    a_stride *= axis->a;
    b_stride *= axis->b;
    bias_stride *= axis->bias;
  }
  Matrix a = View(product_.a, product_.k, false, buffers_.a).At(a_row);
  Matrix b = View(product_.b, product_.k, product_.sparse, buffers_.b).At(b_row);

  Sums sums = {reinterpret_cast<float*>(workspace.sums.get()), SumsStride()};
  std::memset(sums.data, 0, SumsBytes(n));
  Accumulate(a, m, b, n, workspace, sums);

  const int64_t out_bytes = product_.out.bits / 8, out_row_bytes = product_.n * out_bytes;
  uint8_t* out = buffers_.out + (matrix * product_.m + m0) * out_row_bytes + n0 * out_bytes;
  const Epilogue epilogue = EpilogueAt(a_row, b_row, bias_column, n, workspace);
  if (!set_.store(sums, m, n, epilogue, out, out_row_bytes)) {
    RepairSums(a, m, b, n, product_.k, sums);
    set_.store(sums, m, n, epilogue, out, out_row_bytes);
  }
}

Epilogue Driver::EpilogueAt(int64_t a_row, int64_t b_row, int64_t bias_column, int n,
                            Workspace& workspace) const {
  Epilogue epilogue = {nullptr, nullptr, nullptr, product_.out};
  if (buffers_.a.global_scales) epilogue.row_scales = buffers_.a.global_scales + a_row;
  if (buffers_.b.global_scales) {
    std::copy_n(buffers_.b.global_scales + b_row, n, workspace.column_scales.data());
    epilogue.column_scales = workspace.column_scales.data();
  }
  if (buffers_.bias) {
    const Element type = buffers_.bias_type;
    Widen(type, buffers_.bias + bias_column * type.bits / 8, n, workspace.bias.data());
    epilogue.bias = workspace.bias.data();
  }
  return epilogue;
}

void Driver::Accumulate(Matrix a, int m, Matrix b, int n, Workspace& workspace, Sums sums) const {
  for (int64_t k0 = 0; k0 < product_.k; k0 += kc_) {
    auto for_each_chunk = [&, end = std::min(k0 + kc_, product_.k)](auto visit) {
      auto* tiles = reinterpret_cast<uint8_t*>(workspace.panel.get());
      for (int64_t k = k0; k < end; k += route_.chunk, tiles += ChunkBytes()) {
        visit(k, Min<int64_t>(route_.chunk, end - k), tiles);
      }
    };
    if (std::exchange(workspace.packed_from, a.At(0, k0).data) != a.At(0, k0).data) {
      for (int i = 0; i < m; i += route_.tile_rows) {
        for_each_chunk([&](int64_t k, int count, uint8_t* tiles) {
          route_.pack(product_, a.At(i, k), Min(route_.tile_rows, m - i), count,
                      tiles + i / route_.tile_rows * route_.tile_bytes);
        });
      }
    }
    const int strips = CeilDiv(n, route_.strip_rows), gap = route_.spreads_strips ? strips : 1;
    for (int strip = 0; strip < strips; ++strip) {
      const int j = route_.spreads_strips ? strip : strip * route_.strip_rows;
      const int rows = Min<int>(route_.strip_rows, CeilDiv(n - j, gap));
      for_each_chunk([&](int64_t k, int count, uint8_t* tiles) {
        route_.multiply(product_, tiles, m, b.At(j, k).EveryNthRow(gap), rows, count,
                        {sums.At(0, j), gap * sums.stride});
      });
    }
  }
}

}  // namespace mxmma::cpu
