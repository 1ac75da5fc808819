// AVX2 with FMA and F16C: Haswell, Zen and later.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 2;

// A tile needs all 16 registers. Given intrinsics here and in `dot`, compilers move its sums from
// one register to another until some spill, which costs a quarter of the speed.
inline Vec fma(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline bool any(Ints mask) { return _mm256_movemask_ps(Vec(mask)); }

inline Vec load_f16(const uint16_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

inline void store_f16(uint16_t* target, Vec value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline Vec load_i16(const int16_t* source) {
  return to_floats(Ints(_mm256_cvtepi16_epi32(load<__m128i>(source))));
}
inline Vec load_i8(const int8_t* source) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(source))));
}

inline Words look_up(const uint8_t* table, Words bytes) {
  __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(bytes)));
}

inline constexpr bool kSignedWeights = false;
using DotSums = Halves;

inline Halves dot(Halves sums, Words weights, Words activations) {
  __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(activations));
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

inline Ints dot_pairs(Ints sums, Words weights, Words activations) {
  __m256i products = _mm256_madd_epi16(__m256i(weights), __m256i(activations));
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

inline Ints widen(Halves sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

}  // namespace treadle::TREADLE_ISA
