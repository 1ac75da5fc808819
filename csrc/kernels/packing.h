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
  const uint16_t* halves = static_cast<const uint16_t*>(rows.data) + index;
  uint16_t padded[kLanes] = {};
  if (count < kLanes) {
    std::copy_n(halves, count, padded);
    halves = padded;
  }
  return rows.format == Format::kFloat16 ? load_f16(halves) : Vec(widen_u16(halves) << 16);
}

inline void pack(ThreadPool& pool, const Matrix& matrix, const SourceRows& rows) {
  require(rows.expert >= 0 && rows.expert < matrix.experts, "no such expert");
  require(rows.first >= 0 && rows.count <= matrix.outputs - rows.first, "rows outside the matrix");
  require(rows.format <= Format::kBfloat16, "rows must hold floats");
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
        F::encode(strip[k], rows.up * layout.output_panels + place % layout.output_panels, columns);
      }
    });
  });
}

// Reads rows back out of the packed table, so a tied head costs no second copy.
inline void embed(const Step& step, const Tensor& out, const Matrix& table) {
  const auto& tokens = step.batch.tokens;
  require(out.width() == table.inputs && !table.gated, "embed: wrong width");
  for (int token : tokens) require(token >= 0 && token < table.outputs, "no such token");
  out.resize(int(tokens.size()));
  with_format(table.format, [&]<class F>(F) {
    Layout<F> layout(table);
    step.pool.for_each(out.rows(), [&](int row, Scratch&) {
      int panel = tokens[row] / kLanes;
      for (int k = 0; k < layout.depth; ++k) {
        Vec columns[F::kDepth];
        F::decode(layout.strip(0, panel / kTilePanels)[k], panel % kTilePanels, columns);
        for (int i = 0; i < std::min(F::kDepth, table.inputs - k * F::kDepth); ++i)
          out[row][k * F::kDepth + i] = columns[i][tokens[row] % kLanes];
      }
    });
  });
}

}  // namespace treadle::TREADLE_ISA
