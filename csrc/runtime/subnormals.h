// The floating-point mode in which every kernel runs.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace treadle {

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

}  // namespace treadle
