// `dot` from 16-bit multiplies, for CPUs that have no instruction for it.
#pragma once

#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

inline constexpr bool kSignedWeights = false;
using DotSums = Halves;

inline Halves dot(Halves sums, Words weights, Words activations) {
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  Signed even = Signed(Halves(activations) << 8) >> 8, odd = Signed(activations) >> 8;
  return sums + (Halves(weights) & 0xff) * Halves(even) + (Halves(weights) >> 8) * Halves(odd);
}

inline Ints widen(Halves sums) { return (Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16); }

}  // namespace treadle::TREADLE_ISA
