// AVX-512 F, BW, DQ and VL: Skylake servers, Zen 4 and later.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 16
#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 12, kTilePanels = 2;

// GCC 12 warns about its own unmasked intrinsics; a full mask compiles to the same instruction.
inline constexpr __mmask16 kAllLanes = 0xffff;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

inline Vec load_f16(const uint16_t* source) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(source));
}

inline void store_f16(uint16_t* target, Vec value) {
  store(target, _mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace treadle::TREADLE_ISA
