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
    Vec scales[kTilePanels];  // times kShift; first, because `top_byte` reads before its codes
    Words codes[kDepth / 4][kTilePanels];  // four columns in a lane's four bytes
  };

  static void encode(Block& block, int panel, const Vec* columns, Vec scale) {
    require(!any(abs(scale) >= 256), "it has a scale of 256 or more");
    block.scales[panel] = scale * kShift;
    for (int k = 0; k < kDepth; ++k) {
      uint16_t halves[kLanes];
      store_f16(halves, columns[k] / kFloat8Factor);
      Words half = widen_u16(halves), code = (half >> 8 & 0x80) | (half >> 7 & 0x7f);
      Words& four = block.codes[k / 4][panel];
      four = k % 4 ? four | code << k % 4 * 8 : code;
    }
  }

  static void decode(const Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) columns[k] = any_column(block, k / 4, k % 4, panel);
  }

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    Expanded::prepare(input, values, count);
  }

  static TREADLE_INLINE void expand(Expanded::Block& wide, const Block& block) {
    for (int step = 0; step < kDepth / 4; ++step) {
      for_columns(block, step, [&](int i, int p, Vec weights) {
        wide.pairs[2 * step + i / 2][p].columns[i % 2] = weights;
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
        for_columns(block, step, [&](int i, int p, Vec weights) {
          TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r][p] = fma(broadcast(inputs[r].values[4 * step + i]), weights, sums[r][p]);
          }
        });
      }
    }
    for_tile<Rows>([&](int r, int p) { totals[r][p] = sums[r][p]; });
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

  // Calls body(column, panel, weights) for four columns. Zeros and subnormals are rare.
  static TREADLE_INLINE void for_columns(const Block& block, int step, auto body) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
    Ints small{};
    TREADLE_UNROLL for (Words codes : block.codes[step]) small |=
        Ints(Bytes(codes & 0x78787878) == 0);
    if (any(small != 0)) [[unlikely]]
      for_tile<4>([&](int i, int p) { body(i, p, any_column(block, step, i, p)); });
    else for_tile<4>([&](int i, int p) { body(i, p, normal_column(block, step, i, p)); });
  }
};

}  // namespace treadle::TREADLE_ISA
