// The formats of weights that came quantised, which runtime/quant_scheme.h describes. They keep the
// checkpoint's codes and scales. A format is a block of codes (code_blocks.h) and one of three
// products. Its scales lie apart from its blocks, and are decoded a slice at a time (factors.h).
#pragma once

#include "formats/code_blocks.h"
#include "formats/factors.h"
#include "formats/int16.h"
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

// Multiplies groups of `GroupSize` bytes by int8 activations. The integer is the byte less
// `Center`, and is within `Center` of zero.
template <int GroupSize, int Center>
struct Int8Groups {
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
  static constexpr int kSize = GroupSize, kCenter = Center;
  static constexpr bool kHasOffsets = Center < 128, kStoresSigned = kSignedWeights && Center == 128;
  static constexpr IntegerLayout kLayout{kStoresSigned ? 0 : Center,
                                         2 * Center - 1,
                                         GroupSize / 4,
                                         GroupSize == 16 ? 3 * Center : 4 * Center,
                                         GroupSize / 4,
                                         false,
                                         kHasOffsets};
  using ActivationBlock = Int8ActivationBlock<kLayout>;
  using ExpandedBlock = CodeBlock<8>;

  static VecU32 order_bytes(VecU32 quad) { return quad; }

  static TREADLE_INLINE void expand(ExpandedBlock& expanded, auto codes) {
    TREADLE_UNROLL for (int quad = 0; quad < kQuadsPerBlock; ++quad) {
      for_each_in_tile<1>(
          [&](int, int p) { expanded.vectors[quad][p] = codes.get(quad / 4, quad % 4, p); });
    }
  }

  template <int Rows, int PrefetchesPerQuarter>
  static TREADLE_INLINE void dot(VecI32 (&sums)[Rows][kTilePanels],
                                 const ActivationBlock* activations, auto codes, int group,
                                 Prefetcher& prefetcher) {
    Int8Dot<kLayout, PrefetchesPerQuarter>::template dot_group<Rows>(sums, activations, codes,
                                                                     group, prefetcher);
  }
};

// Multiplies groups of 32 signed bytes by int16 activations. Without an int8 dot product
// instruction, such large weights would leave int8 activations only 6 bits of a 16-bit sum.
struct Int16Groups {
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt16;
  static constexpr int kSize = 32, kCenter = 128;
  static constexpr bool kHasOffsets = false, kStoresSigned = true;
  using ActivationBlock = Int16ActivationBlock;
  using ExpandedBlock = std::array<Int16Codec, kGroupSize / 8>;

  // Swaps the middle bytes, so that the even bytes hold one pair of columns and the odd the next.
  static VecU32 order_bytes(VecU32 quad) {
    return (quad & 0xff0000ff) | (quad << 8 & 0x00ff0000) | (quad >> 8 & 0x0000ff00);
  }

  static TREADLE_INLINE void expand(ExpandedBlock& expanded, auto codes) {
    TREADLE_UNROLL for (int step = 0; step < kGroupSize / 8; ++step) {
      for_each_in_tile<4>(
          [&](int i, int p) { expanded[step].pairs[i][p] = pair(codes, step, i, p); });
    }
  }

  template <int Rows, int PrefetchesPerQuarter>
  static TREADLE_INLINE void dot(VecI32 (&sums)[Rows][kTilePanels],
                                 const ActivationBlock* activations, auto codes, int group,
                                 Prefetcher& prefetcher) {
    for_each_in_tile<Rows>([&](int r, int p) { sums[r][p] = VecI32{}; });
#pragma GCC unroll 1
    for (int quarter = 2 * group; quarter < 2 * group + 2; ++quarter) {
      prefetcher.prefetch<PrefetchesPerQuarter>();
      TREADLE_UNROLL for (int i = 0; i < 8; ++i) {
        dot_add<16>(
            sums,
            [&](int r) { return load<uint32_t>(activations[r].values + 16 * quarter + 2 * i); },
            [&](int p) { return pair(codes, 2 * quarter + i / 4, i % 4, p); });
      }
    }
  }

 private:
  // These return columns 2 * i and 2 * i + 1 of a step of eight.
  static TREADLE_INLINE VecU32 pair(auto codes, unsigned step, int i, int panel) {
    VecU32 bytes = codes.get(step / 2, step % 2 * 2 + i / 2, panel);
    return VecU32(VecI16(i % 2 ? bytes : bytes << 8) >> 8);
  }
  static TREADLE_INLINE VecU32 pair(CodeReader<ExpandedBlock, false> codes, unsigned step, int i,
                                    int panel) {
    return (*codes.block)[step].get(i, panel);
  }
};

using WideGroups = std::conditional_t<kHas16BitSums, Int16Groups, Int8Groups<32, 128>>;

// A format that multiplies the codes in `Block` as `Groups` says. Up to kMaxRows rows unpack them
// in registers. More rows share a copy that is unpacked once.
template <class Block, class Groups, bool HasLevels = false>
struct QuantizedFormat {
  using WeightBlock = Block;
  using ActivationBlock = typename Groups::ActivationBlock;
  using ExpandedFormat = QuantizedFormat<typename Groups::ExpandedBlock, Groups>;
  static constexpr Arithmetic kArithmetic = Groups::kArithmetic;
  static constexpr int kBlockK = kGroupSize, kNumGroups = kBlockK / Groups::kSize,
                       kMaxRows =
                           std::is_same_v<Block, typename Groups::ExpandedBlock> ? kTileRows : 4;
  static constexpr int kPrefetchesPerQuarter =
                           Prefetcher::num_lines(std::min(sizeof(Block), sizeof(CodeBlock<8>)) / 4),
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
    return Groups::order_bytes(quad) ^ (Groups::kStoresSigned && !HasLevels ? 0x80808080 : 0);
  }

  static TREADLE_INLINE void pack_activations(ActivationBlock& activations, const float* values,
                                              int count) {
    Int16Format<Int16Codec>::pack_activations(activations, values, count);
  }

  static TREADLE_INLINE void expand(typename Groups::ExpandedBlock& expanded, const Block& block,
                                    const SliceScales& scales) {
    Groups::expand(expanded, CodeReader<Block, HasLevels>{&block, scales.levels});
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripAcc* acc, const ActivationBlock* activations,
                                      BlockStream<Block> blocks, int num_blocks,
                                      Prefetcher prefetcher, const SliceScales& slice) {
    const GroupScales* scales = slice.groups;
    for (int k = 0; k < num_blocks; ++k, activations += Rows) {
      CodeReader<Block, HasLevels> codes{&blocks[k], slice.levels};
      prefetcher.next_block();
      TREADLE_UNROLL for (int group = 0; group < kNumGroups; ++group) {
        VecI32 sums[Rows][kTilePanels];
        Groups::template dot<Rows, kPrefetchesPerQuarter>(sums, activations, codes, group,
                                                          prefetcher);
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
      if constexpr (Groups::kHasOffsets) row_sum = broadcast(activations[r].group_sums[group]);
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        VecF32 total = acc[r][p];
        if constexpr (Groups::kHasOffsets) total = fma(row_sum, scales.offset.get(p), total);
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
  using Groups16 = Int8Groups<16, 32>;
  using Groups32 = Int8Groups<32, 16>;
  if (!scheme.levels.empty()) {
    if (scheme.is_wide()) return body(QuantizedFormat<CodeBlock<4>, WideGroups, true>{});
    if (scheme.group_size() == 16) return body(QuantizedFormat<CodeBlock<4>, Groups16, true>{});
    return body(QuantizedFormat<CodeBlock<4>, Groups32, true>{});
  }
  switch (scheme.bits) {
    case 2: return body(QuantizedFormat<CodeBlock<2>, Groups16>{});
    case 3: return body(QuantizedFormat<CodeBlock<3>, Groups16>{});
    case 4: return body(QuantizedFormat<CodeBlock<4>, Groups32>{});
    case 5: return body(QuantizedFormat<CodeBlock<5>, Groups32>{});
    case 6: return body(QuantizedFormat<CodeBlock<6>, Groups16>{});
    default: return body(QuantizedFormat<CodeBlock<8>, WideGroups>{});
  }
}

}  // namespace treadle::TREADLE_ISA
