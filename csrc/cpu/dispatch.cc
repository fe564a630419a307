#include "cpu/dispatch.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mxmma::cpu {
namespace {

#ifdef __aarch64__
// How each system reports an extension. Linux's bits are written out, as older headers lack them.
struct Extension {
  const char* macos_name;
  bool in_second_word;
  int linux_bit;

  bool IsPresent() const {
#if defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(macos_name, &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
    return getauxval(in_second_word ? AT_HWCAP2 : AT_HWCAP) >> linux_bit & 1;
#else
    return false;
#endif
  }
};

constexpr Extension kDotProd = {"hw.optional.arm.FEAT_DotProd", false, 20};
constexpr Extension kI8mm = {"hw.optional.arm.FEAT_I8MM", true, 13};
constexpr Extension kBf16 = {"hw.optional.arm.FEAT_BF16", true, 14};
#elif defined(__x86_64__)
// Linux lets a process use the tiles only once it has asked. Older headers lack these numbers.
bool ObtainTiles() {
#ifdef __linux__
  constexpr unsigned kBfloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned unused, features;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) &&
         (features & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<const InstructionSet*> Detect() {
  std::vector<const InstructionSet*> sets = {&kPortable};
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C, for which older compilers have no test.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.insert(sets.begin(), &kAvx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return sets;
  }
  sets.insert(sets.begin(), &kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) {
    // AMD's bfloat16 dot product does twice the work of float32 FMA, and Intel's half of it.
    sets.insert(sets.begin() + (__builtin_cpu_is("amd") ? 0 : 1), &kAvx512Bf16);
    if (ObtainTiles()) sets.insert(sets.begin(), &kAmx);
  }
#elif defined(__aarch64__)
  sets.insert(sets.begin(), &kNeon);
  if (!kDotProd.IsPresent()) return sets;
  sets.insert(sets.begin(), &kNeonDot);
  if (!kI8mm.IsPresent()) return sets;
  sets.insert(sets.begin(), &kNeonI8mm);
  if (kBf16.IsPresent()) sets.insert(sets.begin(), &kNeonBf16);
#endif
  return sets;
}

}  // namespace

const std::vector<const InstructionSet*>& InstructionSets() {
  static const std::vector<const InstructionSet*> sets = Detect();
  return sets;
}

}  // namespace mxmma::cpu
