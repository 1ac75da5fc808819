// NEON, which every Arm64 CPU has.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "simd/vector.h"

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

}  // namespace treadle::TREADLE_ISA
