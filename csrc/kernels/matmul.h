// The one matrix product, for every format, dense layers and experts.
//
// Each output is a single chain of multiply-adds over its inputs in order. Tiles, slices and
// threads only decide where and when a link of that chain runs, so they cannot change a bit.
#pragma once

#include "kernels/packing.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// A segment's prepared inputs stay in L2 while all the weights stream past them.
inline constexpr int kSegmentBytes = 384 << 10, kMostSegmentRows = 192, kLeastSegmentRows = 48;
// A slice of a strip stays in L1 while all of a segment's tiles read it.
inline constexpr int kSliceBytes = 16 << 10;
// How far to fetch ahead when a single tile reads the weights: measured on Zen 4, and on Zen 3.
inline constexpr int kStreamAheadBytes = kLanes == 16 ? 16 << 10 : 4 << 10;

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

// The format that multiplies more rows than one tile of F holds.
template <class F>
auto for_many_rows() {
  if constexpr (requires { typename F::Expanded; }) return typename F::Expanded{};
  else return F{};
}
template <class F>
using ManyRows = decltype(for_many_rows<F>());

template <class F>
inline constexpr bool kQuantised = requires { &F::Input::quantise; };

// A product's activations, in the form that F multiplies.
template <class F>
class Activations {
 public:
  using Input = typename F::Input;

  // Quantising is done once for all threads and experts. Anything else is no dearer than a copy.
  Activations(const Step& step, const Product& product, int depth)
      : product_(product), depth_(depth) {
    if constexpr (kQuantised<F>) quantise(step);
  }

  // Lays a segment out as [tile][depth][row], so that a tile reads it from one pointer.
  void gather(Input* inputs, Segment segment) const {
    for_even_runs(segment.count, ManyRows<F>::kRows, [&](int first, int rows) {
      for (int r = 0; r < rows; ++r) {
        int row = segment.first + first + r;
        if (product_.sources) row = product_.sources[row];
        for (int k = 0, column = 0; k < depth_; ++k, column += F::kDepth) {
          Input& input = inputs[first * depth_ + k * rows + r];
          if constexpr (kQuantised<F>) input = quantised_[size_t(row) * depth_ + k];
          else F::prepare(input, product_.in[row] + column, product_.in.width() - column);
        }
      }
    });
  }

 private:
  void quantise(const Step& step) {
    const Tensor& in = product_.in;
    quantised_ = step.scratch.get<Input>(size_t(in.rows()) * depth_);
    for_groups(step, in.rows(), depth_, [&](size_t first, int count) {
      const float* values[kLanes];
      int sizes[kLanes], row = int(first / depth_), k = int(first % depth_);
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = in[row] + k * kGroup, sizes[lane] = in.width() - k * kGroup;
        if (lane + 1 < count && ++k == depth_) k = 0, ++row;
      }
      Vec group[kGroup];
      read_columns(group, kGroup,
                   [&](int lane, int i) { return load_some(values[lane] + i, sizes[lane] - i); });
      Input::quantise(quantised_ + first, count, group);
    });
  }

  const Product& product_;
  int depth_;
  Input* quantised_ = nullptr;
};

// Flattened, or sums that a lambda captures stay in memory.
template <class F, int Rows>
__attribute__((noinline, flatten)) void multiply_tile(StripSums* totals,
                                                      const typename F::Input* inputs,
                                                      const Stream<typename F::Block>& blocks,
                                                      int depth, const Prefetcher& ahead) {
  F::template multiply<Rows>(totals, inputs, blocks, depth, ahead);
}

template <class F>
void multiply_strip(StripSums* totals, const typename F::Input* inputs, int rows,
                    Stream<typename F::Block> strip, int depth) {
  if (rows <= F::kRows) {
    Prefetcher ahead(strip.from(kStreamAheadBytes / sizeof strip[0]), F::kFetches);
    return with_constant<F::kRows>(rows, [&](auto size) {
      std::memset(totals, 0, size() * sizeof(StripSums));
      multiply_tile<F, size()>(totals, inputs, strip, depth, ahead);
    });
  }
  std::memset(totals, 0, rows * sizeof(StripSums));
  using Wide = ManyRows<F>;
  constexpr int kSliceBlocks = kSliceBytes / sizeof(typename Wide::Block);
  for_even_runs(depth, kSliceBlocks, [&](int k, int blocks) {
    typename Wide::Block expanded[round_up(kSliceBlocks, kPlanes)];
    Stream<typename Wide::Block> slice{expanded, std::size(expanded) / kPlanes};
    if constexpr (std::is_same_v<Wide, F>) slice = strip.from(k);
    else
      for (int i = 0; i < blocks; ++i) F::expand(slice[i], strip[k + i]);
    int tile = 0, tiles = ceil_div(rows, Wide::kRows);
    for_even_runs(rows, Wide::kRows, [&](int first, int count) {
      Prefetcher ahead(strip.from(k + blocks), Wide::kFetches, tile++, tiles);
      with_constant<Wide::kRows>(count, [&](auto size) {
        multiply_tile<Wide, size()>(totals + first, inputs + first * depth + k * count, slice,
                                    blocks, ahead);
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

inline void record_input_peaks(const Product& product, std::span<const Segment> groups) {
  for (Segment group : groups) {
    float& peak = (*product.matrix.input_peaks)[group.expert];
    for (int row = group.first; row < group.first + group.count; ++row) {
      const float* values = product.in[product.sources ? product.sources[row] : row];
      for (int i = 0; i < product.in.width(); ++i) peak = std::max(peak, std::abs(values[i]));
    }
  }
}

// A task is one strip of one segment. Each thread gathers the inputs it needs for itself: that is
// little work beside the product, needs no barrier, and leaves them in the thread's own cache.
inline void multiply(const Step& step, const Product& product, std::span<const Segment> groups) {
  require(product.in.width() == product.matrix.inputs, "the input does not fit the matrix");
  require(product.out.width() == product.matrix.outputs, "the output does not fit the matrix");
  if (product.matrix.input_peaks) record_input_peaks(product, groups);
  with_format(product.matrix.format, [&]<class F>(F) {
    using Input = typename F::Input;
    Layout<F> layout(product.matrix);
    int fitting = kSegmentBytes / int(layout.depth * sizeof(Input));
    constexpr int kRows = ManyRows<F>::kRows;
    int most = std::clamp(fitting, kLeastSegmentRows, kMostSegmentRows) / kRows * kRows;
    std::vector<Segment> segments;
    for (Segment group : groups) {
      for_even_runs(group.count, most, [&](int first, int count) {
        segments.push_back({group.expert, group.first + first, count});
      });
      if (group.count) step.work.bytes += sizeof(typename F::Block) * layout.depth * layout.strips;
      (kQuantised<F> ? step.work.integer_operations : step.work.float_operations) +=
          2. * group.count * product.matrix.inputs * product.matrix.outputs *
          (1 + product.matrix.gated);
    }
    Activations<F> activations(step, product, layout.depth);
    step.pool.run(int(segments.size()) * layout.strips, [&](ThreadPool::Worker& worker) {
      [[maybe_unused]] TileScope tiles;  // which read a whole tile's rows, however few are wanted
      Input* inputs = worker.scratch.get<Input>(size_t(most) * layout.depth + kRows);
      StripSums totals[kMostSegmentRows];
      for (int task, prepared = -1; worker.next(task);) {
        int index = task / layout.strips, strip = task % layout.strips;
        Segment segment = segments[index];
        if (std::exchange(prepared, index) != index) activations.gather(inputs, segment);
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
  multiply(step, {out, in, matrix, bias.empty() ? nullptr : bias.data()}, {&all, 1});
}

// Each head's columns go through a matrix of their own, as if the heads were experts.
inline void linear_per_head(const Step& step, const Tensor& out, const Tensor& in,
                            const Matrix& matrix) {
  int heads = matrix.experts, rows = in.rows(), inputs = matrix.inputs, outputs = matrix.outputs;
  require(in.width() == heads * inputs && out.width() == heads * outputs,
          "linear_per_head: wrong width");
  Tensor by_head(inputs, step.temporaries[0]), results(outputs, step.temporaries[1]);
  fill_rows(step, by_head, heads * rows,
            [&](int i) { std::copy_n(in[i % rows] + i / rows * inputs, inputs, by_head[i]); });
  std::vector<Segment> groups;
  for (int head = 0; head < heads; ++head) groups.push_back({head, head * rows, rows});
  results.resize(heads * rows);
  multiply(step, {results, by_head, matrix}, groups);
  fill_rows(step, out, rows, [&](int row) {
    for (int head = 0; head < heads; ++head)
      std::copy_n(results[head * rows + row], outputs, out[row] + head * outputs);
  });
}

}  // namespace treadle::TREADLE_ISA
