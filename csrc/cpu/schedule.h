// Numbers the units of all of a call's parts in one range, which threads can then divide.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/grouping.h"
#include "cpu/product.h"

namespace mxmma::cpu {

// Multiply-adds that repay asking a helper, and that repay a task's new streams from memory.
constexpr double kWorkPerThread = 200e3;
constexpr int64_t kWorkPerTask = 1'500'000;

// Decoding a row of `b` costs about as much as multiplying it by this many rows of `a`.
inline int DecodeCost(const Product& product) { return std::max(2, product.b.bits / 4); }

// A Plan says how parts of one size are multiplied. It has units() and a grain, which is the fewest
// of them that repay a task.
template <typename Plan>
class Schedule {
 public:
  // Consecutive parts of one size.
  struct Series {
    Plan plan;
    int64_t first_part, weight, start, end;
  };

  // `plan_for(part, peers, threads)` is told that the call has as much work as `peers` such parts.
  template <typename Planner>
  Schedule(Product part, const Grouping& grouping, int64_t max_threads, Planner plan_for) {
    const int64_t length = grouping.is_uniform ? grouping.parts : 1;
    auto resize_and_weigh = [&](int64_t first_part) {
      if (!grouping.is_uniform) {
        const Subproduct own = grouping.part(first_part);
        part.m = own.m;
        part.k = std::max<int64_t>(own.k, kStep);
      }
      return 1.0 * (part.m + DecodeCost(part)) * part.n * part.k;
    };
    double work = 0;
    for (int64_t i = 0; i < grouping.parts; i += length) work += length * resize_and_weigh(i);
    threads_ = std::max(1.0, std::min<double>(work / kWorkPerThread, max_threads));

    for (int64_t i = 0, start = 0; i < grouping.parts; i += length, start = units()) {
      const double own = resize_and_weigh(i);
      const Plan plan = plan_for(part, work / own, threads_);
      const int64_t weight = length == grouping.parts ? 1 : own / plan.units() / kStep + 1;
      series_.push_back({plan, i, weight, start, start + length * plan.units() * weight});
      grain_ = std::max(grain_, plan.grain * weight);
    }
  }

  int64_t threads() const { return threads_; }
  // Here a unit counts as often as its weight, so that equal ranges take equally long.
  int64_t units() const { return series_.back().end; }
  int64_t grain() const { return grain_; }

 protected:
  const std::vector<Series>& series() const { return series_; }

  // Calls `visit(series, first, end)` with each series' own units, of those that start in a range.
  template <typename Visitor>
  void ForEachSeries(int64_t from, int64_t to, Visitor visit) const {
    auto each = std::partition_point(series_.begin(), series_.end(),
                                     [from](const Series& x) { return x.end <= from; });
    for (; each != series_.end() && each->start < to; ++each) {
      auto unit_at = [&](int64_t at) {
        return CeilDiv(std::clamp(at, each->start, each->end) - each->start, each->weight);
      };
      visit(*each, unit_at(from), unit_at(to));
    }
  }

 private:
  std::vector<Series> series_;
  int64_t threads_, grain_ = 1;
};

}  // namespace mxmma::cpu
