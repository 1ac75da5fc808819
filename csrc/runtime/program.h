#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <utility>

#include "runtime/kernels.h"
#include "runtime/numa.h"

namespace treadle {

// An instruction set's kernels with the threads and memory that they run on.
struct Device {
  // Unless they are empty, `cpus` and `nodes` hold each thread's logical CPUs and NUMA node.
  Device(const std::string& instruction_set, int threads, const std::vector<std::vector<int>>& cpus,
         std::vector<int> nodes)
      : kernels(kernels_for(instruction_set)), pool(std::max(threads, 1)), nodes(std::move(nodes)) {
    pool.pin(cpus);
  }

  // Threads start on equal shares of a dense matrix's planes. Any of them may read an expert.
  Matrix allocate(Matrix matrix) {
    size_t bytes = kernels.matrix_bytes(matrix);
    matrix.memory = arena.take(bytes);
    auto place = matrix.experts == 1 ? divide_among_nodes : interleave_over_nodes;
    for (int plane = 0; plane < kPlanes; ++plane)
      place({matrix.memory.get() + bytes / kPlanes * plane, bytes / kPlanes}, nodes);
    return matrix;
  }

  const Kernels& kernels;
  ThreadPool pool;
  std::vector<int> nodes;
  Arena arena;
  std::shared_ptr<Buffer> temporaries[2] = {std::make_shared<Buffer>(), std::make_shared<Buffer>()};
  Scratch scratch;
  std::mutex mutex;  // the pool serves one caller at a time
};

// Kernel calls with their arguments, recorded once and replayed for each batch.
class Program {
 public:
  struct Cost {
    double seconds = 0;
    Work work;
  };

  Program(std::shared_ptr<Device> device, bool timed) : device_(std::move(device)), timed_(timed) {}

  template <class... Arguments>
  void record(void (*Kernels::*kernel)(const Step&, Arguments...),
              std::decay_t<Arguments>... arguments) {
    calls_.push_back([function = device_->kernels.*kernel, ... saved = std::move(arguments)](
                         const Step& step) { function(step, saved...); });
  }

  void record_call(std::function<void(const Step&)> call) { calls_.push_back(std::move(call)); }

  void run(const Batch& batch, const KvCache* cache) {
    std::lock_guard lock(device_->mutex);
    if (cache) cache->check(batch);
    costs_.resize(calls_.size());
    auto now = [&] { return timed_ ? Clock::now() : Clock::time_point(); };
    auto start = now();
    for (size_t i = 0; i < calls_.size(); ++i) {
      calls_[i](
          {device_->pool, batch, cache, device_->temporaries, device_->scratch, costs_[i].work});
      auto end = now();
      costs_[i].seconds += std::chrono::duration<double>(end - std::exchange(start, end)).count();
    }
  }

  // What each call has cost since the last time of asking.
  std::vector<Cost> take_costs() {
    std::lock_guard lock(device_->mutex);
    return std::exchange(costs_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<Device> device_;
  bool timed_;
  std::vector<std::function<void(const Step&)>> calls_;
  std::vector<Cost> costs_;
};

}  // namespace treadle
