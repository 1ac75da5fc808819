// The int8, int6 and int4 weight formats. Weights and activations are rotated in groups of 64, then
// rounded to integers with a scale for each group. A group's integer dot product is exact, so every
// instruction set gets the same one, in whatever order it adds. Only then is it scaled in floats.
// formats/integer_codecs.h defines quads and runs.
#pragma once

#include "formats/floats.h"
#include "formats/integer_codecs.h"

namespace treadle::TREADLE_ISA {

// Holds 64 rotated int8 activations of one row, for weights that are stored with ZeroPoint added.
template <int ZeroPoint, int QuadsPerRun>
struct Int8ActivationBlock {
  static constexpr int kQuadsPerRun = std::is_same_v<DotAcc, VecU16> ? QuadsPerRun : kQuadsPerGroup;
  static constexpr int kNumRuns = kQuadsPerGroup / kQuadsPerRun;

  uint32_t quads[kQuadsPerGroup];
  uint32_t initial_acc[kNumRuns];  // the DotAcc lane that cancels the zero point over each run
  float scale;

  // Rotates and quantises the first `count` lanes of `group`, each into its own block.
  static void quantise(Int8ActivationBlock* activations, int count, VecF32* group) {
    hadamard_rotate(group);
    VecF32 scale = min_int8_scale<QuadsPerRun>(group);
    if constexpr (QuadsPerRun < kQuadsPerGroup) {
      // vpmaddubsw saturates: two neighbours times bytes of up to 255 must fit in 16 bits.
      VecF32 pair_absmaxes[4] = {};
      TREADLE_UNROLL for (int i = 0; i < kGroupSize / 2; ++i) {
        pair_absmaxes[i % 4] = max(pair_absmaxes[i % 4], abs(group[2 * i] + group[2 * i + 1]));
      }
      scale = max(
          max(max(pair_absmaxes[0], pair_absmaxes[1]), max(pair_absmaxes[2], pair_absmaxes[3])) *
              (1.f / 127),
          scale);
    }
    VecF32 inverse_scale = safe_reciprocal(scale), quads[kQuadsPerGroup];
    DotAcc zero_point_sums[kNumRuns] = {};
    TREADLE_UNROLL for (int q = 0; q < kQuadsPerGroup; ++q) {
      VecU32 quad =
          pack_quad([&](int i) { return group[4 * q + i] * inverse_scale + kRoundingMagic; });
      zero_point_sums[q / kQuadsPerRun] =
          dot_i8(zero_point_sums[q / kQuadsPerRun], VecU32{} + ZeroPoint * 0x01010101u, quad);
      quads[q] = VecF32(quad);
    }
    store_transposed(quads, kQuadsPerGroup, count, [&](int lane, int q, VecF32 values) {
      store(activations[lane].quads + q, values);
    });
    for (int lane = 0; lane < count; ++lane) {
      for (int run = 0; run < kNumRuns; ++run)
        activations[lane].initial_acc[run] = VecU32(-zero_point_sums[run])[lane];
      activations[lane].scale = scale[lane];
    }
  }
};

// Holds a block's scale for each output, as bfloat16. Two panels share each 32-bit lane.
struct BlockScales {
  uint16_t bits[kTilePanels / 2][kLanes][2];

  void set(int panel, VecF32 scale) {
    for (int lane = 0; lane < kLanes; ++lane)
      bits[panel / 2][lane][panel % 2] = uint16_t(VecU32(scale)[lane] >> 16);
  }
  TREADLE_INLINE VecF32 get(int panel) const {
    return load<Bfloat16Pair>(bits[panel / 2]).get(panel % 2);
  }

  // Multiplies a block's integer dot products by the weights' and the activations' scales, and adds
  // them to `acc`.
  template <int Rows>
  TREADLE_INLINE void accumulate(StripAcc* acc, VecI32 (*sums)[kTilePanels],
                                 const auto* activations) const {
    VecF32 scales[kTilePanels];
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) scales[p] = get(p);
    for_each_in_tile<Rows>([&](int r, int p) {
      acc[r][p] = fma(to_floats(sums[r][p]), scales[p] * activations[r].scale, acc[r][p]);
    });
    compiler_barrier();  // or GCC keeps a second copy of `acc` on the stack
  }
};

// A format that multiplies rotated integer weights, which `Codec` stores, by int8 activations.
template <class Codec>
struct IntegerFormat {
  using ActivationBlock = Int8ActivationBlock<Codec::kZeroPoint, Codec::kQuadsPerRun>;
#ifdef TREADLE_AMX
  static constexpr int kMaxRows = kAmxRows;
#else
  static constexpr int kMaxRows = kTileRows;
#endif
  static constexpr int kBlockK = kGroupSize,
                       kPrefetchesPerQuarter = Prefetcher::num_lines(sizeof(Codec));
  static constexpr int kPrefetchesPerBlock = 4 * kPrefetchesPerQuarter + 1;

  struct WeightBlock {
    Codec quarters[4];  // 16 columns each
    BlockScales scales;
  };

  static void encode(WeightBlock& block, int panel, VecF32* columns) {
    hadamard_rotate(columns);
    VecF32 scale = round_scale_to_bf16(Codec::scale(columns)),
           inverse_scale = safe_reciprocal(scale);
    VecU32 quads[kQuadsPerGroup];
    for (int q = 0; q < kQuadsPerGroup; ++q)
      quads[q] = pack_quad([&](int i) { return Codec::code(columns[4 * q + i] * inverse_scale); });
    for (int quarter = 0; quarter < 4; ++quarter)
      block.quarters[quarter].set(panel, quads + 4 * quarter);
    // Dividing by 64 cancels the factor that rotating both weights and activations brings in.
    block.scales.set(panel, scale / kGroupSize);
  }

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kBlockK; ++k) {
      VecU32 top_byte = block.quarters[k / 16].get(k / 4 % 4, panel) << (24 - k % 4 * 8);
      VecI32 level = VecI32(top_byte - (uint32_t(Codec::kZeroPoint) << 24)) >> 24;
      columns[k] = to_floats(level) * block.scales.get(panel);
    }
    hadamard_unrotate(columns);
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher) {
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      const WeightBlock* block = &blocks[k];
      prefetcher.next_block();
      VecI32 sums[kMaxRows][kTilePanels];
      dot_block<Rows>(sums, activations, *block, prefetcher);
      block->scales.template accumulate<Rows>(acc, sums, activations);
    }
  }

 private:
  // Writes the exact integer dot products of one block with each row to sums[Rows][panel].
  template <int Rows>
  static TREADLE_INLINE void dot_block(VecI32 (*sums)[kTilePanels],
                                       const ActivationBlock* activations, const WeightBlock& block,
                                       Prefetcher& prefetcher) {
    prefetcher.prefetch<1>();
#ifdef TREADLE_AMX
    if constexpr (Rows > 4) {
      prefetcher.prefetch<kPrefetchesPerBlock - 1>();
      dot_i8_tiles(sums, activations->quads, sizeof(ActivationBlock), block.quarters);
      return for_each_in_tile<Rows>(
          [&](int r, int p) { sums[r][p] += int32_t(activations[r].initial_acc[0]); });
    }
#endif
    TREADLE_UNROLL for (int run = 0; run < ActivationBlock::kNumRuns; ++run) {
      DotAcc run_acc[Rows][kTilePanels];
      for_each_in_tile<Rows>([&](int r, int p) {
        run_acc[r][p] = DotAcc(VecU32{} + activations[r].initial_acc[run]);
      });
      dot_run(run_acc, activations, run * ActivationBlock::kQuadsPerRun, block, prefetcher);
      for_each_in_tile<Rows>([&](int r, int p) {
        sums[r][p] = widen_acc(run_acc[r][p]) + (run ? sums[r][p] : VecI32{});
      });
    }
  }

  // Adds the products of one run of quads, from `first_quad` on, to `run_acc`.
  template <int Rows>
  static TREADLE_INLINE void dot_run(DotAcc (&run_acc)[Rows][kTilePanels],
                                     const ActivationBlock* activations, int first_quad,
                                     const WeightBlock& block, Prefetcher& prefetcher) {
#pragma GCC unroll 1
    for (int quad = first_quad; quad < first_quad + ActivationBlock::kQuadsPerRun; quad += 4) {
      prefetcher.prefetch<kPrefetchesPerQuarter>();
      TREADLE_UNROLL for (int q = 0; q < 4; ++q) {
        VecU32 weights[kTilePanels];
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          weights[p] = keep_in_register(block.quarters[quad / 4].get(q, p));
        }
        for_each_in_tile<Rows>([&](int r, int p) {
          run_acc[r][p] = keep_in_register(
              dot_i8(run_acc[r][p], weights[p], VecU32{} + activations[r].quads[quad + q]));
        });
      }
    }
  }

#ifdef TREADLE_I8MM
  // This overload uses Arm's i8mm to take two rows and two quads at a time. If the number of rows
  // is odd, the last one uses `dot_i8`.
  template <int Rows>
    requires(Rows > 1)
  static TREADLE_INLINE void dot_run(DotAcc (&run_acc)[Rows][kTilePanels],
                                     const ActivationBlock* activations, int,
                                     const WeightBlock& block, Prefetcher& prefetcher) {
    auto transpose_pair = [&](int pair, int p) {
      transpose_2x2_pairs(run_acc[2 * pair][p], run_acc[2 * pair + 1][p]);
    };
    for_each_in_tile<Rows / 2>(transpose_pair);
#pragma GCC unroll 1
    for (int quad = 0; quad < kQuadsPerGroup; quad += 4) {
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

// An integer format of fewer than 8 bits. Up to kMaxRows rows unpack the weights in registers. More
// rows share a copy that is unpacked to bytes once.
template <class Codec>
struct SubByteFormat : IntegerFormat<Codec> {
  using ExpandedFormat = IntegerFormat<UnpackedCodec>;
  static constexpr int kMaxRows = std::min(kTileRows, 4);

  static TREADLE_INLINE void expand(ExpandedFormat::WeightBlock& expanded,
                                    const typename SubByteFormat::WeightBlock& block) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      Codec codes = block.quarters[quarter];
      for_each_in_tile<4>(
          [&](int q, int p) { expanded.quarters[quarter].quads[q][p] = codes.get(q, p); });
    }
    expanded.scales = block.scales;
  }
};

}  // namespace treadle::TREADLE_ISA
