// The SIMD layer for AVX-512 F, BW, DQ and VL (Skylake servers) and, with TREADLE_VNNI, for VNNI
// (Cascade Lake, Zen 4 and later). simd/vector.h describes each function.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 16
#include "simd/vector.h"
#if !defined(TREADLE_VNNI) && defined(__AVX512F__)  // the tests emulate AVX-512 without the latter
#include "simd/x86_dot_row.h"
#endif

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 12, kTilePanels = 2;

// GCC 12 warns about its own unmasked intrinsics; a full mask compiles to the same instruction.
inline constexpr __mmask16 kAllLanes = 0xffff;

inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) { return _mm512_fmadd_ps(a, b, c); }

inline bool any_lane(VecI32 mask) { return _mm512_movepi32_mask(__m512i(mask)); }

inline VecF32 load_f16(const uint16_t* source) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(source));
}

inline void store_f16(uint16_t* target, VecF32 value) {
  store(target, _mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
}

inline VecU32 load_i8_pairs(const int8_t* source) {
  return VecU32(_mm512_cvtepi8_epi16(load<__m256i>(source)));
}
inline VecF32 load_i16(const int16_t* source) {
  return to_floats(VecI32(_mm512_maskz_cvtepi16_epi32(kAllLanes, load<__m256i>(source))));
}
inline VecF32 load_i8(const int8_t* source) {
  return to_floats(VecI32(_mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(source))));
}

inline VecU32 lookup_bytes(const uint8_t* table, VecU32 bytes) {
  __m512i entries = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table));
  return VecU32(_mm512_shuffle_epi8(entries, __m512i(bytes)));
}

inline VecU16 multiply_i8(VecU32 a, VecU32 b) {
  return VecU16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

inline VecI32 multiply_i16(VecU32 a, VecU32 b) {
  return VecI32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

inline constexpr bool kSignedWeights = false;

#ifdef TREADLE_VNNI
using DotAcc = VecU32;

inline VecU32 dot_i8(VecU32 sums, VecU32 weights, VecU32 activations) {
  return VecU32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

inline VecI32 dot_i16(VecI32 sums, VecU32 weights, VecU32 activations) {
  return VecI32(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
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
