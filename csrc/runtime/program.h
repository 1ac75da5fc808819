// The CPU device, and the recorded list of kernel calls that makes up a model's forward pass.
#pragma once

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

  // Gives a matrix zeroed memory. Each plane of a dense matrix is divided among the NUMA nodes,
  // since threads start on equal shares of it. Experts are interleaved, since any thread may read
  // any of them.
  void allocate_matrix(PackedMatrix& matrix) {
    auto [expert_bytes, plane_bytes] = kernels.matrix_size(matrix);
    matrix.slot_bytes = expert_bytes;
    matrix.memory = arena.allocate(matrix.num_experts * expert_bytes);
    std::span rest(matrix.memory.get(), matrix.num_experts * expert_bytes);
    for (int plane = 0; matrix.num_experts == 1 && plane < matrix.num_planes; ++plane) {
      divide_among_nodes(rest.first(plane_bytes), numa_nodes);
      rest = rest.subspan(plane_bytes);
    }
    interleave_over_nodes(rest, numa_nodes);
  }

  // Returns kernel(), which runs outside any program, holding the lock. A trace gets it as `label`.
  auto run_now(const char* label, auto kernel) {
    std::lock_guard lock(mutex);
    if (pool.trace) pool.trace->end_pause();
    auto result = kernel();
    if (pool.trace) pool.trace->end_operation(label);
    return result;
  }

  const Kernels& kernels;
  ThreadPool pool;
  int pin_error, numa_error;  // why the system refused `cpus` or `numa_nodes`, or 0
  std::vector<int> numa_nodes;
  Arena arena;
  std::shared_ptr<Buffer> temporaries[3] = {std::make_shared<Buffer>(), std::make_shared<Buffer>(),
                                            std::make_shared<Buffer>()};
  Scratch scratch;
  std::mutex mutex;  // the pool serves one caller at a time
};

// A list of kernel calls with their arguments, which is recorded once and replayed for each batch.
class Program {
 public:
  using Function = std::function<void(const OpContext&)>;

  // Holds what one recorded call has cost. `seconds` stays zero unless the program is timed.
  struct Cost {
    std::string label;
    double seconds = 0;
    WorkCounters counters;
  };

  Program(std::shared_ptr<Device> device, bool timed) : device_(std::move(device)), timed_(timed) {}

  // Appends a call of `kernel`, and keeps a copy of its arguments.
  template <class... Arguments>
  void record(void (*Kernels::*kernel)(const OpContext&, Arguments...),
              std::decay_t<Arguments>... arguments) {
    record_call([function = device_->kernels.*kernel, ... saved = std::move(arguments)](
                    const OpContext& ctx) { function(ctx, saved...); });
  }

  // Appends a call of any function, such as a collective.
  void record_call(Function function) {
    calls_.push_back({std::move(function)});
    costs_.emplace_back();
  }

  // Merges the latest call into the one before, so that they share one parallel loop. Each must do
  // all its work in one `parallel_rows`, where a row reads only the same row of its inputs, and
  // neither may write to a buffer that the other uses for another tensor.
  void fuse_last_call() {
    require(calls_.size() > 1 && calls_.back().size() == 1, "there are no two calls to fuse");
    calls_.end()[-2].push_back(std::move(calls_.back().front()));
    costs_.end()[-2].label += ", " + costs_.back().label;
    calls_.pop_back();
    costs_.pop_back();
  }

  // Names the latest call, for profiles and traces.
  void set_label(std::string label) {
    require(!costs_.empty(), "there is no call to label");
    costs_.back().label = std::move(label);
  }

  // Runs the recorded calls in order, holding the device's lock. Any cache may be null. If the pool
  // has a trace, the calls go into that, and add nothing to their costs.
  void run(const Batch& batch, const KvCache* cache, const KvCache* window_cache,
           const StateCache* states) {
    std::lock_guard lock(device_->mutex);
    if (cache) cache->validate(batch);
    if (window_cache) window_cache->validate(batch);
    if (states) states->validate(batch);
    auto& trace = device_->pool.trace;
    if (trace) trace->end_pause();
    Stopwatch stopwatch;
    for (size_t i = 0; i < calls_.size(); ++i) {
      WorkCounters traced;
      run_call(calls_[i], {device_->pool, batch, cache, device_->temporaries, device_->scratch,
                           trace ? traced : costs_[i].counters, nullptr, window_cache, states});
      if (trace) trace->end_operation(costs_[i].label, traced.bytes);
      else if (timed_) costs_[i].seconds += stopwatch.lap();
    }
  }

  // Returns each call's accumulated cost, and resets the counts.
  std::vector<Cost> take_costs() {
    std::lock_guard lock(device_->mutex);
    std::vector<Cost> taken = costs_;
    for (Cost& cost : costs_) cost.seconds = 0, cost.counters = {};
    return taken;
  }

 private:
  using Call = std::vector<Function>;  // has several if they are fused

  static void run_call(const Call& call, const OpContext& ctx) {
    if (call.size() == 1) return call.front()(ctx);
    auto run_fused = [&](FusedLoop& loop) {
      OpContext fused_ctx = ctx;
      fused_ctx.fused = &loop;
      for (const Function& function : call) function(fused_ctx);
    };
    FusedLoop plan;
    run_fused(plan);
    require(plan.values_per_row > 0, "only row-wise calls can be fused");
    for_each_row_range(ctx.pool, plan.num_rows, plan.values_per_row, [&](int begin, int end) {
      FusedLoop task{.is_planning = false, .begin = begin, .end = end};
      run_fused(task);
    });
  }

  std::shared_ptr<Device> device_;
  bool timed_;
  std::vector<Call> calls_;
  std::vector<Cost> costs_;
};

}  // namespace treadle
