#include "runtime/numa.h"

#include <cerrno>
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

// Applies a NUMA policy to the huge pages that start within `memory`. Returns 0, or the error
// number of a refusal.
int set_policy(std::span<std::byte> memory, [[maybe_unused]] Policy policy,
               std::span<const int> nodes) {
  constexpr int kMaxNodes = 1024, kBitsPerWord = sizeof(unsigned long) * CHAR_BIT;
  [[maybe_unused]] unsigned long mask[kMaxNodes / kBitsPerWord] = {};
  for (int node : nodes) {
    require(node >= 0 && node < kMaxNodes, "no such NUMA node");
    mask[node / kBitsPerWord] |= 1ul << node % kBitsPerWord;
  }
  uintptr_t begin = round_up(uintptr_t(memory.data()), kHugePageBytes);
  uintptr_t end = round_up(uintptr_t(memory.data()) + memory.size(), kHugePageBytes);
  if (begin == end || nodes.empty()) return 0;
#ifdef __linux__
  return syscall(SYS_mbind, begin, end - begin, policy, mask, kMaxNodes + 1, 0) ? errno : 0;
#else
  return ENOTSUP;
#endif
}

}  // namespace

int probe_nodes(std::span<const int> nodes) {
  if (nodes.empty()) return 0;
  Memory memory = reserve_memory(kHugePageBytes);
  for (const int& node : nodes)
    if (int error = set_policy({memory.get(), kHugePageBytes}, kPreferred, {&node, 1}))
      return error;
  return 0;
}

void divide_among_nodes(std::span<std::byte> memory, std::span<const int> nodes) {
  auto part_start = [&](size_t part) { return memory.size() * part / nodes.size(); };
  for (size_t i = 0; i < nodes.size(); ++i)
    set_policy(memory.subspan(part_start(i), part_start(i + 1) - part_start(i)), kPreferred,
               nodes.subspan(i, 1));
}

void interleave_over_nodes(std::span<std::byte> memory, std::span<const int> nodes) {
  set_policy(memory, kInterleave, nodes);
}

}  // namespace treadle
