// Exact formats that take work to decode. Their chains of multiply-adds are those of floats.h.
#pragma once

#include "formats/floats.h"
#include "runtime/matrix.h"

namespace treadle::TREADLE_ISA {

// `Codes` has a Block of 64 columns, `encode`, and a Reader of a block, whose
// for_columns(step, body) calls body(column, weights) for kStep of them, in order, and
// weights(panel) is a vector. A few rows multiply those in registers. More share a copy that is
// decoded once, into `Pair`s.
template <class Codes, class Pair>
struct CodedFormat : Codes {
  using Block = typename Codes::Block;
  using Expanded = FloatFormat<Pair, kScaleGroup>;
  using Input = typename Expanded::Input;
  static constexpr int kDepth = kScaleGroup, kRows = std::min(kTileRows, Codes::kMostRows);
  static constexpr int kStep = Codes::kStep, kSteps = kDepth / kStep;
  static constexpr int kStepFetches = Prefetcher::lines(sizeof(Block) / (kSteps + 1));
  static constexpr int kFetches = (kSteps + 1) * kStepFetches;

  static void decode(const Block& block, int panel, Vec* columns) {
    typename Codes::Reader reader(block);
    for (int step = 0; step < kSteps; ++step) {
      reader.for_columns(step,
                         [&](int i, auto weights) { columns[kStep * step + i] = weights(panel); });
    }
  }

  static TREADLE_INLINE void prepare(Input& input, const float* values, int count) {
    Expanded::prepare(input, values, count);
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    Vec sums[Rows][kTilePanels];
    for_tile<Rows>([&](int r, int p) { sums[r][p] = totals[r][p]; });
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      typename Codes::Reader reader(blocks[k]);
      ahead.next_block();
      ahead.fetch<kStepFetches>();
#pragma GCC unroll 1
      for (int step = 0; step < kSteps; ++step) {
        ahead.fetch<kStepFetches>();
        reader.for_columns(step, [&](int i, auto weights) {
          Vec loaded[kTilePanels];
          TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) loaded[p] = weights(p);
          for_tile<Rows>([&](int r, int p) {
            Vec x = broadcast(inputs[r].values[kStep * step + i]);
            sums[r][p] = pinned(fma(x, loaded[p], sums[r][p]));
          });
        });
      }
    }
    for_tile<Rows>([&](int r, int p) { totals[r][p] = sums[r][p]; });
  }
};

}  // namespace treadle::TREADLE_ISA
