// The int16 weight format. Weights and activations are 16-bit integers with a scale for each group
// of 64, which x86 multiplies at up to twice the rate of float32. That is precise enough to need no
// Hadamard rotation. A weight's scale is a power of two, so a bfloat16 weight stays exact unless it
// is tiny compared with the rest of its group.
#pragma once

#include "formats/integers.h"

namespace treadle::TREADLE_ISA {

struct Int16Format {
  static constexpr int kBlockK = kGroupSize, kNumPairs = kGroupSize / 2, kMaxRows = kTileRows;
  static constexpr int kPairsPerStep = 4, kNumSteps = kNumPairs / kPairsPerStep;
  static constexpr int kPrefetchesPerStep =
      Prefetcher::num_lines(kPairsPerStep * kTilePanels * sizeof(VecU32));
  static constexpr int kPrefetchesPerBlock = kNumSteps * kPrefetchesPerStep + 1;

  struct WeightBlock {
    VecU32 pairs[kNumPairs][kTilePanels];  // two neighbouring columns in each lane
    BlockScales scales;
  };

  struct ActivationBlock {
    uint32_t pairs[kNumPairs];
    float scale;

    // Quantises the first `count` lanes of the 64 vectors in `group`, each into its own block.
    static void quantise(ActivationBlock* activations, int count, VecF32* group) {
      VecF32 scale = min_scale(group), inverse_scale = safe_reciprocal(scale), pairs[kNumPairs];
      for (int i = 0; i < kNumPairs; ++i)
        pairs[i] = VecF32(quantise_pair(group + 2 * i, inverse_scale));
      store_transposed(pairs, kNumPairs, count, [&](int lane, int i, VecF32 values) {
        store(activations[lane].pairs + i, values);
      });
      for (int lane = 0; lane < count; ++lane) activations[lane].scale = scale[lane];
    }
  };

  static void encode(WeightBlock& block, int panel, VecF32* columns) {
    VecF32 lower_bound = min_scale(columns);
    // Round up to a power of two, unless it is NaN.
    VecF32 scale = lower_bound == lower_bound
                       ? VecF32((VecU32(lower_bound) + 0x7fffff) & 0x7f800000)
                       : lower_bound;
    for (int i = 0; i < kNumPairs; ++i)
      block.pairs[i][panel] = quantise_pair(columns + 2 * i, safe_reciprocal(scale));
    block.scales.set(panel, scale);
  }

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kBlockK; ++k) {
      VecI32 level = VecI32(block.pairs[k / 2][panel] << (k % 2 ? 0 : 16)) >> 16;
      columns[k] = to_floats(level) * block.scales.get(panel);
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
      prefetcher.prefetch<1>();
      VecI32 sums[Rows][kTilePanels] = {};
#pragma GCC unroll 1
      for (int first = 0; first < kNumPairs; first += kPairsPerStep) {
        prefetcher.prefetch<kPrefetchesPerStep>();
        TREADLE_UNROLL for (int i = 0; i < kPairsPerStep; ++i) {
          VecU32 weights[kTilePanels];
          TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
            weights[p] = keep_in_register(block->pairs[first + i][p]);
          }
          for_each_in_tile<Rows>([&](int r, int p) {
            sums[r][p] = keep_in_register(
                dot_i16(sums[r][p], weights[p], VecU32{} + activations[r].pairs[first + i]));
          });
        }
      }
      block->scales.accumulate<Rows>(acc, sums, activations);
    }
  }

 private:
  // Returns the smallest scale that keeps a group's values within 16 bits and their norm below
  // 2^15.5, so that no sum of products passes 2^31.
  static TREADLE_INLINE VecF32 min_scale(const VecF32* group) {
    VecF32 absmaxes[4] = {}, squares[4] = {};
    for (const VecF32* quad = group; quad < group + kGroupSize; quad += 4) {
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        squares[i] += quad[i] * quad[i], absmaxes[i] = max(absmaxes[i], abs(quad[i]));
      }
    }
    VecF32 absmax = max(max(absmaxes[0], absmaxes[1]), max(absmaxes[2], absmaxes[3]));
    VecF32 norm = sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
    return max(absmax * (1.f / 32760), norm * (1.f / 46300));
  }

  // Rounds values[0] and values[1] to int16, and packs them into the low and high half of each
  // lane.
  static TREADLE_INLINE VecU32 quantise_pair(const VecF32* values, VecF32 inverse_scale) {
    return (VecU32(values[0] * inverse_scale + kRoundingMagic) & 0xffff) |
           VecU32(values[1] * inverse_scale + kRoundingMagic) << 16;
  }
};

}  // namespace treadle::TREADLE_ISA
