// Stores the codes of weights that came quantised, in as many bits as the checkpoint gave them. A
// block has 64 columns of a strip, which is 16 quads of each panel, and has:
//
//   get(quad, panel)   Returns one quad, with a code in each byte.
//   set(panel, quads)  Stores a panel's 16 quads.
#pragma once

#include "formats/integer_codecs.h"

namespace treadle::TREADLE_ISA {

// Stores `Bits` bits of each code, from bit `LowestBit` up. Several quads share each byte.
template <int Bits, int LowestBit = 0>
struct BitField {
  static constexpr unsigned kQuadsPerVector = 8 / Bits, kMask = ((1 << Bits) - 1) * 0x01010101u;
  VecU32 vectors[kQuadsPerBlock / kQuadsPerVector][kTilePanels];

  TREADLE_INLINE VecU32 get(unsigned quad, int panel) const {
    VecU32 bits = vectors[quad / kQuadsPerVector][panel];
    int shift = int(quad % kQuadsPerVector) * Bits - LowestBit;
    return (shift < 0 ? bits << -shift : bits >> shift) & kMask << LowestBit;
  }
  void set(int panel, const VecU32* quads) {
    for (unsigned quad = 0; quad < kQuadsPerBlock; ++quad) {
      VecU32& bits = vectors[quad / kQuadsPerVector][panel];
      unsigned position = quad % kQuadsPerVector;
      bits = (position ? bits : VecU32{}) | (quads[quad] >> LowestBit & kMask) << position * Bits;
    }
  }
};

// Codes of 2, 4 or 8 bits.
template <int Bits>
struct CodeBlock : BitField<Bits> {};

// Codes of 3 or 5 bits, whose highest bits are stored apart.
template <int Bits>
  requires(Bits % 2 == 1)
struct CodeBlock<Bits> {
  BitField<Bits - 1> low;
  BitField<1, Bits - 1> high;

  TREADLE_INLINE VecU32 get(unsigned quad, int panel) const {
    return low.get(quad, panel) | high.get(quad, panel);
  }
  void set(int panel, const VecU32* quads) { low.set(panel, quads), high.set(panel, quads); }
};

template <>
struct CodeBlock<6> {
  Int6Codec quarters[4];

  TREADLE_INLINE VecU32 get(unsigned quad, int panel) const {
    return quarters[quad / 4].get(quad % 4, panel);
  }
  void set(int panel, const VecU32* quads) {
    for (int quarter = 0; quarter < 4; ++quarter) quarters[quarter].set(panel, quads + 4 * quarter);
  }
};

}  // namespace treadle::TREADLE_ISA
