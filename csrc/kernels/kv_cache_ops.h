// Writes keys and values to the KV cache, and converts its elements. KvT is the type of a stored
// element: uint16_t for float16, or int16_t or int8_t for a quantised cache. Each quantised key or
// value has a scale that depends only on its own token and head.
#pragma once

#include <concepts>
#include <limits>

#include "formats/integer_codecs.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kPageSlots = KvCache::kPageSlots;

template <class KvT>
inline constexpr bool kIsQuantisedKv = std::is_signed_v<KvT>;
// The code that stands for a value equal to the scale. For int16 it leaves room for the rounding of
// the scale itself.
template <class KvT>
inline constexpr float kCodeAtScale = sizeof(KvT) == 1 ? 127 : 32700;

// These load kLanes cache elements as floats, without applying any scale.
TREADLE_INLINE VecF32 load_kv(const uint16_t* elements) { return load_f16(elements); }
TREADLE_INLINE VecF32 load_kv(const int16_t* elements) { return load_i16(elements); }
TREADLE_INLINE VecF32 load_kv(const int8_t* elements) { return load_i8(elements); }

// Clamps to float16's finite range. The cache must stay finite, so that a masked slot times a zero
// weight is zero.
TREADLE_INLINE VecF32 clamp_to_f16(VecF32 x) {
  return max(min(x, broadcast(65504)), broadcast(-65504));
}

// Stores one head's key or value as float16, in every `stride`th element. If `stride` is 1, it
// writes whole vectors, so the destination must be padded.
inline void store_kv(uint16_t* elements, int stride, const float* values, int head_dim, uint16_t*) {
  for (int d = 0; d < head_dim; d += kLanes) {
    uint16_t halves[kLanes];
    store_f16(halves, clamp_to_f16(load_partial(values + d, head_dim - d)));
    if (stride == 1) std::copy_n(halves, kLanes, elements + d);
    else
      for (int i = 0; i < std::min(kLanes, head_dim - d); ++i)
        elements[(d + i) * stride] = halves[i];
  }
}

// Quantises one head's key or value into every `stride`th element, and stores its largest magnitude
// in `scale` as float16.
template <std::signed_integral KvT>
void store_kv(KvT* elements, int stride, const float* values, int head_dim, uint16_t* scale) {
  VecF32 absmaxes{};
  for (int d = 0; d < head_dim; d += kLanes)
    absmaxes = max(absmaxes, abs(clamp_to_f16(load_partial(values + d, head_dim - d))));
  uint16_t scales[kLanes];
  store_f16(scales, broadcast(reduce_max(absmaxes)));
  *scale = scales[0];
  VecF32 inverse_scale = safe_reciprocal(load_f16(scales)) * kCodeAtScale<KvT>;
  VecF32 max_code = broadcast(std::numeric_limits<KvT>::max());
  for (int d = 0; d < head_dim; d += kLanes) {
    VecF32 x = clamp_to_f16(load_partial(values + d, head_dim - d)) * inverse_scale;
    VecI32 codes = round_to_ints(max(min(x, max_code), -max_code));
    for (int i = 0; i < std::min(kLanes, head_dim - d); ++i)
      elements[(d + i) * stride] = KvT(codes[i]);
  }
}

// Stores the batch's keys and values, each [tokens][kv_heads * head_dim], in their slots of one
// layer. A latent cache stores only the keys.
template <class KvT>
void write_cache(const OpContext& ctx, int layer, const Tensor& keys, const Tensor& values) {
  const KvCache& cache = *ctx.cache;
  std::vector<std::pair<const SequenceChunk*, int>> row_positions;
  for (const SequenceChunk& chunk : ctx.batch.chunks)
    for (int i = 0; i < chunk.num_tokens; ++i)
      row_positions.emplace_back(&chunk, chunk.start_pos + i);
  int tasks_per_head = ceil_div(keys.rows(), kPageSlots), head_dim = cache.head_dim;
  ctx.pool.for_each(cache.num_kv_heads * tasks_per_head, [&](int task, Scratch&) {
    int head = task / tasks_per_head, first_row = task % tasks_per_head * kPageSlots;
    for (int row = first_row; row < std::min(first_row + kPageSlots, keys.rows()); ++row) {
      auto [chunk, position] = row_positions[row];
      int slot = position % kPageSlots;
      auto* page = reinterpret_cast<KvT*>(cache.page(layer, head, *chunk, position));
      auto* scales = reinterpret_cast<uint16_t*>(page + cache.scales_offset()) + slot;
      store_kv(page + slot, kPageSlots, keys[row] + head * head_dim, head_dim, scales);
      if (cache.latent_dim) continue;
      store_kv(page + cache.values_offset() + slot * KvCache::value_stride(head_dim), 1,
               values[row] + head * head_dim, head_dim, scales + kPageSlots);
    }
  });
}

// Transposes the first `stride` dimensions of a latent page's keys, [dimension][16], into the
// layout of values, [16][stride].
inline void transpose_latent_values(uint16_t* values, const uint16_t* keys, int stride) {
  for (int slot = 0; slot < kPageSlots; slot += kLanes) {
    for (int d = 0; d < stride; d += kLanes) {
      VecF32 square[kLanes];
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
          load_f16(keys + (d + i) * kPageSlots + slot);
      transpose(square);
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i)
          store_f16(values + (slot + i) * stride + d, square[i]);
    }
  }
}

// Copies queries or keys to `out`, applying a normalised Hadamard rotation to each whole group of
// 64 in a head. This leaves their dot products unchanged, and spreads out the outliers in keys,
// which would otherwise take up int8's whole range.
inline void rotate_heads(const OpContext& ctx, const Tensor& out, const Tensor& in, int head_dim) {
  parallel_rows(ctx, out, in.rows(), [&](int row) { std::copy_n(in[row], in.width(), out[row]); });
  int groups_per_head = head_dim / kGroupSize,
      groups_per_row = in.width() / head_dim * groups_per_head;
  parallel_groups(ctx, out.rows(), groups_per_row, [&](size_t first, int count) {
    float* values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      size_t index = first + std::min(lane, count - 1),
             head = index % groups_per_row / groups_per_head;
      values[lane] =
          out[int(index / groups_per_row)] + head * head_dim + index % groups_per_head * kGroupSize;
    }
    VecF32 group[kGroupSize];
    load_transposed(group, kGroupSize, [&](int lane, int i) { return load(values[lane] + i); });
    hadamard_rotate(group);
    store_transposed(group, kGroupSize, count,
                     [&](int lane, int i, VecF32 x) { store(values[lane] + i, x / 8); });
  });
}

}  // namespace treadle::TREADLE_ISA
