// Microbenchmarks that measure the machine's roofline: its memory bandwidth, and its peak rate in
// each arithmetic.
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
// reads as many streams at once as a matrix has planes.
inline double memory_bandwidth(ThreadPool& pool, size_t bytes) {
  constexpr size_t kTaskBytes = 4 << 20, kPrefetchBytes = 1 << 10;
  size_t stream_bytes = kTaskBytes / preferred_num_planes();
  int num_tasks = int(ceil_div(bytes, kTaskBytes));
  Memory memory = reserve_memory(num_tasks * kTaskBytes);
  auto task_memory = [&](int task) { return memory.get() + task * kTaskBytes; };
  pool.for_each(num_tasks,
                [&](int task, Scratch&) { std::memset(task_memory(task), 1, kTaskBytes); });
  return best_rate(pool, num_tasks, kTaskBytes, [&](int task) {
    VecU32 sum{};
    for (size_t offset = 0; offset < stream_bytes; offset += kCacheLineBytes) {
      for (size_t start = 0; start < kTaskBytes; start += stream_bytes) {
        const std::byte* line = task_memory(task) + start + offset;
        __builtin_prefetch(line + kPrefetchBytes, 0, 2);
        for (size_t i = 0; i < kCacheLineBytes; i += sizeof sum) sum += load<VecU32>(line + i);
      }
    }
    return reduce_sum(VecF32(sum));
  });
}

// Returns the operations per second that all threads together reach with step(sums, operands,
// input), which does `ops_per_vector` of them on each of one row's accumulators.
template <class Acc>
double peak_ops_per_second(ThreadPool& pool, int ops_per_vector, auto step) {
  constexpr int kNumSteps = 100'000, kNumRegisters = kTileRows * kTilePanels;
  return best_rate(
      pool, 16 * pool.size(), double(kNumSteps) * kNumRegisters * ops_per_vector, [&](int) {
        Acc sums[kTileRows][kTilePanels] = {};
        VecU32 operands[kTilePanels] = {};
        for (int i = 0; i < kNumSteps; ++i) {
          TREADLE_UNROLL for (int r = 0; r < kTileRows; ++r) {
            TREADLE_UNROLL for (VecU32& operand : operands) operand = keep_in_register(operand);
            step(sums[r], operands, operands[0]);
          }
        }
        VecU32 total{};
        for_each_in_tile<kTileRows>([&](int r, int p) { total += VecU32(sums[r][p]); });
        return reduce_sum(VecF32(total));
      });
}

#ifdef TREADLE_AMX
// Returns the operations per second that all threads together reach on AMX's bfloat16 tiles.
inline double peak_tile_ops_per_second(ThreadPool& pool) {
  constexpr double kNumSteps = 10'000, kOpsPerStep = 2. * 2 * kAmxRows * kTilePanels * kLanes * 32;
  return best_rate(pool, 16 * pool.size(), kNumSteps * kOpsPerStep, [](int) {
    AmxTileScope tile_scope;
    StripAcc sums[2 * kAmxRows] = {};
    AccumulatorTiles<true>::load(sums);
    load_weight_tiles(sums);
    for (int i = 0; i < kNumSteps; ++i) AccumulatorTiles<true>::multiply_add(sums, kAmxStride);
    AccumulatorTiles<true>::store(sums);
    return sums[0][0][0];
  });
}
#endif

// Returns the most bytes read, and the most operations of each arithmetic, that fit in a second.
// The int8 peak is that of vectors, even with AMX. Without AMX the bfloat16 peak is zero.
inline WorkCounters measure_roofline(ThreadPool& pool, size_t bytes) {
  WorkCounters peaks{memory_bandwidth(pool, bytes)};
  peaks.ops_in(Arithmetic::kFloat32) =
      peak_ops_per_second<VecF32>(pool, 2 * kLanes, [](auto& sums, auto& x, VecU32 y) {
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          sums[p] = keep_in_register(tile_fma(VecF32(x[p]), VecF32(y), sums[p]));
        }
      });
  peaks.ops_in(Arithmetic::kInt16) = peak_ops_per_second<VecI32>(
      pool, 4 * kLanes, [](auto& sums, auto& x, VecU32 y) { dot_i16_row(sums, x, y); });
  peaks.ops_in(Arithmetic::kInt8) = peak_ops_per_second<DotAcc>(
      pool, 8 * kLanes, [](auto& sums, auto& x, VecU32 y) { dot_i8_row(sums, x, y); });
#ifdef TREADLE_AMX
  peaks.ops_in(Arithmetic::kBfloat16) = peak_tile_ops_per_second(pool);
#endif
  return peaks;
}

}  // namespace treadle::TREADLE_ISA
