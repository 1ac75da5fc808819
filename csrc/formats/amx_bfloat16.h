// bfloat16 weights on AMX, which multiplies only bfloat16 by bfloat16. An activation goes in as two
// of those, which keep 16 of its bits. Tiles sum in an order of their own, so even one row uses
// them.
#pragma once

#include "formats/floats.h"

namespace treadle::TREADLE_ISA {

struct AmxBfloat16 : FloatFormat<Bfloat16Pair, 32> {
  static constexpr int kRows = 2 * kAmxRows;

  struct Input {
    uint16_t high[kDepth], low[kDepth];
  };

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    for (int k = 0; k < kDepth; k += kLanes) {
      Vec x = load_some(values + k, count - k);
      Words high = Bfloat16Pair::rounded(x), low = Bfloat16Pair::rounded(x - Vec(high << 16));
      store(input.high + k, __builtin_convertvector(high, Narrow));
      store(input.low + k, __builtin_convertvector(low, Narrow));
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    using Tiles = SumTiles<(Rows > kAmxRows)>;
    StripSums sums[kRows];  // whole tiles; the rows past `Rows` compute rubbish
    std::memcpy(sums, totals, Rows * sizeof(StripSums));
    Tiles::load(sums);
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      const Block* block = &blocks[k];
      ahead.next_block();
      ahead.fetch<kFetches>();
      load_weight_tiles(block);
      Tiles::multiply_add(inputs->high, sizeof(Input));
      Tiles::multiply_add(inputs->low, sizeof(Input));
    }
    Tiles::store(sums);
    std::memcpy(totals, sums, Rows * sizeof(StripSums));
  }
};

}  // namespace treadle::TREADLE_ISA
