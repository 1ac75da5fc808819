// The matrix multiplication that serves every weight format, for both dense layers and experts.
// formats/formats.h defines panels, strips, blocks and tiles. In addition, a segment is a range of
// rows that use the same expert, and a slice is a range of a strip's blocks.
//
// Each output is a single chain of multiply-adds over its inputs in order. Tiles, slices and
// threads only decide where and when each step of that chain runs, so they cannot change a bit of
// it.
#pragma once

#include "kernels/packing.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// A segment's packed activations stay in L2 while all the weights stream past them.
inline constexpr int kSegmentBytes = 384 << 10, kMaxSegmentRows = 192, kMinSegmentRows = 48;
// A slice of a strip stays in L1 while all of a segment's tiles read it.
inline constexpr int kSliceBytes = 16 << 10;
// This is how far ahead to prefetch when a single tile reads the weights. The larger value was
// measured on Zen 4, and the smaller on Zen 3.
inline constexpr int kPrefetchDistanceBytes = kLanes == 16 ? 16 << 10 : 4 << 10;

// A range of consecutive output rows that use the same expert.
struct Segment {
  int expert, first_row, num_rows;
};

// Holds the arguments of out = in * transpose(matrix) + bias. With a gated matrix, the output is
// silu(gate) * up.
struct MatmulArgs {
  const Tensor& out;
  const Tensor& in;
  const PackedMatrix& matrix;
  const float* bias = nullptr;      // for a gated matrix, the gate's biases and then the up's
  const int* input_rows = nullptr;  // the input row of each output row, if they differ
};

// Returns the format that multiplies F's weights when there are more than F::kMaxRows rows.
template <class F>
auto select_large_batch_format() {
  if constexpr (requires { typename F::ExpandedFormat; }) return typename F::ExpandedFormat{};
  else return F{};
}
template <class F>
using LargeBatchFormat = decltype(select_large_batch_format<F>());

template <class F>
inline constexpr bool kQuantisesActivations = requires { &F::ActivationBlock::quantise; };

// Converts a matmul's input rows to the ActivationBlocks that format F multiplies.
template <class F>
class ActivationPacker {
 public:
  using ActivationBlock = typename F::ActivationBlock;

  // Quantises the input, if F needs that, once for all threads and experts. Any other conversion
  // costs no more than a copy, and is left to `pack_segment`.
  ActivationPacker(const OpContext& ctx, const MatmulArgs& args, int num_blocks)
      : args_(args), num_blocks_(num_blocks) {
    if constexpr (kQuantisesActivations<F>) quantise(ctx);
  }

  // Writes a segment's activations as [tile][block][row], so that a tile reads them sequentially.
  void pack_segment(ActivationBlock* activations, Segment segment) const {
    split_evenly(segment.num_rows, LargeBatchFormat<F>::kMaxRows, [&](int first, int tile_rows) {
      for (int r = 0; r < tile_rows; ++r) {
        int row = segment.first_row + first + r;
        if (args_.input_rows) row = args_.input_rows[row];
        for (int k = 0, column = 0; k < num_blocks_; ++k, column += F::kBlockK) {
          ActivationBlock& packed = activations[first * num_blocks_ + k * tile_rows + r];
          if constexpr (kQuantisesActivations<F>)
            packed = quantised_[size_t(row) * num_blocks_ + k];
          else F::pack_activations(packed, args_.in[row] + column, args_.in.width() - column);
        }
      }
    });
  }

 private:
  // Quantises the whole input, in parallel, into the context's scratch as [row][block].
  void quantise(const OpContext& ctx) {
    const Tensor& in = args_.in;
    quantised_ = ctx.scratch.get<ActivationBlock>(size_t(in.rows()) * num_blocks_);
    parallel_groups(ctx, in.rows(), num_blocks_, [&](size_t first, int count) {
      const float* values[kLanes];
      int sizes[kLanes], row = int(first / num_blocks_), k = int(first % num_blocks_);
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = in[row] + k * kGroupSize, sizes[lane] = in.width() - k * kGroupSize;
        if (lane + 1 < count && ++k == num_blocks_) k = 0, ++row;
      }
      VecF32 group[kGroupSize];
      load_transposed(group, kGroupSize, [&](int lane, int i) {
        return load_partial(values[lane] + i, sizes[lane] - i);
      });
      ActivationBlock::quantise(quantised_ + first, count, group);
    });
  }

  const MatmulArgs& args_;
  int num_blocks_;
  ActivationBlock* quantised_ = nullptr;
};

// Calls F::multiply for one tile. It is flattened, since otherwise accumulators that a lambda
// captures stay in memory.
template <class F, int Rows>
__attribute__((noinline, flatten)) void multiply_tile(
    StripAcc* acc, const typename F::ActivationBlock* activations,
    const BlockStream<typename F::WeightBlock>& blocks, int num_blocks,
    const Prefetcher& prefetcher) {
  F::template multiply<Rows>(acc, activations, blocks, num_blocks, prefetcher);
}

// Writes the product of a segment's packed activations and one strip to acc[num_rows]. Rows that
// fit in one tile stream straight through the strip. More rows go through it a slice at a time,
// after expanding the slice if the format has an ExpandedFormat.
template <class F>
void multiply_strip(StripAcc* acc, const typename F::ActivationBlock* activations, int num_rows,
                    BlockStream<typename F::WeightBlock> strip, int num_blocks) {
  if (num_rows <= F::kMaxRows) {
    Prefetcher prefetcher(strip.offset_by(kPrefetchDistanceBytes / sizeof strip[0]),
                          F::kPrefetchesPerBlock);
    return dispatch_constant<F::kMaxRows>(num_rows, [&](auto tile_rows) {
      std::memset(acc, 0, tile_rows() * sizeof(StripAcc));
      multiply_tile<F, tile_rows()>(acc, activations, strip, num_blocks, prefetcher);
    });
  }
  std::memset(acc, 0, num_rows * sizeof(StripAcc));
  using SliceFormat = LargeBatchFormat<F>;
  constexpr int kSliceBlocks = kSliceBytes / sizeof(typename SliceFormat::WeightBlock);
  split_evenly(num_blocks, kSliceBlocks, [&](int k, int slice_blocks) {
    typename SliceFormat::WeightBlock expanded[round_up(kSliceBlocks, kNumPlanes)];
    BlockStream<typename SliceFormat::WeightBlock> slice{expanded,
                                                         std::size(expanded) / kNumPlanes};
    if constexpr (std::is_same_v<SliceFormat, F>) slice = strip.offset_by(k);
    else
      for (int i = 0; i < slice_blocks; ++i) F::expand(slice[i], strip[k + i]);
    int tile = 0, num_tiles = ceil_div(num_rows, SliceFormat::kMaxRows);
    split_evenly(num_rows, SliceFormat::kMaxRows, [&](int first, int count) {
      Prefetcher prefetcher(strip.offset_by(k + slice_blocks), SliceFormat::kPrefetchesPerBlock,
                            tile++, num_tiles);
      dispatch_constant<SliceFormat::kMaxRows>(count, [&](auto tile_rows) {
        multiply_tile<SliceFormat, tile_rows()>(acc + first,
                                                activations + first * num_blocks + k * count, slice,
                                                slice_blocks, prefetcher);
      });
    });
  });
}

// Adds the bias, applies the SiLU gate if the matrix is gated, and writes `num_panels` panels of
// the segment's output rows, from `column` on.
inline void store_strip(const MatmulArgs& args, Segment segment, const StripAcc* acc, int column,
                        int num_panels) {
  int out_features = args.matrix.out_features;
  for (int p = 0; p < num_panels && column < out_features; ++p, column += kLanes) {
    auto load_bias = [&](int half) {
      if (!args.bias) return VecF32{};
      return load_partial(args.bias + half * out_features + column, out_features - column);
    };
    VecF32 gate_or_plain_bias = load_bias(0), up_bias = args.matrix.gated ? load_bias(1) : VecF32{};
    for (int r = 0; r < segment.num_rows; ++r) {
      VecF32 value = acc[r][p] + gate_or_plain_bias;
      if (args.matrix.gated) value = silu(value) * (acc[r][num_panels + p] + up_bias);
      store_partial(args.out[segment.first_row + r] + column, out_features - column, value);
    }
  }
}

// Updates each expert's largest input magnitude, which calibration reads.
inline void record_input_absmax(const MatmulArgs& args, std::span<const Segment> groups) {
  for (Segment group : groups) {
    float& absmax = (*args.matrix.input_absmax)[group.expert];
    for (int row = group.first_row; row < group.first_row + group.num_rows; ++row) {
      const float* values = args.in[args.input_rows ? args.input_rows[row] : row];
      for (int i = 0; i < args.in.width(); ++i) absmax = std::max(absmax, std::abs(values[i]));
    }
  }
}

// Multiplies each group of rows by its expert's matrix. The caller must have sized `args.out`.
// Groups are split into segments, and a task is one strip of one segment. Each thread packs the
// activations that it needs for itself: that is little work beside the multiplication, needs no
// barrier, and leaves them in the thread's cache.
inline void grouped_matmul(const OpContext& ctx, const MatmulArgs& args,
                           std::span<const Segment> groups) {
  require(args.in.width() == args.matrix.in_features, "the input does not fit the matrix");
  require(args.out.width() == args.matrix.out_features, "the output does not fit the matrix");
  if (args.matrix.input_absmax) record_input_absmax(args, groups);
  dispatch_format(args.matrix.format, [&]<class F>(F) {
    using ActivationBlock = typename F::ActivationBlock;
    PackedLayout<F> layout(args.matrix);
    int rows_in_l2 = kSegmentBytes / int(layout.blocks_per_strip * sizeof(ActivationBlock));
    constexpr int kMaxRows = LargeBatchFormat<F>::kMaxRows;
    int max_segment_rows =
        std::clamp(rows_in_l2, kMinSegmentRows, kMaxSegmentRows) / kMaxRows * kMaxRows;
    std::vector<Segment> segments;
    for (Segment group : groups) {
      split_evenly(group.num_rows, max_segment_rows, [&](int first, int count) {
        segments.push_back({group.expert, group.first_row + first, count});
      });
      if (group.num_rows)
        ctx.counters.bytes +=
            sizeof(typename F::WeightBlock) * layout.blocks_per_strip * layout.num_strips;
      (kQuantisesActivations<F> ? ctx.counters.integer_ops : ctx.counters.float_ops) +=
          2. * group.num_rows * args.matrix.in_features * args.matrix.out_features *
          (1 + args.matrix.gated);
    }
    ActivationPacker<F> packer(ctx, args, layout.blocks_per_strip);
    ctx.pool.run(int(segments.size()) * layout.num_strips, [&](ThreadPool::Worker& worker) {
      [[maybe_unused]] AmxTileScope tile_scope;
      // AMX reads a whole tile's rows, however few are wanted, so leave room for them at the end.
      ActivationBlock* activations = worker.scratch.get<ActivationBlock>(
          size_t(max_segment_rows) * layout.blocks_per_strip + kMaxRows);
      StripAcc acc[kMaxSegmentRows];
      for (int task, packed_segment = -1; worker.next(task);) {
        int segment_index = task / layout.num_strips, strip = task % layout.num_strips;
        Segment segment = segments[segment_index];
        if (std::exchange(packed_segment, segment_index) != segment_index)
          packer.pack_segment(activations, segment);
        multiply_strip<F>(acc, activations, segment.num_rows, layout.strip(segment.expert, strip),
                          layout.blocks_per_strip);
        store_strip(args, segment, acc, strip * layout.output_panels_per_strip * kLanes,
                    layout.output_panels_per_strip);
      }
    });
  });
}

// Computes a dense layer, out = in * transpose(matrix) + bias. `bias` may be empty. With a gated
// matrix, the output is silu(gate) * up.
inline void linear(const OpContext& ctx, const Tensor& out, const Tensor& in,
                   const PackedMatrix& matrix, const Floats& bias) {
  require(bias.empty() || bias.size() == size_t(matrix.out_features) * (1 + matrix.gated),
          "the bias does not fit the matrix");
  out.resize(in.rows());
  Segment all_rows{0, 0, in.rows()};
  grouped_matmul(ctx, {out, in, matrix, bias.empty() ? nullptr : bias.data()}, {&all_rows, 1});
}

// Multiplies each head's columns by that head's matrix, treating the heads as experts. `in` is
// [rows][heads * in_features], and `out` is [rows][heads * out_features].
inline void linear_per_head(const OpContext& ctx, const Tensor& out, const Tensor& in,
                            const PackedMatrix& matrix) {
  int num_heads = matrix.num_experts, num_rows = in.rows(), in_features = matrix.in_features,
      out_features = matrix.out_features;
  require(in.width() == num_heads * in_features && out.width() == num_heads * out_features,
          "linear_per_head: wrong width");
  Tensor by_head(in_features, ctx.temporaries[0]), results(out_features, ctx.temporaries[1]);
  parallel_rows(ctx, by_head, num_heads * num_rows, [&](int i) {
    std::copy_n(in[i % num_rows] + i / num_rows * in_features, in_features, by_head[i]);
  });
  std::vector<Segment> groups;
  for (int head = 0; head < num_heads; ++head) groups.push_back({head, head * num_rows, num_rows});
  results.resize(num_heads * num_rows);
  grouped_matmul(ctx, {results, by_head, matrix}, groups);
  parallel_rows(ctx, out, num_rows, [&](int row) {
    for (int head = 0; head < num_heads; ++head)
      std::copy_n(results[head * num_rows + row], out_features, out[row] + head * out_features);
  });
}

}  // namespace treadle::TREADLE_ISA
