// All that the kernels ask of a GPU from sm_80 on. hopper.cuh adds what only sm_90 is asked for.
// host/primitives.cuh offers the same names on a CPU.

#pragma once

#define MXMMA_DEVICE __device__ __forceinline__
// For rare work, which inline would raise the registers of the whole kernel.
#define MXMMA_COLD __device__ __noinline__

namespace mxmma {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Threads. Every lane of a warp must take part in a shuffle or a vote.

MXMMA_DEVICE u32 ThreadIndex() { return threadIdx.x; }
MXMMA_DEVICE u32 BlockX() { return blockIdx.x; }
MXMMA_DEVICE u32 BlockY() { return blockIdx.y; }
MXMMA_DEVICE u32 BlockZ() { return blockIdx.z; }
MXMMA_DEVICE u32 BlocksAlongX() { return gridDim.x; }
MXMMA_DEVICE u32 ShuffleXor(u32 value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
MXMMA_DEVICE bool AnyInWarp(bool value) { return __any_sync(~0u, value); }
MXMMA_DEVICE void SyncWarp() { __syncwarp(); }
MXMMA_DEVICE void SyncBlock() { __syncthreads(); }

MXMMA_DEVICE u8* SharedMemory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}
MXMMA_DEVICE u32 SharedAddress(const void* shared) { return __cvta_generic_to_shared(shared); }

// Arithmetic. A pair is two 16-bit values in a word. Subnormals are kept, unless a name says not.

MXMMA_DEVICE float FloatWithBits(u32 bits) { return __uint_as_float(bits); }
MXMMA_DEVICE u32 BitsOfFloat(float value) { return __float_as_uint(value); }

// Nibble i of `selector` picks byte i of the result from the 8 bytes of `low` and `high`. If the
// nibble's top bit is set, that byte's top bit is repeated 8 times instead.
MXMMA_DEVICE u32 PickBytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}
// `start` plus the products of the four bytes of `a` with those of `b`.
MXMMA_DEVICE u32 DotBytes(u32 a, u32 b, u32 start) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(a), "r"(b));
  return start;
}

// a * b + c on pairs of bfloat16, rounded once.
MXMMA_DEVICE u32 FmaPairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

MXMMA_DEVICE u32 NegatePair(u32 pair) {
  asm("neg.bf16x2 %0, %0;" : "+r"(pair));
  return pair;
}

// These two round once, are never fused, and take subnormal inputs and results for zero.
MXMMA_DEVICE float AddFlushing(float a, float b) {
  asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
MXMMA_DEVICE float MultiplyFlushing(float a, float b) {
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
MXMMA_DEVICE float NearestReciprocal(float value) { return __frcp_rn(value); }
// It is within one step of the nearest.
MXMMA_DEVICE float RoughReciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Conversions. They round to nearest even.

MXMMA_DEVICE float WidenFloat16(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}
MXMMA_DEVICE u16 RoundToFloat16(float value) {
  u16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}
MXMMA_DEVICE u16 RoundToBfloat16(float value) {
  u16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}
MXMMA_DEVICE u32 RoundToPair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// Two bytes of E4M3 or E5M2, saturated. It needs sm_89.
template <int kMantissaBits>
MXMMA_DEVICE u32 RoundToFloat8s(float low, float high) {
  u16 codes;
  if constexpr (kMantissaBits == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
}

// Hides a constant from ptxas, lest it build that anew before each use. Beside wgmma it would read
// the zero of the first way again and again, so there is a second.
template <bool kBesideWgmma>
MXMMA_DEVICE u32 InRegister(u32 constant) {
  if (kBesideWgmma) return PickBytes(constant, constant, 0x3210 + threadIdx.x % 2 * 4);
  asm("{ .reg .u32 zero; mov.u32 zero, %%tid.y; add.u32 %0, %0, zero; }" : "+r"(constant));
  return constant;
}

// Starts to copy `valid` bytes, and to fill the rest of kBytes (4, 8 or 16) with zeros. Both
// addresses are multiples of kBytes. Add no L2::cache_hint: ptxas 13.0 miscompiles it at times.
template <int kBytes>
MXMMA_DEVICE void StartCopy(u8* shared, const u8* global, int valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(global), "r"(valid));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(shared)),
                 "l"(global), "n"(kBytes), "r"(valid));
  }
}

// A barrier lives in shared memory. A round ends after a set number of arrivals, once all expected
// bytes have come, and the next one begins.
using Barrier = u64;

MXMMA_DEVICE void InitBarrier(Barrier& barrier, int arrivals) {
  const u32 at = SharedAddress(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}
MXMMA_DEVICE void Arrive(Barrier& barrier) {
  const u32 at = SharedAddress(&barrier);
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(at) : "memory");
}
// Arrives, and holds the round open until the copies that this thread has started are done.
MXMMA_DEVICE void ArriveAfterCopies(Barrier& barrier) {
  const u32 at = SharedAddress(&barrier);
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(at) : "memory");
  Arrive(barrier);
}
// Waits while the round under way has this parity. The first has parity 0.
MXMMA_DEVICE void AwaitRound(Barrier& barrier, u32 parity) {
  u32 has_ended;
  do {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;"
        "  @!p nanosleep.u32 20; }"
#endif
        : "=r"(has_ended)
        : "r"(SharedAddress(&barrier)), "r"(parity)
        : "memory");
  } while (!has_ended);
}

// sums[16][8] += a[16][16] b[8][16]^T across a warp. Each word is a pair of bfloat16. Lane 4g + t
// holds the same 4 of the 16 k of a[g] (a0, a2), of a[g + 8] (a1, a3) and of b[g] (b0, b1), and
// gets columns 2t and 2t + 1 of rows g and g + 8.
MXMMA_DEVICE void Mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

}  // namespace mxmma

#if __CUDA_ARCH__ == 900
#include "hopper.cuh"
#endif
