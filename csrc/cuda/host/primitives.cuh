// primitives.cuh and hopper.cuh on a CPU, for the simulator. Those say what each of these does.
// Whatever involves other threads is in machine.cc.

#pragma once

#define MXMMA_DEVICE inline
#define MXMMA_COLD inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

// Declared here, because the C++ library's headers take longer to compile than a kernel.
extern "C" {
float ceilf(float) noexcept;
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
}

namespace mxmma {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// clang-format off
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct TensorMap { const u8* bytes; u64 rows, row_bytes, box_rows, box_bytes; };
struct alignas(8) Barrier { int bytes; short pending; u16 arrivals : 15, parity : 1; };
// clang-format on

namespace host {

// Of the thread that is running.
struct Place {
  u32 thread, block[3], blocks_along_x;
  u8* shared;
};
extern Place place;

void StartCopy(u8* shared, const u8* global, int bytes, int valid);
void StartMma(float* sums, uint2 row0, uint2 row1, u32 box, int rows, bool is_float8, bool adds);
void AwaitMmaBatches(int pending);
u32 RoundToFloat(float value, int mantissa_bits, int min_exponent);

inline float Flushed(float value) { return fabsf(value) < 0x1p-126f ? value * 0 : value; }

// Calls a kernel as a driver does, from the address of each argument.
template <class... Parameters>
void Call(void (*kernel)(Parameters...), void** arguments) {
  int next = 0;
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(arguments[next++])...};
}

}  // namespace host

inline u32 ThreadIndex() { return host::place.thread; }
inline u32 WarpgroupIndex() { return ThreadIndex() / 128; }
inline u32 BlockX() { return host::place.block[0]; }
inline u32 BlockY() { return host::place.block[1]; }
inline u32 BlockZ() { return host::place.block[2]; }
inline u32 BlocksAlongX() { return host::place.blocks_along_x; }
u32 ShuffleXor(u32 value, int lanes);
bool AnyInWarp(bool value);
void SyncWarp();
void SyncBlock();
void SyncCluster();

inline u8* SharedMemory() { return host::place.shared; }
inline u32 SharedAddress(const void* at) { return static_cast<const u8*>(at) - SharedMemory(); }

inline float FloatWithBits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 BitsOfFloat(float value) { return __builtin_bit_cast(u32, value); }
inline u32 PickBytes(u32 low, u32 high, u32 selector) {
  const auto byte = [=](int i) -> u32 {
    const u8 picked = (u64{high} << 32 | low) >> 8 * (selector >> 4 * i & 7);
    return u32(selector >> 4 * i & 8 ? picked / 128 * 255 : picked) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}
inline u32 DotBytes(u32 a, u32 b, u32 start) {
  for (int shift = 0; shift < 32; shift += 8) start += u8(a >> shift) * u8(b >> shift);
  return start;
}
inline u32 RepeatHalf(u32 pair, int half) { return u16(pair >> 16 * half) * 0x10001u; }
inline u32 MinUnsignedPairs(u32 a, u32 b) {
  return u16(u16(a) < u16(b) ? a : b) | (a < b ? a : b) >> 16 << 16;
}
inline u32 MaxUnsignedPairs(u32 a, u32 b) { return a ^ b ^ MinUnsignedPairs(a, b); }
inline float AddFlushing(float a, float b) {
  return host::Flushed(host::Flushed(a) + host::Flushed(b));
}
inline float MultiplyFlushing(float a, float b) {
  return host::Flushed(host::Flushed(a) * host::Flushed(b));
}
inline float NearestReciprocal(float value) { return 1 / value; }
inline float RoughReciprocal(float value) { return FloatWithBits(BitsOfFloat(1 / value) ^ 1); }

float WidenFloat16(u16 bits);
u16 RoundToFloat16(float value);
inline u16 RoundToBfloat16(float value) {
  const u32 bits = BitsOfFloat(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline u32 RoundToPair(float low, float high) {
  return RoundToBfloat16(low) | u32{RoundToBfloat16(high)} << 16;
}
inline u32 NegatePair(u32 pair) { return pair ^ 0x80008000; }
// Rounds more than once, which is harmless: no kernel depends on how a near tie falls.
inline u32 FmaPairs(u32 a, u32 b, u32 c) {
  const auto half = [=](int shift) -> float {
    const auto widen = [=](u32 pair) -> double { return FloatWithBits(pair >> shift << 16); };
    return widen(a) * widen(b) + widen(c);
  };
  return RoundToPair(half(0), half(16));
}
template <int kMantissaBits>
u32 RoundToFloat8s(float low, float high) {
  const auto code = [](float value) {
    constexpr bool kIsE4M3 = kMantissaBits == 3;
    const float magnitude = fminf(fabsf(value), kIsE4M3 ? 448 : 57344);
    return host::RoundToFloat(magnitude, kMantissaBits, kIsE4M3 ? -6 : -14) |
           BitsOfFloat(value) >> 31 << 7;
  };
  return code(low) | code(high) << 8;
}

template <bool>
u32 InRegister(u32 constant) {
  return constant;
}
template <class T>
void Pin(T&) {}
template <int>
void LowerRegistersTo() {}
template <int>
void RaiseRegistersTo() {}

void InitBarrier(Barrier& barrier, int arrivals);
inline void InitClusterBarrier(Barrier& barrier, int arrivals) { InitBarrier(barrier, arrivals); }
void Arrive(Barrier& barrier);
void ArriveExpecting(Barrier& barrier, int bytes);
void ArriveAfterCopies(Barrier& barrier);
void AwaitRound(Barrier& barrier, u32 parity);
inline void AwaitRoundTogether(Barrier& barrier, int parity) { AwaitRound(barrier, parity); }

template <int kBytes>
void StartCopy(u8* shared, const u8* global, int valid) {
  host::StartCopy(shared, global, kBytes, valid);
}
inline void CopyWord(u32* shared, const u8* global, int valid) {
  host::StartCopy(reinterpret_cast<u8*>(shared), global, 4, valid);
}
inline void ArriveAfterWords(Barrier& barrier) { ArriveAfterCopies(barrier); }
void AwaitWords();
inline void PrefetchMap(const TensorMap&) {}
void CopyBox(void* shared, const TensorMap& map, int row, int byte, Barrier& barrier);
void Send(float4* shared, float4 value, u32 rank, Barrier& barrier);

void Mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
inline u32 ChunkIndex(const void* shared) { return SharedAddress(shared) / 16; }
inline void OpenMmaBatch() {}
void CloseMmaBatch();
template <int kPending>
void AwaitMmaBatches() {
  host::AwaitMmaBatches(kPending);
}
template <int kRows>
void StartMma(float* sums, uint2 row0, uint2 row1, u32 box) {
  host::StartMma(sums, row0, row1, box, kRows, /*is_float8=*/false, /*adds=*/true);
}
template <int kRows, bool kAdds>
void StartFloat8Mma(float* sums, uint2 row0, uint2 row1, u32 box) {
  host::StartMma(sums, row0, row1, box, kRows, /*is_float8=*/true, kAdds);
}

}  // namespace mxmma
