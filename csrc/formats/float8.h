// The FP8 (E4M3) weight format. It has a float32 scale for each output and 64 inputs, which can
// represent a checkpoint's scales whether they are per block, per channel or per tensor. A weight
// is decoded as code * scale in float32, so results equal those of the dequantised checkpoint bit
// for bit.
#pragma once

#include "formats/compressed.h"

namespace treadle::TREADLE_ISA {

// An FP8 code's seven low bits, placed below a zero top exponent bit, form a float16 whose value is
// the code's divided by this. That holds for subnormals too.
inline constexpr float kFloat8ToFloat16Ratio = 256;

// The codec of FP8, for CompressedFormat.
struct Float8Codec {
  static constexpr int kColumnsPerStep = 4, kMaxRows = 4;

  struct WeightBlock {
    // The scales are multiplied by kExponentBiasFactor. They come first because `load_as_top_byte`
    // reads up to three bytes before the codes.
    VecF32 scales[kTilePanels];
    VecU32 codes[kScaleGroupSize / 4][kTilePanels];  // four columns in a lane's four bytes
  };

  // Stores columns that already hold exact FP8 values, with the checkpoint's scale for each output.
  static void encode(WeightBlock& block, int panel, const VecF32* columns, VecF32 scale) {
    require(!any_lane(abs(scale) >= 256), "it has a scale of 256 or more");
    block.scales[panel] = scale * kExponentBiasFactor;
    for (int k = 0; k < kScaleGroupSize; ++k) {
      uint16_t halves[kLanes];
      store_f16(halves, columns[k] / kFloat8ToFloat16Ratio);
      VecU32 half = load_u16(halves), code = (half >> 8 & 0x80) | (half >> 7 & 0x7f);
      VecU32& quad = block.codes[k / 4][panel];
      quad = k % 4 ? quad | code << k % 4 * 8 : code;
    }
  }

  struct Decoder {
    explicit Decoder(const WeightBlock& block) : block(block) {}

    // Calls body(i, weights) for the step's four columns. Zeros and subnormals are rare, so only a
    // step that has one takes the slower, general path.
    TREADLE_INLINE void for_each_column(int step, auto body) const {
      using VecU8 = uint8_t __attribute__((vector_size(sizeof(VecF32))));
      VecI32 has_subnormal{};
      TREADLE_UNROLL for (VecU32 codes : block.codes[step]) has_subnormal |=
          VecI32(VecU8(codes & 0x78787878) == 0);
      auto emit_columns = [&](auto decode_column) {
        TREADLE_UNROLL for (int i = 0; i < kColumnsPerStep; ++i) {
          body(i, [&](int p) { return decode_column(i, p); });
        }
      };
      if (any_lane(has_subnormal != 0)) [[unlikely]]
        emit_columns([&](int i, int p) { return decode_general(block, step, i, p); });
      else emit_columns([&](int i, int p) { return decode_normal(block, step, i, p); });
    }

    const WeightBlock& block;
  };

  static TREADLE_INLINE void expand(
      FloatFormat<Float32Pair, kScaleGroupSize>::WeightBlock& expanded, const WeightBlock& block) {
    for (int step = 0; step < kScaleGroupSize / kColumnsPerStep; ++step) {
      Decoder(block).for_each_column(step, [&](int i, auto weights) {
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          expanded.pairs[2 * step + i / 2][p].columns[i % 2] = weights(p);
        }
      });
    }
  }

 private:
  // This makes up the difference between E4M3's exponent bias and float32's.
  static constexpr float kExponentBiasFactor = 0x1p120f;

  // Returns the codes of a step's column i in the top byte of each lane. An unaligned load does the
  // shift for free.
  static TREADLE_INLINE VecI32 load_as_top_byte(const WeightBlock& block, int step, int i,
                                                int panel) {
    return load<VecI32>(reinterpret_cast<const char*>(&block.codes[step][panel]) + i - 3);
  }

  // Decodes a column that has no zeros or subnormals, by moving the fields to float32's positions.
  static TREADLE_INLINE VecF32 decode_normal(const WeightBlock& block, int step, int i, int panel) {
    return VecF32(VecU32(load_as_top_byte(block, step, i, panel) >> 4) & 0x87f00000) *
           block.scales[panel];
  }

  // Decodes a column that may have zeros and subnormals.
  static TREADLE_INLINE VecF32 decode_general(const WeightBlock& block, int step, int i,
                                              int panel) {
    VecU32 code = VecU32(load_as_top_byte(block, step, i, panel));
    VecF32 subnormal =
        VecF32(VecU32(to_floats(VecI32(code >> 24 & 7)) * 0x1p-9f) | (code & 0x80000000));
    return code & 0x78000000 ? decode_normal(block, step, i, panel)
                             : subnormal * (block.scales[panel] / kExponentBiasFactor);
  }
};

using Float8Format = CompressedFormat<Float8Codec, Float32Pair>;

}  // namespace treadle::TREADLE_ISA
