// Threads that help with a call, and then stay awake for a moment in case another follows.
//
// A model's token is over a hundred products, each about as short as waking a thread takes. XLA's
// pool cannot wait for them without keeping XLA's own tasks out, so the crew is ours.
//
// A cache line takes about 0.1 us to pass between cores, so no line passes through them in turn.
// The caller posts one notice that all helpers read, and each answers on a line of its own.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "cpu/forecast.h"

namespace mxmma::cpu {

constexpr int64_t kMostThreads = 256;

// Work with a seat for each thread. Once any of them returns, nothing is left to start.
class alignas(kMostThreads) Errand {
 public:
  virtual void Work(int64_t seat) noexcept = 0;

  // What its helpers had best fetch afterwards.
  Reading next = {};
};

class Crew {
 public:
  // The first call starts it, with one thread fewer than `threads`. It lasts as long as the
  // process.
  static Crew& Get(int64_t threads);

  // The caller has seat 0. It waits only for helpers that have started, so that a busy machine
  // delays no one.
  void Run(Errand& errand, int64_t seats);

 private:
  // Waits first by spinning, then by offering its core to any other thread, and then asleep.
  class alignas(128) Bell {
   public:
    template <typename Condition>
    void Await(Condition is_met);
    void Ring();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable rung_;
  };

  struct Helper {
    // An errand lasts as long as this points at it.
    std::atomic<const Errand*> errand = nullptr;
    Bell bell;
  };

  // An errand's address, with its last seat in the low bits. Zero leaves a place on the board free.
  using Notice = uintptr_t;
  static constexpr int kPlaces = 8;

  explicit Crew(int64_t helpers);
  Helper& InSeat(int place, int64_t seat);
  int64_t SeatOf(int place, int64_t helper) const;
  void Attend(int place, Notice notice, int64_t seat);
  [[noreturn]] void Serve(int64_t helper);

  std::vector<Helper> helpers_;
  alignas(128) std::atomic<Notice> board_[kPlaces] = {};
  Bell finished_;
};

}  // namespace mxmma::cpu
