// Multiplies integer weights of up to 8 bits by int8 activations. A group's integer dot product is
// exact, in whatever order it is added. Only then is it scaled in floats. Groups may have 16, 32 or
// 64 weights, rotated or not, and with or without an offset. formats/int8_activations.h defines
// quads and runs.
#pragma once

#include "formats/int8_activations.h"

namespace treadle::TREADLE_ISA {

// The multiplying half of a format. `Codec` stores four quads of each panel, and must have:
//
//   kLayout           An IntegerLayout.
//   get(quad, panel)  Returns one quad as bytes, each an integer weight plus the zero point.
//
// A weight is its integer times its group's scale, plus its group's offset.
template <class Codec, class Scales = Bfloat16Scales>
struct Int8Product {
  static constexpr IntegerLayout kLayout = Codec::kLayout;
  using ActivationBlock = Int8ActivationBlock<kLayout>;
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
  static constexpr int kNumGroups = ActivationBlock::kNumGroups;
#ifdef TREADLE_AMX
  static constexpr int kMaxRows = kNumGroups == 1 ? kAmxRows : kTileRows;
#else
  static constexpr int kMaxRows = kTileRows;
#endif
  static constexpr int kBlockK = kGroupSize,
                       kPrefetchesPerQuarter = Prefetcher::num_lines(sizeof(Codec));
  static constexpr int kPrefetchesPerBlock = 4 * kPrefetchesPerQuarter + kNumGroups;

  struct WeightBlock {
    Codec quarters[4];                                      // 16 columns each
    Scales scales[kNumGroups * (1 + kLayout.has_offsets)];  // then the offsets, if there are any
  };

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
      TREADLE_UNROLL for (int group = 0; group < kNumGroups; ++group) {
        VecI32 sums[kMaxRows][kTilePanels];
        dot_group<Rows>(sums, activations, *block, group, prefetcher);
        add_scaled<Rows>(acc, sums, block->scales[group], activations);
        if constexpr (kLayout.has_offsets) {
          for_each_in_tile<Rows>([&](int r, int p) {
            acc[r][p] = fma(broadcast(activations[r].group_sums[group]),
                            block->scales[kNumGroups + group].get(p), acc[r][p]);
          });
        }
      }
    }
  }

 private:
  static constexpr int kQuadsPerRun = ActivationBlock::kQuadsPerRun,
                       kRunsPerGroup = kLayout.quads_per_group / kQuadsPerRun;

  // Writes the exact integer dot products of one group with each row to sums[Rows][panel].
  template <int Rows>
  static TREADLE_INLINE void dot_group(VecI32 (*sums)[kTilePanels],
                                       const ActivationBlock* activations, const WeightBlock& block,
                                       int group, Prefetcher& prefetcher) {
    prefetcher.prefetch<1>();
#ifdef TREADLE_AMX
    if constexpr (Rows > 4 && kNumGroups == 1) {
      prefetcher.prefetch<kPrefetchesPerBlock - 1>();
      dot_i8_tiles(sums, activations->quads, sizeof(ActivationBlock), block.quarters);
      return for_each_in_tile<Rows>(
          [&](int r, int p) { sums[r][p] += int32_t(activations[r].runs[0].initial_acc); });
    }
#endif
    TREADLE_UNROLL for (int i = 0; i < kRunsPerGroup; ++i) {
      int run = group * kRunsPerGroup + i;
      DotAcc run_acc[Rows][kTilePanels];
      dot_run(run_acc, activations, run, block, prefetcher);
      TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
        VecU32 sub_scales = VecU32{} + activations[r].runs[run].sub_scales;
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          VecU32 sum = VecU32(run_acc[r][p]);
          sums[r][p] = (kHas16BitSums ? multiply_i16(sum, sub_scales) : VecI32(sum)) +
                       (i ? sums[r][p] : VecI32{});
        }
      }
    }
  }

  // Writes the products of one run of quads to `run_acc`.
  template <int Rows>
  static TREADLE_INLINE void dot_run(DotAcc (&run_acc)[Rows][kTilePanels],
                                     const ActivationBlock* activations, int run,
                                     const WeightBlock& block, Prefetcher& prefetcher) {
    auto dot_quarter = [&](int quad, int first) {
      prefetcher.prefetch<kPrefetchesPerQuarter>();
      TREADLE_UNROLL for (int q = first; q < 4; ++q) {
        dot_add<8>(
            run_acc, [&](int r) { return activations[r].quads[quad + q]; },
            [&](int p) { return block.quarters[quad / 4].get(q, p); });
      }
    };
    int quad = run * kQuadsPerRun;
    if constexpr (kHas16BitSums) {
      // Adding the first products to the initial sums, rather than the reverse, saves copying
      // those.
      VecU32 weights[kTilePanels];
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) weights[p] =
          keep_in_register(block.quarters[quad / 4].get(0, p));
      for_each_in_tile<Rows>([&](int r, int p) {
        run_acc[r][p] = keep_in_register(
            DotAcc(multiply_i8(weights[p], VecU32{} + activations[r].quads[quad])) +
            initial_acc(activations[r], run));
      });
      dot_quarter(quad, 1);
      quad += 4;
    } else {
      for_each_in_tile<Rows>(
          [&](int r, int p) { run_acc[r][p] = initial_acc(activations[r], run); });
    }
#pragma GCC unroll 1
    for (; quad < (run + 1) * kQuadsPerRun; quad += 4) dot_quarter(quad, 0);
  }

  static TREADLE_INLINE DotAcc initial_acc(const ActivationBlock& activations, int run) {
    return DotAcc(VecU32{} + activations.runs[run].initial_acc);
  }

#ifdef TREADLE_I8MM
  // This overload uses Arm's i8mm to take two rows and two quads at a time. If the number of rows
  // is odd, the last one uses `dot_i8`.
  template <int Rows>
    requires(Rows > 1)
  static TREADLE_INLINE void dot_run(DotAcc (&run_acc)[Rows][kTilePanels],
                                     const ActivationBlock* activations, int run,
                                     const WeightBlock& block, Prefetcher& prefetcher) {
    auto transpose_pair = [&](int pair, int p) {
      transpose_2x2_pairs(run_acc[2 * pair][p], run_acc[2 * pair + 1][p]);
    };
    for_each_in_tile<Rows>([&](int r, int p) { run_acc[r][p] = initial_acc(activations[r], run); });
    for_each_in_tile<Rows / 2>(transpose_pair);
#pragma GCC unroll 1
    for (int quad = run * kQuadsPerRun; quad < (run + 1) * kQuadsPerRun; quad += 4) {
      prefetcher.prefetch<kPrefetchesPerQuarter>();
      for_each_in_tile<2>([&](int half, int p) {
        const Codec& codes = block.quarters[quad / 4];
        VecU32 weights0 = codes.get(2 * half, p), weights1 = codes.get(2 * half + 1, p);
        auto row_quads = [&](int r) { return activations[r].quads + quad + 2 * half; };
        TREADLE_UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
          dot_i8_2x2(run_acc[r][p], run_acc[r + 1][p], weights0, weights1, row_quads(r),
                     row_quads(r + 1));
        }
        if constexpr (VecU32& last_row_acc = run_acc[Rows - 1][p]; Rows % 2)
          last_row_acc = dot_i8(dot_i8(last_row_acc, weights0, VecU32{} + row_quads(Rows - 1)[0]),
                                weights1, VecU32{} + row_quads(Rows - 1)[1]);
      });
    }
    for_each_in_tile<Rows / 2>(transpose_pair);
  }
#endif
};

}  // namespace treadle::TREADLE_ISA
