// A fixed Hadamard rotation of groups of 64 values, which is applied before quantising them. It
// spreads an outlier over the whole group and leaves the values close to normally distributed. It
// is not normalised: rotating both sides of a dot product multiplies the result by exactly 64.
#pragma once

#include "simd/math.h"

namespace treadle::TREADLE_ISA {

// The number of consecutive values that are rotated together and share one quantisation scale.
inline constexpr int kGroupSize = 64;

// Bit i says whether value i is negated first. Without these sign flips, values with a common mean
// would all land on one output.
inline constexpr uint64_t kSignFlips = 0x9e3779b97f4a7c15;

// Applies an 8-point Hadamard transform, in place, to eight vectors that lie `stride` apart. Vector
// i is negated first if bit i of `flips` is set.
TREADLE_INLINE void hadamard8(VecF32* values, int stride, uint64_t flips) {
  VecF32 v[8];
  TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
    v[i] = flips >> i & 1 ? -values[i * stride] : values[i * stride];
  }
  TREADLE_UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
      if (i & distance) continue;
      VecF32 a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
  TREADLE_UNROLL for (int i = 0; i < 8; ++i) values[i * stride] = v[i];
}

// Rotates kLanes groups in place. `group` is 64 vectors, and each lane holds a separate group.
inline void hadamard_rotate(VecF32* group) {
  TREADLE_UNROLL for (int i = 0; i < kGroupSize; i += 8) hadamard8(group + i, 1, kSignFlips >> i);
  for (int i = 0; i < 8; ++i) hadamard8(group + i, 8, 0);
}

// Undoes `hadamard_rotate`, except that the result is 64 times the original.
inline void hadamard_unrotate(VecF32* group) {
  for (int i = 0; i < kGroupSize; i += 8) hadamard8(group + i, 1, 0);
  for (int i = 0; i < 8; ++i) hadamard8(group + i, 8, 0);
  for (int i = 0; i < kGroupSize; ++i)
    if (kSignFlips >> i & 1) group[i] = -group[i];
}

}  // namespace treadle::TREADLE_ISA
