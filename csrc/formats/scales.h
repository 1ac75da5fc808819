// The scales of quantised values: how they are rounded and stored, and how they turn a block's
// integer dot products into floats.
#pragma once

#include "formats/floats.h"

namespace treadle::TREADLE_ISA {

// Returns 1 / scale, or 0 if the scale is nearly 0, as it is for a group of zeros.
TREADLE_INLINE VecF32 safe_reciprocal(VecF32 scale) {
  return abs(scale) > 1e-30f ? 1.f / scale : VecF32{};
}

// Rounds a scale to bfloat16. It rounds away from zero, since a smaller scale could push the codes
// or their norm past their limits.
TREADLE_INLINE VecF32 round_scale_to_bf16(VecF32 scale) {
  return scale == scale ? VecF32((VecU32(scale) + 0xffff) & 0xffff0000) : scale;
}

// Holds a scale for each output of a strip, as bfloat16. Two panels share each 32-bit lane.
struct Bfloat16Scales {
  uint16_t bits[kTilePanels / 2][kLanes][2];

  void set(int panel, VecF32 scale) {
    for (int lane = 0; lane < kLanes; ++lane)
      bits[panel / 2][lane][panel % 2] = uint16_t(VecU32(scale)[lane] >> 16);
  }
  TREADLE_INLINE VecF32 get(int panel) const {
    return Bfloat16Pair{load<VecU32>(bits[panel / 2])}.get(panel % 2);
  }
};

// Holds a scale for each output of a strip, as float32.
struct Float32Scales {
  VecF32 values[kTilePanels];

  void set(int panel, VecF32 scale) { values[panel] = scale; }
  TREADLE_INLINE VecF32 get(int panel) const { return values[panel]; }
};

// Writes the four vectors that a codec holds for each panel to out[4][panel].
TREADLE_INLINE void decode_step(VecU32 (*out)[kTilePanels], const auto& codec) {
  TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
    VecU32 decoded[] = {codec.get(0, p), codec.get(1, p), codec.get(2, p), codec.get(3, p)};
    TREADLE_UNROLL for (int i = 0; i < 4; ++i) out[i][p] = decoded[i];
  }
}

// Multiplies a tile's integer dot products by the weights' and the activations' scales, and adds
// them to `acc`.
template <int Rows>
TREADLE_INLINE void add_scaled(StripAcc* acc, VecI32 (*sums)[kTilePanels],
                               const auto& weight_scales, const auto* activations) {
  VecF32 scales[kTilePanels];
  TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) scales[p] = weight_scales.get(p);
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    VecF32 row_scale = broadcast(activations[r].scale);
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
      acc[r][p] = fma(to_floats(sums[r][p]), scales[p] * row_scale, acc[r][p]);
    }
  }
  compiler_barrier();  // or GCC keeps a second copy of `acc` on the stack
}

}  // namespace treadle::TREADLE_ISA
