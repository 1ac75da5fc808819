// The shared part of the lossless formats that take work to decode: FP8 and packed bfloat16. They
// do the same multiply-adds in the same order as formats/floats.h, so they give the same bits.
#pragma once

#include "formats/floats.h"
#include "runtime/matrix.h"

namespace treadle::TREADLE_ISA {

// A format whose weights `Codec` decodes to floats. Up to kMaxRows rows decode them in registers.
// More rows share a copy that is decoded once, into ColumnPairs. The codec must have:
//
//   WeightBlock      The storage of 64 columns of a strip.
//   encode, expand   The functions that formats/formats.h describes.
//   kMaxRows         The most rows for which decoding in registers is worthwhile.
//   kColumnsPerStep  The number of columns that are decoded at a time.
//   Decoder          A class that is constructed from a block. Its for_each_column(step, body)
//                    calls body(i, weights) for each column i of that step, in order, where
//                    weights(panel) returns the column as a VecF32.
template <class Codec, class ColumnPair>
struct CompressedFormat : Codec {
  using WeightBlock = typename Codec::WeightBlock;
  using ExpandedFormat = FloatFormat<ColumnPair, kScaleGroupSize>;
  using ActivationBlock = typename ExpandedFormat::ActivationBlock;
  static constexpr Arithmetic kArithmetic = Arithmetic::kFloat32;
  static constexpr int kBlockK = kScaleGroupSize, kMaxRows = std::min(kTileRows, Codec::kMaxRows);
  static constexpr int kColumnsPerStep = Codec::kColumnsPerStep,
                       kNumSteps = kBlockK / kColumnsPerStep;
  static constexpr int kPrefetchesPerStep =
      Prefetcher::num_lines(sizeof(WeightBlock) / (kNumSteps + 1));
  static constexpr int kPrefetchesPerBlock = (kNumSteps + 1) * kPrefetchesPerStep;

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    typename Codec::Decoder decoder(block);
    for (int step = 0; step < kNumSteps; ++step) {
      decoder.for_each_column(
          step, [&](int i, auto weights) { columns[kColumnsPerStep * step + i] = weights(panel); });
    }
  }

  static TREADLE_INLINE void pack_activations(ActivationBlock& activations, const float* values,
                                              int count) {
    ExpandedFormat::pack_activations(activations, values, count);
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    VecF32 sums[Rows][kTilePanels];
    for_each_in_tile<Rows>([&](int r, int p) { sums[r][p] = acc[r][p]; });
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      typename Codec::Decoder decoder(blocks[k]);
      prefetcher.next_block();
      prefetcher.prefetch<kPrefetchesPerStep>();
#pragma GCC unroll 1
      for (int step = 0; step < kNumSteps; ++step) {
        prefetcher.prefetch<kPrefetchesPerStep>();
        decoder.for_each_column(step, [&](int i, auto weights) {
          VecF32 loaded[kTilePanels];
          TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) loaded[p] = weights(p);
          for_each_in_tile<Rows>([&](int r, int p) {
            VecF32 x = broadcast(activations[r].values[kColumnsPerStep * step + i]);
            sums[r][p] = keep_in_register(tile_fma(x, loaded[p], sums[r][p]));
          });
        });
      }
    }
    for_each_in_tile<Rows>([&](int r, int p) { acc[r][p] = sums[r][p]; });
  }
};

}  // namespace treadle::TREADLE_ISA
