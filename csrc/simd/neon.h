// NEON, which every Arm64 CPU has. With TREADLE_DOTPROD: Graviton 2, Apple M1 and later. With
// TREADLE_I8MM as well: Graviton 3, Apple M2 and later.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "simd/vector.h"
#ifndef TREADLE_DOTPROD
#include "simd/plain_dot.h"
#endif

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 4;

inline Vec fma(Vec a, Vec b, Vec c) {
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

inline bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }

inline Vec load_f16(const uint16_t* source) {
  return Vec(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))));
}

inline void store_f16(uint16_t* target, Vec value) {
  vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(value))));
}

inline Vec load_i16(const int16_t* source) { return to_floats(Ints(vmovl_s16(vld1_s16(source)))); }
inline Vec load_i8(const int8_t* source) {
  int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(source)));
  return to_floats(Ints(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))));
}

inline Words look_up(const uint8_t* table, Words bytes) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

inline Ints dot_pairs(Ints sums, Words weights, Words activations) {
  int16x8_t w = int16x8_t(weights), x = int16x8_t(activations);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x)));
}

#ifdef TREADLE_DOTPROD
inline constexpr bool kSignedWeights = true;
using DotSums = Words;

inline Words dot(Words sums, Words weights, Words activations) {
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
}

inline Ints widen(Words sums) { return Ints(sums); }
#endif

#ifdef TREADLE_I8MM
// Turns two rows' sums into two squares of 2 rows by 2 lanes, or back.
inline void swap_corners(Words& upper, Words& lower) {
  uint64x2_t a = uint64x2_t(upper), b = uint64x2_t(lower);
  upper = Words(vzip1q_u64(a, b)), lower = Words(vzip2q_u64(a, b));
}

// Four `dot`s in two instructions: two vectors of weights by two lanes of each of two rows.
inline void dot_squares(Words& left, Words& right, Words first, Words second, const uint32_t* upper,
                        const uint32_t* lower) {
  int8x16_t rows = int8x16_t(vcombine_u32(vld1_u32(upper), vld1_u32(lower)));
  uint32x4_t a = uint32x4_t(first), b = uint32x4_t(second);
  left = Words(vmmlaq_s32(int32x4_t(left), rows, int8x16_t(vzip1q_u32(a, b))));
  right = Words(vmmlaq_s32(int32x4_t(right), rows, int8x16_t(vzip2q_u32(a, b))));
}
#endif

}  // namespace treadle::TREADLE_ISA
