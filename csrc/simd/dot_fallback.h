// Builds `dot_i8` from 16-bit multiplies, for CPUs that have no int8 dot product instruction.
#pragma once

#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr bool kSignedWeights = false;
using DotAcc = VecU16;

inline VecU16 dot_i8(VecU16 sums, VecU32 weights, VecU32 activations) {
  using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));
  VecI16 even = VecI16(VecU16(activations) << 8) >> 8, odd = VecI16(activations) >> 8;
  return sums + (VecU16(weights) & 0xff) * VecU16(even) + (VecU16(weights) >> 8) * VecU16(odd);
}

inline VecI32 widen_acc(VecU16 sums) {
  return (VecI32(VecU32(sums) << 16) >> 16) + (VecI32(sums) >> 16);
}

}  // namespace treadle::TREADLE_ISA
