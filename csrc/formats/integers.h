// The int8, int6 and int4 weight formats. Weights and activations are rotated in groups of 64, then
// rounded to integers with a scale for each group.
#pragma once

#include "formats/int8_product.h"
#include "formats/integer_codecs.h"

namespace treadle::TREADLE_ISA {

// A format of rotated integer weights, which `Codec` chooses and stores.
template <class Codec>
struct IntegerFormat : Int8Product<Codec> {
  using WeightBlock = typename Int8Product<Codec>::WeightBlock;

  static void encode(WeightBlock& block, int panel, VecF32* columns) {
    hadamard_rotate(columns);
    VecF32 scale = round_scale_to_bf16(Codec::scale(columns)),
           inverse_scale = safe_reciprocal(scale);
    VecU32 quads[kQuadsPerBlock];
    for (int q = 0; q < kQuadsPerBlock; ++q)
      quads[q] = pack_quad([&](int i) { return Codec::code(columns[4 * q + i] * inverse_scale); });
    for (int quarter = 0; quarter < 4; ++quarter)
      block.quarters[quarter].set(panel, quads + 4 * quarter);
    // Dividing by 64 cancels the factor that rotating both weights and activations brings in.
    block.scales.set(panel, scale / kGroupSize);
  }

  static void decode(const WeightBlock& block, int panel, VecF32* columns) {
    for (int k = 0; k < kGroupSize; ++k) {
      VecU32 top_byte = block.quarters[k / 16].get(k / 4 % 4, panel) << (24 - k % 4 * 8);
      VecI32 level = VecI32(top_byte - (uint32_t(Codec::kLayout.zero_point) << 24)) >> 24;
      columns[k] = to_floats(level) * block.scales.get(panel);
    }
    hadamard_unrotate(columns);
  }
};

// An integer format of fewer than 8 bits. Up to kMaxRows rows unpack the weights in registers. More
// rows share a copy that is unpacked to bytes once.
template <class Codec>
struct SubByteFormat : IntegerFormat<Codec> {
  using ExpandedFormat = Int8Product<ByteCodec<Codec::kLayout>>;
  static constexpr int kMaxRows = std::min(kTileRows, 4);

  static TREADLE_INLINE void expand(typename ExpandedFormat::WeightBlock& expanded,
                                    const typename SubByteFormat::WeightBlock& block) {
    for (int quarter = 0; quarter < 4; ++quarter)
      decode_step(expanded.quarters[quarter].quads, block.quarters[quarter]);
    expanded.scales = block.scales;
  }
};

}  // namespace treadle::TREADLE_ISA
