// The one matrix product, for every format, dense layers and experts.
//
// Each output is a single chain of multiply-adds over its inputs in order. Tiles, slices and
// threads only decide where and when a link of that chain runs, so they cannot change a bit.
#pragma once

#include "kernels/packing.h"

namespace treadle::TREADLE_ISA {

// A segment's prepared inputs stay in L2 while all the weights stream past them.
inline constexpr int kSegmentBytes = 384 << 10, kMostSegmentRows = 192, kLeastSegmentRows = 48;
// A slice of a strip stays in L1 while all of a segment's tiles read it.
inline constexpr int kSliceBytes = 16 << 10;
// How far to fetch ahead when a single tile reads the weights.
inline constexpr int kStreamAheadBytes = 4 << 10;

// Consecutive output rows that use the same expert.
struct Segment {
  int expert, first, count;
};

struct Product {
  const Tensor& out;
  const Tensor& in;
  const Matrix& matrix;
  const float* bias = nullptr;   // for a gated matrix, the gates' and then the ups'
  const int* sources = nullptr;  // the input row of each output row, if they differ
};

using StripSums = Vec[kTilePanels];

// Lays the inputs out as [tile][depth][row], so that a tile reads them from one pointer.
template <class F>
void prepare_inputs(typename F::Input* inputs, const Product& product, Segment segment, int depth) {
  for_even_runs(segment.count, F::kRows, [&](int first, int rows) {
    for (int r = 0; r < rows; ++r) {
      int row = segment.first + first + r;
      const float* values = product.in[product.sources ? product.sources[row] : row];
      for (int k = 0, column = 0; k < depth; ++k, column += F::kDepth)
        F::prepare(inputs[first * depth + k * rows + r], values + column,
                   product.matrix.inputs - column);
    }
  });
}

template <class F, int Rows>
__attribute__((noinline)) void multiply_tile(StripSums* totals, bool resume,
                                             const typename F::Input* inputs,
                                             const typename F::Block* blocks, int depth,
                                             Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;  // a local copy stays in registers
  Vec sums[Rows][kTilePanels];
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) sums[r][p] = resume ? totals[r][p] : Vec{};
  }
  for (int k = 0; k < depth; ++k)
    F::accumulate(sums, inputs + k * Rows, blocks + k * kTilePanels, ahead);
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) totals[r][p] = sums[r][p];
  }
  prefetcher = ahead;
}

template <class F>
void multiply_strip(StripSums* totals, const typename F::Input* inputs, int rows,
                    const typename F::Block* strip, int depth) {
  constexpr int kStepBytes = kTilePanels * sizeof(typename F::Block);
  int tiles = ceil_div(rows, F::kRows);
  for_even_runs(depth, tiles == 1 ? depth : kSliceBytes / kStepBytes, [&](int k, int steps) {
    const auto* slice = strip + k * kTilePanels;
    int distance = tiles == 1 ? kStreamAheadBytes : steps * kStepBytes;
    Prefetcher ahead(reinterpret_cast<const char*>(slice) + distance, tiles);
    for_even_runs(rows, F::kRows, [&](int first, int count) {
      with_constant<F::kRows>(count, [&](auto size) {
        multiply_tile<F, size()>(totals + first, k > 0, inputs + first * depth + k * count, slice,
                                 steps, ahead);
      });
    });
  });
}

// Adds the bias, applies the gate, and writes `panels` panels from `column` on.
inline void store_strip(const Product& product, Segment segment, const StripSums* totals,
                        int column, int panels) {
  int outputs = product.matrix.outputs;
  for (int p = 0; p < panels && column < outputs; ++p, column += kLanes) {
    auto bias = [&](int half) {
      if (!product.bias) return Vec{};
      return load_some(product.bias + half * outputs + column, outputs - column);
    };
    Vec first_bias = bias(0), up_bias = product.matrix.gated ? bias(1) : Vec{};
    for (int r = 0; r < segment.count; ++r) {
      Vec value = totals[r][p] + first_bias;
      if (product.matrix.gated) value = silu(value) * (totals[r][panels + p] + up_bias);
      store_some(product.out[segment.first + r] + column, outputs - column, value);
    }
  }
}

// A task is one strip of one segment. Each thread prepares the inputs it needs for itself: that is
// little work beside the product, needs no barrier, and leaves them in the thread's own cache.
inline void multiply(ThreadPool& pool, const Product& product, std::span<const Segment> groups) {
  require(product.in.width() == product.matrix.inputs, "the input does not fit the matrix");
  require(product.out.width() == product.matrix.outputs, "the output does not fit the matrix");
  with_format(product.matrix.format, [&]<class F>(F) {
    using Input = typename F::Input;
    Layout<F> layout(product.matrix);
    int fitting = kSegmentBytes / int(layout.depth * sizeof(Input));
    int most = std::clamp(fitting, kLeastSegmentRows, kMostSegmentRows) / F::kRows * F::kRows;
    std::vector<Segment> segments;
    for (Segment group : groups) {
      for_even_runs(group.count, most, [&](int first, int count) {
        segments.push_back({group.expert, group.first + first, count});
      });
    }
    pool.run(int(segments.size()) * layout.strips, [&](ThreadPool::Worker& worker) {
      Input* inputs = worker.scratch.get<Input>(size_t(most) * layout.depth);
      StripSums totals[kMostSegmentRows];
      for (int task, prepared = -1; worker.next(task);) {
        int index = task / layout.strips, strip = task % layout.strips;
        Segment segment = segments[index];
        if (std::exchange(prepared, index) != index)
          prepare_inputs<F>(inputs, product, segment, layout.depth);
        multiply_strip<F>(totals, inputs, segment.count, layout.strip(segment.expert, strip),
                          layout.depth);
        store_strip(product, segment, totals, strip * layout.output_panels * kLanes,
                    layout.output_panels);
      }
    });
  });
}

inline void linear(const Step& step, const Tensor& out, const Tensor& in, const Matrix& matrix,
                   const Floats& bias) {
  require(bias.empty() || bias.size() == size_t(matrix.outputs) * (1 + matrix.gated),
          "the bias does not fit the matrix");
  out.resize(in.rows());
  Segment all{0, 0, in.rows()};
  multiply(step.pool, {out, in, matrix, bias.empty() ? nullptr : bias.data()}, {&all, 1});
}

}  // namespace treadle::TREADLE_ISA
