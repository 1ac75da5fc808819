#pragma once

#include <cstdint>

#include "runtime/batch.h"
#include "runtime/common.h"
#include "runtime/memory.h"

namespace treadle {

enum class Cells { kFloat16, kInt16, kInt8 };

// Keys and values, in pages of 16 positions of one head. A page holds its keys
// as [head_dim][16], so that a vector spans positions, then its values as [16][value_stride]. A
// page of integers ends with a float16 scale for each key, and then for each value.
// A latent cache has only keys, whose first `latent_dim` numbers are the values too.
//
// Memory is ordered [slab][layer][head][page]: attention streams through a head's neighbouring
// pages, yet the first blocks of the pool touch only the first slab.
class KvCache {
 public:
  static constexpr int kPageSlots = 16, kSlabPages = 32;

  static int value_stride(int head_dim) { return round_up(head_dim, 32); }
  static size_t slot_bytes(int head_dim, int latent_dim, Cells cells) {
    size_t count = size_t(latent_dim ? 0 : head_dim) + value_stride(head_dim);
    size_t scales = cells == Cells::kFloat16 ? 0 : 2 * sizeof(uint16_t);
    return count * (cells == Cells::kInt8 ? 1 : 2) + scales;
  }
  size_t slot_bytes() const { return slot_bytes(head_dim, latent_dim, cells); }

  KvCache(int layers, int heads, int head_dim, int latent_dim, Cells cells, int blocks,
          int block_size)
      : layers(layers),
        heads(heads),
        head_dim(head_dim),
        latent_dim(latent_dim),
        value_dim(latent_dim ? latent_dim : head_dim),
        cells(cells),
        blocks(blocks),
        block_size(block_size) {
    require(latent_dim >= 0 && latent_dim <= head_dim && (!latent_dim || cells == Cells::kFloat16),
            "an impossible latent cache");
    require(layers > 0 && heads > 0 && head_dim > 0 && blocks > 0, "an empty KV cache");
    require(block_size > 0 && block_size % kPageSlots == 0, "blocks must hold whole pages");
    size_t slots = round_up(size_t(blocks) * block_size, kPageSlots * kSlabPages);
    require(double(slots) * layers * heads * slot_bytes() < 0x1p47, "too large a KV cache");
    memory_ = reserve_memory(slots * layers * heads * slot_bytes());
  }

  std::byte* data() const { return memory_.get(); }
  size_t slabs() const { return ceil_div(size_t(blocks) * block_size, kPageSlots * kSlabPages); }

  std::byte* page(int layer, int head, const Chunk& chunk, int position) const {
    size_t slot = size_t(chunk.blocks[position / block_size]) * block_size + position % block_size;
    size_t slab = slot / kPageSlots / kSlabPages, within = slot / kPageSlots % kSlabPages;
    size_t index = ((slab * layers + layer) * heads + head) * kSlabPages + within;
    return memory_.get() + index * kPageSlots * slot_bytes();
  }

  // Within a page, in cells.
  int values_offset() const { return head_dim * kPageSlots; }
  int scales_offset() const { return (head_dim + value_stride(head_dim)) * kPageSlots; }

  void check(const Batch& batch) const {
    size_t tokens = 0;
    for (const Chunk& chunk : batch.chunks) {
      require(chunk.start >= 0 && chunk.count > 0, "a chunk without positions");
      size_t end = size_t(chunk.start) + chunk.count;
      require(end <= chunk.blocks.size() * block_size && end < 1 << 30, "too few blocks");
      for (int block : chunk.blocks) require(block >= 0 && block < blocks, "no such block");
      tokens += chunk.count;
    }
    require(tokens == batch.tokens.size(), "the chunks do not add up to the batch");
  }

  const int layers, heads, head_dim, latent_dim, value_dim;
  const Cells cells;
  const int blocks, block_size;

 private:
  Memory memory_;
};

}  // namespace treadle
