// The codecs for int16 arithmetic, which say how a group of 64 weights becomes 16-bit integers
// times one scale, and how those integers lie in memory.
//
// A codec is a struct that stores eight columns of every panel. It has:
//
//   kMaxCode            The largest magnitude that it can store.
//   kMaxRows            The most rows for which decoding in registers is worthwhile.
//   Scales              The type that stores a block's scales.
//   set(panel, x)       Stores the eight columns x[0] to x[7], which were divided by their scale.
//   get(pair, panel)    Returns columns 2 * pair and 2 * pair + 1, in the halves of each lane.
//
// Scales are powers of two, so dividing by them is exact. The two compact codecs store each weight
// as an unsigned byte times a signed power of two, which `multiply_i8` turns into an int16.
#pragma once

#include "formats/scales.h"

namespace treadle::TREADLE_ISA {

// Stores each integer as it is.
struct Int16Codec {
  static constexpr int kMaxCode = 32760, kMaxRows = kTileRows;
  using Scales = Float32Scales;
  VecU32 pairs[4][kTilePanels];

  void set(int panel, const VecF32* x) {
    for (int i = 0; i < 4; ++i) {
      pairs[i][panel] = (VecU32(x[2 * i] + kRoundingMagic) & 0xffff) |
                        VecU32(x[2 * i + 1] + kRoundingMagic) << 16;
    }
  }
  TREADLE_INLINE VecU32 get(int pair, int panel) const { return pairs[pair][panel]; }
};

// Returns the bit at which a column's byte starts in its lane. The even bytes make up one pair of
// columns, and the odd bytes the next.
constexpr int byte_position(int column) { return column % 2 * 16 + column % 4 / 2 * 8; }

// Returns floor(log2(x)) for a positive x, and a large negative number for zero.
TREADLE_INLINE VecI32 binary_exponent(VecF32 x) { return (VecI32(x) >> 23) - 127; }

// Returns the nibble that stands for 2^shift with the sign of x, where shift is from 0 to 6.
TREADLE_INLINE VecU32 factor_nibble(VecF32 x, VecI32 shift) {
  return VecU32(shift + 1) | (VecU32(x) >> 28 & 8);
}

// Multiplies the even or the odd bytes of `magnitudes` by the factors that the low nibbles of
// `nibbles` stand for. The nibble 0 stands for zero.
TREADLE_INLINE VecU32 apply_factors(VecU32 magnitudes, VecU32 nibbles, int odd) {
  static constexpr uint8_t kFactors[16] = {0, 1,   2,   4,   8,   16,  32,  64,
                                           0, 255, 254, 252, 248, 240, 224, 192};
  VecU32 factors = lookup_bytes(kFactors, nibbles & 0x0f0f0f0f);
  return VecU32(multiply_i8(magnitudes, factors & (odd ? 0xff00ff00 : 0x00ff00ff)));
}

// Stores bfloat16 weights in 12 bits: a byte for the significand, and a nibble for the factor. A
// weight is exact unless it is under about 1/64 of the group's largest.
struct Bfloat16ToInt16Codec {
  static constexpr int kMaxCode = 255 * 64, kMaxRows = 4;
  using Scales = Bfloat16Scales;
  struct Panel {
    VecU32 magnitudes[2], nibbles;
  } panels[kTilePanels];

  void set(int panel, const VecF32* x) {
    Panel packed{};
    TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
      VecF32 magnitude = VecF32(Bfloat16Pair::round_to_bf16(abs(x[i])) << 16);
      VecI32 shift = binary_exponent(max(magnitude, broadcast(128))) - 7;
      VecI32 byte = round_to_ints(magnitude * VecF32((127 - shift) << 23));
      packed.magnitudes[i / 4] |= VecU32(byte) << byte_position(i);
      packed.nibbles |= factor_nibble(x[i], shift) << (byte_position(i) + i / 4 * 4);
    }
    panels[panel] = packed;
  }
  TREADLE_INLINE VecU32 get(int pair, int panel) const {
    return apply_factors(panels[panel].magnitudes[pair / 2], panels[panel].nibbles >> pair / 2 * 4,
                         pair % 2);
  }
};

// Stores FP8 weights in a byte. The low nibble stands for the significand, from 8 to 15, or for 16
// times that, and the high nibble for the factor. A weight is exact unless it is under about 1/1000
// of the group's largest.
struct Float8ToInt16Codec {
  static constexpr int kMaxCode = 240 * 64, kMaxRows = 4;
  using Scales = Float32Scales;
  VecU32 quads[2][kTilePanels];

  void set(int panel, const VecF32* x) {
    quads[0][panel] = quads[1][panel] = VecU32{};
    TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
      VecF32 magnitude = max(abs(x[i]), broadcast(8));
      VecI32 shift = binary_exponent(magnitude) - 3, is_large = shift > 6;
      VecU32 byte = (VecU32(magnitude) >> 20 & 7) | VecU32(is_large & 8) |
                    factor_nibble(x[i], shift - (is_large & 4)) << 4;
      quads[i / 4][panel] |= (abs(x[i]) > 4 ? byte : VecU32{}) << byte_position(i);
    }
  }
  TREADLE_INLINE VecU32 get(int pair, int panel) const {
    static constexpr uint8_t kMagnitudes[16] = {8,   9,   10,  11,  12,  13,  14,  15,
                                                128, 144, 160, 176, 192, 208, 224, 240};
    VecU32 bytes = quads[pair / 2][panel];
    return apply_factors(lookup_bytes(kMagnitudes, bytes & 0x0f0f0f0f), bytes >> 4, pair % 2);
  }
};

}  // namespace treadle::TREADLE_ISA
