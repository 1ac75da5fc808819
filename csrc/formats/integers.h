// The quantised formats. Weights and activations are rotated in groups of 64, then rounded to
// integers with a scale for each group. A group's sum of products is exact, so every instruction
// set gets the same one, in whatever order it adds. Only then do floats come in.
#pragma once

#include "formats/codes.h"
#include "formats/floats.h"

namespace treadle::TREADLE_ISA {

// 64 activations of one row, for weights that are stored plus `Zero`.
template <int Zero, int RunQuads>
struct QuantisedInput {
  static constexpr int kRunQuads = std::is_same_v<DotSums, Halves> ? RunQuads : kQuads;
  static constexpr int kRuns = kQuads / kRunQuads;

  uint32_t quads[kQuads];
  uint32_t starts[kRuns];  // a lane of DotSums that cancels `Zero` over a run
  float scale;

  // Makes `count` of these from the lanes of `group`.
  static void quantise(QuantisedInput* inputs, int count, Vec* group) {
    rotate(group);
    Vec scale = byte_scale<RunQuads>(group);
    if constexpr (RunQuads < kQuads) {
      // vpmaddubsw saturates: two neighbours times bytes of up to 255 must fit in 16 bits.
      Vec peaks[4] = {};
      TREADLE_UNROLL for (int i = 0; i < kGroup / 2; ++i) {
        peaks[i % 4] = max(peaks[i % 4], abs(group[2 * i] + group[2 * i + 1]));
      }
      scale = max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])) * (1.f / 127), scale);
    }
    Vec inverse = reciprocal(scale), quads[kQuads];
    DotSums offsets[kRuns] = {};
    TREADLE_UNROLL for (int q = 0; q < kQuads; ++q) {
      Words quad = make_quad([&](int i) { return group[4 * q + i] * inverse + kRounder; });
      offsets[q / kRunQuads] = dot(offsets[q / kRunQuads], Words{} + Zero * 0x01010101u, quad);
      quads[q] = Vec(quad);
    }
    write_columns(quads, kQuads, count,
                  [&](int lane, int q, Vec values) { store(inputs[lane].quads + q, values); });
    for (int lane = 0; lane < count; ++lane) {
      for (int run = 0; run < kRuns; ++run) inputs[lane].starts[run] = Words(-offsets[run])[lane];
      inputs[lane].scale = scale[lane];
    }
  }
};

// A block's scale for each output, as bfloat16, two panels to a lane.
struct Scales {
  uint16_t halves[kTilePanels / 2][kLanes][2];

  void set(int panel, Vec scale) {
    for (int lane = 0; lane < kLanes; ++lane)
      halves[panel / 2][lane][panel % 2] = uint16_t(Words(scale)[lane] >> 16);
  }
  TREADLE_INLINE Vec get(int panel) const {
    return load<Bfloat16Pair>(halves[panel / 2]).get(panel % 2);
  }

  // Adds a block's sums of products, times both scales, to the totals.
  template <int Rows>
  TREADLE_INLINE void add(StripSums* totals, Ints (*sums)[kTilePanels], const auto* inputs) const {
    Vec scales[kTilePanels];
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) scales[p] = get(p);
    for_tile<Rows>([&](int r, int p) {
      totals[r][p] = fma(to_floats(sums[r][p]), scales[p] * inputs[r].scale, totals[r][p]);
    });
    fence();  // or GCC keeps a second copy of the totals on the stack
  }
};

template <class Codes>
struct IntegerFormat {
  using Input = QuantisedInput<Codes::kZero, Codes::kRunQuads>;
#ifdef TREADLE_AMX
  static constexpr int kRows = kAmxRows;
#else
  static constexpr int kRows = kTileRows;
#endif
  static constexpr int kDepth = kGroup, kQuarterFetches = Prefetcher::lines(sizeof(Codes));
  static constexpr int kFetches = 4 * kQuarterFetches + 1;

  struct Block {
    Codes quarters[4];
    Scales scales;
  };

  static void encode(Block& block, int panel, Vec* columns) {
    rotate(columns);
    Vec scale = stored_scale(Codes::scale(columns)), inverse = reciprocal(scale);
    Words quads[kQuads];
    for (int q = 0; q < kQuads; ++q)
      quads[q] = make_quad([&](int i) { return Codes::code(columns[4 * q + i] * inverse); });
    for (int quarter = 0; quarter < 4; ++quarter)
      block.quarters[quarter].set(panel, quads + 4 * quarter);
    block.scales.set(panel, scale / kGroup);
  }

  static void decode(const Block& block, int panel, Vec* columns) {
    for (int k = 0; k < kDepth; ++k) {
      Words top = block.quarters[k / 16].get(k / 4 % 4, panel) << (24 - k % 4 * 8);
      Ints level = Ints(top - (uint32_t(Codes::kZero) << 24)) >> 24;
      columns[k] = to_floats(level) * block.scales.get(panel);
    }
    rotate_back(columns);
  }

  template <int Rows>
  static TREADLE_INLINE void multiply(StripSums* totals, const Input* inputs, Stream<Block> blocks,
                                      int depth, Prefetcher ahead) {
    for (int k = 0; k < depth; ++k, inputs += Rows) {
      const Block* block = &blocks[k];
      ahead.next_block();
      Ints sums[kRows][kTilePanels];
      sum_products<Rows>(sums, inputs, *block, ahead);
      block->scales.template add<Rows>(totals, sums, inputs);
    }
  }

 private:
  template <int Rows>
  static TREADLE_INLINE void sum_products(Ints (*sums)[kTilePanels], const Input* inputs,
                                          const Block& block, Prefetcher& ahead) {
    ahead.fetch<1>();
#ifdef TREADLE_AMX
    if constexpr (Rows > 4) {
      ahead.fetch<kFetches - 1>();
      dot_tiles(sums, inputs->quads, sizeof(Input), block.quarters);
      return for_tile<Rows>([&](int r, int p) { sums[r][p] += int32_t(inputs[r].starts[0]); });
    }
#endif
    TREADLE_UNROLL for (int run = 0; run < Input::kRuns; ++run) {
      DotSums dots[Rows][kTilePanels];
      for_tile<Rows>([&](int r, int p) { dots[r][p] = DotSums(Words{} + inputs[r].starts[run]); });
      add_run(dots, inputs, run * Input::kRunQuads, block, ahead);
      for_tile<Rows>(
          [&](int r, int p) { sums[r][p] = widen(dots[r][p]) + (run ? sums[r][p] : Ints{}); });
    }
  }

  template <int Rows>
  static TREADLE_INLINE void add_run(DotSums (&dots)[Rows][kTilePanels], const Input* inputs,
                                     int first, const Block& block, Prefetcher& ahead) {
#pragma GCC unroll 1
    for (int quad = first; quad < first + Input::kRunQuads; quad += 4) {
      ahead.fetch<kQuarterFetches>();
      TREADLE_UNROLL for (int q = 0; q < 4; ++q) {
        Words weights[kTilePanels];
        TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
          weights[p] = pinned(block.quarters[quad / 4].get(q, p));
        }
        for_tile<Rows>([&](int r, int p) {
          dots[r][p] = pinned(dot(dots[r][p], weights[p], Words{} + inputs[r].quads[quad + q]));
        });
      }
    }
  }

#ifdef TREADLE_I8MM
  // Two rows and two quads at a time. An odd row is left over, and goes alone.
  template <int Rows>
    requires(Rows > 1)
  static TREADLE_INLINE void add_run(DotSums (&dots)[Rows][kTilePanels], const Input* inputs, int,
                                     const Block& block, Prefetcher& ahead) {
    auto swap = [&](int pair, int p) { swap_corners(dots[2 * pair][p], dots[2 * pair + 1][p]); };
    for_tile<Rows / 2>(swap);
#pragma GCC unroll 1
    for (int quad = 0; quad < kQuads; quad += 4) {
      ahead.fetch<kQuarterFetches>();
      for_tile<2>([&](int half, int p) {
        const Codes& codes = block.quarters[quad / 4];
        Words first = codes.get(2 * half, p), second = codes.get(2 * half + 1, p);
        auto own = [&](int r) { return inputs[r].quads + quad + 2 * half; };
        TREADLE_UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
          dot_squares(dots[r][p], dots[r + 1][p], first, second, own(r), own(r + 1));
        }
        if constexpr (Words& last = dots[Rows - 1][p]; Rows % 2)
          last =
              dot(dot(last, first, Words{} + own(Rows - 1)[0]), second, Words{} + own(Rows - 1)[1]);
      });
    }
    for_tile<Rows / 2>(swap);
  }
#endif
};

// Decodes in registers for a few rows. More rows than that share a copy that is decoded once.
template <class Codes>
struct NarrowFormat : IntegerFormat<Codes> {
  using Expanded = IntegerFormat<SmallByteCodes>;
  static constexpr int kRows = std::min(kTileRows, 4);

  static TREADLE_INLINE void expand(Expanded::Block& wide,
                                    const typename NarrowFormat::Block& block) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      Codes codes = block.quarters[quarter];
      for_tile<4>([&](int q, int p) { wide.quarters[quarter].quads[q][p] = codes.get(q, p); });
    }
    wide.scales = block.scales;
  }
};

}  // namespace treadle::TREADLE_ISA
