// The SIMD layer for AVX2 with FMA and F16C (Haswell, Zen and later) and, with TREADLE_VNNI, for
// AVX-VNNI (Alder Lake and later). simd/vector.h describes each function.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 6, kTilePanels = 2;

inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) { return _mm256_fmadd_ps(a, b, c); }

// This and the dot products of a row replace the versions in simd/math.h. They use inline assembly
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

// Zen 3 reaches its peak only if both multiplies come
// before both additions, and there are registers for that only if one overwrites the activations.
#define TREADLE_DOT_ROW(multiply, add)                                                   \
  VecU32 products;                                                                       \
  asm volatile(multiply " %3, %4, %2\n" multiply " %3, %5, %3\n" add " %2, %0, %0\n" add \
                        " %3, %1, %1"                                                    \
               : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(activations)       \
               : "x"(weights[0]), "x"(weights[1]))

TREADLE_INLINE void dot_i8_row(VecU16 (&sums)[2], const VecU32 (&weights)[2], VecU32 activations) {
  TREADLE_DOT_ROW("vpmaddubsw", "vpaddw");
}

TREADLE_INLINE void dot_i16_row(VecI32 (&sums)[2], const VecU32 (&weights)[2], VecU32 activations) {
  TREADLE_DOT_ROW("vpmaddwd", "vpaddd");
}
#undef TREADLE_DOT_ROW
#endif

}  // namespace treadle::TREADLE_ISA
