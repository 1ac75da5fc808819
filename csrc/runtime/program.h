#pragma once

#include <functional>
#include <mutex>

#include "runtime/kernels.h"

namespace treadle {

// An instruction set's kernels with the threads and memory that they run on.
struct Device {
  Device(const std::string& instruction_set, int threads)
      : kernels(kernels_for(instruction_set)), pool(std::max(threads, 1)) {}

  const Kernels& kernels;
  ThreadPool pool;
  Arena arena;
  std::shared_ptr<Buffer> temporaries[2] = {std::make_shared<Buffer>(), std::make_shared<Buffer>()};
  std::mutex mutex;  // the pool serves one caller at a time
};

// Kernel calls with their arguments, recorded once and replayed for each batch.
class Program {
 public:
  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  template <class... Arguments>
  void record(void (*Kernels::*kernel)(const Step&, Arguments...),
              std::decay_t<Arguments>... arguments) {
    calls_.push_back([function = device_->kernels.*kernel, ... saved = std::move(arguments)](
                         const Step& step) { function(step, saved...); });
  }

  void run(const Batch& batch, const KvCache* cache) const {
    std::lock_guard lock(device_->mutex);
    if (cache) cache->check(batch);
    Step step{device_->pool, batch, cache, device_->temporaries};
    for (const auto& call : calls_) call(step);
  }

 private:
  std::shared_ptr<Device> device_;
  std::vector<std::function<void(const Step&)>> calls_;
};

}  // namespace treadle
