// FP8 (E4M3) weights with a float32 scale for each output and 64 inputs, which can hold a
// checkpoint's scales whether they are by block, by channel or by tensor. A weight is multiplied
// as code * scale in float32, so results equal those of the dequantised checkpoint bit for bit.
#pragma once

#include "formats/floats.h"
#include "runtime/matrix.h"

namespace treadle::TREADLE_ISA {

// A code's seven low bits, under an empty top exponent bit, are a float16 of its value / 256.
// That holds for subnormals too.
inline constexpr float kFloat8Factor = 256;

struct Float8 {
  using Expanded = FloatFormat<Float32Pair, kScaleGroup>;
  using Input = Expanded::Input;
  static constexpr int kDepth = kScaleGroup, kRows = std::min(kTileRows, 4);
  static constexpr int kStepFetches = Prefetcher::lines(kTilePanels * sizeof(Vec));
  static constexpr int kFetches = (kDepth / 4 + 1) * kStepFetches;

  struct Block {
    // Four columns to a vector: columns 0 and 1 in the high bytes, and 2 and 3 in the low.
    uint16_t codes[kDepth / 4][kTilePanels][2][kLanes];
    Vec scales[kTilePanels];
  };

  static void encode(Block& block, int panel, const Vec* columns, Vec scale) {
    block.scales[panel] = scale * kFloat8Factor;
    for (int k = 0; k < kDepth; ++k) {
      uint16_t halves[kLanes], *codes = block.codes[k / 4][panel][k % 2];
      store_f16(halves, columns[k] / kFloat8Factor);
      for (int lane = 0; lane < kLanes; ++lane) {
        uint16_t code = (halves[lane] & 0x8000) | (halves[lane] << 1 & 0x7f00);
        codes[lane] = k % 4 < 2 ? code : codes[lane] | code >> 8;
      }
    }
  }

  static void decode(const Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) columns[k] = column(block, k / 4, k % 4, panel);
  }

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    Expanded::prepare(input, values, count);
  }

  static TREADLE_INLINE void expand(Expanded::Block& wide, const Block& block) {
    for (int step = 0; step < kDepth / 4; ++step) {
      for_tile<4>([&](int i, int p) {
        wide.pairs[2 * step + i / 2][p].columns[i % 2] = column(block, step, i, p);
      });
    }
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    Vec sums[Rows][kTilePanels];
    for_tile<Rows>([&](int r, int p) { sums[r][p] = totals[r][p]; });
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      const Block& block = blocks[k];
      ahead.next_block();
      ahead.fetch<kStepFetches>();
#pragma GCC unroll 1
      for (int step = 0; step < kDepth / 4; ++step) {
        ahead.fetch<kStepFetches>();
        for_tile<4>([&](int i, int p) {
          Vec weights = column(block, step, i, p);
          TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r][p] = fma(broadcast(inputs[r].values[4 * step + i]), weights, sums[r][p]);
          }
        });
      }
    }
    for_tile<Rows>([&](int r, int p) { totals[r][p] = sums[r][p]; });
  }

 private:
  static TREADLE_INLINE Vec column(const Block& block, int step, int i, int panel) {
    using Signed = int16_t __attribute__((vector_size(sizeof(Vec))));
    Halves codes = load<Halves>(block.codes[step][panel]);
    uint16_t halves[2][kLanes];
    store(halves, Halves(Signed(i < 2 ? codes : codes << 8) >> 1) & 0xbf80);
    return load_f16(halves[i % 2]) * block.scales[panel];
  }
};

}  // namespace treadle::TREADLE_ISA
