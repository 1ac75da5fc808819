// The SIMD layer for NEON, which every Arm64 CPU has. TREADLE_DOTPROD adds the dot product
// instructions (Graviton 2, Apple M1 and later), and TREADLE_I8MM the int8 matrix instructions as
// well (Graviton 3, Apple M2 and later). simd/vector.h describes each function.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "simd/dot_fallback.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 4;

inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
  return VecF32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

inline bool any_lane(VecI32 mask) { return vmaxvq_u32(uint32x4_t(mask)); }

inline VecF32 load_f16(const uint16_t* source) {
  return VecF32(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))));
}

inline void store_f16(uint16_t* target, VecF32 value) {
  vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(value))));
}

inline VecF32 load_i16(const int16_t* source) {
  return to_floats(VecI32(vmovl_s16(vld1_s16(source))));
}
inline VecF32 load_i8(const int8_t* source) {
  int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(source)));
  return to_floats(VecI32(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))));
}

inline VecU32 lookup_bytes(const uint8_t* table, VecU32 bytes) {
  return VecU32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

inline VecI32 multiply_i16(VecU32 a, VecU32 b) {
  int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return VecI32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

#ifdef TREADLE_DOTPROD
inline constexpr bool kSignedWeights = true;
using DotAcc = VecU32;

inline VecU32 dot_i8(VecU32 sums, VecU32 weights, VecU32 activations) {
  return VecU32(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
}
#endif

#ifdef TREADLE_I8MM
// Swaps the high two lanes of `upper` with the low two of `lower`. This turns two rows'
// accumulators into the two 2 by 2 blocks (rows by outputs) that SMMLA works on, or back again.
inline void transpose_2x2_pairs(VecU32& upper, VecU32& lower) {
  uint64x2_t a = uint64x2_t(upper), b = uint64x2_t(lower);
  upper = VecU32(vzip1q_u64(a, b)), lower = VecU32(vzip2q_u64(a, b));
}

// Does the work of four `dot_i8` calls in two SMMLA instructions: it multiplies two vectors of
// weights by eight activation bytes of each of two rows. The accumulators are laid out as
// `transpose_2x2_pairs` leaves them.
inline void dot_i8_2x2(VecU32& left_acc, VecU32& right_acc, VecU32 weights0, VecU32 weights1,
                       const uint32_t* upper_row, const uint32_t* lower_row) {
  int8x16_t rows = int8x16_t(vcombine_u32(vld1_u32(upper_row), vld1_u32(lower_row)));
  uint32x4_t a = uint32x4_t(weights0), b = uint32x4_t(weights1);
  left_acc = VecU32(vmmlaq_s32(int32x4_t(left_acc), rows, int8x16_t(vzip1q_u32(a, b))));
  right_acc = VecU32(vmmlaq_s32(int32x4_t(right_acc), rows, int8x16_t(vzip2q_u32(a, b))));
}
#endif

}  // namespace treadle::TREADLE_ISA
