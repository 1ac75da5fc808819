// Replaces the dot products of a tile's row in simd/math.h, for x86 without VNNI. Given intrinsics,
// compilers copy accumulators from one register to another, and the loop is bound by its number of
// instructions.
#pragma once

#include "simd/vector.h"

namespace treadle::TREADLE_ISA {

// Zen 3 reaches its peak only if both multiplies come before both additions, and AVX2 has registers
// for that only if one overwrites the activations.
#define TREADLE_DOT_ROW(multiply, add)                                                   \
  VecU32 products;                                                                       \
  asm volatile(multiply " %3, %4, %2\n" multiply " %3, %5, %3\n" add " %2, %0, %0\n" add \
                        " %3, %1, %1"                                                    \
               : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(activations)       \
               : "v"(weights[0]), "v"(weights[1]))

TREADLE_INLINE void dot_i8_row(VecU16 (&sums)[2], const VecU32 (&weights)[2], VecU32 activations) {
  TREADLE_DOT_ROW("vpmaddubsw", "vpaddw");
}

TREADLE_INLINE void dot_i16_row(VecI32 (&sums)[2], const VecU32 (&weights)[2], VecU32 activations) {
  TREADLE_DOT_ROW("vpmaddwd", "vpaddd");
}
#undef TREADLE_DOT_ROW

}  // namespace treadle::TREADLE_ISA
