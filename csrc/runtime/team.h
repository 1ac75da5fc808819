#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <thread>

#include "runtime/kernels.h"

namespace treadle {

// One of several processes that run a model in step, and exchange rows through shared memory.
// Each writes only its own two slots, by turns, so one meeting an exchange is enough.
class Team {
 public:
  static size_t bytes(int size) { return size * sizeof(Member); }

  // `file` holds bytes(size) zeros.
  Team(int file, int rank, int size) : rank_(rank), size_(size) {
    require(rank >= 0 && rank < size, "no such rank");
    void* base = mmap(nullptr, bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    members_ = static_cast<Member*>(base);
  }
  Team(const Team&) = delete;
  ~Team() { munmap(members_, bytes(size_)); }

  // Makes every wait throw, on all ranks. Any thread may call it.
  void disband() { members_[0].disbanded = true; }

  // Every rank adds in rank order, so all get the same bits, whatever the batch.
  void sum(const Step& step, const Tensor& out, const Tensor& in) {
    require(out.width() == in.width(), "sum: the widths differ");
    out.resize(in.rows());
    exchange(step, in, in.width(), [&](int row, int rank, const float* part) {
      float* total = out[row];
      if (rank) std::transform(part, part + in.width(), total, total, std::plus());
      else std::copy_n(part, in.width(), total);
    });
  }

  // The ranks' columns side by side. Only the first rank gets them.
  void gather(const Step& step, const Tensor& out, const Tensor& in,
              const std::vector<int>& widths) {
    require(int(widths.size()) == size_ && widths[rank_] == in.width() &&
                std::ranges::min(widths) > 0 &&
                std::accumulate(widths.begin(), widths.end(), int64_t{}) == out.width(),
            "gather: the widths do not fit");
    out.resize(in.rows());
    exchange(step, in, std::ranges::max(widths), [&](int row, int rank, const float* part) {
      int first = std::accumulate(widths.begin(), widths.begin() + rank, 0);
      if (rank_ == 0) std::copy_n(part, widths[rank], out[row] + first);
    });
  }

 private:
  static constexpr int kSlotFloats = 1 << 20;
  static constexpr int kSerialFloats = 1 << 14;  // too few to be worth waking the pool
  static constexpr std::chrono::microseconds kSpinTime{5000}, kNap{100};

  struct Member {
    alignas(2 * kCacheLine) std::atomic<uint64_t> round;  // the last that it has written
    alignas(2 * kCacheLine) std::atomic<bool> disbanded;
    alignas(2 * kCacheLine) float slots[2][kSlotFloats];
  };

  void exchange(const Step& step, const Tensor& in, int stride, auto take) {
    require(stride <= kSlotFloats, "too wide a row to exchange");
    for (int first = 0, most = kSlotFloats / stride; first < in.rows(); first += most) {
      int count = std::min(most, in.rows() - first), per_task = ceil_div(kSerialFloats, stride);
      auto for_rows = [&](auto body) {
        step.pool.for_each(ceil_div(count, per_task), [&](int task, Scratch&) {
          for (int i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) body(i);
        });
      };
      ++round_;
      auto place = [&](int rank, int i) { return members_[rank].slots[round_ % 2] + i * stride; };
      for_rows([&](int i) { std::copy_n(in[first + i], in.width(), place(rank_, i)); });
      meet();
      for_rows([&](int i) {
        for (int rank = 0; rank < size_; ++rank) take(first + i, rank, place(rank, i));
      });
    }
  }

  // Yielding lets the others run where there are more ranks than cores.
  void meet() {
    members_[rank_].round.store(round_, std::memory_order_release);
    auto patience = std::chrono::steady_clock::now() + kSpinTime;
    for (int rank = 0; rank < size_; ++rank) {
      while (members_[rank].round.load(std::memory_order_acquire) < round_) {
        if (members_[0].disbanded) throw std::runtime_error("a rank has stopped");
        if (std::chrono::steady_clock::now() < patience) std::this_thread::yield();
        else std::this_thread::sleep_for(kNap);
      }
    }
  }

  int rank_, size_;
  Member* members_;
  uint64_t round_ = 0;
};

}  // namespace treadle
