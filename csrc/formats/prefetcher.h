#pragma once

#include "runtime/common.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// Fetches the weights that come next while the current ones are multiplied. When `passes` tiles
// read the same weights, each fetches its share, so memory stays busy through all of them.
class Prefetcher {
 public:
  Prefetcher(const void* start, int passes)
      : next_(uintptr_t(start)), stride_(ceil_div(kCacheLine, passes)) {}

  // Call once for every `Bytes` of weights read.
  template <size_t Bytes>
  TREADLE_INLINE void advance() {
    constexpr size_t kLines = ceil_div(Bytes, kCacheLine);
    TREADLE_UNROLL for (size_t line = 0; line < kLines; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
      next_ += stride_;
    }
  }

 private:
  uintptr_t next_, stride_;
};

}  // namespace treadle::TREADLE_ISA
