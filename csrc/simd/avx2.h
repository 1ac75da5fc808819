// The SIMD layer for AVX2 with FMA and F16C (Haswell, Zen and later). simd/vector.h describes each
// function.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 2;

// This and the dot products use inline assembly because a tile needs all 16 registers. Given
// intrinsics, compilers move its accumulators from one register to another until some spill, which
// costs a quarter of the speed.
inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline bool any_lane(VecI32 mask) { return _mm256_movemask_ps(VecF32(mask)); }

inline VecF32 load_f16(const uint16_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

inline void store_f16(uint16_t* target, VecF32 value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline VecF32 load_i16(const int16_t* source) {
  return to_floats(VecI32(_mm256_cvtepi16_epi32(load<__m128i>(source))));
}
inline VecF32 load_i8(const int8_t* source) {
  return to_floats(VecI32(_mm256_cvtepi8_epi32(_mm_loadu_si64(source))));
}

inline VecU32 lookup_bytes(const uint8_t* table, VecU32 bytes) {
  __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return VecU32(_mm256_shuffle_epi8(entries, __m256i(bytes)));
}

inline constexpr bool kSignedWeights = false;
using DotAcc = VecU16;

inline VecU16 dot_i8(VecU16 sums, VecU32 weights, VecU32 activations) {
  __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(activations));
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

inline VecI32 dot_i16(VecI32 sums, VecU32 weights, VecU32 activations) {
  __m256i products = _mm256_madd_epi16(__m256i(weights), __m256i(activations));
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

inline VecI32 widen_acc(VecU16 sums) {
  return VecI32(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

}  // namespace treadle::TREADLE_ISA
