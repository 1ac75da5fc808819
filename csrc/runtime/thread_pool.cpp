#include "runtime/thread_pool.h"

#include <pthread.h>

#include <cerrno>
#include <chrono>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace treadle {
namespace {

// Idle threads spin for this long, so that they stay awake while Python runs between two steps.
constexpr std::chrono::milliseconds kSpinTime{2};
constexpr int kPausesPerYield = 128;

// Makes this thread treat subnormal floats as zero while it is in scope. They are a hundred times
// slower, and every thread must treat them alike.
class FlushSubnormals {
#ifdef __x86_64__
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#else
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_ = read();

 public:
  FlushSubnormals() { write(saved_ | kFlushBits); }
  ~FlushSubnormals() { write(saved_); }
};

// Polls `ready` for a few microseconds and returns true if it holds. Otherwise yields the core and
// returns false.
bool spin(auto ready) {
  for (int i = 0; i < kPausesPerYield; ++i) {
    if (ready()) return true;
#ifdef __x86_64__
    _mm_pause();
#else
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Returns the first task of a share, when `num_tasks` are divided evenly into `num_shares`.
uint64_t share_start(uint64_t share, int num_shares, int num_tasks) {
  return ceil_div(share * num_tasks, num_shares);
}

}  // namespace

// Hands out one share of a traced loop, a task at a time. The first task's time includes whatever
// the body does to get ready, which each thread has to repeat.
struct ThreadPool::Worker::TimedShare {
  Trace::Share& seconds;
  int begin, end;
  Stopwatch stopwatch = {};

  bool claim(Worker& worker) {
    if (worker.end_ > begin) seconds[worker.end_ - 1 - begin] = float(stopwatch.lap());
    if (worker.end_ == end) return false;
    ++worker.end_;
    return true;
  }
};

// Claims a quarter of the tasks left in this worker's range or, if that is empty, in another's.
// That takes few atomic operations at first, and balances finely at the end. Returns false if all
// ranges are empty.
bool ThreadPool::Worker::claim() {
  if (timed_share_) return timed_share_->claim(*this);
  auto& workers = pool_->workers_;
  Worker* owner = this;
  do {
    uint64_t range = owner->unclaimed_.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      uint64_t count = ceil_div((range >> 32) - uint32_t(range), 4);
      // Steal from the end of a range, which leaves its owner's prefetched stream alone.
      uint64_t remaining = owner == this ? range + count : range - (count << 32);
      if (owner->unclaimed_.compare_exchange_weak(range, remaining, std::memory_order_relaxed)) {
        next_ = int(owner == this ? uint32_t(range) : remaining >> 32);
        end_ = next_ + int(count);
        return true;
      }
    }
    owner = owner == &workers.back() ? workers.data() : owner + 1;
  } while (owner != this);
  return false;
}

ThreadPool::ThreadPool(int num_threads) : workers_(num_threads) {
  for (Worker& worker : workers_) worker.pool_ = this;
  try {
    for (int i = 1; i < num_threads; ++i)
      threads_.emplace_back([this, i] { worker_loop(workers_[i]); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

int ThreadPool::pin(const std::vector<std::vector<int>>& cpus) {
  int refusal = 0;
  for (size_t i = 1; i < std::min(cpus.size(), workers_.size()); ++i) {
#ifdef __linux__
    cpu_set_t set = {};
    for (int cpu : cpus[i]) CPU_SET(cpu, &set);
    if (int error = pthread_setaffinity_np(threads_[i - 1].native_handle(), sizeof set, &set))
      refusal = error;
#else
    refusal = ENOTSUP;
#endif
  }
  return refusal;
}

void ThreadPool::stop() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int num_tasks, void* body, Trampoline trampoline) {
  if (!trace) return run_on_threads(num_tasks, body, trampoline);
  trace->add_loop([&](Trace::Loop& loop) { run_traced(loop, num_tasks, body, trampoline); });
}

void ThreadPool::run_traced(Trace::Loop& loop, int num_tasks, void* body, Trampoline trampoline) {
  int num_shares = std::min(size(), num_tasks);
  loop.resize(num_shares);
  auto run_shares = [&](Worker& worker) {
    for (int share; worker.next(share);) {
      int begin = int(share_start(share, num_shares, num_tasks));
      int end = int(share_start(share + 1, num_shares, num_tasks));
      loop[share].resize(end - begin);
      Worker stand_in;
      stand_in.next_ = stand_in.end_ = begin;
      std::swap(stand_in.scratch, worker.scratch);
      Worker::TimedShare timed_share{loop[share], begin, end};
      stand_in.timed_share_ = &timed_share;
      trampoline(body, stand_in);
      std::swap(stand_in.scratch, worker.scratch);
    }
  };
  run_on_threads(num_shares, &run_shares, call<decltype(run_shares)>);
}

void ThreadPool::run_on_threads(int num_tasks, void* body, Trampoline trampoline) {
  body_ = body;
  trampoline_ = trampoline;
  int num_threads = int(workers_.size());
  if (num_tasks <= 1 || num_threads == 1) {
    workers_[0].unclaimed_.store(uint64_t(num_tasks) << 32, std::memory_order_relaxed);
    run_body(workers_[0]);
  } else {
    auto range_start = [&](uint64_t thread) { return share_start(thread, num_threads, num_tasks); };
    for (int i = 0; i < num_threads; ++i)
      workers_[i].unclaimed_.store(range_start(i + 1) << 32 | range_start(i),
                                   std::memory_order_relaxed);
    ++epoch_;
    if (num_sleeping_) epoch_.notify_all();
    run_body(workers_[0]);
    ++epoch_;
    while (!spin([&] { return num_joined_ == 0; })) {}
  }
  if (exception_) {
    for (Worker& worker : workers_) worker.unclaimed_ = worker.next_ = worker.end_ = 0;
    std::rethrow_exception(std::exchange(exception_, nullptr));
  }
}

void ThreadPool::run_body(Worker& worker) noexcept {
  FlushSubnormals flush;
  try {
    trampoline_(body_, worker);
  } catch (...) {
    std::lock_guard lock(exception_mutex_);
    exception_ = std::current_exception();
  }
}

void ThreadPool::worker_loop(Worker& worker) {
  for (uint32_t seen_epoch = 0; !stopping_;) {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin([&] { return epoch_ != seen_epoch; })) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      ++num_sleeping_;
      epoch_.wait(seen_epoch);
      --num_sleeping_;
    }
    seen_epoch = epoch_;
    if (seen_epoch % 2 == 0) continue;
    // Join, then check again: either the caller sees us and waits, or we see that the loop closed.
    ++num_joined_;
    if (epoch_ == seen_epoch) run_body(worker);
    --num_joined_;
  }
}

}  // namespace treadle
