#include "runtime/kernels.h"

#define TREADLE_KERNELS(name)   \
  namespace name {              \
  extern const Kernels kernels; \
  }

namespace treadle {

TREADLE_KERNELS(portable)
TREADLE_KERNELS(avx2)
TREADLE_KERNELS(avx512)
TREADLE_KERNELS(neon)

namespace {

using Choices = std::vector<std::pair<std::string, const Kernels*>>;

Choices supported() {
  Choices choices;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  bool has_avx2 = HAS("avx2") && HAS("fma");  // no CPU has these without F16C
  bool has_avx512 = has_avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (has_avx512) choices.emplace_back("avx512", &avx512::kernels);
  if (has_avx2) choices.emplace_back("avx2", &avx2::kernels);
#else
  choices.emplace_back("neon", &neon::kernels);
#endif
  choices.emplace_back("portable", &portable::kernels);
  return choices;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto& choice : supported()) names.push_back(choice.first);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (auto& [name, kernels] : supported())
    if (name == instruction_set) return *kernels;
  throw std::invalid_argument("this CPU cannot run " + instruction_set);
}

}  // namespace treadle
