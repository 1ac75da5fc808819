// A lossless format that stores bfloat16 weights in 12.5 bits each. A weight's low byte is stored
// as it is. Its high byte holds the sign and the top seven bits of the exponent. Among 64
// neighbouring weights those seven bits are nearly always within 7 of their maximum, so a nibble
// stores the sign and an offset from a shared base. The one weight in 10,000 that is smaller gets a
// patch, which corrects its high byte after decoding.
#pragma once

#include <stdexcept>

#include "formats/compressed.h"

namespace treadle::TREADLE_ISA {

// The codec of packed bfloat16, for CompressedFormat.
struct PackedBfloat16Codec {
  static constexpr int kColumnsPerStep = 8, kNumSteps = kScaleGroupSize / kColumnsPerStep,
                       kMaxRows = 10;
  static constexpr int kMaxPatches = kLanes - 1;

  // Holds the exponent bases and the patches of one panel of a block.
  struct alignas(VecF32) Header {
    int8_t bases[kLanes];    // each output's exponent base, which is added to its offsets
    uint16_t patched_quads;  // bit i is set if columns 4i to 4i + 3 have a patch
    uint8_t num_patches;
    uint8_t patches[kMaxPatches][3];  // column, lane, and the bits of the high byte to flip
  };
  // Holds eight columns of a panel. In each lane, byte b of low_bytes[h] and nibble h of byte b of
  // `nibbles` belong to column 4 * h + kByteToColumn[b].
  struct PackedColumns {
    VecU32 low_bytes[2], nibbles;
  };
  struct WeightBlock {
    Header headers[kTilePanels];
    PackedColumns packed[kNumSteps][kTilePanels];
  };
  // Holds four decoded columns of every panel.
  struct ColumnQuad {
    Bfloat16Pair pairs[2][kTilePanels];
  };

  // Packs 64 columns into one panel. Throws std::overflow_error if they need too many patches.
  static void encode(WeightBlock& block, int panel, VecF32* columns) {
    VecU32 bits[kScaleGroupSize];
    VecI32 max_exponent{};
    for (int k = 0; k < kScaleGroupSize; ++k) {
      bits[k] = Bfloat16Pair::round_to_bf16(columns[k]);
      max_exponent = high_exponent(bits[k]) > max_exponent ? high_exponent(bits[k]) : max_exponent;
    }
    VecI32 base = max_exponent > 7 ? max_exponent - 7 : 0;
    Header header{};
    for (int lane = 0; lane < kLanes; ++lane) header.bases[lane] = int8_t(base[lane]);
    for (int step = 0; step < kNumSteps; ++step) {
      PackedColumns packed{};
      TREADLE_UNROLL for (int i = 0; i < kColumnsPerStep; ++i) {
        int column = kColumnsPerStep * step + 4 * (i / 4) + kByteToColumn[i % 4];
        VecU32 column_bits = bits[column];
        VecI32 offset = high_exponent(column_bits) > base ? high_exponent(column_bits) - base : 0;
        if (any_lane(high_exponent(column_bits) < base)) [[unlikely]]
          add_patches(header, column, high_exponent(column_bits) ^ (base + offset));
        packed.low_bytes[i / 4] |= (column_bits & 0xff) << i % 4 * 8;
        packed.nibbles |= (VecU32(offset) | (column_bits >> 12 & 8)) << (i % 4 * 8 + i / 4 * 4);
      }
      block.packed[step][panel] = packed;
    }
    block.headers[panel] = header;
  }

  class Decoder {
   public:
    TREADLE_INLINE explicit Decoder(const WeightBlock& block) : block_(block) {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        bases_[p] = VecU32(round_to_ints(load_i8(block.headers[p].bases))) * 0x01010101;
        patched_quads_ |= block.headers[p].patched_quads;
      }
    }

    TREADLE_INLINE void for_each_column(int step, auto body) const {
      TREADLE_UNROLL for (int half = 0; half < 2; ++half) {
        ColumnQuad quad = decode_quad(step, half);
        TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
          body(4 * half + i, [&](int p) { return quad.pairs[i / 2][p].get(i % 2); });
        }
      }
    }

    // Decodes and patches the first or second four columns of a step.
    TREADLE_INLINE ColumnQuad decode_quad(int step, int half) const {
      ColumnQuad quad;
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        const PackedColumns& packed = block_.packed[step][p];
        VecU32 low_bytes = packed.low_bytes[half];
        VecU32 high_bytes =
            lookup_bytes(kNibbleToHighByte, packed.nibbles >> 4 * half & 0x0f0f0f0f) + bases_[p];
        quad.pairs[0][p] = {(low_bytes & 0x00ff00ff) | VecU32(VecU16(high_bytes) << 8)};
        quad.pairs[1][p] = {VecU32(VecU16(low_bytes) >> 8) | (high_bytes & 0xff00ff00)};
      }
      if (patched_quads_ >> (2 * step + half) & 1) [[unlikely]]
        apply_patches(quad, 2 * step + half);
      return quad;
    }

   private:
    // Applies the patches of one quad of columns. It uses masks, so that the quad stays in
    // registers.
    TREADLE_INLINE void apply_patches(ColumnQuad& quad, int quad_index) const {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        const Header& header = block_.headers[p];
        for (int i = 0; i < header.num_patches; ++i) {
          auto [column, lane, flipped_bits] = header.patches[i];
          uint32_t bits = uint32_t(flipped_bits) << (column % 2 * 16 + 8);
          VecU32 flip_mask = lane_indices() == lane ? VecU32{} + bits : VecU32{};
          if (column / 2 == 2 * quad_index) quad.pairs[0][p].bits ^= flip_mask;
          if (column / 2 == 2 * quad_index + 1) quad.pairs[1][p].bits ^= flip_mask;
        }
      }
    }

    const WeightBlock& block_;
    VecU32 bases_[kTilePanels];
    unsigned patched_quads_ = 0;
  };

  static TREADLE_INLINE void expand(
      FloatFormat<Bfloat16Pair, kScaleGroupSize>::WeightBlock& expanded, const WeightBlock& block) {
    Decoder decoder(block);
    for (int step = 0; step < kNumSteps; ++step) {
      ColumnQuad quads[] = {decoder.decode_quad(step, 0), decoder.decode_quad(step, 1)};
      for_each_in_tile<4>(
          [&](int i, int p) { expanded.pairs[4 * step + i][p] = quads[i / 2].pairs[i % 2][p]; });
    }
  }

 private:
  static constexpr int kByteToColumn[4] = {0, 2, 1, 3};
  static constexpr uint8_t kNibbleToHighByte[16] = {0,   1,   2,   3,   4,   5,   6,   7,
                                                    128, 129, 130, 131, 132, 133, 134, 135};

  // Returns the top seven exponent bits of each bfloat16.
  static TREADLE_INLINE VecI32 high_exponent(VecU32 bits) { return VecI32(bits >> 8 & 0x7f); }

  // Appends a patch for each lane of the column in which `flipped_bits` is not zero.
  static void add_patches(Header& header, int column, VecI32 flipped_bits) {
    header.patched_quads |= 1 << column / 4;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!flipped_bits[lane]) continue;
      if (header.num_patches == std::size(header.patches))
        throw std::overflow_error("too many patches");
      uint8_t* patch = header.patches[header.num_patches++];
      patch[0] = uint8_t(column), patch[1] = uint8_t(lane), patch[2] = uint8_t(flipped_bits[lane]);
    }
  }
};

}  // namespace treadle::TREADLE_ISA
