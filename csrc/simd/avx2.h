// The SIMD layer for AVX2 with FMA and F16C (Haswell, Zen and later) and, with TREADLE_VNNI, for
// AVX-VNNI (Alder Lake and later). simd/vector.h describes each function.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/vector.h"
#ifndef TREADLE_VNNI
#include "simd/x86_dot_row.h"
#endif

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 2;

inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) { return _mm256_fmadd_ps(a, b, c); }

// This replaces the version in simd/math.h. It uses inline assembly
// because a tile needs all 16 registers. Given intrinsics, compilers move its accumulators from one
// register to another until some spill, which costs a quarter of the speed.
inline VecF32 tile_fma(VecF32 a, VecF32 b, VecF32 c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline bool any_lane(VecI32 mask) { return _mm256_movemask_ps(VecF32(mask)); }

inline VecF32 load_f16(const uint16_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

inline void store_f16(uint16_t* target, VecF32 value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline VecU32 load_i8_pairs(const int8_t* source) {
  return VecU32(_mm256_cvtepi8_epi16(load<__m128i>(source)));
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

inline VecU16 multiply_i8(VecU32 a, VecU32 b) {
  return VecU16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

inline VecI32 multiply_i16(VecU32 a, VecU32 b) {
  return VecI32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

inline constexpr bool kSignedWeights = false;

#ifdef TREADLE_VNNI
using DotAcc = VecU32;

inline VecU32 dot_i8(VecU32 sums, VecU32 weights, VecU32 activations) {
  return VecU32(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(activations)));
}

inline VecI32 dot_i16(VecI32 sums, VecU32 weights, VecU32 activations) {
  return VecI32(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(activations)));
}
#else
using DotAcc = VecU16;

inline VecU16 dot_i8(VecU16 sums, VecU32 weights, VecU32 activations) {
  return sums + multiply_i8(weights, activations);
}

inline VecI32 dot_i16(VecI32 sums, VecU32 weights, VecU32 activations) {
  return sums + multiply_i16(weights, activations);
}
#endif

}  // namespace treadle::TREADLE_ISA
