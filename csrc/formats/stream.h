// Reading a matrix's blocks from memory, in order and as fast as it will give them.
#pragma once

#include "runtime/common.h"
#include "runtime/matrix.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// Consecutive blocks are dealt out to kPlanes planes of memory in turn.
template <class Block>
struct Stream {
  Block* start;
  size_t plane;  // blocks in each
  size_t first = 0;

  Stream from(size_t index) const { return {start, plane, first + index}; }
  TREADLE_INLINE Block& operator[](size_t index) const {
    return start[(first + index) % kPlanes * plane + (first + index) / kPlanes];
  }
};

// Fetches later weights while the current ones are multiplied. When several tiles read the same
// weights, each fetches its share of every block, so memory stays busy through all of them.
class Prefetcher {
 public:
  static constexpr int lines(size_t bytes) { return int(ceil_div(bytes, kCacheLine)); }

  // Will be asked for `fetches` lines of each block, and covers part `share` of `shares` with them.
  template <class Block>
  Prefetcher(Stream<Block> blocks, int fetches, int share = 0, int shares = 1)
      : stride_(ceil_div(unsigned(sizeof(Block)), fetches * shares)),
        start_(uintptr_t(blocks.start) + unsigned(sizeof(Block)) * share / shares),
        size_(sizeof(Block)),
        plane_(blocks.plane * size_),
        index_(blocks.first) {}

  TREADLE_INLINE void next_block() {
    next_ = start_ + index_ % kPlanes * plane_ + index_ / kPlanes * size_;
    ++index_;
  }

  template <int Lines>
  TREADLE_INLINE void fetch() {
    TREADLE_UNROLL for (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
      next_ += stride_;
    }
  }

 private:
  uintptr_t stride_, start_, size_, plane_, index_, next_ = 0;
};

}  // namespace treadle::TREADLE_ISA
