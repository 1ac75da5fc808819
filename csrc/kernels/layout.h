// Defines how a weight matrix lies in memory. formats/formats.h defines panels, strips and blocks.
#pragma once

#include "formats/formats.h"

namespace treadle::TREADLE_ISA {

// Locates the blocks of a matrix in format F. Each expert is contiguous. Its blocks are ordered
// [strip][block], so a matmul reads them as one stream, and any factors follow them. In a gated
// matrix, the first half of a strip's panels are gate rows, and the second half are the matching up
// rows. Padding is zero.
template <class F>
class PackedLayout {
 public:
  using WeightBlock = typename F::WeightBlock;

  explicit PackedLayout(const PackedMatrix& matrix)
      : output_panels_per_strip(matrix.gated ? kTilePanels / 2 : kTilePanels),
        num_strips(ceil_div(matrix.out_features, output_panels_per_strip * kLanes)),
        blocks_per_strip(ceil_div(matrix.in_features, F::kBlockK)),
        expert_bytes(sizeof(WeightBlock) *
                     round_up(size_t(num_strips) * blocks_per_strip, kMaxPlanes)),
        plane_bytes(expert_bytes / matrix.num_planes),
        matrix_(matrix) {
    if constexpr (Quantized<F>) {
      for (int role = 0; role < kNumFactorRoles; ++role) {
        if (const auto& factor = matrix.scheme.factors[role]) {
          factor_starts_[role] = expert_bytes;
          factor_strides_[role] =
              ceil_div(blocks_per_strip * F::kBlockK, factor->span) * span_bytes(*factor);
          expert_bytes += round_up(num_strips * factor_strides_[role], kCacheLineBytes);
        }
      }
    }
  }

  // Returns the blocks of one strip of the expert in this slot.
  BlockStream<WeightBlock> strip(int slot, int index) const {
    BlockStream<WeightBlock> blocks{reinterpret_cast<WeightBlock*>(start(slot))};
    if (matrix_.num_planes > 1) blocks = {blocks.data, plane_bytes, sizeof(WeightBlock)};
    return blocks.offset_by(size_t(index) * blocks_per_strip);
  }

  // Returns the factors of one strip of the expert in this slot.
  StripFactors factors(int slot, int index) const {
    StripFactors result;
    for (int role = 0; role < kNumFactorRoles; ++role) {
      if (const auto& factor = matrix_.scheme.factors[role])
        result.arrays[role] = {
            start(slot) + factor_starts_[role] + index * factor_strides_[role], factor->type,
            span_bytes(*factor),
            std::countr_zero(unsigned(factor->span) * F::kNumGroups / F::kBlockK)};
    }
    return result;
  }

  // Returns the strip that holds a panel of the matrix's rows, and the panel's place in that strip.
  std::pair<int, int> locate_panel(int panel, bool is_up_proj) const {
    return {panel / output_panels_per_strip,
            is_up_proj * output_panels_per_strip + panel % output_panels_per_strip};
  }

  const QuantScheme& scheme() const { return matrix_.scheme; }

  int output_panels_per_strip, num_strips, blocks_per_strip;
  size_t expert_bytes, plane_bytes;

 private:
  static int span_bytes(Factor factor) { return kStripWidth * factor.bits() / 8; }
  std::byte* start(int slot) const { return matrix_.memory.get() + slot * matrix_.slot_bytes; }

  const PackedMatrix& matrix_;
  size_t factor_starts_[kNumFactorRoles], factor_strides_[kNumFactorRoles];  // in bytes
};

// Returns the bytes that one expert of a matrix takes once it is packed, including padding.
inline MatrixSize matrix_size(const PackedMatrix& matrix) {
  return dispatch_format(matrix, [&]<class F>(F) {
    PackedLayout<F> layout(matrix);
    return MatrixSize{round_up(layout.expert_bytes, kCacheLineBytes), layout.plane_bytes};
  });
}

}  // namespace treadle::TREADLE_ISA
