// The codecs of the int8, int6 and int4 formats, which say how a group of 64 rotated weights
// becomes integers times one scale, and how those integers lie in memory.
//
// A codec is a struct that stores a quarter of a block, which is four quads of each panel. Besides
// what Int8Product needs, it has:
//
//   scale(group)       Chooses the scale of 64 weights.
//   code(x)            Returns the code to store for a weight that has been divided by its scale.
//   set(panel, codes)  Stores a panel's four quads of codes.
//   level(code)        Returns the integer weight that a code stands for. Only `search_scale`
//                      needs it.
#pragma once

#include "formats/int8_activations.h"

namespace treadle::TREADLE_ISA {

// The storage of a codec that keeps each code in a whole byte.
template <IntegerLayout Layout>
struct ByteCodec {
  static constexpr IntegerLayout kLayout = Layout;
  VecU32 quads[4][kTilePanels];

  TREADLE_INLINE VecU32 get(int quad, int panel) const { return quads[quad][panel]; }
  TREADLE_INLINE void set(int panel, const VecU32* codes) {
    TREADLE_UNROLL for (int quad = 0; quad < 4; ++quad) quads[quad][panel] = codes[quad];
  }
};

inline constexpr int kInt8ZeroPoint = kSignedWeights ? 0 : 128;

// The codec of 8-bit weights. Longer runs are faster, and less precise.
template <int QuadsPerRun, int MaxNorm>
struct Int8RunCodec : ByteCodec<IntegerLayout{kInt8ZeroPoint, 255, QuadsPerRun, MaxNorm}> {
  static VecF32 scale(const VecF32* group) {
    VecF32 scale{};
    for (int run = 0; run < kGroupSize; run += 4 * QuadsPerRun)
      for (int half : {0, 2})
        scale = max(scale, min_int8_scale<QuadsPerRun>(group + run + half, MaxNorm));
    return scale;
  }
  static VecI32 code(VecF32 x) { return round_to_ints(x) + kInt8ZeroPoint; }
};

using Int8Codec = Int8RunCodec<8, 192>;
using PreciseInt8Codec = std::conditional_t<kHas16BitSums, Int8RunCodec<4, 192>, Int8Codec>;

// The layout of int6 and int4. Weights from -32 to 31 have a small enough norm even when a run is
// the whole group.
inline constexpr IntegerLayout kSubByteLayout{32, 63, kQuadsPerBlock, 182};

// Returns the scale with the least squared error, among those found by mapping the group's largest
// magnitude to each of `targets`. A negative target mirrors the levels, which differ on the two
// sides of zero.
template <class Codec>
VecF32 search_scale(const VecF32* group, std::initializer_list<float> targets) {
  VecF32 absmax{}, best_fit{};
  for (int i = 0; i < kGroupSize; ++i) absmax = max(absmax, abs(group[i]));
  VecF32 best_scale = absmax;
  for (float target : targets) {
    VecF32 inverse_scale = safe_reciprocal(absmax) * target, sum_level_x{}, sum_level_squared{};
    for (int i = 0; i < kGroupSize; ++i) {
      VecF32 level = to_floats(Codec::level(Codec::code(group[i] * inverse_scale)));
      sum_level_x += level * group[i], sum_level_squared += level * level;
    }
    VecF32 scale = sum_level_x / sum_level_squared, fit = scale * sum_level_x;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = max(fit, best_fit);
  }
  return best_scale;
}

// The codec of evenly spaced 6-bit weights. Three quads lie in the low six bits of their bytes, and
// the fourth is spread over the high two bits.
struct Int6Codec {
  static constexpr IntegerLayout kLayout = kSubByteLayout;
  static constexpr int kZeroPoint = kLayout.zero_point;
  VecU32 quads[3][kTilePanels];

  static VecF32 scale(const VecF32* group) {
    return search_scale<Int6Codec>(group, {32, -32, 31, -31});
  }
  static VecI32 code(VecF32 x) {
    return round_to_ints(min(max(x, broadcast(-32)), broadcast(31))) + kZeroPoint;
  }
  static VecI32 level(VecI32 code) { return code - kZeroPoint; }

  TREADLE_INLINE VecU32 get(int quad, int panel) const {
    if (quad < 3) return quads[quad][panel] & 0x3f3f3f3f;
    auto high = [&](int i) { return (quads[i][panel] & 0xc0c0c0c0) >> (6 - 2 * i); };
    return high(0) | high(1) | high(2);
  }
  void set(int panel, const VecU32* codes) {
    for (int i = 0; i < 3; ++i) quads[i][panel] = codes[i] | (codes[3] << (6 - 2 * i) & 0xc0c0c0c0);
  }
};

// The codec of 4-bit weights, which index a table of 16 levels. Each byte holds a code from each of
// two quads. The levels are fitted to normally distributed values, scaled by `search_scale`.
struct Int4Codec {
  static constexpr IntegerLayout kLayout = kSubByteLayout;
  static constexpr int kZeroPoint = kLayout.zero_point;
  static constexpr uint8_t kLevels[16] = {0,  7,  13, 17, 21, 24, 27, 30,
                                          33, 36, 39, 42, 45, 49, 53, 59};
  VecU32 quads[2][kTilePanels];

  static VecF32 scale(const VecF32* group) {
    return search_scale<Int4Codec>(group, {35, -35, 32.5, -32.5, 30, -30, 27.5, -27.5});
  }
  static VecI32 code(VecF32 x) {
    VecI32 index{};
    TREADLE_UNROLL for (int i = 1; i < 16; ++i) {
      index -= x > (kLevels[i - 1] + kLevels[i]) / 2.f - kZeroPoint;
    }
    return index;
  }
  static VecI32 level(VecI32 code) {
    return VecI32(lookup_bytes(kLevels, VecU32(code))) - kZeroPoint;
  }

  TREADLE_INLINE VecU32 get(int quad, int panel) const {
    return lookup_bytes(kLevels, quads[quad / 2][panel] >> quad % 2 * 4 & 0x0f0f0f0f);
  }
  void set(int panel, const VecU32* codes) {
    for (int i = 0; i < 2; ++i) quads[i][panel] = codes[2 * i] | codes[2 * i + 1] << 4;
  }
};

}  // namespace treadle::TREADLE_ISA
