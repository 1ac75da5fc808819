// The exact formats. Weights keep the checkpoint's bits and widen to float32 in registers.
//
// A format describes a Block: kDepth inputs of one panel of kLanes outputs. It has
//   encode and decode, between a block and its kDepth columns (one lane an output);
//   Input, the form in which it wants kDepth activations, and prepare, which makes one;
//   accumulate, which adds one block of each panel times one Input of each row to a tile.
#pragma once

#include "formats/prefetcher.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// `Pair` stores two neighbouring columns.
template <class Pair>
struct FloatFormat {
  static constexpr int kDepth = 16, kRows = kTileRows;

  struct Block {
    Pair pairs[kDepth / 2];
  };
  struct Input {
    float values[kDepth];
  };

  static void encode(Block& block, const Vec* columns) {
    for (int k = 0; k < kDepth; k += 2) block.pairs[k / 2].set(columns[k], columns[k + 1]);
  }

  static void decode(const Block& block, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) columns[k] = block.pairs[k / 2].get(k % 2);
  }

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    for (int k = 0; k < kDepth; k += kLanes)
      store(input.values + k, load_some(values + k, count - k));
  }

  template <int Rows>
  static TREADLE_INLINE void accumulate(Vec (&sums)[Rows][kTilePanels], const Input* inputs,
                                        const Block* blocks, Prefetcher& ahead) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kDepth / 2; ++pair) {
      ahead.advance<kTilePanels * sizeof(Pair)>();
      TREADLE_UNROLL for (int odd = 0; odd < 2; ++odd) {
        multiply_add(
            sums, [&](int r) { return inputs[r].values[2 * pair + odd]; },
            [&](int p) { return blocks[p].pairs[pair].get(odd); });
      }
    }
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

using Float32 = FloatFormat<Float32Pair>;
using Float16 = FloatFormat<Float16Pair>;
using Bfloat16 = FloatFormat<Bfloat16Pair>;

}  // namespace treadle::TREADLE_ISA
