// Records how long each task of a step takes, and the serial time between its parallel loops.
// engine/projection.py projects the step onto another number of cores from that.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

namespace treadle {

// Measures consecutive intervals of time.
class Stopwatch {
 public:
  // Returns the seconds since the last lap or, for the first lap, since construction.
  double lap() {
    auto now = Clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Holds the operations that ran while a pool planned its loops for `num_threads` threads. The time
// that the recording itself takes is left out.
class Trace {
 public:
  using Share = std::vector<float>;  // the seconds of each task that one thread starts with
  using Loop = std::vector<Share>;

  struct Operation {
    std::string label;
    double serial_seconds = 0, bytes = 0;
    std::vector<Loop> loops;
  };

  explicit Trace(int num_threads) : num_threads(num_threads) {}

  // Adds a loop to the current operation. time_tasks(loop) must run it and fill in its shares.
  void add_loop(auto time_tasks) {
    current_.serial_seconds += stopwatch_.lap();
    time_tasks(current_.loops.emplace_back());
    stopwatch_.lap();
  }

  // Ends an operation, which read `bytes`. It covers all the time since the last one ended.
  void end_operation(const std::string& label, double bytes = 0) {
    current_.serial_seconds += stopwatch_.lap();
    current_.label = label;
    current_.bytes = bytes;
    operations.push_back(std::exchange(current_, {}));
    stopwatch_.lap();
  }

  // Ends a stretch of time that belongs to no operation, such as Python's between two programs.
  void end_pause() { end_operation("outside the kernels"); }

  const int num_threads;
  std::vector<Operation> operations;

 private:
  Operation current_;
  Stopwatch stopwatch_;
};

}  // namespace treadle
