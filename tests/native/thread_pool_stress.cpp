// Stresses the thread pool with the number of threads that its argument gives, and prints how many
// loops ran. Built with ThreadSanitizer. The tasks share only plain data, and no locks or atomics,
// so the sanitizer reports any ordering that the pool fails to provide.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "runtime/thread_pool.h"

using namespace treadle;

namespace {

constexpr int kNumPools = 4, kLoopsPerPool = 250, kMaxTasks = 200;
constexpr std::chrono::milliseconds kIdleTime{10};  // longer than the workers spin before sleeping

void check(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

// Runs loops on one pool. Each loop reads what other threads wrote in the loop before.
class StressTest {
 public:
  explicit StressTest(int num_threads) : pool_(num_threads) {}

  ThreadPool& pool() { return pool_; }

  // Checks that each task runs exactly once, through for_each() or through run().
  void run_loop(int num_tasks, bool use_for_each) {
    auto body = [&](int task, Scratch& scratch) {
      int* value = scratch.get<int>(task + 1) + task;
      *value = inputs_[num_tasks - 1 - task];
      if (task % 16 == 0) std::this_thread::yield();  // lets workers join in on few cores too
      outputs_[task] = *value + 1;
      ++num_runs_[task];
    };
    if (use_for_each) {
      pool_.for_each(num_tasks, body);
    } else {
      pool_.run(num_tasks, [&](auto& worker) {
        for (int task; worker.next(task);) body(task, worker.scratch);
      });
    }
    for (int task = 0; task < kMaxTasks; ++task)
      check(num_runs_[task] == (task < num_tasks), "a task did not run exactly once");
    for (int task = 0; task < num_tasks; ++task)
      check(outputs_[task] == inputs_[num_tasks - 1 - task] + 1, "a task read a stale input");
    std::ranges::fill(num_runs_, 0);
    inputs_.swap(outputs_);
  }

  // Checks that an exception reaches the caller when several tasks throw, and no task runs twice.
  void run_failing_loop(int num_tasks) {
    bool caught = false;
    try {
      pool_.for_each(num_tasks, [&](int task, Scratch&) {
        ++num_runs_[task];
        if (task % 8 != 0) return;
        std::this_thread::yield();
        throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      caught = true;
    }
    check(caught == (num_tasks > 0), "an exception was lost, or thrown again");
    check(std::ranges::max(num_runs_) <= 1, "a task ran twice");
    std::ranges::fill(num_runs_, 0);
  }

  // Checks that every worker takes part, by holding each task until all of them have begun. The
  // counter is relaxed, so it adds no ordering. Hangs if a sleeping worker is not woken.
  void run_on_every_thread() {
    std::atomic<int> num_started = 0;
    pool_.for_each(pool_.size(), [&](int task, Scratch&) {
      num_started.fetch_add(1, std::memory_order_relaxed);
      while (num_started.load(std::memory_order_relaxed) < pool_.size()) std::this_thread::yield();
      outputs_[task] = inputs_[task] + 1;
    });
    for (int task = 0; task < pool_.size(); ++task)
      check(outputs_[task] == inputs_[task] + 1, "a worker's write was lost");
  }

  // Checks that a loop calls its body on no more threads than it has tasks, however long they last.
  void run_narrow_loop(int num_tasks) {
    std::atomic<int> num_joined = 0;
    pool_.run(num_tasks, [&](auto& worker) {
      num_joined.fetch_add(1, std::memory_order_relaxed);
      for (int task; worker.next(task);) std::this_thread::sleep_for(kIdleTime);
    });
    check(num_joined <= num_tasks, "a loop roused more threads than it had tasks");
  }

 private:
  std::vector<int> inputs_ = std::vector<int>(kMaxTasks), outputs_ = inputs_, num_runs_ = inputs_;
  ThreadPool pool_;
};

}  // namespace

int main(int argc, char** argv) {
  int num_threads = argc == 2 ? std::atoi(argv[1]) : 0;
  check(num_threads > 0 && num_threads <= kMaxTasks, "usage: thread_pool_stress NUM_THREADS");
  std::mt19937 random;
  int num_loops = 0;
  for (int round = 0; round < kNumPools; ++round) {
    {
      ThreadPool unused(num_threads);
    }  // is destroyed while its workers start
    StressTest test(num_threads);
    if (round == 0) test.pool().pin({{0}, {0}});
    for (int loop = 0; loop < kLoopsPerPool; ++loop, ++num_loops) {
      int num_tasks = random() % (random() % 2 ? 4 : kMaxTasks + 1);
      if (loop % 50 == 25) {
        std::this_thread::sleep_for(kIdleTime);
        test.run_on_every_thread();
        test.run_narrow_loop(2);
      } else if (loop % 50 == 30) {
        test.pool().trace.emplace(1 + random() % 128);
        test.run_loop(num_tasks, true);
        test.run_failing_loop(num_tasks);
        test.pool().trace.reset();
      } else if (loop % 50 == 40) {  // the callers may differ, one at a time
        std::thread([&] { test.run_loop(num_tasks, true); }).join();
      } else if (loop % 10 == 3) {
        test.run_failing_loop(num_tasks);
      } else {
        if (loop % 50 == 10) std::this_thread::sleep_for(kIdleTime);
        test.run_loop(num_tasks, random() % 2);
      }
    }
    // Half of the pools are destroyed while their workers sleep, and half while they spin.
    if (round % 2) std::this_thread::sleep_for(kIdleTime);
  }
  std::printf("%d\n", num_loops);
}
