// The threads, barriers, copies and matrix instructions of host/primitives.cuh.
//
// The threads of one cluster take turns as fibres, and hand over only where they wait. So that a
// missing wait gives wrong sums, shared memory starts as NaN, a copy spoils its destination when it
// starts, boxes arrive as early as they may, and other copies and products as late. Sums are cut
// toward zero, as tensor cores cut them. A deadlock or a bad address ends the launch with a reason.

#undef _FORTIFY_SOURCE  // It would refuse to jump between stacks.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "primitives.cuh"

namespace mxmma {
namespace host {

Place place;

// One launch, as jax_mxmma/_cuda/simulator.py describes it.
struct Launch {
  void (*kernel)(void** arguments);
  void** arguments;
  u32 grid[3], threads, cluster, shared_bytes;
};

namespace {

constexpr size_t kStackBytes = 1 << 16, kMostSharedBytes = 227 * 1024, kLargestCluster = 2;

struct Meeting {
  u32 waiting = 0, round = 0;
};

using Words = std::array<u32, 6>;

struct Warp {
  Meeting meeting;
  // Rounds take turns at these, so a lane may go on while others still read the last round's.
  Words posted[2][32];
};

struct Block {
  alignas(1024) u8 memory[kMostSharedBytes];
  Meeting meeting;
  Warp warps[32];
};

struct Copy {
  u8* shared;
  const u8* global;
  int bytes, valid;
};

// A thread's share of a wgmma: its quad's two rows, times `rows` rows of a box.
struct PendingMma {
  float weights[2][32], *sums;
  u32 box;
  int rows;
  bool is_float8, adds;
};

struct Fibre {
  Place place;
  Block* block;
  jmp_buf context;
  bool has_started = false, has_ended = false;
  std::vector<Copy> copies;
  std::deque<std::vector<PendingMma>> batches{1};
};

struct {
  Launch launch;
  Block blocks[kLargestCluster];
  Meeting cluster;
  Fibre* current;
  u32 alive;
  u64 progress;
  jmp_buf scheduler;
  const char* fault;
} state;

void Yield() {
  if (!_setjmp(state.current->context)) _longjmp(state.scheduler, 1);
}

void Require(bool condition, const char* fault) {
  if (condition) return;
  state.fault = fault;
  _longjmp(state.scheduler, 1);
}

void Meet(Meeting& meeting, const u32& count) {
  const u32 round = meeting.round;
  for (++meeting.waiting; meeting.round == round && meeting.waiting < count;) Yield();
  if (meeting.round == round) meeting = {0, round + 1};
  ++state.progress;
}

// What each lane of the warp has given.
const Words* Share(const Words& own) {
  Warp& warp = state.current->block->warps[ThreadIndex() / 32];
  Words* posted = warp.posted[warp.meeting.round % 2];
  posted[ThreadIndex() % 32] = own;
  Meet(warp.meeting, 32);
  return posted;
}

void Count(Barrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes, ++state.progress;
  Require(barrier.pending >= 0, "too many threads arrive at a barrier");
  if (!barrier.pending && !barrier.bytes) barrier.parity ^= 1, barrier.pending = barrier.arrivals;
}

void RequireShared(const void* start, size_t bytes, size_t alignment) {
  const u64 at = static_cast<const u8*>(start) - SharedMemory();
  Require(at < kMostSharedBytes && at + bytes <= state.launch.shared_bytes,
          "an access lies outside shared memory");
  Require(at % alignment == 0, "an access to shared memory is misaligned");
}

// A chunk of 16 bytes, in a box of this width.
u8* Swizzled(u32 at, int width) { return SharedMemory() + (at ^ at / 128 % (width / 16) * 16); }

float WidenFloat(u32 code, int exponent_bits, int mantissa_bits) {
  const int field = code >> mantissa_bits & ((1 << exponent_bits) - 1);
  const int steps = (code & ((1 << mantissa_bits) - 1)) | (field > 0) << mantissa_bits;
  const int exponent = std::max(field, 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits;
  return std::ldexp(code >> (exponent_bits + mantissa_bits) ? -float(steps) : steps, exponent);
}

const std::array<float, 256> kE4M3Values = [] {
  std::array<float, 256> values;
  for (u32 i = 0; i < 256; ++i) values[i] = i % 128 == 127 ? NAN : WidenFloat(i, 4, 3);
  return values;
}();

// The 2 bfloat16 or 4 E4M3 of each word.
void WidenWords(const u32* words, int count, bool is_float8, float* out) {
  for (int i = 0; i < count; ++i) {
    if (is_float8) {
      for (int j = 0; j < 4; ++j) out[4 * i + j] = kE4M3Values[u8(words[i] >> 8 * j)];
    } else {
      out[2 * i] = FloatWithBits(words[i] << 16);
      out[2 * i + 1] = FloatWithBits(words[i] >> 16 << 16);
    }
  }
}

// `start` plus a dot product, cut to so many significant bits.
float AddProducts(float start, const float* a, const float* b, int count, int bits = 24) {
  double sums[4] = {start};
  for (int k = 0; k < count; k += 4) {
    for (int j = 0; j < 4; ++j) sums[j] += double{a[k + j]} * b[k + j];
  }
  const u64 sum = __builtin_bit_cast(u64, sums[0] + sums[1] + sums[2] + sums[3]);
  return __builtin_bit_cast(double, sum >> (53 - bits) << (53 - bits));
}

void Finish(const PendingMma& mma) {
  const int count = mma.is_float8 ? 32 : 16, bits = mma.is_float8 ? 14 : 24;
  RequireShared(SharedMemory() + 16 * mma.box / 1024 * 1024, 128 * mma.rows, 1024);
  for (int i = 0; i < mma.rows / 4; ++i) {
    const u32 at = 16 * mma.box + 128 * (i / 2 * 8 + ThreadIndex() % 4 * 2 + i % 2);
    u32 words[8];
    for (int j = 0; j < 2; ++j) std::memcpy(words + 4 * j, Swizzled(at + 16 * j, 128), 16);
    float row[32];
    WidenWords(words, 8, mma.is_float8, row);
    for (int r = 0; r < 2; ++r) {
      float& sum = mma.sums[i / 2 * 4 + 2 * r + i % 2];
      sum = AddProducts(mma.adds ? sum : 0, mma.weights[r], row, count, bits);
    }
  }
}

// Runs a fibre until it waits or ends.
[[gnu::noinline]] void Resume(Fibre& fibre, char* stack) {
  state.current = &fibre, place = fibre.place;
  if (_setjmp(state.scheduler)) return;
  if (fibre.has_started) _longjmp(fibre.context, 1);
  fibre.has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = kStackBytes;
  const auto run = [] {
    state.launch.kernel(state.launch.arguments);
    state.current->has_ended = true, --state.alive, ++state.progress;
    _longjmp(state.scheduler, 1);
  };
  makecontext(&context, +run, 0);
  setcontext(&context);
}

void RunCluster(u64 first_block, char* stacks) {
  const Launch& launch = state.launch;
  std::vector<Fibre> fibres(state.alive = launch.threads * launch.cluster);
  state.cluster = {};
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    Block& block = state.blocks[rank];
    std::memset(block.memory, 0xFF, launch.shared_bytes);
    block.meeting = {};
    for (Warp& warp : block.warps) warp.meeting = {};
    const u64 index = first_block + rank, rest = index / launch.grid[0];
    const u32 x = index % launch.grid[0], y = rest % launch.grid[1], z = rest / launch.grid[1];
    for (u32 thread = 0; thread < launch.threads; ++thread) {
      Fibre& fibre = fibres[rank * launch.threads + thread];
      fibre.place = {thread, {x, y, z}, launch.grid[0], block.memory}, fibre.block = &block;
    }
  }
  // Each warp runs for as long as it can, and so gets as far ahead of the others as it may.
  while (state.alive) {
    const u64 before = state.progress;
    for (size_t first = 0; first < fibres.size();) {
      const u64 progress = state.progress;
      for (size_t i = first; i < first + 32; ++i) {
        if (!fibres[i].has_ended) Resume(fibres[i], stacks + i * kStackBytes);
        if (state.fault) return;
      }
      if (state.progress == progress) first += 32;
    }
    if (state.progress == before) state.fault = "its threads wait for one another for ever";
    if (state.fault) return;
  }
}

}  // namespace

// Runs the blocks from `first` to `end`. Gives null, or what went wrong. It is not reentrant.
extern "C" const char* RunBlocks(const Launch* launch, u64 first, u64 end) {
  if (launch->shared_bytes > kMostSharedBytes || launch->cluster > kLargestCluster) {
    return "it needs more than the simulator has";
  }
  state.launch = *launch, state.fault = nullptr;
  // XLA's threads take subnormal numbers for zero.
  std::fenv_t callers;
  std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV);
  const std::unique_ptr<char[]> stacks(new char[kStackBytes * launch->threads * launch->cluster]);
  for (; first < end && !state.fault; first += launch->cluster) RunCluster(first, stacks.get());
  std::fesetenv(&callers);
  return state.fault;
}

u32 RoundToFloat(float magnitude, int mantissa_bits, int min_exponent) {
  const int exponent = std::max(std::ilogb(magnitude), min_exponent);
  const u32 steps = std::lrint(std::ldexp(magnitude, mantissa_bits - exponent));
  return steps + ((exponent - min_exponent) << mantissa_bits);
}

void StartCopy(u8* shared, const u8* global, int bytes, int valid) {
  RequireShared(shared, bytes, bytes);
  Require(u64(global) % bytes == 0 && valid >= 0 && valid <= bytes, "a copy is misaligned");
  std::memset(shared, 0xFF, bytes);
  state.current->copies.push_back({shared, global, bytes, valid});
}

void StartMma(float* sums, uint2 row0, uint2 row1, u32 box, int rows, bool is_float8, bool adds) {
  const Words* quad = Share({row0.x, row0.y, row1.x, row1.y}) + ThreadIndex() % 32 / 4 * 4;
  PendingMma mma = {{}, sums, box, rows, is_float8, adds};
  for (int r = 0; r < 2; ++r) {
    u32 words[8];
    for (int i = 0; i < 8; ++i) words[i] = quad[i % 4][2 * r + i / 4];
    WidenWords(words, 8, is_float8, mma.weights[r]);
  }
  state.current->batches.back().push_back(mma);
}

void AwaitMmaBatches(int pending) {
  for (auto& all = state.current->batches; all.size() > pending + 1u; all.pop_front()) {
    for (const PendingMma& mma : all.front()) Finish(mma);
  }
  SyncWarp();
}

}  // namespace host

using namespace host;

u32 ShuffleXor(u32 value, int lanes) { return Share({value})[ThreadIndex() % 32 ^ lanes][0]; }

bool AnyInWarp(bool value) {
  const Words* all = Share({value});
  return std::any_of(all, all + 32, [](const Words& words) { return words[0]; });
}

void SyncWarp() { Share({}); }
void SyncBlock() { Meet(state.current->block->meeting, state.launch.threads); }
void SyncCluster() { Meet(state.cluster, state.alive); }

float WidenFloat16(u16 bits) {
  if ((bits & 0x7C00) != 0x7C00) return WidenFloat(bits, 5, 10);
  return bits & 0x3FF ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

u16 RoundToFloat16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  return RoundToFloat(std::fmin(std::fabs(value), 65536), 10, -14) | std::signbit(value) << 15;
}

void InitBarrier(Barrier& barrier, int arrivals) {
  RequireShared(&barrier, sizeof barrier, 8);
  barrier = {0, short(arrivals), u16(arrivals), 0};
}
void Arrive(Barrier& barrier) { Count(barrier, 1, 0); }
void ArriveExpecting(Barrier& barrier, int bytes) { Count(barrier, 1, bytes); }
void ArriveAfterCopies(Barrier& barrier) { AwaitWords(), Arrive(barrier); }
void AwaitRound(Barrier& barrier, u32 parity) {
  while (barrier.parity == parity) Yield();
}

void AwaitWords() {
  for (const Copy& copy : state.current->copies) {
    std::fill(std::copy_n(copy.global, copy.valid, copy.shared), copy.shared + copy.bytes, 0);
  }
  state.current->copies.clear();
}

void CopyBox(void* shared, const TensorMap& map, int row, int byte, Barrier& barrier) {
  RequireShared(shared, map.box_rows * map.box_bytes, 8 * map.box_bytes);
  Require((u64(map.bytes) | map.row_bytes | byte) % 16 == 0, "a box is misaligned");
  u32 at = SharedAddress(shared);
  for (u64 y = row; y < row + map.box_rows; ++y) {
    for (u64 x = byte; x < byte + map.box_bytes; x += 16, at += 16) {
      u8* chunk = static_cast<u8*>(std::memset(Swizzled(at, map.box_bytes), 0, 16));
      if (y < map.rows && x < map.row_bytes)
        std::memcpy(chunk, map.bytes + y * map.row_bytes + x, 16);
    }
  }
  Count(barrier, 0, -int(map.box_rows * map.box_bytes));
}

void Send(float4* shared, float4 value, u32 rank, Barrier& barrier) {
  RequireShared(shared, sizeof value, sizeof value);
  u8* memory = state.blocks[rank].memory;
  std::memcpy(memory + SharedAddress(shared), &value, sizeof value);
  Count(*reinterpret_cast<Barrier*>(memory + SharedAddress(&barrier)), 0, -int(sizeof value));
}

void Mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const Words* lanes = Share({a0, a2, a1, a3, b0, b1});
  const auto widen = [=](int quad, int first, float* out) {
    for (int t = 0; t < 4; ++t) WidenWords(&lanes[4 * quad + t][first], 2, false, out + 4 * t);
  };
  float a[2][16], b[2][16];
  for (int i = 0; i < 2; ++i) {
    widen(ThreadIndex() % 32 / 4, 2 * i, a[i]), widen(ThreadIndex() % 4 * 2 + i, 4, b[i]);
  }
  for (int i = 0; i < 4; ++i) sums[i] = AddProducts(sums[i], a[i / 2], b[i % 2], 16);
}

void CloseMmaBatch() { state.current->batches.emplace_back(); }

}  // namespace mxmma
