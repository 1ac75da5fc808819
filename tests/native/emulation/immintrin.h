// Emulates the AVX-VNNI, AVX-512 and AMX intrinsics that csrc/simd uses, on a CPU with only AVX2.
// SIMDe supplies the vector arithmetic. The tiles are a scalar model of Intel's pseudocode.
#pragma once

#include_next <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/shuffle.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace emulation {

// Calls Function without inlining it, since the unrolled kernels would otherwise take minutes to
// compile.
template <auto Function>
__attribute__((noinline)) auto call_noinline(auto... arguments) {
  return Function(arguments...);
}

// Applies an AVX2 conversion to each half of a vector.
template <class Whole, class Half>
__attribute__((noinline)) Whole convert_by_halves(auto vector, auto convert) {
  auto halves = std::bit_cast<std::array<Half, 2>>(vector);
  return std::bit_cast<Whole>(std::array{convert(halves[0]), convert(halves[1])});
}

// The 64-byte tile configuration that LDTILECFG reads.
struct TileConfig {
  uint8_t palette, reserved[15];
  uint16_t bytes_per_row[16];
  uint8_t rows[16];
};

inline thread_local TileConfig config;
inline thread_local uint32_t tiles[8][16][16];

// Returns a tile register. Throws unless this thread has configured it as 16 rows of 64 bytes.
inline auto& tile(int index) {
  if (config.palette != 1 || config.rows[index] != 16 || config.bytes_per_row[index] != 64)
    throw std::logic_error("a tile was used that this thread has not configured as 16 by 64");
  return tiles[index];
}

inline void load_tile(int index, const void* source, size_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(tile(index)[row], static_cast<const char*>(source) + row * stride, 64);
}

inline void store_tile(int index, void* target, size_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(target) + row * stride, tile(index)[row], 64);
}

// Emulates TDPBSUD, which adds the product of a signed and an unsigned int8 tile to tile `sums`.
inline void dot_signed_unsigned(int sums, int left, int right) {
  auto &c = tile(sums), &a = tile(left), &b = tile(right);
  for (int m = 0; m < 16; ++m)
    for (int n = 0; n < 16; ++n)
      for (int k = 0; k < 16; ++k)
        for (int bit = 0; bit < 32; bit += 8)
          c[m][n] += int8_t(a[m][k] >> bit) * uint8_t(b[k][n] >> bit);
}

// Emulates TDPBF16PS, which adds the product of two bfloat16 tiles to the float tile `sums`.
inline void dot_bfloat16(int sums, int left, int right) {
  auto &c = tile(sums), &a = tile(left), &b = tile(right);
  auto as_float = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 16; ++n) {
      float even = 0, odd = 0;
      for (int k = 0; k < 16; ++k) {
        even = std::fma(as_float(a[m][k] << 16), as_float(b[k][n] << 16), even);
        odd = std::fma(as_float(a[m][k] & 0xffff0000), as_float(b[k][n] & 0xffff0000), odd);
      }
      c[m][n] = std::bit_cast<uint32_t>(as_float(c[m][n]) + (even + odd));
    }
  }
}

}  // namespace emulation

#define _mm256_dpbusd_avx_epi32 emulation::call_noinline<simde_mm256_dpbusd_epi32>
#define _mm256_dpwssd_avx_epi32 emulation::call_noinline<simde_mm256_dpwssd_epi32>
#define _mm512_dpbusd_epi32 emulation::call_noinline<simde_mm512_dpbusd_epi32>
#define _mm512_dpwssd_epi32 emulation::call_noinline<simde_mm512_dpwssd_epi32>
#define _mm512_fmadd_ps emulation::call_noinline<simde_mm512_fmadd_ps>
#define _mm512_madd_epi16 emulation::call_noinline<simde_mm512_madd_epi16>
#define _mm512_maddubs_epi16 emulation::call_noinline<simde_mm512_maddubs_epi16>
#define _mm512_maskz_broadcast_i32x4 emulation::call_noinline<simde_mm512_maskz_broadcast_i32x4>
#define _mm512_movepi32_mask emulation::call_noinline<simde_mm512_movepi32_mask>
#define _mm512_set1_epi16 emulation::call_noinline<simde_mm512_set1_epi16>
#define _mm512_shuffle_epi8 emulation::call_noinline<simde_mm512_shuffle_epi8>

#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(mask, x, mode)     \
  emulation::convert_by_halves<__m256i, __m256>( \
      x, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })
#define _mm512_maskz_cvtph_ps(mask, x)           \
  emulation::convert_by_halves<__m512, __m128i>( \
      x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtepi8_epi16(x)                   \
  emulation::convert_by_halves<__m512i, __m128i>( \
      x, [](__m128i half) { return _mm256_cvtepi8_epi16(half); })
#define _mm512_maskz_cvtepi16_epi32(mask, x)      \
  emulation::convert_by_halves<__m512i, __m128i>( \
      x, [](__m128i half) { return _mm256_cvtepi16_epi32(half); })
#define _mm512_maskz_cvtepi8_epi32(mask, x)       \
  emulation::convert_by_halves<__m512i, int64_t>( \
      x, [](int64_t half) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)); })

#undef _tile_dpbf16ps
#undef _tile_dpbsud
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#define _tile_dpbf16ps emulation::dot_bfloat16
#define _tile_dpbsud emulation::dot_signed_unsigned
#define _tile_loadconfig(source) std::memcpy(&emulation::config, source, 64)
#define _tile_loadd emulation::load_tile
#define _tile_release() (emulation::config = {})
#define _tile_stored emulation::store_tile
#define _tile_zero(index) std::memset(emulation::tile(index), 0, 1024)
