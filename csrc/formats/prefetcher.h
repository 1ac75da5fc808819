#pragma once

#include "runtime/common.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// Fetches the weights that come next while the current ones are multiplied. When several tiles
// read the same weights, each fetches its share, so memory stays busy through all of them.
class Prefetcher {
 public:
  static constexpr int lines(size_t bytes) { return int(ceil_div(bytes, kCacheLine)); }

  // Covers `bytes` with every `fetches` lines that it is asked for.
  Prefetcher(const void* start, size_t bytes, int fetches)
      : next_(uintptr_t(start)), stride_(ceil_div(bytes, fetches)) {}

  template <int Lines>
  TREADLE_INLINE void fetch() {
    TREADLE_UNROLL for (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
      next_ += stride_;
    }
  }

 private:
  uintptr_t next_, stride_;
};

}  // namespace treadle::TREADLE_ISA
