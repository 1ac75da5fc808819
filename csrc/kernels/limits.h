// Measures what the machine can do, with loops that do nothing else.
#pragma once

#include <chrono>

#include "formats/formats.h"
#include "runtime/kernels.h"

namespace treadle::TREADLE_ISA {

// The best rate, over a few rounds, of tasks that each do `amount` of work.
inline double best_rate(ThreadPool& pool, int tasks, double amount, auto task) {
  double best = 0;
  for (int round = 0; round < 8; ++round) {
    auto start = std::chrono::steady_clock::now();
    pool.for_each(tasks,
                  [&](int index, Scratch& scratch) { *scratch.get<float>(1) = task(index); });
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, tasks * amount / elapsed.count());
  }
  return best;
}

// Each thread reads several streams at once, which gives more than one does.
inline double memory_bandwidth(ThreadPool& pool, size_t bytes) {
  constexpr size_t kTaskBytes = 4 << 20, kStreamBytes = kTaskBytes / kPlanes, kAhead = 1 << 10;
  int tasks = int(ceil_div(bytes, kTaskBytes));
  Memory memory = reserve_memory(tasks * kTaskBytes);
  auto part = [&](int task) { return memory.get() + task * kTaskBytes; };
  pool.for_each(tasks, [&](int task, Scratch&) { std::memset(part(task), 1, kTaskBytes); });
  return best_rate(pool, tasks, kTaskBytes, [&](int task) {
    Words sum{};
    for (size_t offset = 0; offset < kStreamBytes; offset += kCacheLine) {
      TREADLE_UNROLL for (int stream = 0; stream < kPlanes; ++stream) {
        const std::byte* line = part(task) + stream * kStreamBytes + offset;
        __builtin_prefetch(line + kAhead, 0, 2);
        for (size_t i = 0; i < kCacheLine; i += sizeof sum) sum += load<Words>(line + i);
      }
    }
    return sum_lanes(Vec(sum));
  });
}

// Operations a second of `step`, which does `operations` of them on one register of sums.
template <class Sums>
double arithmetic_peak(ThreadPool& pool, int operations, auto step) {
  constexpr int kSteps = 100'000, kRegisters = kTileRows * kTilePanels;
  return best_rate(pool, 16 * pool.size(), double(kSteps) * kRegisters * operations, [&](int) {
    Sums sums[kTileRows][kTilePanels] = {};
    Words operand{};
    for (int i = 0; i < kSteps; ++i) {
      for_tile<kTileRows>([&](int r, int p) {
        operand = pinned(operand);
        sums[r][p] = pinned(step(sums[r][p], operand));
      });
    }
    for_tile<kTileRows>([&](int r, int p) { operand += Words(sums[r][p]); });
    return sum_lanes(Vec(operand));
  });
}

inline Work measure_limits(ThreadPool& pool, size_t bytes) {
  return {
      memory_bandwidth(pool, bytes),
      arithmetic_peak<Vec>(pool, 2 * kLanes,
                           [](Vec sums, Words x) { return fma(Vec(x), Vec(x), sums); }),
      arithmetic_peak<DotSums>(pool, 8 * kLanes,
                               [](DotSums sums, Words x) { return dot(sums, x, x); }),
  };
}

}  // namespace treadle::TREADLE_ISA
