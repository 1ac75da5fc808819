// The CPU device, and the recorded list of kernel calls that makes up a model's forward pass.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <utility>

#include "runtime/kernels.h"
#include "runtime/numa.h"

namespace treadle {

// Holds one instruction set's kernels, with the threads and memory that they run on.
struct Device {
  // Unless they are empty, `cpus` and `numa_nodes` hold each thread's logical CPUs and NUMA node.
  Device(const std::string& instruction_set, int num_threads,
         const std::vector<std::vector<int>>& cpus, std::vector<int> numa_nodes)
      : kernels(kernels_for(instruction_set)),
        pool(std::max(num_threads, 1)),
        pin_error(pool.pin(cpus)),
        numa_error(probe_nodes(numa_nodes)),
        numa_nodes(std::move(numa_nodes)) {}

  // Returns `matrix` with memory allocated for it. Each plane of a dense matrix is divided among
  // the NUMA nodes, since threads start on equal shares of it. Experts are interleaved, since any
  // thread may read any of them.
  PackedMatrix allocate_matrix(PackedMatrix matrix) {
    size_t bytes = kernels.matrix_bytes(matrix);
    matrix.memory = arena.allocate(bytes);
    auto place = matrix.num_experts == 1 ? divide_among_nodes : interleave_over_nodes;
    for (int plane = 0; plane < kNumPlanes; ++plane)
      place({matrix.memory.get() + bytes / kNumPlanes * plane, bytes / kNumPlanes}, numa_nodes);
    return matrix;
  }

  const Kernels& kernels;
  ThreadPool pool;
  int pin_error, numa_error;  // why the system refused `cpus` or `numa_nodes`, or 0
  std::vector<int> numa_nodes;
  Arena arena;
  std::shared_ptr<Buffer> temporaries[2] = {std::make_shared<Buffer>(), std::make_shared<Buffer>()};
  Scratch scratch;
  std::mutex mutex;  // the pool serves one caller at a time
};

// A list of kernel calls with their arguments, which is recorded once and replayed for each batch.
class Program {
 public:
  // Holds what one recorded call has cost. `seconds` stays zero unless the program is timed.
  struct Cost {
    double seconds = 0;
    WorkCounters counters;
  };

  Program(std::shared_ptr<Device> device, bool timed) : device_(std::move(device)), timed_(timed) {}

  // Appends a call of `kernel`, and keeps a copy of its arguments.
  template <class... Arguments>
  void record(void (*Kernels::*kernel)(const OpContext&, Arguments...),
              std::decay_t<Arguments>... arguments) {
    calls_.push_back([function = device_->kernels.*kernel, ... saved = std::move(arguments)](
                         const OpContext& ctx) { function(ctx, saved...); });
  }

  // Appends a call of any function, such as a collective.
  void record_call(std::function<void(const OpContext&)> call) {
    calls_.push_back(std::move(call));
  }

  // Runs the recorded calls in order, holding the device's lock. `cache` may be null.
  void run(const Batch& batch, const KvCache* cache) {
    std::lock_guard lock(device_->mutex);
    if (cache) cache->validate(batch);
    costs_.resize(calls_.size());
    auto now = [&] { return timed_ ? Clock::now() : Clock::time_point(); };
    auto start = now();
    for (size_t i = 0; i < calls_.size(); ++i) {
      calls_[i]({device_->pool, batch, cache, device_->temporaries, device_->scratch,
                 costs_[i].counters});
      auto end = now();
      costs_[i].seconds += std::chrono::duration<double>(end - std::exchange(start, end)).count();
    }
  }

  // Returns each call's accumulated cost, and resets the counts.
  std::vector<Cost> take_costs() {
    std::lock_guard lock(device_->mutex);
    return std::exchange(costs_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<Device> device_;
  bool timed_;
  std::vector<std::function<void(const OpContext&)>> calls_;
  std::vector<Cost> costs_;
};

}  // namespace treadle
