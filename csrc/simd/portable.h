// Any CPU: the compiler lowers 128-bit generic vectors to whatever the baseline offers.
#pragma once

#define TREADLE_LANES 4
#include "simd/plain_dot.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kTileRows = 2, kTilePanels = 4;

// Rounds twice: a fused multiply-add in software would be a hundred times slower.
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

inline Vec load_f16(const uint16_t* source) {
  Ints half = Ints(widen_u16(source)), magnitude = half & 0x7fff;
  Ints normal = (magnitude << 13) + (112 << 23);
  Ints bits = magnitude < 0x400 ? Ints(to_floats(magnitude) * 0x1p-24f) : normal;
  bits = magnitude >= 0x7c00 ? normal + (112 << 23) : bits;
  return Vec(Words(bits) | Words(half & 0x8000) << 16);
}

inline void store_f16(uint16_t* target, Vec value) {
  Words bits = Words(value) & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  Words subnormal = Words(Vec(bits) + 0.5f) - (126u << 23);
  Words half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  half = bits < 113u << 23 ? subnormal : half;
  half = bits >= 143u << 23 ? Words{} + 0x7c00 : half;
  half = bits > 255u << 23 ? Words{} + 0x7e00 : half;
  half |= Words(value) >> 16 & 0x8000;
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint16_t(half[lane]);
}

inline Vec load_i16(const int16_t* source) {
  return to_floats(Ints{source[0], source[1], source[2], source[3]});
}
inline Vec load_i8(const int8_t* source) {
  return to_floats(Ints((Words{} + load<uint32_t>(source)) * Words{1 << 24, 1 << 16, 1 << 8, 1}) >>
                   24);
}

inline Ints dot_pairs(Ints sums, Words weights, Words activations) {
  Ints low = (Ints(weights << 16) >> 16) * (Ints(activations << 16) >> 16);
  return sums + low + (Ints(weights) >> 16) * (Ints(activations) >> 16);
}

inline Words look_up(const uint8_t* table, Words bytes) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes entries{};
  TREADLE_UNROLL for (uint8_t i = 0; i < 16; ++i) entries |= Bytes(Bytes(bytes) == i) & table[i];
  return Words(entries);
}

}  // namespace treadle::TREADLE_ISA
