// The float32, float16 and bfloat16 weight formats. Weights keep the checkpoint's bits, and are
// widened to float32 in registers. formats/formats.h describes a format's members.
#pragma once

#include "formats/block_stream.h"

namespace treadle::TREADLE_ISA {

// A format that multiplies float weights by float32 activations. `ColumnPair` stores two
// neighbouring columns of a panel: set(even, odd) writes both, and get(odd) reads one as float32.
template <class ColumnPair, int BlockK = 16>
struct FloatFormat {
  static constexpr Arithmetic kArithmetic = Arithmetic::kFloat32;
  static constexpr int kBlockK = BlockK, kMaxRows = kTileRows;
  static constexpr int kPrefetchesPerPair = Prefetcher::num_lines(kTilePanels * sizeof(ColumnPair));
  static constexpr int kPrefetchesPerBlock = kBlockK / 2 * kPrefetchesPerPair;

  struct WeightBlock {
    ColumnPair pairs[kBlockK / 2][kTilePanels];
  };
  struct ActivationBlock {
    float values[kBlockK];
  };

  static void encode(WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kBlockK; k += 2) block.pairs[k / 2][panel].set(columns[k], columns[k + 1]);
  }

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kBlockK; ++k) columns[k] = block.pairs[k / 2][panel].get(k % 2);
  }

  static TREADLE_INLINE void pack_activations(ActivationBlock& activations, const float* values,
                                              int count) {
    for (int k = 0; k < kBlockK; k += kLanes)
      store(activations.values + k, load_partial(values + k, count - k));
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    VecF32 sums[Rows][kTilePanels];
    for_each_in_tile<Rows>([&](int r, int p) { sums[r][p] = acc[r][p]; });
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
#pragma GCC unroll 1
      for (int pair = 0; pair < kBlockK / 2; ++pair) {
        prefetcher.prefetch<kPrefetchesPerPair>();
        TREADLE_UNROLL for (int odd = 0; odd < 2; ++odd) {
          multiply_add(
              sums, [&](int r) { return activations[r].values[2 * pair + odd]; },
              [&](int p) { return block->pairs[pair][p].get(odd); });
        }
      }
    }
    for_each_in_tile<Rows>([&](int r, int p) { acc[r][p] = sums[r][p]; });
  }
};

struct Float32Pair {
  VecF32 columns[2];

  void set(VecF32 even, VecF32 odd) { columns[0] = even, columns[1] = odd; }
  TREADLE_INLINE VecF32 get(int odd) const { return columns[odd]; }
};

struct Float16Pair {
  uint16_t columns[2][kLanes];

  void set(VecF32 even, VecF32 odd) { store_f16(columns[0], even), store_f16(columns[1], odd); }
  TREADLE_INLINE VecF32 get(int odd) const { return load_f16(columns[odd]); }
};

// Stores the even column in the low half of each lane and the odd column in the high half, so that
// one shift or one mask widens either to float32.
struct Bfloat16Pair {
  VecU32 bits;

  // Returns the nearest bfloat16, ties to even, in the low half of each lane. NaN stays NaN.
  static VecU32 round_to_bf16(VecF32 value) {
    VecU32 bits = VecU32(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : VecU32{} + 0x7fc0;
  }
  void set(VecF32 even, VecF32 odd) { bits = round_to_bf16(even) | round_to_bf16(odd) << 16; }
  TREADLE_INLINE VecF32 get(int odd) const { return VecF32(odd ? bits & 0xffff0000 : bits << 16); }
};

}  // namespace treadle::TREADLE_ISA
