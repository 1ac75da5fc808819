// Quantises activations to int8, for weights of up to 8 bits.
//
// A quad is four neighbouring bytes in a 32-bit lane. A CPU without an int8 dot product instruction
// adds products in 16 bits, which is twice as fast as in 32: one sum takes each quad's first two
// products, and another its last two. A run is the quads that are added in this way. Scales keep
// the norm of a sum's weights times the norm of its activations below 2^15, so by Cauchy-Schwarz
// the sum is exact for any input whose squares fit in float32. Widening a sum to 32 bits takes a
// multiply, so each sum's activations get an integer sub-scale for free. Weights that came
// quantised can have any norm, so there the largest weight times the sum of the magnitudes is
// bounded.
#pragma once

#include <array>

#include "formats/scales.h"
#include "simd/hadamard.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kQuadsPerBlock = kGroupSize / 4;
inline constexpr bool kHas16BitSums = std::is_same_v<DotAcc, VecU16>;

// Describes a format's integer weights, as far as the products depend on them.
struct IntegerLayout {
  int zero_point;  // the number that is added to each weight to make its byte
  int max_byte;
  int quads_per_run;
  int max_norm;  // of the weights in one 16-bit sum: Euclidean if they are rotated, or else the
                 // largest
  int quads_per_group = kQuadsPerBlock;  // a group of weights shares a scale, and any offset
  bool is_rotated = true, has_offsets = false;

  // Returns the number of quads that this instruction set adds in one DotAcc.
  constexpr int quads_per_acc() const { return kHas16BitSums ? quads_per_run : quads_per_group; }
};

// Returns the smallest scale at which the values of one 16-bit sum round to within 127 and, if this
// instruction set has such sums, to a norm within `max_norm`, which is Euclidean or else L1. They
// are the first two of every four from `values` on. If `Saturates`, two neighbours must also add up
// to no more than 128.
template <int NumQuads, bool Saturates = false, bool IsEuclidean = true>
TREADLE_INLINE VecF32 min_int8_scale(const VecF32* values, float max_norm) {
  constexpr float kRounding = NumQuads <= 4 ? 1.42 : NumQuads <= 8 ? 2 : 2.83;  // sqrt(terms) / 2
  VecF32 absmaxes[2] = {}, totals[2] = {};
  TREADLE_UNROLL for (int q = 0; q < NumQuads; ++q) {
    VecF32 a = values[4 * q], b = values[4 * q + 1], larger = max(abs(a), abs(b));
    absmaxes[q % 2] = max(absmaxes[q % 2], Saturates ? max(larger, abs(a + b)) : larger);
    totals[0] += IsEuclidean ? a * a : abs(a), totals[1] += IsEuclidean ? b * b : abs(b);
  }
  VecF32 scale = max(absmaxes[0], absmaxes[1]) * (1.f / 127);
  if constexpr (!kHas16BitSums) return scale;
  if constexpr (!IsEuclidean)
    return max(scale, (totals[0] + totals[1]) * (1 / (max_norm - NumQuads - 0.5f)));
  return max(scale, sqrt(totals[0] + totals[1]) * (1 / (max_norm - kRounding)));
}

// Packs the low bytes of byte(0) to byte(3) into each lane, lowest first.
TREADLE_INLINE VecU32 pack_quad(auto byte) {
  return (VecU32(byte(0)) & 0xff) | (VecU32(byte(1)) & 0xff) << 8 | (VecU32(byte(2)) & 0xff) << 16 |
         VecU32(byte(3)) << 24;
}

// Holds 64 int8 activations of one row, for weights of this layout.
template <IntegerLayout Layout>
struct Int8ActivationBlock {
  static constexpr int kQuadsPerRun = Layout.quads_per_acc(),
                       kNumRuns = kQuadsPerBlock / kQuadsPerRun,
                       kNumGroups = kQuadsPerBlock / Layout.quads_per_group;

  uint32_t quads[kQuadsPerBlock];
  struct {
    uint32_t initial_acc;  // the DotAcc lane that cancels the zero point
    uint32_t sub_scales;   // one int16 for each 16-bit sum, or else the run's own float scale
  } runs[kNumRuns];
  float scale;
  [[no_unique_address]] std::array<float, Layout.has_offsets ? kNumGroups : 0> group_sums;

  // Returns what a group's integer dot product is multiplied by, for this row.
  TREADLE_INLINE float group_scale(int group) const {
    return kScalesEachRun ? std::bit_cast<float>(runs[group].sub_scales) : scale;
  }

  // Quantises each of the first `count` lanes of the 64 `values` into blocks[lane].
  static void quantise(Int8ActivationBlock* const* blocks, int count, VecF32* values) {
    if constexpr (Layout.is_rotated) hadamard_rotate(values);
    VecF32 steps[kNumRuns][2], quads[kQuadsPerBlock], group_sums[kNumGroups] = {};
    VecU32 sub_scales[kNumRuns] = {};
    DotAcc zero_point_sums[kNumRuns] = {};
    VecF32 scale = choose_steps(steps, sub_scales, values);
    TREADLE_UNROLL for (int run = 0; run < kNumRuns; ++run) {
      VecF32 inverse[] = {safe_reciprocal(steps[run][0]), safe_reciprocal(steps[run][1])};
      TREADLE_UNROLL for (int q = run * kQuadsPerRun; q < (run + 1) * kQuadsPerRun; ++q) {
        auto rounded = [&](int i) { return values[4 * q + i] * inverse[i / 2] + kRoundingMagic; };
        VecU32 quad = pack_quad(rounded);
        quads[q] = VecF32(quad);
        zero_point_sums[run] =
            dot_i8(zero_point_sums[run], VecU32{} + Layout.zero_point * 0x01010101u, quad);
        for (int i = 0; Layout.has_offsets && i < 4; ++i)
          group_sums[q / Layout.quads_per_group] +=
              (rounded(i) - kRoundingMagic) * steps[run][i / 2];
      }
    }
    store_transposed(quads, kQuadsPerBlock, count,
                     [&](int lane, int q, VecF32 x) { store(blocks[lane]->quads + q, x); });
    for (int lane = 0; lane < count; ++lane) {
      Int8ActivationBlock& block = *blocks[lane];
      for (int run = 0; run < kNumRuns; ++run)
        block.runs[run] = {VecU32(-zero_point_sums[run])[lane], sub_scales[run][lane]};
      for (size_t i = 0; i < block.group_sums.size(); ++i)
        block.group_sums[i] = group_sums[i][lane];
      block.scale = scale[lane];
    }
  }

 private:
  static constexpr bool kScalesEachRun = !kHas16BitSums && kNumGroups > 1;
  // A block's eight sums or fewer, each below 2^15, times this still fit in 32 bits.
  static constexpr float kMaxSubScale = 4096;

  // Writes the step between the integers of each run's two sums, and their sub-scales. Returns the
  // block's scale, which a sub-scale multiplies to make its step. It is NaN if any value is.
  static TREADLE_INLINE VecF32 choose_steps(VecF32 (&steps)[kNumRuns][2], VecU32* sub_scales,
                                            const VecF32* values) {
    // vpmaddubsw saturates: two neighbours times their bytes must fit in 16 bits.
    constexpr bool kSaturates = kHas16BitSums && Layout.max_byte > 128;
    VecF32 scale{}, nan_or_zero{};
    TREADLE_UNROLL for (int i = 0; i < 2 * kNumRuns; ++i) {
      steps[i / 2][i % 2] = min_int8_scale<kQuadsPerRun, kSaturates, Layout.is_rotated>(
          values + i / 2 * 4 * kQuadsPerRun + i % 2 * 2, 32767.f / Layout.max_norm);
      scale = max(scale, steps[i / 2][i % 2]);
    }
    // Rotation has spread a NaN to every value.
    for (int k = 0; k < (Layout.is_rotated ? 1 : kGroupSize); ++k) nan_or_zero += values[k] * 0;
    if constexpr (kScalesEachRun) {
      TREADLE_UNROLL for (int run = 0; run < kNumRuns; ++run) {
        steps[run][0] = steps[run][1] = max(steps[run][0], steps[run][1]) + nan_or_zero;
        sub_scales[run] = VecU32(steps[run][0]);
      }
      return scale;
    }
    scale = (kHas16BitSums ? scale * (1 / kMaxSubScale) : scale) + nan_or_zero;
    VecF32 inverse_scale = safe_reciprocal(scale);
    TREADLE_UNROLL for (int i = 0; i < 2 * kNumRuns; ++i) {
      VecF32& step = steps[i / 2][i % 2];
      VecI32 sub_scale = round_to_ints(step * inverse_scale) + 1;
      sub_scales[i / 2] |= VecU32(sub_scale) << i % 2 * 16;
      step = kHas16BitSums ? scale * to_floats(sub_scale) : scale;
    }
    return scale;
  }
};

}  // namespace treadle::TREADLE_ISA
