#include "cpu/forecast.h"

#include <algorithm>
#include <mutex>

namespace mxmma::cpu {
namespace {

constexpr int kTableBits = 12;
constexpr int64_t kLine = 64;
// Half of the smallest L2 cache that we expect, and about a tenth of a microsecond's worth.
constexpr int64_t kMostBytes = 256 << 10, kStepBytes = 2048;

}  // namespace

Reading Forecast(const Reading& now) {
  static std::mutex mutex;
  static Reading successors[1 << kTableBits], *last = successors;
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return {};
  *last = now;
  last = &successors[uint64_t{now.data} * 0x9e3779b97f4a7c15 >> (64 - kTableBits)];
  return *last;
}

Prefetcher::Prefetcher(const Reading& reading, int64_t seat) {
  if (seat >= reading.threads) return;
  auto share_of = [&](uintptr_t start, int64_t bytes) {
    const double ratio = 1.0 * bytes / reading.data_bytes;
    const int64_t share = bytes / reading.threads;
    start += seat * share;
    return Stream{start, start + std::min<int64_t>(share, ratio * kMostBytes),
                  uintptr_t(ratio * kStepBytes)};
  };
  streams_[0] = share_of(reading.data, reading.data_bytes);
  streams_[1] = share_of(reading.scales, reading.scale_bytes);
}

void Prefetcher::Step() {
  for (Stream& stream : streams_) {
    const uintptr_t end = std::min(stream.end, stream.at + stream.step);
    for (; stream.at < end; stream.at += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(stream.at), 0, /*locality=*/2);
    }
  }
}

}  // namespace mxmma::cpu
