// How a matrix lies in memory, and the ways into and out of that layout.
#pragma once

#include "formats/formats.h"
#include "runtime/kernels.h"

namespace treadle::TREADLE_ISA {

// A panel is kLanes outputs and a strip is kTilePanels panels. Blocks are ordered
// [expert][strip][depth], so a product reads one Stream. In a gated matrix, the first
// half of a strip's panels are gates and the second half their ups. Padding is zero.
template <class F>
struct Layout {
  explicit Layout(const Matrix& matrix)
      : output_panels(matrix.gated ? kTilePanels / 2 : kTilePanels),
        strips(ceil_div(matrix.outputs, output_panels * kLanes)),
        depth(ceil_div(matrix.inputs, F::kDepth)),
        blocks{reinterpret_cast<typename F::Block*>(matrix.memory.get()),
               ceil_div(size_t(matrix.experts) * strips * depth, kPlanes)} {}

  Stream<typename F::Block> strip(int expert, int index) const {
    return blocks.from((size_t(expert) * strips + index) * depth);
  }

  int output_panels, strips, depth;
  Stream<typename F::Block> blocks;
};

inline size_t matrix_bytes(const Matrix& matrix) {
  return with_format(matrix.format, [&]<class F>(F) {
    return sizeof(typename F::Block) * Layout<F>(matrix).blocks.plane * kPlanes;
  });
}

// Widens `count` values from element `index` on; the other lanes are zero.
TREADLE_INLINE Vec load_source(const SourceRows& rows, size_t index, int count) {
  if (count <= 0) return Vec{};
  if (rows.format == Format::kFloat32)
    return load_some(static_cast<const float*>(rows.data) + index, count);
  uint16_t padded[kLanes] = {};
  if (rows.format == Format::kFloat8) {
    const int8_t* codes = static_cast<const int8_t*>(rows.data) + index;
    int8_t bytes[kLanes] = {};
    if (count < kLanes) codes = std::copy_n(codes, count, bytes) - count;
    for (int lane = 0; lane < kLanes; ++lane) padded[lane] = codes[lane] << 7 & 0xbf80;
    Vec values = load_f16(padded) * kFloat8Factor;
    require(!any(abs(values) > 448), "it holds NaN");
    return values;
  }
  const uint16_t* halves = static_cast<const uint16_t*>(rows.data) + index;
  if (count < kLanes) {
    std::copy_n(halves, count, padded);
    halves = padded;
  }
  return rows.format == Format::kFloat16 ? load_f16(halves) : Vec(widen_u16(halves) << 16);
}

// The scales of kLanes rows at one column.
inline Vec load_scales(const SourceRows& rows, int first, int column, int inputs) {
  Vec scales{};
  for (int lane = 0; rows.scales && lane < std::min(kLanes, rows.count - first); ++lane)
    scales[lane] =
        rows.scales[size_t(first + lane) * ceil_div(inputs, kScaleGroup) + column / kScaleGroup];
  return scales;
}

inline void pack(ThreadPool& pool, const Matrix& matrix, const SourceRows& rows) {
  require(rows.expert >= 0 && rows.expert < matrix.experts, "no such expert");
  require(rows.first >= 0 && rows.count <= matrix.outputs - rows.first, "rows outside the matrix");
  require(rows.format <= Format::kFloat8, "rows must hold floats");
  require(bool(rows.scales) == (rows.format == Format::kFloat8),
          "float8 rows, and only they, have scales");
  require(rows.scales || matrix.format != Format::kFloat8, "float8 is made only from float8");
  require(rows.first % kPackRows == 0, "rows must start on a panel");
  require(matrix.gated || !rows.up, "only a gated matrix has a second half");
  with_format(matrix.format, [&]<class F>(F) {
    Layout<F> layout(matrix);
    pool.for_each(ceil_div(rows.count, kLanes), [&](int panel, Scratch&) {
      int place = rows.first / kLanes + panel;
      auto strip = layout.strip(rows.expert, place / layout.output_panels);
      for (int k = 0; k < layout.depth; ++k) {
        Vec columns[F::kDepth];
        read_columns(columns, F::kDepth, [&](int lane, int offset) {
          int row = panel * kLanes + lane, column = k * F::kDepth + offset;
          int count = row < rows.count ? matrix.inputs - column : 0;
          return load_source(rows, size_t(row) * matrix.inputs + column, count);
        });
        int within = rows.up * layout.output_panels + place % layout.output_panels;
        Vec scale = load_scales(rows, panel * kLanes, k * F::kDepth, matrix.inputs);
        if constexpr (std::is_same_v<F, Float8>) {
          F::encode(strip[k], within, columns, scale);
        } else {
          if (rows.scales)
            for (Vec& column : columns) column *= scale;
          F::encode(strip[k], within, columns);
        }
      }
    });
  });
}

// Reads rows back out of the packed table, so a tied head costs no second copy.
inline void embed(const Step& step, const Tensor& out, const Matrix& table) {
  const auto& tokens = step.batch.tokens;
  require(out.width() == table.inputs && !table.gated, "embed: wrong width");
  out.resize(int(tokens.size()));
  with_format(table.format, [&]<class F>(F) {
    Layout<F> layout(table);
    step.pool.for_each(out.rows(), [&](int row, Scratch&) {
      int64_t token = int64_t(tokens[row]) - table.first.value_or(0);
      if (token < 0 || token >= table.outputs) {
        require(table.first.has_value(), "no such token");
        std::fill_n(out[row], out.width(), 0.f);
        return;
      }
      int panel = int(token) / kLanes;
      for (int k = 0; k < layout.depth; ++k) {
        Vec columns[F::kDepth];
        F::decode(layout.strip(0, panel / kTilePanels)[k], panel % kTilePanels, columns);
        for (int i = 0; i < std::min(F::kDepth, table.inputs - k * F::kDepth); ++i)
          out[row][k * F::kDepth + i] = columns[i][token % kLanes];
      }
    });
  });
  const auto& [replaced, given] = step.batch.embeddings;
  require(given.size() == replaced.size() * out.width(), "embed: the replacements do not fit");
  for (size_t i = 0; i < replaced.size(); ++i) {
    require(replaced[i] >= 0 && replaced[i] < out.rows(), "embed: no such row");
    std::copy_n(&given[i * out.width()], out.width(), out[replaced[i]]);
  }
}

}  // namespace treadle::TREADLE_ISA
