// The bfloat16 weight format on AMX, which multiplies only bfloat16 by bfloat16. Each activation is
// split into a high and a low bfloat16, which together keep 16 of its bits. Tiles add in a
// different order from vectors, so even a single row uses them, to keep results independent of the
// batch.
#pragma once

#include "formats/floats.h"

namespace treadle::TREADLE_ISA {

struct AmxBfloat16Format : FloatFormat<Bfloat16Pair, 32> {
  static constexpr Arithmetic kArithmetic = Arithmetic::kBfloat16;
  static constexpr int kMaxRows = 2 * kAmxRows;

  struct ActivationBlock {
    uint16_t high[kBlockK], low[kBlockK];
  };

  static TREADLE_INLINE void pack_activations(ActivationBlock& activations, const float* values,
                                              int count) {
    for (int k = 0; k < kBlockK; k += kLanes) {
      VecF32 x = load_partial(values + k, count - k);
      VecU32 high = Bfloat16Pair::round_to_bf16(x),
             low = Bfloat16Pair::round_to_bf16(x - VecF32(high << 16));
      store_u16(activations.high + k, high);
      store_u16(activations.low + k, low);
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    using Tiles = AccumulatorTiles<(Rows > kAmxRows)>;
    StripAcc sums[kMaxRows];  // whole tiles; rows past `Rows` hold garbage and are dropped
    std::memcpy(sums, acc, Rows * sizeof(StripAcc));
    Tiles::load(sums);
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
      prefetcher.prefetch<kPrefetchesPerBlock>();
      load_weight_tiles(block);
      Tiles::multiply_add(activations->high, sizeof(ActivationBlock));
      Tiles::multiply_add(activations->low, sizeof(ActivationBlock));
    }
    Tiles::store(sums);
    std::memcpy(acc, sums, Rows * sizeof(StripAcc));
  }
};

}  // namespace treadle::TREADLE_ISA
