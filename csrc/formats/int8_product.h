// Multiplies integer weights of up to 8 bits by int8 activations. A group's integer dot product is
// exact, in whatever order it is added. Only then is it scaled in floats. Groups may have 16, 32 or
// 64 weights, rotated or not. formats/int8_activations.h defines
// quads and runs.
#pragma once

#include "formats/int8_activations.h"

namespace treadle::TREADLE_ISA {

// With AVX-512 VNNI, a group's products take so little time that loading and storing a tile's float
// totals shows. There a tile has half the rows, which leaves registers for the totals.
inline constexpr bool kTotalsInRegisters = kLanes == 16 && !kHas16BitSums;
inline constexpr int kInt8TileRows = kTotalsInRegisters ? kTileRows / 2 : kTileRows;

// The integer part of the product. `block.get(quarter, quad, panel)` must return one of a quarter's
// four quads as bytes, each an integer weight plus the zero point.
template <IntegerLayout Layout, int kPrefetchesPerQuarter>
class Int8Dot {
  using ActivationBlock = Int8ActivationBlock<Layout>;
  static constexpr int kQuadsPerRun = ActivationBlock::kQuadsPerRun,
                       kRunsPerGroup = Layout.quads_per_group / kQuadsPerRun;

 public:
  // Writes the exact integer dot products of one group with each row to sums[Rows][panel].
  template <int Rows>
  static TREADLE_INLINE void dot_group(VecI32 (*sums)[kTilePanels],
                                       const ActivationBlock* activations, const auto& block,
                                       int group, Prefetcher& prefetcher) {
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

 private:
  // Adds the products of the quarter that starts at `quad`, from its quad `first` on. As a lambda,
  // it would make GCC keep the sums on the stack.
  template <int Rows>
  static TREADLE_INLINE void dot_quarter(DotAcc (&run_acc)[Rows][kTilePanels],
                                         const ActivationBlock* activations, int quad, int first,
                                         const auto& block, Prefetcher& prefetcher) {
    prefetcher.prefetch<kPrefetchesPerQuarter>();
    TREADLE_UNROLL for (int q = first; q < 4; ++q) {
      dot_add<8>(
          run_acc, [&](int r) { return activations[r].quads[quad + q]; },
          [&](int p) { return block.get(quad / 4, q, p); });
    }
  }

  // Writes the products of one run of quads to `run_acc`.
  template <int Rows>
  static TREADLE_INLINE void dot_run(DotAcc (&run_acc)[Rows][kTilePanels],
                                     const ActivationBlock* activations, int run, const auto& block,
                                     Prefetcher& prefetcher) {
    int quad = run * kQuadsPerRun;
    if constexpr (kHas16BitSums) {
      // Adding the first products to the initial sums, rather than the reverse, saves copying
      // those.
      VecU32 weights[kTilePanels];
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) weights[p] =
          keep_in_register(block.get(quad / 4, 0, p));
      for_each_in_tile<Rows>([&](int r, int p) {
        run_acc[r][p] = keep_in_register(
            DotAcc(multiply_i8(weights[p], VecU32{} + activations[r].quads[quad])) +
            initial_acc(activations[r], run));
      });
      dot_quarter(run_acc, activations, quad, 1, block, prefetcher);
      quad += 4;
    } else {
      for_each_in_tile<Rows>(
          [&](int r, int p) { run_acc[r][p] = initial_acc(activations[r], run); });
    }
#pragma GCC unroll 1
    for (; quad < (run + 1) * kQuadsPerRun; quad += 4)
      dot_quarter(run_acc, activations, quad, 0, block, prefetcher);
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
                                     const ActivationBlock* activations, int run, const auto& block,
                                     Prefetcher& prefetcher) {
    auto transpose_pair = [&](int pair, int p) {
      transpose_2x2_pairs(run_acc[2 * pair][p], run_acc[2 * pair + 1][p]);
    };
    for_each_in_tile<Rows>([&](int r, int p) { run_acc[r][p] = initial_acc(activations[r], run); });
    for_each_in_tile<Rows / 2>(transpose_pair);
#pragma GCC unroll 1
    for (int quad = run * kQuadsPerRun; quad < (run + 1) * kQuadsPerRun; quad += 4) {
      prefetcher.prefetch<kPrefetchesPerQuarter>();
      for_each_in_tile<2>([&](int half, int p) {
        VecU32 weights0 = block.get(quad / 4, 2 * half, p),
               weights1 = block.get(quad / 4, 2 * half + 1, p);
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

// The multiplying half of a format with one scale for each 64 weights. `Codec` stores four quads of
// each panel, and must have an IntegerLayout `kLayout`, and `get(quad, panel)`.
template <class Codec>
struct Int8Product {
  using ActivationBlock = Int8ActivationBlock<Codec::kLayout>;
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
#ifdef TREADLE_AMX
  static constexpr int kMaxRows = kAmxRows;
#else
  static constexpr int kMaxRows = kInt8TileRows;
#endif
  static constexpr int kBlockK = kGroupSize,
                       kPrefetchesPerQuarter = Prefetcher::num_lines(sizeof(Codec));
  static constexpr int kPrefetchesPerBlock = 4 * kPrefetchesPerQuarter + 1;

  struct WeightBlock {
    Codec quarters[4];  // 16 columns each
    Bfloat16Scales scales;

    TREADLE_INLINE VecU32 get(int quarter, int quad, int panel) const {
      return quarters[quarter].get(quad, panel);
    }
  };

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
      prefetcher.prefetch<1>();
      VecI32 sums[kMaxRows][kTilePanels];
      dot_block<Rows>(sums, activations, *block, prefetcher);
      add_scaled<Rows>(acc, sums, block->scales, activations);
    }
  }

 private:
  template <int Rows>
  static TREADLE_INLINE void dot_block(VecI32 (*sums)[kTilePanels],
                                       const ActivationBlock* activations, const WeightBlock& block,
                                       Prefetcher& prefetcher) {
#ifdef TREADLE_AMX
    if constexpr (Rows > 4) {
      prefetcher.prefetch<kPrefetchesPerBlock - 1>();
      dot_i8_tiles(sums, activations->quads, sizeof(ActivationBlock), block.quarters);
      return for_each_in_tile<Rows>(
          [&](int r, int p) { sums[r][p] += int32_t(activations[r].runs[0].initial_acc); });
    }
#endif
    Int8Dot<Codec::kLayout, kPrefetchesPerQuarter>::template dot_group<Rows>(sums, activations,
                                                                             block, 0, prefetcher);
  }
};

}  // namespace treadle::TREADLE_ISA
