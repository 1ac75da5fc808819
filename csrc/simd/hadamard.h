// A fixed rotation of 64 values, which spreads an outlier over all of them and leaves them close to
// normally distributed. Rotating both sides of a dot product multiplies it by 64 and no more.
#pragma once

#include "simd/math.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kGroup = 64;

// Without these sign flips, values with a common mean would all land on one output.
inline constexpr uint64_t kFlips = 0x9e3779b97f4a7c15;

// A Hadamard transform of eight vectors that lie `stride` apart, after flipping the marked signs.
TREADLE_INLINE void butterflies(Vec* values, int stride, uint64_t flips) {
  Vec v[8];
  TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
    v[i] = flips >> i & 1 ? -values[i * stride] : values[i * stride];
  }
  TREADLE_UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
      if (i & distance) continue;
      Vec a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
  TREADLE_UNROLL for (int i = 0; i < 8; ++i) values[i * stride] = v[i];
}

// Each lane is a group of its own.
inline void rotate(Vec* group) {
  TREADLE_UNROLL for (int i = 0; i < kGroup; i += 8) butterflies(group + i, 1, kFlips >> i);
  for (int i = 0; i < 8; ++i) butterflies(group + i, 8, 0);
}

// Undoes `rotate`, apart from a factor of 64.
inline void rotate_back(Vec* group) {
  for (int i = 0; i < kGroup; i += 8) butterflies(group + i, 1, 0);
  for (int i = 0; i < 8; ++i) butterflies(group + i, 8, 0);
  for (int i = 0; i < kGroup; ++i)
    if (kFlips >> i & 1) group[i] = -group[i];
}

}  // namespace treadle::TREADLE_ISA
