// The codecs of the int8, int6 and int4 formats, which say how a group of 64 rotated weights
// becomes integers times one scale, and how those integers lie in memory.
//
// A quad is four neighbouring bytes in a 32-bit lane. A run is a sequence of quads whose products
// are summed in 16 bits, which AVX2 does twice as fast as in 32: one sum takes each quad's first
// two products, and another its last two. Scales keep the norm of either sum's weights, and of its
// activations, within 181. By Cauchy-Schwarz the sum then stays within 181^2 < 2^15, so it is exact
// for any input.
//
// A codec is a struct that stores a quarter of a block, which is four quads of each panel. It has:
//
//   kZeroPoint         The number that is added to each integer weight in the bytes from `get`.
//   kQuadsPerRun       The length of a run.
//   scale(group)       Chooses the scale of 64 weights.
//   code(x)            Returns the code to store for a weight that has been divided by its scale.
//   set(panel, codes)  Stores a panel's four quads of codes.
//   get(quad, panel)   Returns one quad as bytes, each an integer weight plus kZeroPoint.
//   level(code)        Returns the integer weight that a code stands for. Only `search_scale`
//                      needs it.
#pragma once

#include "simd/hadamard.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kQuadsPerGroup = kGroupSize / 4;

// Returns the smallest scale at which a group's values round to within 127, and the norm of each
// 16-bit sum's values stays within 181.
template <int QuadsPerRun>
TREADLE_INLINE VecF32 min_int8_scale(const VecF32* group) {
  constexpr float kNormLimit = QuadsPerRun == 4 ? 179.5 : 178;  // rounding adds sqrt(terms) / 2
  VecF32 absmax{}, max_norm_squared{};
  for (const VecF32* run = group; run < group + kGroupSize; run += 4 * QuadsPerRun) {
    VecF32 sums[4] = {}, absmaxes[4] = {};
    for (const VecF32* quad = run; quad < run + 4 * QuadsPerRun; quad += 4) {
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        sums[i] += quad[i] * quad[i], absmaxes[i] = max(absmaxes[i], abs(quad[i]));
      }
    }
    absmax = max(absmax, max(max(absmaxes[0], absmaxes[1]), max(absmaxes[2], absmaxes[3])));
    max_norm_squared = max(max_norm_squared, max(sums[0] + sums[1], sums[2] + sums[3]));
  }
  return max(absmax * (1.f / 127), sqrt(max_norm_squared) * (1 / kNormLimit));
}

// Returns 1 / scale, or 0 if the scale is nearly 0, as it is for a group of zeros.
TREADLE_INLINE VecF32 safe_reciprocal(VecF32 scale) {
  return abs(scale) > 1e-30f ? 1.f / scale : VecF32{};
}

// Rounds a weight scale to bfloat16, in which it is stored. It rounds away from zero, since a
// smaller scale could push the codes or their norms past the limits of `min_int8_scale`.
TREADLE_INLINE VecF32 round_scale_to_bf16(VecF32 scale) {
  return scale == scale ? VecF32((VecU32(scale) + 0xffff) & 0xffff0000) : scale;
}

// Packs the low bytes of byte(0) to byte(3) into each lane, lowest first.
TREADLE_INLINE VecU32 pack_quad(auto byte) {
  return (VecU32(byte(0)) & 0xff) | (VecU32(byte(1)) & 0xff) << 8 | (VecU32(byte(2)) & 0xff) << 16 |
         VecU32(byte(3)) << 24;
}

// The storage of a codec that keeps each code in a whole byte.
template <int ZeroPoint, int QuadsPerRun>
struct ByteCodec {
  static constexpr int kZeroPoint = ZeroPoint, kQuadsPerRun = QuadsPerRun;
  VecU32 quads[4][kTilePanels];

  TREADLE_INLINE VecU32 get(int quad, int panel) const { return quads[quad][panel]; }
  TREADLE_INLINE void set(int panel, const VecU32* codes) {
    TREADLE_UNROLL for (int quad = 0; quad < 4; ++quad) quads[quad][panel] = codes[quad];
  }
};

struct Int8Codec : ByteCodec<kSignedWeights ? 0 : 128, 4> {
  static VecF32 scale(const VecF32* group) { return min_int8_scale<kQuadsPerRun>(group); }
  static VecI32 code(VecF32 x) { return round_to_ints(x) + kZeroPoint; }
};

// Stores int6 and int4 weights once they are unpacked to bytes. Weights from -32 to 31 have a norm
// within 181 even when a run is the whole group.
using UnpackedCodec = ByteCodec<32, kQuadsPerGroup>;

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
  static constexpr int kZeroPoint = UnpackedCodec::kZeroPoint,
                       kQuadsPerRun = UnpackedCodec::kQuadsPerRun;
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
  static constexpr int kZeroPoint = UnpackedCodec::kZeroPoint,
                       kQuadsPerRun = UnpackedCodec::kQuadsPerRun;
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
