// Divides a job into tasks, and shares those between the calling thread and the crew.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/crew.h"
#include "cpu/float_mode.h"
#include "cpu/product.h"

namespace mxmma::cpu {

// Each seat has an even, unbroken share of a job's units, so that a thread reads long streams and
// keeps what it has packed. Tasks shrink towards `grain` units, and a thread that has finished its
// own share takes from the others. So they finish together even if their speeds differ.
class Shares {
 public:
  Shares(int64_t units, int64_t seats, int64_t grain) : shares_(seats), grain_(grain) {
    for (int64_t i = 0; i < seats; ++i) {
      shares_[i].next.store(units * i / seats, std::memory_order_relaxed);
      shares_[i].end = units * (i + 1) / seats;
    }
  }

  // Calls `run(first, end)` with tasks of `owner`'s share until none is left.
  template <typename Runner>
  void Drain(int64_t owner, int64_t seat, Runner run) {
    Share& share = shares_[owner];
    const int64_t takers = owner == seat ? 2 : shares_.size();
    for (int64_t first = share.next; first < share.end;) {
      const int64_t left = share.end - first;
      const int64_t end = first + (left < 2 * grain_ ? left : std::max(grain_, left / takers));
      if (!share.next.compare_exchange_strong(first, end)) continue;
      run(first, end);
      first = share.next;
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Share> shares_;
  const int64_t grain_;
};

// A job has threads(), units(), grain(), NewWorkspace() and Run(first, end, workspace).
template <typename Job>
int64_t SeatsFor(const Job& job) {
  return std::min({job.threads(), job.units(), kMostThreads});
}

template <typename Job>
class Tasks final : public Errand {
 public:
  explicit Tasks(const Job& job)
      : job_(job), seats_(SeatsFor(job)), shares_(job.units(), seats_, job.grain()) {}

  void Work(int64_t seat) noexcept override {
    try {
      ScopedDenormals denormals;
      std::optional<decltype(job_.NewWorkspace())> workspace;
      for (int64_t i = seat; i < seat + seats_; ++i) {
        shares_.Drain(i % seats_, seat, [&](int64_t first, int64_t end) {
          if (!workspace) workspace.emplace(job_.NewWorkspace());
          job_.Run(first, end, *workspace);
        });
      }
    } catch (const std::bad_alloc&) {
      lacked_memory_ = true;
    }
  }

  void Run(int64_t crew_size) {
    Crew::Get(crew_size).Run(*this, seats_);
    if (lacked_memory_) throw std::bad_alloc();
  }

 private:
  const Job& job_;
  const int64_t seats_;
  Shares shares_;
  std::atomic<bool> lacked_memory_ = false;
};

// `next` is what the helpers should fetch once they are idle again.
template <typename Job>
void RunInParallel(const Job& job, int64_t crew_size, const Reading& next = {}) {
  if (SeatsFor(job) > 1) {
    Tasks<Job> tasks(job);
    tasks.next = next;
    return tasks.Run(crew_size);
  }
  ScopedDenormals denormals;
  auto workspace = job.NewWorkspace();
  job.Run(0, job.units(), workspace);
}

}  // namespace mxmma::cpu
