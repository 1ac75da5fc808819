// Weights and activations as 16-bit integers with a scale for each 64, which x86 multiplies at up
// to twice the rate of float32. There are bits enough to do without a rotation. A weight's scale is
// a power of two, so a bfloat16 is exact unless it is tiny beside its group.
#pragma once

#include "formats/integers.h"

namespace treadle::TREADLE_ISA {

struct Int16 {
  static constexpr int kDepth = kGroup, kPairs = kGroup / 2, kRows = kTileRows;
  static constexpr int kStepPairs = 4, kSteps = kPairs / kStepPairs;
  static constexpr int kStepFetches = Prefetcher::lines(kStepPairs * kTilePanels * sizeof(Words));
  static constexpr int kFetches = kSteps * kStepFetches + 1;

  struct Block {
    Words pairs[kPairs][kTilePanels];
    Scales scales;
  };

  struct Input {
    uint32_t pairs[kPairs];
    float scale;

    static void quantise(Input* inputs, int count, Vec* group) {
      Vec scale = least_scale(group), inverse = reciprocal(scale), pairs[kPairs];
      for (int i = 0; i < kPairs; ++i) pairs[i] = Vec(make_pair(group + 2 * i, inverse));
      write_columns(pairs, kPairs, count,
                    [&](int lane, int i, Vec values) { store(inputs[lane].pairs + i, values); });
      for (int lane = 0; lane < count; ++lane) inputs[lane].scale = scale[lane];
    }
  };

  static void encode(Block& block, int panel, Vec* columns) {
    Vec least = least_scale(columns);
    Vec scale = least == least ? Vec((Words(least) + 0x7fffff) & 0x7f800000) : least;
    for (int i = 0; i < kPairs; ++i)
      block.pairs[i][panel] = make_pair(columns + 2 * i, reciprocal(scale));
    block.scales.set(panel, scale);
  }

  static void decode(const Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) {
      Ints level = Ints(block.pairs[k / 2][panel] << (k % 2 ? 0 : 16)) >> 16;
      columns[k] = to_floats(level) * block.scales.get(panel);
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      const Block* block = &blocks[k];
      ahead.next_block();
      ahead.fetch<1>();
      Ints sums[Rows][kTilePanels] = {};
#pragma GCC unroll 1
      for (int first = 0; first < kPairs; first += kStepPairs) {
        ahead.fetch<kStepFetches>();
        TREADLE_UNROLL for (int i = 0; i < kStepPairs; ++i) {
          Words weights[kTilePanels];
          TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
            weights[p] = pinned(block->pairs[first + i][p]);
          }
          for_tile<Rows>([&](int r, int p) {
            sums[r][p] =
                pinned(dot_pairs(sums[r][p], weights[p], Words{} + inputs[r].pairs[first + i]));
          });
        }
      }
      block->scales.add<Rows>(totals, sums, inputs);
    }
  }

 private:
  // Keeps the values within 16 bits and their norm below 2^15.5, so no sum of products passes 2^31.
  static TREADLE_INLINE Vec least_scale(const Vec* group) {
    Vec peaks[4] = {}, squares[4] = {};
    for (const Vec* quad = group; quad < group + kGroup; quad += 4) {
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        squares[i] += quad[i] * quad[i], peaks[i] = max(peaks[i], abs(quad[i]));
      }
    }
    Vec peak = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
    Vec norm = sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
    return max(peak * (1.f / 32760), norm * (1.f / 46300));
  }

  static TREADLE_INLINE Words make_pair(const Vec* two, Vec inverse) {
    return (Words(two[0] * inverse + kRounder) & 0xffff) | Words(two[1] * inverse + kRounder) << 16;
  }
};

}  // namespace treadle::TREADLE_ISA
