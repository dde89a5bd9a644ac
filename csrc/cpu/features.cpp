// What this processor has. The portable library answers, before any other is loaded.
#include "common/abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace minbert {
namespace {

// minbert_fast/ops/abi.py lists these in the same order.
enum Feature { kAmd, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx, kArmDot };

}  // namespace

// A bit for each Feature.
MINBERT_EXPORT int32_t minbert_features() {
  int32_t features = 0;
  [[maybe_unused]] const auto note = [&](Feature feature, bool has) { features |= has << feature; };
#if defined(__x86_64__)
  // These also ask whether the system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // Older compilers have no names for the rest.
  struct {
    unsigned eax, ebx, ecx, edx;
  } first{}, second{};
  __get_cpuid_count(7, 0, &first.eax, &first.ebx, &first.ecx, &first.edx);
  if (first.eax > 0) __get_cpuid_count(7, 1, &second.eax, &second.ebx, &second.ecx, &second.edx);
  constexpr unsigned kAmxBits = 1 << 22 | 1 << 24 | 1 << 25;  // bf16, tiles and int8.
  note(kAmd, __builtin_cpu_is("amd"));
  note(kAvx2, avx2);
  note(kAvxVnni, avx2 && (second.eax & 1 << 4));
  note(kAvx512, avx512);
  note(kAvx512Vnni, avx512 && (first.ecx & 1 << 11));
  note(kAvx512Bf16, avx512 && (second.eax & 1 << 5));
  note(kAmx, avx512 && (first.edx & kAmxBits) == kAmxBits);
#elif defined(__aarch64__) && defined(__linux__)
  note(kArmDot, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(__aarch64__) && defined(__APPLE__)
  note(kArmDot, true);
#endif
  return features;
}

// Linux ends a process that uses AMX without asking. The answer holds for all its threads.
MINBERT_EXPORT int32_t minbert_request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace minbert
