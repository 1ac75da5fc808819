// bfloat16 in 12.5 bits, without loss. A weight keeps its low byte. Its high byte is the sign and
// seven bits of the exponent, which among 64 neighbours nearly always lie within eight values of
// their largest: that takes a nibble. The one weight in 10,000 that is smaller gets a patch.
#pragma once

#include <stdexcept>

#include "formats/coded.h"

namespace treadle::TREADLE_ISA {

struct PackedBfloat16Codes {
  static constexpr int kStep = 8, kSteps = kScaleGroup / kStep, kMostRows = 10;
  static constexpr int kMostPatches = kLanes - 1;

  struct alignas(Vec) Header {
    int8_t bases[kLanes];    // what each output adds to its nibbles
    uint16_t patched_quads;  // a bit for each four columns
    uint8_t count;
    uint8_t patches[kMostPatches][3];  // column, lane, and the bits of the high byte to flip
  };
  // Eight columns of a panel. Byte b of half h is column 4 * h + kColumns[b].
  struct Codes {
    Words lows[2], nibbles;
  };
  struct Block {
    Header headers[kTilePanels];
    Codes codes[kSteps][kTilePanels];
  };
  struct Quad {
    Bfloat16Pair pairs[2][kTilePanels];
  };

  // Throws std::overflow_error if the patches do not fit.
  static void encode(Block& block, int panel, Vec* columns) {
    Words bits[kScaleGroup];
    Ints top{};
    for (int k = 0; k < kScaleGroup; ++k) {
      bits[k] = Bfloat16Pair::rounded(columns[k]);
      top = magnitude(bits[k]) > top ? magnitude(bits[k]) : top;
    }
    Ints base = top > 7 ? top - 7 : 0;
    Header header{};
    for (int lane = 0; lane < kLanes; ++lane) header.bases[lane] = int8_t(base[lane]);
    for (int step = 0; step < kSteps; ++step) {
      Codes codes{};
      TREADLE_UNROLL for (int i = 0; i < kStep; ++i) {
        int column = kStep * step + 4 * (i / 4) + kColumns[i % 4];
        Words own = bits[column];
        Ints offset = magnitude(own) > base ? magnitude(own) - base : 0;
        if (any(magnitude(own) < base)) [[unlikely]]
          add_patches(header, column, magnitude(own) ^ (base + offset));
        codes.lows[i / 4] |= (own & 0xff) << i % 4 * 8;
        codes.nibbles |= (Words(offset) | (own >> 12 & 8)) << (i % 4 * 8 + i / 4 * 4);
      }
      block.codes[step][panel] = codes;
    }
    block.headers[panel] = header;
  }

  class Reader {
   public:
    TREADLE_INLINE explicit Reader(const Block& block) : block_(block) {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        bases_[p] = Words(to_ints(load_i8(block.headers[p].bases))) * 0x01010101;
        patched_quads_ |= block.headers[p].patched_quads;
      }
    }

    TREADLE_INLINE void for_columns(int step, auto body) const {
      TREADLE_UNROLL for (int half = 0; half < 2; ++half) {
        Quad quad = read(step, half);
        TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
          body(4 * half + i, [&](int p) { return quad.pairs[i / 2][p].get(i % 2); });
        }
      }
    }

    TREADLE_INLINE Quad read(int step, int half) const {
      Quad quad;
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        const Codes& codes = block_.codes[step][p];
        Words lows = codes.lows[half];
        Words highs = look_up(kHighs, codes.nibbles >> 4 * half & 0x0f0f0f0f) + bases_[p];
        quad.pairs[0][p] = {(lows & 0x00ff00ff) | Words(Halves(highs) << 8)};
        quad.pairs[1][p] = {Words(Halves(lows) >> 8) | (highs & 0xff00ff00)};
      }
      if (patched_quads_ >> (2 * step + half) & 1) [[unlikely]]
        patch(quad, 2 * step + half);
      return quad;
    }

   private:
    // With masks, so that the quad stays in registers.
    TREADLE_INLINE void patch(Quad& quad, int index) const {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        const Header& header = block_.headers[p];
        for (int i = 0; i < header.count; ++i) {
          auto [column, lane, change] = header.patches[i];
          uint32_t bits = uint32_t(change) << (column % 2 * 16 + 8);
          Words own = lane_indices() == lane ? Words{} + bits : Words{};
          if (column / 2 == 2 * index) quad.pairs[0][p].both ^= own;
          if (column / 2 == 2 * index + 1) quad.pairs[1][p].both ^= own;
        }
      }
    }

    const Block& block_;
    Words bases_[kTilePanels];
    unsigned patched_quads_ = 0;
  };

  static TREADLE_INLINE void expand(FloatFormat<Bfloat16Pair, kScaleGroup>::Block& wide,
                                    const Block& block) {
    Reader reader(block);
    for (int step = 0; step < kSteps; ++step) {
      Quad quads[] = {reader.read(step, 0), reader.read(step, 1)};
      for_tile<4>(
          [&](int i, int p) { wide.pairs[4 * step + i][p] = quads[i / 2].pairs[i % 2][p]; });
    }
  }

 private:
  static constexpr int kColumns[4] = {0, 2, 1, 3};
  static constexpr uint8_t kHighs[16] = {0,   1,   2,   3,   4,   5,   6,   7,
                                         128, 129, 130, 131, 132, 133, 134, 135};

  static TREADLE_INLINE Ints magnitude(Words bits) { return Ints(bits >> 8 & 0x7f); }

  static void add_patches(Header& header, int column, Ints changes) {
    header.patched_quads |= 1 << column / 4;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!changes[lane]) continue;
      if (header.count == std::size(header.patches)) throw std::overflow_error("too many patches");
      uint8_t* added = header.patches[header.count++];
      added[0] = uint8_t(column), added[1] = uint8_t(lane), added[2] = uint8_t(changes[lane]);
    }
  }
};

}  // namespace treadle::TREADLE_ISA
