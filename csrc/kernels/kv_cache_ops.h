// Writes keys and values to the KV cache, and converts its elements. KvT is the type of a stored
// element: uint16_t for float16, or int16_t or int8_t for a quantised cache. Each quantised key or
// value has a scale that depends only on its own token and head.
#pragma once

#include <limits>

#include "formats/scales.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kPageSlots = KvCache::kPageSlots, kLineElements = KvCache::kLineElements;

template <class KvT>
inline constexpr bool kIsQuantisedKv = std::is_signed_v<KvT>;

// In int16 arithmetic, these limits keep every sum within 32 bits. The norms of a query and a key
// stay below 2^15.5, even after rounding. Values stay below 2^13, and the sum of a span's attention
// weights below 2^18.
inline constexpr float kMaxKeyNorm = 46300, kMaxValueCode = 8191, kMaxWeightSum = (1 << 18) - 256;

// Returns where the first or the second element of a lane's pair lies in its line. Integers are
// interleaved, as `dot_i16` takes them.
template <class KvT>
constexpr int line_index(int lane, int second) {
  return kIsQuantisedKv<KvT> ? 2 * lane + second : second * kPageSlots + lane;
}

// These return where an element lies among a page's keys, and among its values.
template <class KvT>
constexpr int key_index(unsigned slot, unsigned d) {
  return d / 2 * kLineElements + line_index<KvT>(slot, d % 2);
}
template <class KvT>
constexpr int value_index(unsigned slot, unsigned d) {
  return (d / kPageSlots * kPageSlots + slot) / 2 * kLineElements +
         line_index<KvT>(d % kPageSlots, slot % 2);
}

// These load the pairs of kLanes lanes of a line, from `lane` on, as 16-bit integers.
TREADLE_INLINE VecU32 load_kv_pairs(const int16_t* line, int lane) {
  return load<VecU32>(line + 2 * lane);
}
TREADLE_INLINE VecU32 load_kv_pairs(const int8_t* line, int lane) {
  return load_i8_pairs(line + 2 * lane);
}

// Loads the first or the second elements of those pairs as floats, without applying any scale.
template <class KvT>
TREADLE_INLINE VecF32 load_kv(const KvT* line, int lane, int second) {
  if constexpr (kIsQuantisedKv<KvT>) return unpack_i16(load_kv_pairs(line, lane), second);
  else return load_f16(line + line_index<KvT>(lane, second));
}

// Starts to fetch one head of one token. They lie too far apart for the hardware prefetcher.
TREADLE_INLINE void prefetch_floats(const float* values, int count) {
  for (int i = 0; i < count; i += kCacheLineBytes / sizeof(float)) __builtin_prefetch(values + i);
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

// Stores `count` values, each at elements[Index(0, d)]. Integers are kept within `max_code` and
// `max_norm`, and their scale is returned as bfloat16.
template <auto Index, class KvT>
uint16_t store_kv(KvT* elements, const float* values, int count, float max_code, float max_norm) {
  VecF32 scale{};
  if constexpr (kIsQuantisedKv<KvT>) {
    max_code = std::min<float>(max_code, std::numeric_limits<KvT>::max());
    scale = round_scale_to_bf16(min_scale(values, count, max_code, max_norm, clamp_to_f16));
  }
  VecF32 inverse_scale = safe_reciprocal(scale);
  for (int d = 0; d < count; d += kLanes) {
    VecF32 x = clamp_to_f16(load_partial(values + d, count - d));
    uint16_t codes[kLanes];
    if constexpr (kIsQuantisedKv<KvT>) store_u16(codes, VecU32(x * inverse_scale + kRoundingMagic));
    else store_f16(codes, x);
    KvT* first = elements + Index(0, d);
    TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (d + kLanes <= count || d + i < count) first[Index(0, i)] = KvT(codes[i]);
    }
  }
  return uint16_t(VecU32(scale)[0] >> 16);
}

// Stores one head's key and value in a slot of a page.
template <class KvT>
void write_slot(const KvCache& cache, KvT* page, int slot, const float* key, const float* value) {
  bool is_int16 = cache.arithmetic == Arithmetic::kInt16;
  float max_norm = is_int16 ? kMaxKeyNorm : kInfinity,
        max_value = is_int16 ? kMaxValueCode : kInfinity;
  int latent_dim = cache.latent_dim;
  constexpr auto kInKeys = key_index<KvT>, kInValues = value_index<KvT>;
  uint16_t scales[] = {
      store_kv<kInKeys>(page + kInKeys(slot, latent_dim), key + latent_dim,
                        cache.head_dim - latent_dim, kInfinity, max_norm),
      latent_dim ? store_kv<kInKeys>(page + kInKeys(slot, 0), key, latent_dim, max_value, max_norm)
                 : store_kv<kInValues>(page + cache.values_offset() + kInValues(slot, 0), value,
                                       cache.head_dim, max_value, kInfinity)};
  if constexpr (kIsQuantisedKv<KvT>)
    std::memcpy(reinterpret_cast<char*>(page + cache.scales_offset()) + slot * sizeof scales,
                scales, sizeof scales);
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
  int head_dim = cache.head_dim, num_rows = keys.rows(), num_slots = cache.num_kv_heads * num_rows;
  ctx.pool.for_each(ceil_div(num_slots, kPageSlots), [&](int task, Scratch&) {
    for (int i = task * kPageSlots; i < std::min((task + 1) * kPageSlots, num_slots); ++i) {
      int head = i / num_rows, row = i % num_rows;
      auto [chunk, position] = row_positions[row];
      if (row + 2 < num_rows)
        for (const Tensor* tensor : {&keys, &values})
          prefetch_floats((*tensor)[row + 2] + head * head_dim, head_dim);
      write_slot(cache, reinterpret_cast<KvT*>(cache.page(layer, head, *chunk, position)),
                 position % kPageSlots, keys[row] + head * head_dim, values[row] + head * head_dim);
    }
  });
}

// Copies the first `num_dims` dimensions of a latent page's keys into the layout of values.
template <class KvT>
void transpose_latent_values(KvT* values, const KvT* keys, int num_dims) {
  for (int slot = 0; slot < kPageSlots; slot += kLanes) {
    for (int d = 0; d < num_dims; d += kLanes) {
      VecF32 square[kLanes];
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
        const KvT* line = keys + (d + i) / 2 * kLineElements;
        if constexpr (kIsQuantisedKv<KvT>)
          square[i] = VecF32(load_kv_pairs(line, slot) >> i % 2 * 16);
        else square[i] = load_kv(line, slot, i % 2);
      }
      transpose(square);
      TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
        KvT* target = values + value_index<KvT>(slot + i, d);
        if constexpr (!kIsQuantisedKv<KvT>) store_f16(target, square[i]);
        else if (i % 2 == 0)
          store(target, (VecU32(square[i]) & 0xffff) | VecU32(square[i + 1]) << 16);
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
