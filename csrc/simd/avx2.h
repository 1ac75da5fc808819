// AVX2 with FMA and F16C: Haswell, Zen and later.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 2;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline bool any(Ints mask) { return _mm256_movemask_ps(Vec(mask)); }

inline Vec load_f16(const uint16_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

inline void store_f16(uint16_t* target, Vec value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace treadle::TREADLE_ISA
