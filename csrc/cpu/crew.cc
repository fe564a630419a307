#include "cpu/crew.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>

namespace mxmma::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Threads finish a short product about this far apart.
constexpr std::chrono::microseconds kSpinning(10);
// Longer than what lies between a small model's products, and short enough to cost an idle machine
// nothing.
constexpr std::chrono::microseconds kAwake(300);

// How far round the crew the seats of each place start.
constexpr int kEighths[] = {0, 4, 2, 6, 1, 5, 3, 7};

int64_t LastSeat(uintptr_t notice) { return notice % kMostThreads; }
Errand* ErrandOf(uintptr_t notice) { return reinterpret_cast<Errand*>(notice - LastSeat(notice)); }

// Tells an Arm processor that this thread is only waiting.
void Pause() {
#ifdef __aarch64__
  asm volatile("yield");
#endif
}

}  // namespace

template <typename Condition>
void Crew::Bell::Await(Condition is_met) {
  for (const Clock::time_point start = Clock::now(); !is_met();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > kAwake) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!is_met()) rung_.wait(lock);
      --sleepers_;
      return;
    }
    waited > kSpinning ? std::this_thread::yield() : Pause();
  }
}

void Crew::Bell::Ring() {
  // Each side writes, and then reads what the other writes. No order weaker than the default will
  // do for that.
  if (sleepers_ == 0) return;
  // A sleeper holds the lock from its last look until it sleeps.
  std::unique_lock{mutex_}.unlock();
  rung_.notify_all();
}

Crew& Crew::Get(int64_t threads) {
  static Crew* const crew = new Crew(std::min(threads, kMostThreads) - 1);
  return *crew;
}

Crew::Crew(int64_t helpers) : helpers_(helpers) {
  try {
    for (int64_t i = 0; i < helpers; ++i) std::thread([this, i] { Serve(i); }).detach();
  } catch (const std::system_error&) {
    // The other threads take the shares of seats that stay empty.
  }
}

// Each place's seats start at another helper, so that calls at the same time get different ones.
Crew::Helper& Crew::InSeat(int place, int64_t seat) {
  const int64_t count = helpers_.size();
  return helpers_[(seat - 1 + kEighths[place] * count / kPlaces) % count];
}

int64_t Crew::SeatOf(int place, int64_t helper) const {
  const int64_t count = helpers_.size();
  return (helper + count - kEighths[place] * count / kPlaces) % count + 1;
}

void Crew::Run(Errand& errand, int64_t seats) {
  const int64_t last = std::min<int64_t>(seats - 1, helpers_.size());
  const Notice notice = reinterpret_cast<Notice>(&errand) + last;
  for (int place = 0; place < kPlaces; ++place) {
    Notice free = 0;
    if (!board_[place].compare_exchange_strong(free, notice)) continue;
    Attend(place, notice, 0);
    for (int64_t seat = 1; seat <= last; ++seat) {
      const Helper& helper = InSeat(place, seat);
      while (helper.errand == &errand) finished_.Await([&] { return helper.errand != &errand; });
    }
    return;
  }
  errand.Work(0);
}

void Crew::Attend(int place, Notice notice, int64_t seat) {
  // Waking a sleeper takes microseconds, so each thread wakes only two.
  for (int64_t next : {2 * seat + 1, 2 * seat + 2}) {
    if (next <= LastSeat(notice)) InSeat(place, next).bell.Ring();
  }
  ErrandOf(notice)->Work(seat);
  if (board_[place] == notice) board_[place].compare_exchange_strong(notice, 0);
}

void Crew::Serve(int64_t number) {
  Helper& helper = helpers_[number];
  for (Prefetcher prefetcher;;) {
    int place;
    Notice notice = 0;
    auto is_wanted = [&] {
      for (place = 0; place < kPlaces; ++place) {
        notice = board_[place];
        if (notice && SeatOf(place, number) <= LastSeat(notice)) return true;
      }
      prefetcher.Step();
      return false;
    };
    while (!is_wanted()) helper.bell.Await(is_wanted);
    // The caller takes down its notice and then looks here, so one of the two sees the other.
    helper.errand = ErrandOf(notice);
    if (board_[place] == notice) {
      Attend(place, notice, SeatOf(place, number));
      prefetcher = {ErrandOf(notice)->next, SeatOf(0, number)};
    }
    helper.errand = nullptr;
    finished_.Ring();
  }
}

}  // namespace mxmma::cpu
