// Detects the instruction sets that this CPU can run, and finds their kernels in this build.
#include <atomic>
#include <cstdio>
#include <cstdlib>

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

namespace treadle {
namespace {

struct InstructionSet {
  const char* name;
  bool (*is_supported)();
};

#if defined(__x86_64__)
#define HAS __builtin_cpu_supports

// No CPU has these two without F16C.
bool has_avx2() { return HAS("avx2") && HAS("fma"); }
bool has_avx512() { return has_avx2() && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }
bool has_avx512_vnni() { return has_avx512() && HAS("avx512vnni"); }

bool has_avx_vnni() {
  unsigned a, b, c, d;
  return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

// Returns whether the CPU has AMX and Linux grants this process the use of its tiles.
bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return has_avx512_vnni() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16TileInt8) == kBf16TileInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

constexpr InstructionSet kInstructionSets[] = {
    {"portable", [] { return true; }}, {"avx2", has_avx2},
    {"avx_vnni", has_avx_vnni},        {"avx512", has_avx512},
    {"avx512_vnni", has_avx512_vnni},  {"amx", has_amx},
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

constexpr InstructionSet kInstructionSets[] = {
    {"portable", [] { return true; }},
    {"neon", [] { return true; }},
    {"neon_dotprod", has_dotprod},
    {"neon_i8mm", [] { return has_dotprod() && has_i8mm(); }},
};
#endif

// Returns the instruction sets that this CPU and operating system can run, best last.
std::vector<const char*> supported_sets() {
  std::vector<const char*> names;
  for (const InstructionSet& isa : kInstructionSets)
    if (isa.is_supported()) names.push_back(isa.name);
  return names;
}

}  // namespace
}  // namespace treadle

#ifdef TREADLE_DETECT

// Prints the supported instruction sets. CMake runs this to choose the kernels of a native build.
int main() {
  for (const char* name : treadle::supported_sets()) std::puts(name);
}

#else

namespace treadle {

// CMake defines TREADLE_BUILT_KERNELS as one TREADLE_KERNELS(isa) for each set that it compiles.
#define TREADLE_KERNELS(isa)    \
  namespace isa {               \
  extern const Kernels kernels; \
  }
TREADLE_BUILT_KERNELS
#undef TREADLE_KERNELS

namespace {

// Returns the kernels for an instruction set, or null if this build lacks them.
const Kernels* find_kernels(const std::string& name) {
#define TREADLE_KERNELS(isa) \
  if (name == #isa) return &isa::kernels;
  TREADLE_BUILT_KERNELS
#undef TREADLE_KERNELS
  return nullptr;
}

// Warns on stderr if this build lacks the CPU's best kernels, unless TREADLE_ISA chooses a set.
void warn_if_best_is_missing() {
  const char* best = supported_sets().back();
  const char* requested = std::getenv("TREADLE_ISA");
  if (find_kernels(best) || (requested && *requested)) return;
  std::fprintf(stderr,
               "Warning: This CPU can run the %s kernels, but this build has only slower ones. "
               "Rebuild with `make -B serve`, or with `pip install .` for every CPU.\n",
               best);
}

}  // namespace

int preferred_num_planes() {
#if defined(__x86_64__)
  // Zen 5, which is AMD's family 26, reads a single stream fastest.
  static const bool is_zen5_or_later = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) &&
           (a >> 8 & 15) + (a >> 20 & 255) >= 26;
  }();
  if (is_zen5_or_later) return 1;
#endif
  return kMaxPlanes;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const char* name : supported_sets())
    if (find_kernels(name)) names.insert(names.begin(), name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  const Kernels* kernels = find_kernels(instruction_set);
  if (!kernels) throw std::invalid_argument("this build has no kernels for " + instruction_set);
  static std::atomic<bool> checked = false;
  if (!checked.exchange(true)) warn_if_best_is_missing();
  for (const char* name : supported_sets())
    if (name == instruction_set) return *kernels;
  throw std::invalid_argument("this CPU cannot run " + instruction_set);
}

}  // namespace treadle

#endif
