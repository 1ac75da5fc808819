// The SIMD layer for any CPU. It uses generic 128-bit vectors, which the compiler lowers to
// whatever the baseline instruction set offers. simd/vector.h describes each function.
#pragma once

#define TREADLE_LANES 4
#include "simd/dot_fallback.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 2, kTilePanels = 4;

// This rounds twice, since a fused multiply-add in software would be a hundred times slower.
inline VecF32 fma(VecF32 a, VecF32 b, VecF32 c) { return a * b + c; }

inline bool any_lane(VecI32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

inline VecF32 load_f16(const uint16_t* source) {
  VecI32 half = VecI32(load_u16(source)), magnitude = half & 0x7fff;
  VecI32 normal = (magnitude << 13) + (112 << 23);
  VecI32 bits = magnitude < 0x400 ? VecI32(to_floats(magnitude) * 0x1p-24f) : normal;
  bits = magnitude >= 0x7c00 ? normal + (112 << 23) : bits;
  return VecF32(VecU32(bits) | VecU32(half & 0x8000) << 16);
}

inline void store_f16(uint16_t* target, VecF32 value) {
  VecU32 bits = VecU32(value) & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  VecU32 subnormal = VecU32(VecF32(bits) + 0.5f) - (126u << 23);
  VecU32 half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  half = bits < 113u << 23 ? subnormal : half;
  half = bits >= 143u << 23 ? VecU32{} + 0x7c00 : half;
  half = bits > 255u << 23 ? VecU32{} + 0x7e00 : half;
  half |= VecU32(value) >> 16 & 0x8000;
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint16_t(half[lane]);
}

inline VecF32 load_i16(const int16_t* source) {
  return to_floats(VecI32{source[0], source[1], source[2], source[3]});
}
inline VecF32 load_i8(const int8_t* source) {
  return to_floats(
      VecI32((VecU32{} + load<uint32_t>(source)) * VecU32{1 << 24, 1 << 16, 1 << 8, 1}) >> 24);
}

inline VecI32 multiply_i16(VecU32 a, VecU32 b) {
  VecI32 low = (VecI32(a << 16) >> 16) * (VecI32(b << 16) >> 16);
  return VecI32(VecU32(low) + VecU32((VecI32(a) >> 16) * (VecI32(b) >> 16)));
}

inline VecU32 lookup_bytes(const uint8_t* table, VecU32 bytes) {
  using VecU8 = uint8_t __attribute__((vector_size(16)));
  VecU8 entries{};
  TREADLE_UNROLL for (uint8_t i = 0; i < 16; ++i) entries |= VecU8(VecU8(bytes) == i) & table[i];
  return VecU32(entries);
}

}  // namespace treadle::TREADLE_ISA
