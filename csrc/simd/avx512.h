// AVX-512 F, BW, DQ and VL: Skylake servers. With TREADLE_VNNI: Cascade Lake, Zen 4 and later.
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

inline Vec load_i16(const int16_t* source) {
  return to_floats(Ints(_mm512_maskz_cvtepi16_epi32(kAllLanes, load<__m256i>(source))));
}
inline Vec load_i8(const int8_t* source) {
  return to_floats(Ints(_mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(source))));
}

inline Words look_up(const uint8_t* table, Words bytes) {
  __m512i entries = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(entries, __m512i(bytes)));
}

inline constexpr bool kSignedWeights = false;

#ifdef TREADLE_VNNI
using DotSums = Words;

inline Words dot(Words sums, Words weights, Words activations) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

inline Ints dot_pairs(Ints sums, Words weights, Words activations) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

inline Ints widen(Words sums) { return Ints(sums); }
#else
using DotSums = Halves;

inline Halves dot(Halves sums, Words weights, Words activations) {
  return sums + Halves(_mm512_maddubs_epi16(__m512i(weights), __m512i(activations)));
}

inline Ints dot_pairs(Ints sums, Words weights, Words activations) {
  return sums + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(activations)));
}

inline Ints widen(Halves sums) {
  return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}
#endif

}  // namespace treadle::TREADLE_ISA
