#include "runtime/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace treadle {
namespace {

// Long enough to stay awake through the Python between two steps.
constexpr std::chrono::milliseconds kSpinTime{2};
constexpr int kPausesPerYield = 128;

// Subnormal floats are a hundred times slower, and every thread must treat them alike.
class FlushSubnormals {
#ifdef __x86_64__
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#else
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_ = read();

 public:
  FlushSubnormals() { write(saved_ | kFlush); }
  ~FlushSubnormals() { write(saved_); }
};

// Spins for a few microseconds, then offers the core to others. Returns whether `ready` came true.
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

}  // namespace

// Takes a quarter of what is left: few atomic operations at first, and fine balance at the end.
bool ThreadPool::Worker::claim() {
  auto& workers = pool_->workers_;
  Worker* owner = this;
  do {
    uint64_t share = owner->share_.load(std::memory_order_relaxed);
    while (uint32_t(share) < share >> 32) {
      uint64_t count = ceil_div((share >> 32) - uint32_t(share), 4);
      // Thieves take from the far end, which leaves the owner's prefetched stream alone.
      uint64_t rest = owner == this ? share + count : share - (count << 32);
      if (owner->share_.compare_exchange_weak(share, rest, std::memory_order_relaxed)) {
        next_ = int(owner == this ? uint32_t(share) : rest >> 32);
        end_ = next_ + int(count);
        return true;
      }
    }
    owner = owner == &workers.back() ? workers.data() : owner + 1;
  } while (owner != this);
  return false;
}

ThreadPool::ThreadPool(int threads) : workers_(threads) {
  for (Worker& worker : workers_) worker.pool_ = this;
  try {
    for (int i = 1; i < threads; ++i) helpers_.emplace_back([this, i] { help(workers_[i]); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::pin([[maybe_unused]] const std::vector<std::vector<int>>& cpus) {
#ifdef __linux__
  for (size_t i = 1; i < std::min(cpus.size(), workers_.size()); ++i) {
    cpu_set_t set = {};
    for (int cpu : cpus[i]) CPU_SET(cpu, &set);
    pthread_setaffinity_np(helpers_[i - 1].native_handle(), sizeof set, &set);
  }
#endif
}

void ThreadPool::stop() {
  stopping_ = true;
  job_ += 2;
  job_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(int tasks, void* body, Call call) {
  body_ = body;
  call_ = call;
  if (tasks <= 1 || size() == 1) {
    workers_[0].share_.store(uint64_t(tasks) << 32, std::memory_order_relaxed);
    work(workers_[0]);
  } else {
    auto start = [&](uint64_t thread) { return ceil_div(thread * tasks, size()); };
    for (int i = 0; i < size(); ++i)
      workers_[i].share_.store(start(i + 1) << 32 | start(i), std::memory_order_relaxed);
    ++job_;
    if (sleeping_) job_.notify_all();
    work(workers_[0]);
    ++job_;
    while (!spin([&] { return joined_ == 0; })) {}
  }
  if (failure_) {
    for (Worker& worker : workers_) worker.share_ = worker.next_ = worker.end_ = 0;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::work(Worker& worker) noexcept {
  FlushSubnormals flush;
  try {
    call_(body_, worker);
  } catch (...) {
    std::lock_guard lock(failure_mutex_);
    failure_ = std::current_exception();
  }
}

void ThreadPool::help(Worker& worker) {
  for (uint32_t seen = 0; !stopping_;) {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin([&] { return job_ != seen; })) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      ++sleeping_;
      job_.wait(seen);
      --sleeping_;
    }
    seen = job_;
    if (seen % 2 == 0) continue;
    // Join, then look again: either the caller sees us and waits, or we see that the job closed.
    ++joined_;
    if (job_ == seen) work(worker);
    --joined_;
  }
}

}  // namespace treadle
