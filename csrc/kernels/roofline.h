// Microbenchmarks that measure the machine's roofline: its memory bandwidth, and its peak rates of
// float and int8 arithmetic.
#pragma once

#include <chrono>

#include "formats/formats.h"
#include "runtime/kernels.h"

namespace treadle::TREADLE_ISA {

// Runs task(index) for all tasks in parallel, eight times over, and returns the highest rate of
// work per second. Each task's result is stored, so that the compiler cannot drop it.
inline double best_rate(ThreadPool& pool, int num_tasks, double work_per_task, auto task) {
  double best = 0;
  for (int round = 0; round < 8; ++round) {
    auto start = std::chrono::steady_clock::now();
    pool.for_each(num_tasks,
                  [&](int index, Scratch& scratch) { *scratch.get<float>(1) = task(index); });
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, num_tasks * work_per_task / elapsed.count());
  }
  return best;
}

// Returns the bytes per second that all threads together read from a buffer of `bytes`. Each thread
// reads several streams at once, which is faster than reading one.
inline double memory_bandwidth(ThreadPool& pool, size_t bytes) {
  constexpr size_t kTaskBytes = 4 << 20, kStreamBytes = kTaskBytes / kNumPlanes,
                   kPrefetchBytes = 1 << 10;
  int num_tasks = int(ceil_div(bytes, kTaskBytes));
  Memory memory = reserve_memory(num_tasks * kTaskBytes);
  auto task_memory = [&](int task) { return memory.get() + task * kTaskBytes; };
  pool.for_each(num_tasks,
                [&](int task, Scratch&) { std::memset(task_memory(task), 1, kTaskBytes); });
  return best_rate(pool, num_tasks, kTaskBytes, [&](int task) {
    VecU32 sum{};
    for (size_t offset = 0; offset < kStreamBytes; offset += kCacheLineBytes) {
      TREADLE_UNROLL for (int stream = 0; stream < kNumPlanes; ++stream) {
        const std::byte* line = task_memory(task) + stream * kStreamBytes + offset;
        __builtin_prefetch(line + kPrefetchBytes, 0, 2);
        for (size_t i = 0; i < kCacheLineBytes; i += sizeof sum) sum += load<VecU32>(line + i);
      }
    }
    return reduce_sum(VecF32(sum));
  });
}

// Returns the operations per second that all threads together reach with step(acc, operand), which
// does `ops_per_step` of them on one accumulator.
template <class Acc>
double peak_ops_per_second(ThreadPool& pool, int ops_per_step, auto step) {
  constexpr int kNumSteps = 100'000, kNumRegisters = kTileRows * kTilePanels;
  return best_rate(
      pool, 16 * pool.size(), double(kNumSteps) * kNumRegisters * ops_per_step, [&](int) {
        Acc sums[kTileRows][kTilePanels] = {};
        VecU32 operand{};
        for (int i = 0; i < kNumSteps; ++i) {
          for_each_in_tile<kTileRows>([&](int r, int p) {
            operand = keep_in_register(operand);
            sums[r][p] = keep_in_register(step(sums[r][p], operand));
          });
        }
        for_each_in_tile<kTileRows>([&](int r, int p) { operand += VecU32(sums[r][p]); });
        return reduce_sum(VecF32(operand));
      });
}

// Returns the most bytes read, float operations and integer operations that fit in a second.
inline WorkCounters measure_roofline(ThreadPool& pool, size_t bytes) {
  return {
      memory_bandwidth(pool, bytes),
      peak_ops_per_second<VecF32>(
          pool, 2 * kLanes, [](VecF32 sums, VecU32 x) { return fma(VecF32(x), VecF32(x), sums); }),
      peak_ops_per_second<DotAcc>(pool, 8 * kLanes,
                                  [](DotAcc sums, VecU32 x) { return dot_i8(sums, x, x); }),
  };
}

}  // namespace treadle::TREADLE_ISA
