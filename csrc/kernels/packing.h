// Defines how a weight matrix lies in memory, packs checkpoint rows into that layout, and reads
// rows back out for embedding lookup. formats/formats.h defines panels, strips and blocks.
#pragma once

#include "formats/formats.h"
#include "runtime/kernels.h"

namespace treadle::TREADLE_ISA {

// Locates the blocks of a matrix in format F. They are ordered [expert][strip][block], so a matmul
// reads them as one stream. In a gated matrix, the first half of a strip's panels are gate rows,
// and the second half are the matching up rows. Padding is zero.
template <class F>
struct PackedLayout {
  explicit PackedLayout(const PackedMatrix& matrix)
      : output_panels_per_strip(matrix.gated ? kTilePanels / 2 : kTilePanels),
        num_strips(ceil_div(matrix.out_features, output_panels_per_strip * kLanes)),
        blocks_per_strip(ceil_div(matrix.in_features, F::kBlockK)),
        blocks{reinterpret_cast<typename F::WeightBlock*>(matrix.memory.get()),
               ceil_div(size_t(matrix.num_experts) * num_strips * blocks_per_strip, kNumPlanes)} {}

  // Returns the blocks of one strip of one expert.
  BlockStream<typename F::WeightBlock> strip(int expert, int index) const {
    return blocks.offset_by((size_t(expert) * num_strips + index) * blocks_per_strip);
  }

  int output_panels_per_strip, num_strips, blocks_per_strip;
  BlockStream<typename F::WeightBlock> blocks;
};

// Returns the bytes that a matrix takes once it is packed, including padding.
inline size_t matrix_bytes(const PackedMatrix& matrix) {
  return dispatch_format(matrix, [&]<class F>(F) {
    return sizeof(typename F::WeightBlock) * PackedLayout<F>(matrix).blocks.blocks_per_plane *
           kNumPlanes;
  });
}

// Loads up to `count` values from element `index` on, as float32; the other lanes are zero. FP8
// values are not scaled, and a NaN among them throws.
TREADLE_INLINE VecF32 load_checkpoint_values(const CheckpointRows& rows, size_t index, int count) {
  if (count <= 0) return VecF32{};
  if (rows.format == Format::kFloat32)
    return load_partial(static_cast<const float*>(rows.data) + index, count);
  uint16_t padded[kLanes] = {};
  if (rows.format == Format::kFloat8) {
    const int8_t* codes = static_cast<const int8_t*>(rows.data) + index;
    int8_t bytes[kLanes] = {};
    if (count < kLanes) codes = std::copy_n(codes, count, bytes) - count;
    for (int lane = 0; lane < kLanes; ++lane) padded[lane] = codes[lane] << 7 & 0xbf80;
    VecF32 values = load_f16(padded) * kFloat8ToFloat16Ratio;
    require(!any_lane(abs(values) > 448), "it holds NaN");
    return values;
  }
  const uint16_t* halves = static_cast<const uint16_t*>(rows.data) + index;
  if (count < kLanes) {
    std::copy_n(halves, count, padded);
    halves = padded;
  }
  return rows.format == Format::kFloat16 ? load_f16(halves) : VecF32(load_u16(halves) << 16);
}

// Loads `Count` columns of kLanes rows, with zeros for any that lie outside `rows`.
template <int Count>
void load_columns(VecF32* columns, const CheckpointRows& rows, int first_row, int first_column,
                  size_t width) {
  size_t first = first_row * width + first_column;
  [[maybe_unused]] bool is_inside =
      first_row + kLanes <= rows.num_rows && first_column + Count <= int(width);
  // The usual case transposes pairs of columns, which takes half the shuffles.
  if constexpr (constexpr int kNumPairs = Count / 2; kNumPairs >= kLanes) {
    if (is_inside && rows.format == Format::kBfloat16) {
      const uint16_t* halves = static_cast<const uint16_t*>(rows.data) + first;
      VecF32 pairs[kNumPairs];
      load_transposed(pairs, kNumPairs,
                      [=](int lane, int i) { return load(halves + lane * width + 2 * i); });
      TREADLE_UNROLL for (int k = 0; k < Count; ++k) columns[k] =
          Bfloat16Pair{VecU32(pairs[k / 2])}.get(k % 2);
      return;
    }
  }
  load_transposed(columns, Count, [&](int lane, int offset) {
    int count = first_row + lane < rows.num_rows ? int(width) - first_column - offset : 0;
    return load_checkpoint_values(rows, first + lane * width + offset, count);
  });
}

// Returns the FP8 scales of kLanes rows at one column, or zeros if the rows have no scales.
inline VecF32 load_scales(const CheckpointRows& rows, int first_row, int column, int in_features) {
  VecF32 scales{};
  for (int lane = 0; rows.scales && lane < std::min(kLanes, rows.num_rows - first_row); ++lane)
    scales[lane] = rows.scales[size_t(first_row + lane) * ceil_div(in_features, kScaleGroupSize) +
                               column / kScaleGroupSize];
  return scales;
}

// Converts checkpoint rows to the matrix's format, and writes them to their place in its memory.
// It throws unless all are finite, since quantising or the KV cache would hide one that is not.
inline void pack(ThreadPool& pool, const PackedMatrix& matrix, const CheckpointRows& rows) {
  require(rows.expert >= 0 && rows.expert < matrix.num_experts, "no such expert");
  require(rows.first_row >= 0 && rows.num_rows <= matrix.out_features - rows.first_row,
          "rows outside the matrix");
  require(rows.format <= Format::kFloat8, "rows must hold floats");
  require(bool(rows.scales) == (rows.format == Format::kFloat8),
          "float8 rows, and only they, have scales");
  require(rows.scales || matrix.format != Format::kFloat8, "float8 is made only from float8");
  require(rows.first_row % kPackRowAlignment == 0, "rows must start on a panel");
  require(matrix.gated || !rows.is_up_proj, "only a gated matrix has a second half");
  dispatch_format(matrix, [&]<class F>(F) {
    PackedLayout<F> layout(matrix);
    constexpr int kBlocksPerTask = 1024 / F::kBlockK;
    int tasks_per_panel = ceil_div(layout.blocks_per_strip, kBlocksPerTask);
    pool.for_each(ceil_div(rows.num_rows, kLanes) * tasks_per_panel, [&](int task, Scratch&) {
      int panel = task / tasks_per_panel, first = task % tasks_per_panel * kBlocksPerTask;
      int matrix_panel = rows.first_row / kLanes + panel;
      auto strip = layout.strip(rows.expert, matrix_panel / layout.output_panels_per_strip);
      for (int k = first; k < std::min(first + kBlocksPerTask, layout.blocks_per_strip); ++k) {
        VecF32 columns[F::kBlockK];
        load_columns<F::kBlockK>(columns, rows, panel * kLanes, k * F::kBlockK, matrix.in_features);
        VecI32 is_finite = ~VecI32{};
        for (VecF32 column : columns) is_finite &= abs(column) < kInfinity;
        require(!any_lane(~is_finite), "it holds NaN or infinity");
        int panel_in_strip = rows.is_up_proj * layout.output_panels_per_strip +
                             matrix_panel % layout.output_panels_per_strip;
        VecF32 scale = load_scales(rows, panel * kLanes, k * F::kBlockK, matrix.in_features);
        if constexpr (std::is_same_v<F, Float8Format> ||
                      std::is_same_v<F, Int16Format<Float8ToInt16Codec>>) {
          F::encode(strip[k], panel_in_strip, columns, scale);
        } else {
          if (rows.scales)
            for (VecF32& column : columns) column *= scale;
          F::encode(strip[k], panel_in_strip, columns);
        }
      }
    });
  });
}

// Writes each token's row of the table to `out`, then overwrites the rows for which the batch has
// input embeddings. A token outside this rank's shard gets zeros. Rows are decoded from the packed
// table, so a tied output head needs no second copy.
inline void embed(const OpContext& ctx, const Tensor& out, const PackedMatrix& table) {
  const auto& tokens = ctx.batch.tokens;
  require(out.width() == table.in_features && !table.gated, "embed: wrong width");
  out.resize(int(tokens.size()));
  dispatch_format(table, [&]<class F>(F) {
    PackedLayout<F> layout(table);
    ctx.pool.for_each(out.rows(), [&](int row, Scratch&) {
      int64_t token = int64_t(tokens[row]) - table.shard_offset.value_or(0);
      if (token < 0 || token >= table.out_features) {
        require(table.shard_offset.has_value(), "no such token");
        std::fill_n(out[row], out.width(), 0.f);
        return;
      }
      int panel = int(token) / kLanes;
      for (int k = 0; k < layout.blocks_per_strip; ++k) {
        VecF32 columns[F::kBlockK];
        F::decode(layout.strip(0, panel / kTilePanels)[k], panel % kTilePanels, columns);
        for (int i = 0; i < std::min(F::kBlockK, table.in_features - k * F::kBlockK); ++i)
          out[row][k * F::kBlockK + i] = columns[i][token % kLanes];
      }
    });
  });
  const auto& [token_indices, embeddings] = ctx.batch.embeddings;
  require(embeddings.size() == token_indices.size() * out.width(),
          "embed: the replacements do not fit");
  for (size_t i = 0; i < token_indices.size(); ++i) {
    require(token_indices[i] >= 0 && token_indices[i] < out.rows(), "embed: no such row");
    std::copy_n(&embeddings[i * out.width()], out.width(), out[token_indices[i]]);
  }
}

}  // namespace treadle::TREADLE_ISA
