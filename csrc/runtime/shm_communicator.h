// Tensor-parallel collectives for ranks on one machine, over shared memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <thread>

#include "runtime/kernels.h"

namespace treadle {

// One rank's handle on a group of processes that exchange rows through shared memory. Every rank
// must call the same collectives in the same order. A rank writes only to its own two buffers, and
// alternates between them, so one barrier for each exchange is enough.
class ShmCommunicator {
 public:
  // Returns the size of the shared memory that `world_size` ranks need.
  static size_t shared_bytes(int world_size) { return world_size * sizeof(RankState); }

  // Maps the file `fd`, which all ranks share and which must start as shared_bytes() zeros.
  ShmCommunicator(int fd, int rank, int world_size) : rank_(rank), world_size_(world_size) {
    require(rank >= 0 && rank < world_size, "no such rank");
    void* base = mmap(nullptr, shared_bytes(world_size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    ranks_ = static_cast<RankState*>(base);
  }
  ShmCommunicator(const ShmCommunicator&) = delete;
  ~ShmCommunicator() { munmap(ranks_, shared_bytes(world_size_)); }

  // Makes any rank throw that is waiting for another, or that has to wait later. Any thread may
  // call it.
  void abort() { ranks_[0].aborted = true; }

  // Writes the sum of every rank's `in` to `out`. All ranks add in rank order, so they get the same
  // bits, whatever the batch.
  void all_reduce(const OpContext& ctx, const Tensor& out, const Tensor& in) {
    require(out.width() == in.width(), "sum: the widths differ");
    out.resize(in.rows());
    exchange(ctx, in, in.width(), [&](int row, int rank, const float* rank_row) {
      float* total = out[row];
      if (rank) std::transform(rank_row, rank_row + in.width(), total, total, std::plus());
      else std::copy_n(rank_row, in.width(), total);
    });
  }

  // Concatenates every rank's columns into `out` on rank 0. Rank i gives widths[i] columns. On the
  // other ranks, `out` is resized but not written.
  void gather(const OpContext& ctx, const Tensor& out, const Tensor& in,
              const std::vector<int>& widths) {
    require(int(widths.size()) == world_size_ && widths[rank_] == in.width() &&
                std::ranges::min(widths) > 0 &&
                std::accumulate(widths.begin(), widths.end(), int64_t{}) == out.width(),
            "gather: the widths do not fit");
    out.resize(in.rows());
    exchange(ctx, in, std::ranges::max(widths), [&](int row, int rank, const float* rank_row) {
      int first_column = std::accumulate(widths.begin(), widths.begin() + rank, 0);
      if (rank_ == 0) std::copy_n(rank_row, widths[rank], out[row] + first_column);
    });
  }

 private:
  static constexpr int kBufferFloats = 1 << 20;
  static constexpr int kFloatsPerTask = 1 << 14;  // fewer are not worth waking the pool for
  static constexpr std::chrono::microseconds kSpinTime{5000}, kSleepTime{100};

  // One rank's part of the shared memory.
  struct RankState {
    alignas(2 * kCacheLineBytes) std::atomic<uint64_t> round;  // the last round that it has written
    alignas(2 * kCacheLineBytes) std::atomic<bool> aborted;    // only rank 0's is used
    alignas(2 * kCacheLineBytes) float buffers[2][kBufferFloats];
  };

  // Publishes this rank's rows, then calls consume(row, rank, values) for each row of each rank, in
  // rank order. Rows lie `stride` floats apart in a buffer, and those that do not fit go in further
  // rounds.
  void exchange(const OpContext& ctx, const Tensor& in, int stride, auto consume) {
    require(stride <= kBufferFloats, "too wide a row to exchange");
    for (int first_row = 0, max_rows = kBufferFloats / stride; first_row < in.rows();
         first_row += max_rows) {
      int num_rows = std::min(max_rows, in.rows() - first_row),
          rows_per_task = ceil_div(kFloatsPerTask, stride);
      auto for_each_row = [&](auto body) {
        ctx.pool.for_each(ceil_div(num_rows, rows_per_task), [&](int task, Scratch&) {
          for (int i = task * rows_per_task; i < std::min(num_rows, (task + 1) * rows_per_task);
               ++i)
            body(i);
        });
      };
      ++round_;
      auto shared_row = [&](int rank, int i) {
        return ranks_[rank].buffers[round_ % 2] + i * stride;
      };
      for_each_row(
          [&](int i) { std::copy_n(in[first_row + i], in.width(), shared_row(rank_, i)); });
      barrier();
      for_each_row([&](int i) {
        for (int rank = 0; rank < world_size_; ++rank)
          consume(first_row + i, rank, shared_row(rank, i));
      });
    }
  }

  // Waits until every rank has written the current round. It yields while it spins, which lets the
  // others run where there are more ranks than cores.
  void barrier() {
    ranks_[rank_].round.store(round_, std::memory_order_release);
    auto spin_deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int rank = 0; rank < world_size_; ++rank) {
      while (ranks_[rank].round.load(std::memory_order_acquire) < round_) {
        if (ranks_[0].aborted) throw std::runtime_error("a rank has stopped");
        if (std::chrono::steady_clock::now() < spin_deadline) std::this_thread::yield();
        else std::this_thread::sleep_for(kSleepTime);
      }
    }
  }

  int rank_, world_size_;
  RankState* ranks_;
  uint64_t round_ = 0;
};

}  // namespace treadle
