// Writes keys and values to the KV cache, and converts its elements. KvT is the type of a stored
// element: uint16_t for float16, or int16_t or int8_t for a quantised cache. Each quantised key or
// value has a scale that depends only on its own token and head. Operand is the type that elements
// are multiplied as, float or int16_t, which decides the layout (see runtime/kv_cache.h).
#pragma once

#include <limits>

#include "formats/scales.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kPageSlots = KvCache::kPageSlots;

template <class KvT>
inline constexpr bool kIsQuantisedKv = std::is_signed_v<KvT>;

// In int16 arithmetic, these limits keep every sum within 32 bits. The norms of a query and a key
// stay below 2^15.5, even after rounding. Values stay below 2^13, and the sum of a span's attention
// weights below 2^18.
inline constexpr float kMaxKeyNorm = 46300, kMaxValueCode = 8191, kMaxWeightSum = (1 << 18) - 256;

// In float32 arithmetic, this code stands for a value equal to the scale. For int16 it leaves room
// for the rounding of the scale itself.
template <class KvT>
inline constexpr float kCodeAtScale = sizeof(KvT) == 1 ? 127 : 32700;

template <class Operand>
inline constexpr bool kIsPaired = std::is_integral_v<Operand>;

// These return where an element lies among a page's keys, and among its values.
template <class Operand>
constexpr size_t key_index(size_t slot, size_t d) {
  return kIsPaired<Operand> ? (d / 2 * kPageSlots + slot) * 2 + d % 2 : d * kPageSlots + slot;
}
template <class Operand>
constexpr size_t value_index(size_t slot, size_t d, size_t stride) {
  if constexpr (!kIsPaired<Operand>) return slot * stride + d;
  return d / kPageSlots * kPageSlots * kPageSlots + key_index<Operand>(d % kPageSlots, slot);
}

// These load kLanes cache elements as floats, without applying any scale.
TREADLE_INLINE VecF32 load_kv(const uint16_t* elements) { return load_f16(elements); }
TREADLE_INLINE VecF32 load_kv(const int16_t* elements) { return load_i16(elements); }
TREADLE_INLINE VecF32 load_kv(const int8_t* elements) { return load_i8(elements); }

// These load kLanes pairs of cache elements as 16-bit integers.
TREADLE_INLINE VecU32 load_kv_pairs(const int16_t* elements) { return load<VecU32>(elements); }
TREADLE_INLINE VecU32 load_kv_pairs(const int8_t* elements) { return load_i8_pairs(elements); }

// Returns the scales of the keys or the values in kLanes slots of a page, from `slot` on.
template <class KvT, class Operand>
TREADLE_INLINE VecF32 load_kv_scales(const KvT* page_scales, int slot, bool of_values) {
  auto* scales = reinterpret_cast<const uint16_t*>(page_scales);
  if constexpr (kIsPaired<Operand>)
    return Bfloat16Pair{load<VecU32>(scales + 2 * slot)}.get(of_values);
  return load_f16(scales + of_values * kPageSlots + slot) * (1 / kCodeAtScale<KvT>);
}

// Clamps to float16's finite range. The cache must stay finite, so that a masked slot times a zero
// weight is zero.
TREADLE_INLINE VecF32 clamp_to_f16(VecF32 x) {
  return max(min(x, broadcast(65504)), broadcast(-65504));
}

// Returns the smallest scale that keeps `count` values within `max_code`, and their norm within
// `max_norm`, in every lane. It first passes them through `clamp`.
TREADLE_INLINE VecF32 min_scale(const float* values, int count, float max_code, float max_norm,
                                auto clamp) {
  VecF32 absmaxes{}, squares{};
  for (int d = 0; d < count; d += kLanes) {
    VecF32 x = clamp(load_partial(values + d, count - d));
    absmaxes = max(absmaxes, abs(x)), squares = fma(x, x, squares);
  }
  return max(broadcast(reduce_max(absmaxes) / max_code),
             broadcast(std::sqrt(reduce_sum(squares)) / max_norm));
}

// Stores `count` values, each at elements[index(d)], and returns the bits of their scale. For int16
// arithmetic, integers are kept within `max_code` and `max_norm`.
template <class Operand, class KvT>
uint16_t store_kv(KvT* elements, auto index, const float* values, int count, float max_code,
                  float max_norm) {
  constexpr float kMaxCode = std::numeric_limits<KvT>::max();
  uint16_t scales[kLanes] = {};
  VecF32 inverse_scale{};
  if constexpr (kIsPaired<Operand>) {
    VecF32 scale = round_scale_to_bf16(
        min_scale(values, count, std::min(max_code, kMaxCode), max_norm, clamp_to_f16));
    scales[0] = uint16_t(VecU32(scale)[0] >> 16), inverse_scale = safe_reciprocal(scale);
  } else if constexpr (kIsQuantisedKv<KvT>) {
    store_f16(scales, min_scale(values, count, 1, kInfinity, clamp_to_f16));
    inverse_scale = safe_reciprocal(load_f16(scales)) * kCodeAtScale<KvT>;
  }
  for (int d = 0; d < count; d += kLanes) {
    VecF32 x = clamp_to_f16(load_partial(values + d, count - d));
    uint16_t codes[kLanes];
    if constexpr (kIsQuantisedKv<KvT>) {
      x = max(min(x * inverse_scale, broadcast(kMaxCode)), broadcast(-kMaxCode));
      store_u16(codes, VecU32(x + kRoundingMagic));
    } else store_f16(codes, x);
    KvT* first = elements + index(d);
    TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (d + kLanes <= count || d + i < count) first[index(i)] = KvT(codes[i]);
    }
  }
  return scales[0];
}

// Stores one head's key and value in a slot of a page.
template <class Operand, class KvT>
void write_slot(const KvCache& cache, KvT* page, int slot, const float* key, const float* value) {
  int head_dim = cache.head_dim, latent_dim = cache.latent_dim;
  auto store_key = [&](int begin, int end, float max_code) {
    return store_kv<Operand>(
        page + key_index<Operand>(slot, begin), [](int d) { return key_index<Operand>(0, d); },
        key + begin, end - begin, max_code, kMaxKeyNorm);
  };
  auto store_value = [&] {
    KvT* first = page + cache.values_offset() +
                 value_index<Operand>(slot, 0, KvCache::value_stride(head_dim));
    return store_kv<Operand>(
        first, [](int d) { return value_index<Operand>(0, d, 0); }, value, head_dim, kMaxValueCode,
        kInfinity);
  };
  uint16_t key_scale = store_key(latent_dim, head_dim, kInfinity),
           value_scale = latent_dim ? store_key(0, latent_dim, kMaxValueCode) : store_value();
  if constexpr (kIsQuantisedKv<KvT>) {
    auto* scales = reinterpret_cast<uint16_t*>(page + cache.scales_offset());
    scales[key_index<Operand>(slot, 0)] = key_scale;
    scales[key_index<Operand>(slot, 1)] = value_scale;
  }
}

// Stores the batch's keys and values, each [tokens][kv_heads * head_dim], in their slots of one
// layer. A latent cache stores only the keys.
template <class KvT, class Operand>
void write_cache(const OpContext& ctx, int layer, const Tensor& keys, const Tensor& values) {
  const KvCache& cache = *ctx.cache;
  std::vector<std::pair<const SequenceChunk*, int>> row_positions;
  for (const SequenceChunk& chunk : ctx.batch.chunks)
    for (int i = 0; i < chunk.num_tokens; ++i)
      row_positions.emplace_back(&chunk, chunk.start_pos + i);
  int head_dim = cache.head_dim, num_rows = keys.rows(), num_slots = cache.num_kv_heads * num_rows;
  ctx.pool.for_each(ceil_div(num_slots, kPageSlots), [&](int task, Scratch&) {
    for (int i = task * kPageSlots; i < std::min((task + 1) * kPageSlots, num_slots); ++i) {
      int head = i / num_rows, row = i % num_rows;
      auto [chunk, position] = row_positions[row];
      if (row + 2 < num_rows)
        for (const Tensor* tensor : {&keys, &values})
          prefetch_floats((*tensor)[row + 2] + head * head_dim, head_dim);
      write_slot<Operand>(cache, reinterpret_cast<KvT*>(cache.page(layer, head, *chunk, position)),
                          position % kPageSlots, keys[row] + head * head_dim,
                          values[row] + head * head_dim);
    }
  });
}

// Copies the first `stride` dimensions of a latent page's keys into the layout of values.
template <class Operand, class KvT>
void transpose_latent_values(KvT* values, const KvT* keys, int stride) {
  for (int slot = 0; slot < kPageSlots; slot += kLanes) {
    for (int d = 0; d < stride; d += kLanes) {
      VecF32 square[kLanes];  // integers are in the low half of each lane
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
        const KvT* source =
            keys + key_index<Operand>(slot, kIsPaired<Operand> ? d + i / 2 * 2 : d + i);
        if constexpr (kIsPaired<Operand>) square[i] = VecF32(load_kv_pairs(source) >> i % 2 * 16);
        else square[i] = kIsQuantisedKv<KvT> ? load_kv(source) + kRoundingMagic : load_kv(source);
      }
      transpose(square);
      TREADLE_UNROLL for (int i = 0; i < kLanes; i += 1 + kIsPaired<Operand>) {
        KvT* target = values + value_index<Operand>(slot + i, d, stride);
        if constexpr (kIsPaired<Operand>)
          store(target, (VecU32(square[i]) & 0xffff) | VecU32(square[i + 1]) << 16);
        else if constexpr (kIsQuantisedKv<KvT>) store_u16(target, VecU32(square[i]));
        else store_f16(target, square[i]);
      }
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
