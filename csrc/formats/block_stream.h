// Addresses a matrix's blocks in the order in which they are read, and prefetches them.
#pragma once

#include "runtime/common.h"
#include "runtime/matrix.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// A view of consecutive weight blocks, from block `first` on. They form rounds of kMaxPlanes
// blocks, which lie either one in each plane or, by default, side by side.
template <class WeightBlock>
struct BlockStream {
  WeightBlock* data;
  size_t block_stride = sizeof(WeightBlock), round_stride = kMaxPlanes * block_stride;  // in bytes
  size_t first = 0;

  BlockStream offset_by(size_t index) const {
    return {data, block_stride, round_stride, first + index};
  }
  TREADLE_INLINE WeightBlock& operator[](size_t index) const {
    size_t block = first + index;
    return *reinterpret_cast<WeightBlock*>(reinterpret_cast<std::byte*>(data) +
                                           block % kMaxPlanes * block_stride +
                                           block / kMaxPlanes * round_stride);
  }
};

// Prefetches later weights while the current ones are multiplied. When several tiles read the same
// weights, each prefetches its part of every block, so that memory stays busy through all of them.
class Prefetcher {
 public:
  // Returns the number of cache lines that `bytes` bytes fill.
  static constexpr int num_lines(size_t bytes) { return int(ceil_div(bytes, kCacheLineBytes)); }

  // Starts at the first of `blocks`. Each block is divided into `num_parts` parts, and the caller's
  // `prefetches_per_block` prefetches are spread evenly over the part numbered `part`.
  template <class WeightBlock>
  Prefetcher(BlockStream<WeightBlock> blocks, int prefetches_per_block, int part = 0,
             int num_parts = 1)
      : stride_(ceil_div(unsigned(sizeof(WeightBlock)), prefetches_per_block * num_parts)),
        start_(uintptr_t(blocks.data) + unsigned(sizeof(WeightBlock)) * part / num_parts),
        block_stride_(blocks.block_stride),
        round_stride_(blocks.round_stride),
        block_index_(blocks.first) {}

  // Makes a prefetcher that does nothing.
  Prefetcher() = default;

  // Moves to the next block. Call it before each block's prefetches, including the first's.
  TREADLE_INLINE void next_block() {
    next_address_ = start_ + block_index_ % kMaxPlanes * block_stride_ +
                    block_index_ / kMaxPlanes * round_stride_;
    ++block_index_;
  }

  // Issues the current block's next NumLines prefetches.
  template <int NumLines>
  TREADLE_INLINE void prefetch() {
    if (!stride_) return;
    TREADLE_UNROLL for (int line = 0; line < NumLines; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_address_), 0, 2);
      next_address_ += stride_;
    }
  }

 private:
  uintptr_t stride_ = 0, start_ = 0, block_stride_ = 0, round_stride_ = 0, block_index_ = 0,
            next_address_ = 0;
};

}  // namespace treadle::TREADLE_ISA
