// The formats that multiply in int16, which x86 does at up to twice the rate of float32. Weights
// and activations have a scale for each group of 64, and are precise enough to need no rotation. A
// group's norm stays below 2^16 for weights and 2^15 for activations, so by Cauchy-Schwarz its dot
// product fits in 32 bits. That needs the squares of activations to fit in float32.
#pragma once

#include "formats/int16_codecs.h"
#include "simd/hadamard.h"

namespace treadle::TREADLE_ISA {

// These leave room for rounding, which adds up to 4 to a norm, or 32 with FP8's coarser steps.
inline constexpr float kMaxInt16WeightNorm = 65000, kMaxInt16ActivationNorm = 32760;

// Holds 64 activations of one row.
struct Int16ActivationBlock {
  int16_t values[kGroupSize];
  float scale;
};

// A format that multiplies the weights that `Codec` stores by int16 activations. Up to kMaxRows
// rows decode them in registers. More rows share a copy that is decoded once.
template <class Codec>
struct Int16Format {
  using ActivationBlock = Int16ActivationBlock;
  using ExpandedFormat = Int16Format<Int16Codec>;
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt16;
  static constexpr int kBlockK = kGroupSize, kNumSteps = kBlockK / 8,
                       kMaxRows = std::min(kTileRows, Codec::kMaxRows);
  static constexpr int kPrefetchesPerStep = Prefetcher::num_lines(sizeof(Codec)),
                       kPrefetchesPerBlock = kNumSteps * kPrefetchesPerStep + 1;

  struct WeightBlock {
    Codec steps[kNumSteps];
    typename Codec::Scales scales;
  };

  // Stores `columns` times `checkpoint_scale`, which only FP8 has.
  static void encode(WeightBlock& block, int panel, VecF32* columns,
                     VecF32 checkpoint_scale = broadcast(1)) {
    VecF32 absmaxes[4] = {}, squares[4] = {};
    TREADLE_UNROLL for (int k = 0; k < kBlockK; ++k) absmaxes[k % 4] =
        max(absmaxes[k % 4], abs(columns[k]));
    VecF32 absmax = max(max(absmaxes[0], absmaxes[1]), max(absmaxes[2], absmaxes[3]));
    VecF32 inverse_absmax = safe_reciprocal(absmax);  // keeps the squares within float32's range
    TREADLE_UNROLL for (int k = 0; k < kBlockK; ++k) {
      squares[k % 4] += (columns[k] * inverse_absmax) * (columns[k] * inverse_absmax);
    }
    VecF32 norm = sqrt((squares[0] + squares[1]) + (squares[2] + squares[3])) * absmax;
    VecF32 min_scale = max(absmax / float(Codec::kMaxCode), norm / kMaxInt16WeightNorm);
    VecF32 scale = VecF32((VecU32(min_scale) + 0x7fffff) & 0x7f800000);  // the next power of two
    VecF32 inverse_scale = safe_reciprocal(scale);
    for (int k = 0; k < kBlockK; ++k) columns[k] *= inverse_scale;
    for (int step = 0; step < kNumSteps; ++step) block.steps[step].set(panel, columns + 8 * step);
    block.scales.set(panel, scale * checkpoint_scale);
  }

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kBlockK; ++k) {
      VecU32 pair = block.steps[k / 8].get(k / 2 % 4, panel);
      columns[k] = unpack_i16(pair, k % 2) * block.scales.get(panel);
    }
  }

  static TREADLE_INLINE void expand(auto& expanded, const WeightBlock& block) {
    for (int step = 0; step < kNumSteps; ++step)
      decode_step(expanded.steps[step].pairs, block.steps[step]);
    for (int p = 0; p < kTilePanels; ++p) expanded.scales.set(p, block.scales.get(p));
  }

  static TREADLE_INLINE void pack_activations(ActivationBlock& activations, const float* values,
                                              int count) {
    VecF32 x[kBlockK / kLanes], squares[2] = {};
    TREADLE_UNROLL for (int i = 0; i < kBlockK / kLanes; ++i) {
      x[i] = load_partial(values + i * kLanes, count - i * kLanes);
      squares[i % 2] = fma(x[i], x[i], squares[i % 2]);
    }
    float scale = std::sqrt(reduce_sum(squares[0] + squares[1])) * (1 / kMaxInt16ActivationNorm);
    VecF32 inverse_scale = safe_reciprocal(broadcast(scale));
    TREADLE_UNROLL for (int i = 0; i < kBlockK / kLanes; i += 2) {
      store_rounded_i16(activations.values + i * kLanes, x[i], x[i + 1], inverse_scale);
    }
    activations.scale = scale;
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
      for (int step = 0; step < kNumSteps; ++step) {
        prefetcher.prefetch<kPrefetchesPerStep>();
        TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
          dot_add<16>(
              sums, [&](int r) { return load<uint32_t>(activations[r].values + 8 * step + 2 * i); },
              [&](int p) { return block->steps[step].get(i, p); });
        }
      }
      add_scaled<Rows>(acc, sums, block->scales, activations);
    }
  }
};

}  // namespace treadle::TREADLE_ISA
