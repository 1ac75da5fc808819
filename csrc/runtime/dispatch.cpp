#include "runtime/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#define TREADLE_KERNELS(name)   \
  namespace name {              \
  extern const Kernels kernels; \
  }

namespace treadle {

TREADLE_KERNELS(portable)
TREADLE_KERNELS(avx2)
TREADLE_KERNELS(avx512)
TREADLE_KERNELS(avx512_vnni)
TREADLE_KERNELS(amx)
TREADLE_KERNELS(neon)
TREADLE_KERNELS(neon_dotprod)
TREADLE_KERNELS(neon_i8mm)

namespace {

struct Choice {
  const char* name;
  const Kernels* kernels;
  bool (*offered)();  // given that the choice before it is
};

#if defined(__x86_64__)
#define HAS __builtin_cpu_supports

[[maybe_unused]] bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileInt8) == kBf16TileInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

constexpr Choice kChoices[] = {
    {"portable", &portable::kernels, [] { return true; }},
    // No CPU has these two without F16C.
    {"avx2", &avx2::kernels, [] { return HAS("avx2") && HAS("fma"); }},
#ifndef TREADLE_NO_AVX512
    {"avx512", &avx512::kernels,
     [] { return HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }},
    {"avx512_vnni", &avx512_vnni::kernels, [] { return bool(HAS("avx512vnni")); }},
    {"amx", &amx::kernels, has_amx},
#endif
};
#else
#ifdef __APPLE__
bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
bool has_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

constexpr Choice kChoices[] = {
    {"portable", &portable::kernels, [] { return true; }},
    {"neon", &neon::kernels, [] { return true; }},
    {"neon_dotprod", &neon_dotprod::kernels, has_dotprod},
    {"neon_i8mm", &neon_i8mm::kernels, has_i8mm},
};
#endif

std::span<const Choice> supported() {
  size_t count = 0;
  while (count < std::size(kChoices) && kChoices[count].offered()) ++count;
  return {kChoices, count};
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : supported()) names.insert(names.begin(), choice.name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Choice& choice : supported())
    if (choice.name == instruction_set) return *choice.kernels;
  throw std::invalid_argument("this CPU cannot run " + instruction_set);
}

}  // namespace treadle
