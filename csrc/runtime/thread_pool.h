#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/common.h"
#include "runtime/memory.h"

namespace treadle {

// Runs numbered tasks on the calling thread and its helpers. Each thread starts on a contiguous
// share and then steals, and the caller waits only for helpers that joined in, so a helper that has
// lost its core to another process delays nobody. Idle helpers spin briefly, then sleep.
class ThreadPool {
 public:
  class alignas(2 * kCacheLine) Worker {
   public:
    // Claims a task, or returns false when none is left.
    bool next(int& task) {
      if (next_ == end_ && !claim()) return false;
      task = next_++;
      return true;
    }

    Scratch scratch;

   private:
    friend ThreadPool;
    bool claim();

    ThreadPool* pool_ = nullptr;
    int next_ = 0, end_ = 0;  // the tasks that it has claimed
    // This worker's unclaimed tasks: the first in the low half, the end in the high half.
    std::atomic<uint64_t> share_ = 0;
  };

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(workers_.size()); }

  // Keeps each helper on its entry's logical CPUs, where the system allows. The first entry stands
  // for the caller, whose thread is not ours to pin: it finds that core free.
  void pin(const std::vector<std::vector<int>>& cpus);

  // Calls body(worker) on each thread that joins; it must claim tasks until none is left.
  template <class Body>
  void run(int tasks, Body body) {
    run(tasks, &body, [](void* erased, Worker& worker) { (*static_cast<Body*>(erased))(worker); });
  }

  // Calls body(task, scratch) once for each task.
  void for_each(int tasks, auto body) {
    run(tasks, [&](Worker& worker) {
      for (int task; worker.next(task);) body(task, worker.scratch);
    });
  }

 private:
  using Call = void (*)(void*, Worker&);

  void run(int tasks, void* body, Call call);
  void work(Worker& worker) noexcept;
  void help(Worker& worker);
  void stop();

  std::vector<Worker> workers_;
  std::vector<std::thread> helpers_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;

  alignas(2 * kCacheLine) std::atomic<uint32_t> job_ = 0;  // odd while a job is open
  std::atomic<int> joined_ = 0, sleeping_ = 0;
  std::atomic<bool> stopping_ = false;
  void* body_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace treadle
