// Memory for workspaces. A thread keeps a few small blocks from call to call, because the allocator
// would take a twentieth of a short product's time.

#pragma once

#include <cstdint>
#include <memory>
#include <utility>

namespace mxmma::cpu {

// It starts at a cache line, and holds anything.
struct alignas(64) Line {
  uint8_t bytes[64];
};

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kKeptBytes = 0;  // The sanitiser must know each block's own size.
#else
constexpr int64_t kKeptBytes = 128 << 10;
#endif
inline thread_local std::unique_ptr<Line[]> kept_blocks[4];

struct KeepOrFree {
  void operator()(Line* lines) const {
    std::unique_ptr<Line[]> block(lines);
    for (auto& place : kept_blocks) {
      if (is_small && !place) place = std::move(block);
    }
  }

  bool is_small;
};
using Memory = std::unique_ptr<Line[], KeepOrFree>;

inline Memory Allocate(int64_t bytes) {
  if (bytes >= kKeptBytes) return {new Line[(bytes + sizeof(Line) - 1) / sizeof(Line)], {false}};
  for (auto& place : kept_blocks) {
    if (place) return {place.release(), {true}};
  }
  return {new Line[kKeptBytes / sizeof(Line)], {true}};
}

// Asks for a cache line in order to write to it, which takes it from any core that has read it.
inline void PrefetchToWrite(const uint8_t* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" ::"r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace mxmma::cpu
