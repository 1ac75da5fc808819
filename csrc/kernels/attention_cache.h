// Writing keys and values into the cache. A Cell is one stored number: uint16_t for float16, or
// int16_t or int8_t with a scale that comes from its own token and head alone.
#pragma once

#include <concepts>
#include <limits>

#include "formats/codes.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kPageSlots = KvCache::kPageSlots;

template <class Cell>
inline constexpr bool kScaled = std::is_signed_v<Cell>;
// The cell that stands for the scale itself. int16 leaves room for the scale's own rounding.
template <class Cell>
inline constexpr float kUnit = sizeof(Cell) == 1 ? 127 : 32700;

TREADLE_INLINE Vec load_cells(const uint16_t* cells) { return load_f16(cells); }
TREADLE_INLINE Vec load_cells(const int16_t* cells) { return load_i16(cells); }
TREADLE_INLINE Vec load_cells(const int8_t* cells) { return load_i8(cells); }

// The cache stays finite, so that a hidden slot times a zero weight is zero.
TREADLE_INLINE Vec finite(Vec x) { return max(min(x, broadcast(65504)), broadcast(-65504)); }

// Writes `size` values to every `stride`th cell.
inline void write_cells(uint16_t* cells, int stride, const float* values, int size, uint16_t*) {
  for (int d = 0; d < size; d += kLanes) {
    uint16_t halves[kLanes];
    store_f16(halves, finite(load_some(values + d, size - d)));
    if (stride == 1) std::copy_n(halves, kLanes, cells + d);
    else
      for (int i = 0; i < std::min(kLanes, size - d); ++i) cells[(d + i) * stride] = halves[i];
  }
}

template <std::signed_integral Cell>
void write_cells(Cell* cells, int stride, const float* values, int size, uint16_t* scale) {
  Vec peaks{};
  for (int d = 0; d < size; d += kLanes)
    peaks = max(peaks, abs(finite(load_some(values + d, size - d))));
  uint16_t scales[kLanes];
  store_f16(scales, broadcast(max_lanes(peaks)));
  *scale = scales[0];
  Vec inverse = reciprocal(load_f16(scales)) * kUnit<Cell>;
  Vec most = broadcast(std::numeric_limits<Cell>::max());
  for (int d = 0; d < size; d += kLanes) {
    Vec x = finite(load_some(values + d, size - d)) * inverse;
    Ints codes = to_ints(max(min(x, most), -most));
    for (int i = 0; i < std::min(kLanes, size - d); ++i) cells[(d + i) * stride] = Cell(codes[i]);
  }
}

template <class Cell>
void write_cache(const Step& step, int layer, const Tensor& keys, const Tensor& values) {
  const KvCache& cache = *step.cache;
  std::vector<std::pair<const Chunk*, int>> places;
  for (const Chunk& chunk : step.batch.chunks)
    for (int i = 0; i < chunk.count; ++i) places.emplace_back(&chunk, chunk.start + i);
  int runs = ceil_div(keys.rows(), kPageSlots), size = cache.head_dim;
  step.pool.for_each(cache.heads * runs, [&](int task, Scratch&) {
    int head = task / runs, first = task % runs * kPageSlots;
    for (int row = first; row < std::min(first + kPageSlots, keys.rows()); ++row) {
      auto [chunk, position] = places[row];
      int slot = position % kPageSlots;
      auto* page = reinterpret_cast<Cell*>(cache.page(layer, head, *chunk, position));
      auto* scales = reinterpret_cast<uint16_t*>(page + cache.scales_offset()) + slot;
      write_cells(page + slot, kPageSlots, keys[row] + head * size, size, scales);
      if (cache.latent_dim) continue;
      write_cells(page + cache.values_offset() + slot * KvCache::value_stride(size), 1,
                  values[row] + head * size, size, scales + kPageSlots);
    }
  });
}

// Copies a latent page's leading keys into the layout of values.
inline void unpack_values(uint16_t* values, const uint16_t* keys, int stride) {
  for (int slot = 0; slot < kPageSlots; slot += kLanes) {
    for (int d = 0; d < stride; d += kLanes) {
      Vec square[kLanes];
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
          load_f16(keys + (d + i) * kPageSlots + slot);
      transpose(square);
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i)
          store_f16(values + (slot + i) * stride + d, square[i]);
    }
  }
}

// Keys have outliers that would take an int8 cell's whole range. This copies queries or keys with
// each whole group of 64 in a head rotated, which leaves their products as they were.
inline void rotate_heads(const Step& step, const Tensor& out, const Tensor& in, int head_dim) {
  fill_rows(step, out, in.rows(), [&](int row) { std::copy_n(in[row], in.width(), out[row]); });
  int per_head = head_dim / kGroup, per_row = in.width() / head_dim * per_head;
  for_groups(step, out.rows(), per_row, [&](size_t first, int count) {
    float* values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      size_t index = first + std::min(lane, count - 1), head = index % per_row / per_head;
      values[lane] = out[int(index / per_row)] + head * head_dim + index % per_head * kGroup;
    }
    Vec group[kGroup];
    read_columns(group, kGroup, [&](int lane, int i) { return load(values[lane] + i); });
    rotate(group);
    write_columns(group, kGroup, count,
                  [&](int lane, int i, Vec x) { store(values[lane] + i, x / 8); });
  });
}

}  // namespace treadle::TREADLE_ISA
