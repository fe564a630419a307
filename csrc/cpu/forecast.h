// Guesses which weights the next product will read, so that idle helpers can fetch them early.
//
// A model reads its weights in the same order for every token. A wrong guess costs only bandwidth:
// prefetching never faults, even where the memory has been freed.

#pragma once

#include <cstdint>

namespace mxmma::cpu {

// The weights of one product, which its threads divide evenly.
struct Reading {
  uintptr_t data, scales;
  int64_t data_bytes, scale_bytes, threads;
};

// Notes that `now` has begun, and returns what followed it last time. That may have no threads.
Reading Forecast(const Reading& now);

// Fetches the start of a seat's share, a little at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Reading& reading, int64_t seat);

  void Step();

 private:
  struct Stream {
    uintptr_t at, end, step;
  };
  Stream streams_[2] = {};
};

}  // namespace mxmma::cpu
