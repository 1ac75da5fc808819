// FP8 (E4M3) weights with a float32 scale for each output and 64 inputs, which can hold a
// checkpoint's scales whether they are by block, by channel or by tensor. A weight is multiplied
// as code * scale in float32, so results equal those of the dequantised checkpoint bit for bit.
#pragma once

#include "formats/coded.h"

namespace treadle::TREADLE_ISA {

// A code's seven low bits, under an empty top exponent bit, are a float16 of its value / 256.
// That holds for subnormals too.
inline constexpr float kFloat8Factor = 256;

struct Float8Codes {
  static constexpr int kStep = 4, kMostRows = 4;

  struct Block {
    Vec scales[kTilePanels];  // times kShift; first, because `top_byte` reads before its codes
    Words codes[kScaleGroup / 4][kTilePanels];  // four columns in a lane's four bytes
  };

  static void encode(Block& block, int panel, const Vec* columns, Vec scale) {
    require(!any(abs(scale) >= 256), "it has a scale of 256 or more");
    block.scales[panel] = scale * kShift;
    for (int k = 0; k < kScaleGroup; ++k) {
      uint16_t halves[kLanes];
      store_f16(halves, columns[k] / kFloat8Factor);
      Words half = widen_u16(halves), code = (half >> 8 & 0x80) | (half >> 7 & 0x7f);
      Words& four = block.codes[k / 4][panel];
      four = k % 4 ? four | code << k % 4 * 8 : code;
    }
  }

  struct Reader {
    explicit Reader(const Block& block) : block(block) {}

    // Zeros and subnormals are rare.
    TREADLE_INLINE void for_columns(int step, auto body) const {
      using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
      Ints small{};
      TREADLE_UNROLL for (Words codes : block.codes[step]) small |=
          Ints(Bytes(codes & 0x78787878) == 0);
      auto each = [&](auto column) {
        TREADLE_UNROLL for (int i = 0; i < kStep; ++i) {
          body(i, [&](int p) { return column(i, p); });
        }
      };
      if (any(small != 0)) [[unlikely]]
        each([&](int i, int p) { return any_column(block, step, i, p); });
      else each([&](int i, int p) { return normal_column(block, step, i, p); });
    }

    const Block& block;
  };

  static TREADLE_INLINE void expand(FloatFormat<Float32Pair, kScaleGroup>::Block& wide,
                                    const Block& block) {
    for (int step = 0; step < kScaleGroup / kStep; ++step) {
      Reader(block).for_columns(step, [&](int i, auto weights) {
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          wide.pairs[2 * step + i / 2][p].columns[i % 2] = weights(p);
        }
      });
    }
  }

 private:
  static constexpr float kShift = 0x1p120f;  // between E4M3's exponent bias and float32's

  // An unaligned load is a free shift.
  static TREADLE_INLINE Ints top_byte(const Block& block, int step, int i, int panel) {
    return load<Ints>(reinterpret_cast<const char*>(&block.codes[step][panel]) + i - 3);
  }

  // A normal code's fields only have to move into float32's places.
  static TREADLE_INLINE Vec normal_column(const Block& block, int step, int i, int panel) {
    return Vec(Words(top_byte(block, step, i, panel) >> 4) & 0x87f00000) * block.scales[panel];
  }

  static TREADLE_INLINE Vec any_column(const Block& block, int step, int i, int panel) {
    Words code = Words(top_byte(block, step, i, panel));
    Vec small = Vec(Words(to_floats(Ints(code >> 24 & 7)) * 0x1p-9f) | (code & 0x80000000));
    return code & 0x78000000 ? normal_column(block, step, i, panel)
                             : small * (block.scales[panel] / kShift);
  }
};

using Float8 = CodedFormat<Float8Codes, Float32Pair>;

}  // namespace treadle::TREADLE_ISA
