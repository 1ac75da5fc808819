// Builds the integer dot products from plain 16-bit multiplies, for CPUs that have no instructions
// for them.
#pragma once

#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline VecU32 load_i8_pairs(const int8_t* source) {
  using HalfWidthI8 = int8_t __attribute__((vector_size(2 * kLanes)));
  return VecU32(__builtin_convertvector(load<HalfWidthI8>(source), VecI16));
}

inline VecU16 multiply_i8(VecU32 a, VecU32 b) {
  VecI16 even = VecI16(VecU16(b) << 8) >> 8, odd = VecI16(b) >> 8;
  return (VecU16(a) & 0xff) * VecU16(even) + (VecU16(a) >> 8) * VecU16(odd);
}

inline VecI32 multiply_i16(VecU32 a, VecU32 b);

inline VecI32 dot_i16(VecI32 sums, VecU32 weights, VecU32 activations) {
  return VecI32(VecU32(sums) + VecU32(multiply_i16(weights, activations)));
}

#ifndef TREADLE_DOTPROD
inline constexpr bool kSignedWeights = false;
using DotAcc = VecU16;

inline VecU16 dot_i8(VecU16 sums, VecU32 weights, VecU32 activations) {
  return sums + multiply_i8(weights, activations);
}
#endif

}  // namespace treadle::TREADLE_ISA
