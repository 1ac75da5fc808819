#include "runtime/numa.h"

#include <climits>
#include <cstdint>

#include "runtime/common.h"
#include "runtime/memory.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace treadle {
namespace {

enum Policy { kPreferred = 1, kInterleave = 3 };  // MPOL_*, without needing libnuma's header

// Takes the huge pages that start within `memory`.
void bind(std::span<std::byte> memory, [[maybe_unused]] Policy policy, std::span<const int> nodes) {
  constexpr int kMostNodes = 1024, kBits = sizeof(unsigned long) * CHAR_BIT;
  [[maybe_unused]] unsigned long mask[kMostNodes / kBits] = {};
  for (int node : nodes) {
    require(node >= 0 && node < kMostNodes, "no such NUMA node");
    mask[node / kBits] |= 1ul << node % kBits;
  }
  uintptr_t begin = round_up(uintptr_t(memory.data()), kHugePage);
  uintptr_t end = round_up(uintptr_t(memory.data()) + memory.size(), kHugePage);
  if (begin == end || nodes.empty()) return;
#ifdef __linux__
  syscall(SYS_mbind, begin, end - begin, policy, mask, kMostNodes + 1, 0);
#endif
}

}  // namespace

void divide_among_nodes(std::span<std::byte> memory, std::span<const int> nodes) {
  auto start = [&](size_t part) { return memory.size() * part / nodes.size(); };
  for (size_t i = 0; i < nodes.size(); ++i)
    bind(memory.subspan(start(i), start(i + 1) - start(i)), kPreferred, nodes.subspan(i, 1));
}

void interleave_over_nodes(std::span<std::byte> memory, std::span<const int> nodes) {
  bind(memory, kInterleave, nodes);
}

}  // namespace treadle
