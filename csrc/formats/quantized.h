// The formats of weights that came quantised, which runtime/quant_scheme.h describes. They keep the
// checkpoint's codes and scales. A format is a block of codes (code_blocks.h) and one of three
// kinds of group. Its scales lie apart from its blocks, and are decoded a slice at a time
// (factors.h).
#pragma once

#include "formats/code_blocks.h"
#include "formats/factors.h"
#include "formats/int8_product.h"

namespace treadle::TREADLE_ISA {

// Holds what is needed to multiply a slice of a strip, besides its codes.
struct SliceScales {
  static constexpr int kMaxBlocks = 8;
  uint8_t levels[16];  // as the bytes that the product multiplies
  GroupScales groups[kMaxBlocks * kGroupSize / 16];
};

// Reads a block's bytes, through the table of levels if it has one.
template <class Block, bool HasLevels>
struct CodeReader {
  const Block* block;
  const uint8_t* levels;

  TREADLE_INLINE VecU32 get(int quarter, int quad, int panel) const {
    VecU32 codes = block->get(4 * unsigned(quarter) + quad, panel);
    return HasLevels ? lookup_bytes(levels, codes) : codes;
  }
};

// Describes groups of `Size` bytes. Each byte less `Center` is an integer within `Center` of zero.
// Only the widest have no offsets, since a checkpoint's zero point is theirs too.
template <int Size, int Center>
struct ByteGroups {
  static constexpr int kSize = Size, kCenter = Center;
  static constexpr bool kIsWide = Center == 128, kStoresSigned = kSignedWeights && kIsWide;
  static constexpr IntegerLayout kLayout{.zero_point = kStoresSigned ? 0 : Center,
                                         .max_byte = 2 * Center - 1,
                                         .quads_per_run = kIsWide ? 4 : Size / 4,
                                         .max_norm = Center,
                                         .quads_per_group = Size / 4,
                                         .is_rotated = false,
                                         .has_offsets = !kIsWide};
};

// A format that multiplies codes of `Bits` bits, in `Groups`, by int8 activations. Up to kMaxRows
// rows unpack them in registers. More rows share a copy that is unpacked to bytes once.
template <int Bits, class Groups, bool HasLevels = false>
struct QuantizedFormat {
  using WeightBlock = CodeBlock<Bits>;
  using ActivationBlock = Int8ActivationBlock<Groups::kLayout>;
  using ExpandedFormat = QuantizedFormat<8, Groups>;
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
  static constexpr bool kHasOffsets = Groups::kLayout.has_offsets;
  static constexpr int kBlockK = kGroupSize, kNumGroups = kBlockK / Groups::kSize,
                       kMaxRows = Bits == 8 ? kInt8TileRows : std::min(kTileRows, 4);
  static constexpr int kPrefetchesPerQuarter = Prefetcher::num_lines(sizeof(WeightBlock) / 4),
                       kPrefetchesPerBlock = 4 * kPrefetchesPerQuarter;

  // Returns how much more a level less the zero point is than the integer that is multiplied.
  static int shift(const QuantScheme& scheme) {
    return HasLevels ? 0 : Groups::kCenter - scheme.zero_point;
  }

  static void set_levels(SliceScales& scales, const QuantScheme& scheme) {
    for (int i = 0; HasLevels && i < 16; ++i)
      scales.levels[i] = uint8_t(scheme.levels[i] + (Groups::kStoresSigned ? 0 : Groups::kCenter));
  }

  // Converts a quad of the checkpoint's codes to the bytes that are stored, or back again.
  static VecU32 convert_quad(VecU32 quad) {
    return quad ^ (Groups::kStoresSigned && !HasLevels ? 0x80808080 : 0);
  }

  static TREADLE_INLINE void expand(CodeBlock<8>& expanded, const WeightBlock& block,
                                    const SliceScales& slice) {
    CodeReader<WeightBlock, HasLevels> codes{&block, slice.levels};
    TREADLE_UNROLL for (int quad = 0; quad < kQuadsPerBlock; ++quad) {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) expanded.vectors[quad][p] =
          codes.get(quad / 4, quad % 4, p);
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<WeightBlock> blocks, int num_blocks,
                                      Prefetcher prefetcher, const SliceScales& slice) {
    const GroupScales* scales = slice.groups;
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      CodeReader<WeightBlock, HasLevels> codes{&blocks[k], slice.levels};
      prefetcher.next_block();
      TREADLE_UNROLL for (int group = 0; group < kNumGroups; ++group) {
        VecI32 sums[Rows][kTilePanels];
        Int8Dot<Groups::kLayout, kPrefetchesPerQuarter>::template dot_group<Rows>(
            sums, activations, codes, group, prefetcher);
        add_group(acc, sums, *scales++, activations, group);
      }
    }
  }

 private:
  template <int Rows>
  static TREADLE_INLINE void add_group(StripAcc* acc, VecI32 (&sums)[Rows][kTilePanels],
                                       const GroupScales& scales,
                                       const ActivationBlock* activations, int group) {
    TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
      VecF32 row_scale = broadcast(activations[r].group_scale(group)), row_sum{};
      if constexpr (kHasOffsets) row_sum = broadcast(activations[r].group_sums[group]);
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        VecF32 total = acc[r][p];
        if constexpr (kHasOffsets) total = fma(row_sum, scales.offset.get(p), total);
        acc[r][p] = fma(to_floats(sums[r][p]), scales.scale.get(p) * row_scale, total);
      }
    }
    compiler_barrier();
  }
};

template <class F>
concept Quantized = requires { &F::convert_quad; };

// Calls body(F{}), where F is the format for a valid scheme, and returns its result.
inline auto dispatch_quantized_format(const QuantScheme& scheme, auto body) {
  using Groups16 = ByteGroups<16, 32>;
  using Groups32 = ByteGroups<32, 16>;
  using WideGroups = ByteGroups<32, 128>;
  if (!scheme.levels.empty()) {
    if (scheme.is_wide()) return body(QuantizedFormat<4, WideGroups, true>{});
    if (scheme.group_size() == 16) return body(QuantizedFormat<4, Groups16, true>{});
    return body(QuantizedFormat<4, Groups32, true>{});
  }
  switch (scheme.bits) {
    case 2: return body(QuantizedFormat<2, Groups16>{});
    case 3: return body(QuantizedFormat<3, Groups16>{});
    case 4: return body(QuantizedFormat<4, Groups32>{});
    case 5: return body(QuantizedFormat<5, Groups32>{});
    case 6: return body(QuantizedFormat<6, Groups16>{});
    default: return body(QuantizedFormat<8, WideGroups>{});
  }
}

}  // namespace treadle::TREADLE_ISA
