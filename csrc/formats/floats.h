// The exact formats. Weights keep the checkpoint's bits and widen to float32 in registers.
#pragma once

#include "formats/stream.h"

namespace treadle::TREADLE_ISA {

// `Pair` stores two neighbouring columns.
template <class Pair, int Depth = 16>
struct FloatFormat {
  static constexpr int kDepth = Depth, kRows = kTileRows;
  static constexpr int kPairFetches = Prefetcher::lines(kTilePanels * sizeof(Pair));
  static constexpr int kFetches = kDepth / 2 * kPairFetches;

  struct Block {
    Pair pairs[kDepth / 2][kTilePanels];
  };
  struct Input {
    float values[kDepth];
  };

  static void encode(Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; k += 2) block.pairs[k / 2][panel].set(columns[k], columns[k + 1]);
  }

  static void decode(const Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) columns[k] = block.pairs[k / 2][panel].get(k % 2);
  }

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    for (int k = 0; k < kDepth; k += kLanes)
      store(input.values + k, load_some(values + k, count - k));
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    Vec sums[Rows][kTilePanels];
    for_tile<Rows>([&](int r, int p) { sums[r][p] = totals[r][p]; });
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      const Block* block = &blocks[k];
      ahead.next_block();
#pragma GCC unroll 1
      for (int pair = 0; pair < kDepth / 2; ++pair) {
        ahead.fetch<kPairFetches>();
        TREADLE_UNROLL for (int odd = 0; odd < 2; ++odd) {
          multiply_add(
              sums, [&](int r) { return inputs[r].values[2 * pair + odd]; },
              [&](int p) { return block->pairs[pair][p].get(odd); });
        }
      }
    }
    for_tile<Rows>([&](int r, int p) { totals[r][p] = sums[r][p]; });
  }
};

struct Float32Pair {
  Vec columns[2];

  void set(Vec even, Vec odd) { columns[0] = even, columns[1] = odd; }
  TREADLE_INLINE Vec get(int odd) const { return columns[odd]; }
};

struct Float16Pair {
  uint16_t columns[2][kLanes];

  void set(Vec even, Vec odd) { store_f16(columns[0], even), store_f16(columns[1], odd); }
  TREADLE_INLINE Vec get(int odd) const { return load_f16(columns[odd]); }
};

// A lane's two halves hold the two columns, so one shift or one mask widens either.
struct Bfloat16Pair {
  Words both;

  static Words rounded(Vec value) {
    Words bits = Words(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
  }
  void set(Vec even, Vec odd) { both = rounded(even) | rounded(odd) << 16; }
  TREADLE_INLINE Vec get(int odd) const { return Vec(odd ? both & 0xffff0000 : both << 16); }
};

}  // namespace treadle::TREADLE_ISA
