// Packs checkpoint rows into the layout of kernels/layout.h, and reads rows back out for embedding
// lookup.
#pragma once

#include "kernels/layout.h"
#include "runtime/kernels.h"

namespace treadle::TREADLE_ISA {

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

// Throws unless a matrix has a place for these CheckpointRows or QuantizedRows.
inline void require_place(const PackedMatrix& matrix, const auto& rows) {
  require(matrix.memory != nullptr, "the matrix has no memory");
  require(rows.expert >= 0 && rows.expert < matrix.num_experts, "no such expert");
  require(rows.first_row >= 0 && rows.num_rows <= matrix.out_features - rows.first_row,
          "rows outside the matrix");
  require(matrix.gated || !rows.is_up_proj, "only a gated matrix has a second half");
}

// Converts checkpoint rows to the matrix's format, and writes them to their place in its memory.
// It throws unless all are finite, since quantising or the KV cache would hide one that is not.
inline void pack(ThreadPool& pool, const PackedMatrix& matrix, const CheckpointRows& rows) {
  require_place(matrix, rows);
  require(rows.format <= Format::kFloat8, "rows must hold floats");
  require(bool(rows.scales) == (rows.format == Format::kFloat8),
          "float8 rows, and only they, have scales");
  require(rows.scales || matrix.format != Format::kFloat8, "float8 is made only from float8");
  require(rows.first_row % kPackRowAlignment == 0, "rows must start on a panel");
  dispatch_encodable_format(matrix, [&]<class F>(F) {
    PackedLayout<F> layout(matrix);
    constexpr int kBlocksPerTask = 1024 / F::kBlockK;
    int tasks_per_panel = ceil_div(layout.blocks_per_strip, kBlocksPerTask);
    pool.for_each(ceil_div(rows.num_rows, kLanes) * tasks_per_panel, [&](int task, Scratch&) {
      int panel = task / tasks_per_panel, first = task % tasks_per_panel * kBlocksPerTask;
      auto [strip_index, panel_in_strip] =
          layout.locate_panel(rows.first_row / kLanes + panel, rows.is_up_proj);
      auto strip = layout.strip(rows.expert, strip_index);
      for (int k = first; k < std::min(first + kBlocksPerTask, layout.blocks_per_strip); ++k) {
        VecF32 columns[F::kBlockK];
        load_columns<F::kBlockK>(columns, rows, panel * kLanes, k * F::kBlockK, matrix.in_features);
        VecI32 is_finite = ~VecI32{};
        for (VecF32 column : columns) is_finite &= abs(column) < kInfinity;
        require(!any_lane(~is_finite), "it holds NaN or infinity");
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

// Loads the 16 quads of codes from `column` on, with row first_row + i in lane i. Codes that lie
// outside `rows` are zero.
inline void load_quads(VecF32* quads, const QuantizedRows& rows, int first_row, int column) {
  load_transposed(quads, kQuadsPerBlock, [&](int lane, int quad) {
    int row = first_row + lane, count = rows.width - column - 4 * quad;
    VecF32 codes{};
    if (row < 0 || row >= rows.num_rows || count <= 0) return codes;
    const uint8_t* source = rows.codes + size_t(row) * rows.width + column + 4 * quad;
    if (count >= int(sizeof codes)) return load(source);
    std::copy_n(source, count, reinterpret_cast<uint8_t*>(&codes));
    return codes;
  });
}

// Copies one row's factors to its panel and lane of a strip.
inline void pack_factors(const StripFactors& strip, int panel, int lane, const QuantScheme& scheme,
                         const QuantizedRows& rows, int row) {
  for (int role = 0; role < kNumFactorRoles; ++role) {
    if (const auto& factor = scheme.factors[role]) {
      int count = ceil_div(rows.width, factor->span);
      auto values = static_cast<const std::byte*>(rows.factors[role]);
      strip.arrays[role].set(panel, lane,
                             values + size_t(row) * count * ceil_div(factor->bits(), 8), count);
    }
  }
}

// Writes quantised rows to their place in a matrix's memory. They may start and end anywhere, and
// be narrower than the matrix. A task is a whole strip, since its panels share bytes.
inline void pack_quantized(ThreadPool& pool, const PackedMatrix& matrix,
                           const QuantizedRows& rows) {
  require_place(matrix, rows);
  require(matrix.format == Format::kQuantized, "the matrix is not for quantised rows");
  require(rows.width <= matrix.in_features, "the rows do not fit the matrix");
  dispatch_quantized_format(matrix.scheme, [&]<class F>(F) {
    PackedLayout<F> layout(matrix);
    auto pack_panel = [&](int panel) {
      auto [strip, panel_in_strip] = layout.locate_panel(panel, rows.is_up_proj);
      int first_row = panel * kLanes - rows.first_row;
      VecI32 is_given = VecU32(lane_indices() + first_row) < unsigned(rows.num_rows);
      for (int k = 0; k < layout.blocks_per_strip; ++k) {
        auto& block = layout.strip(rows.expert, strip)[k];
        VecF32 loaded[kQuadsPerBlock];
        load_quads(loaded, rows, first_row, k * F::kBlockK);
        VecU32 quads[kQuadsPerBlock];
        for (int q = 0; q < kQuadsPerBlock; ++q)
          quads[q] = is_given ? F::convert_quad(VecU32(loaded[q])) : block.get(q, panel_in_strip);
        block.set(panel_in_strip, quads);
      }
      StripFactors factors = layout.factors(rows.expert, strip);
      for (int lane = 0; lane < kLanes; ++lane)
        if (is_given[lane])
          pack_factors(factors, panel_in_strip, lane, matrix.scheme, rows, first_row + lane);
    };
    int panels_per_strip = layout.output_panels_per_strip;
    int first_strip = rows.first_row / kLanes / panels_per_strip,
        end_strip = ceil_div(rows.first_row + rows.num_rows, kLanes * panels_per_strip);
    pool.for_each(end_strip - first_strip, [&](int task, Scratch&) {
      for (int p = 0; p < panels_per_strip; ++p)
        pack_panel((first_strip + task) * panels_per_strip + p);
    });
  });
}

// Writes the weights in block `k` of one row of a dense matrix to `values`.
template <class F>
void decode_block(float* values, const PackedLayout<F>& layout, int row, int k) {
  auto [strip, panel] = layout.locate_panel(row / kLanes, false);
  const auto& block = layout.strip(0, strip)[k];
  int lane = row % kLanes;
  if constexpr (Quantized<F>) {
    const QuantScheme& scheme = layout.scheme();
    GroupScales groups[F::kNumGroups];
    layout.factors(0, strip).template decode<true>(groups, k * F::kNumGroups, F::kNumGroups, 0);
    for (int i = 0; i < F::kBlockK; ++i) {
      int code = F::convert_quad(block.get(i / 4, panel))[lane] >> i % 4 * 8 & 0xff;
      int level = scheme.levels.empty() ? code - scheme.zero_point : scheme.levels[code];
      const GroupScales& group = groups[i * F::kNumGroups / F::kBlockK];
      values[i] = float(level) * group.scale.get(panel)[lane] + group.offset.get(panel)[lane];
    }
  } else {
    VecF32 columns[F::kBlockK];
    F::decode(block, panel, columns);
    for (int i = 0; i < F::kBlockK; ++i) values[i] = columns[i][lane];
  }
}

// Writes each token's row of the table to `out`, then overwrites the rows for which the batch has
// input embeddings. A token outside this rank's shard gets zeros. Rows are decoded from the packed
// table, so a tied output head needs no second copy.
inline void embed(const OpContext& ctx, const Tensor& out, const PackedMatrix& table) {
  const auto& tokens = ctx.batch.tokens;
  require(out.width() == table.in_features && !table.gated, "embed: wrong width");
  require(!table.input_order && !table.next, "embed: the table must be plain");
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
      for (int k = 0; k < layout.blocks_per_strip; ++k) {
        float values[F::kBlockK];
        decode_block(values, layout, int(token), k);
        std::copy_n(values, std::min(F::kBlockK, table.in_features - k * F::kBlockK),
                    out[row] + k * F::kBlockK);
      }
    });
  });
  const auto& [token_indices, embeddings] = ctx.batch.embeddings;
  size_t stride = token_indices.empty() ? out.width() : embeddings.size() / token_indices.size();
  require(stride >= size_t(out.width()) && embeddings.size() == token_indices.size() * stride,
          "embed: the replacements do not fit");
  for (size_t i = 0; i < token_indices.size(); ++i) {
    require(token_indices[i] >= 0 && token_indices[i] < out.rows(), "embed: no such row");
    std::copy_n(&embeddings[i * stride], out.width(), out[token_indices[i]]);
  }
}

// Copies the table's row for each whole number in `indices`, which has one column.
inline void look_up(const OpContext& ctx, const Tensor& out, const Tensor& indices,
                    const PackedMatrix& table) {
  Batch batch;
  for (int row = 0; row < indices.rows(); ++row) {
    require(*indices[row] >= 0 && *indices[row] < float(table.out_features), "no such row");
    batch.tokens.push_back(int(*indices[row]));
  }
  embed({ctx.pool, batch, nullptr, ctx.temporaries, ctx.scratch, ctx.counters}, out, table);
}

}  // namespace treadle::TREADLE_ISA
