// The arithmetic of attention, for a tile of queries and one span of the cache.
//
// The context is cut into spans of kSpanSlots positions, at fixed absolute positions. Each span
// gets a separate softmax, and a query's spans are merged in order, as in flash attention. Masked
// positions add exact zeros. So a query's result does not depend on which others share its tile, or
// on which thread computed a span.
#pragma once

#include "kernels/kv_cache_ops.h"
#include "kernels/softmax.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kSpanSlots = 256, kSpanPages = kSpanSlots / kPageSlots;
inline constexpr int kTileWidth = kTilePanels * kLanes, kTilePages = kTileWidth / kPageSlots;
// This many queries go through the context together, so that a span is fetched once for them all.
inline constexpr int kQueryBlockSize = 48;

// One of the queries that share a KV head. It attends to the positions in [begin, end).
struct Query {
  const SequenceChunk* chunk;
  int row, head;  // the token's row in the batch, and its head among those that share a KV head
  int begin, end;
  int position = 0;
};

// A range of a key's dimensions that share a scale: the key's own or, in a latent, the value's.
struct KeyPart {
  int begin, end;
  bool has_value_scale;
};

// Holds a block's queries for one KeyPart, in the type Operand that they are multiplied as: float
// or int16_t. They lie as [dimension / kChunk][query][kChunk], with zeros outside the part.
template <class Operand>
struct PackedQueries {
  static constexpr int kChunk = 32;

  static size_t num_bytes(int head_dim) {
    return kQueryBlockSize * round_up(head_dim, kChunk) * sizeof(Operand);
  }

  // Returns where a dimension of the first query lies.
  static size_t offset(size_t d) { return d / kChunk * kQueryBlockSize * kChunk + d % kChunk; }

  // Stores the query `values` times `factor`.
  void set(int query, const float* values, float factor) {
    VecF32 inverse_scale = broadcast(factor);
    scales[query] = 1;
    if constexpr (kIsPaired<Operand>) {
      VecF32 scale = min_scale(values + part.begin, part.end - part.begin, 32767, kMaxKeyNorm,
                               [](VecF32 x) { return x; });
      scales[query] = scale[0] * factor, inverse_scale = safe_reciprocal(scale);
    }
    auto read = [&](int d) {
      return lane_indices() + d < part.begin ? VecF32{} : load_partial(values + d, part.end - d);
    };
    for (int d = part.begin / kChunk * kChunk; d < round_up(part.end, kChunk); d += 2 * kLanes) {
      Operand* target = data + query * kChunk + offset(d);
      if constexpr (kIsPaired<Operand>)
        store_rounded_i16(target, read(d), read(d + kLanes), inverse_scale);
      else
        store(target, read(d) * inverse_scale),
            store(target + kLanes, read(d + kLanes) * inverse_scale);
    }
  }

  KeyPart part;
  Operand* data;
  float scales[kQueryBlockSize];
};

// Points to one head's pages for the span that begins at `start`, and for the next span. Entries
// past the last page repeat it, so that whole tiles can be read and prefetched. Pages are too short
// for the hardware prefetcher, so `compute_scores` prefetches this span's values, and
// `accumulate_values` the next span's keys.
template <class KvT>
struct SpanPages {
  int start, value_dim;
  const KvT* pages[2 * kSpanPages];
  const KvT* values[kSpanPages + 1];
  alignas(kCacheLineBytes) float scales[2][kSpanSlots];  // an integer cache's: keys', then values'
};

using SpanScores = float[kSpanSlots];

// The sums of a tile whose rows are of type Operand.
template <class Operand>
using Sum = std::conditional_t<kIsPaired<Operand>, VecI32, VecF32>;

// The number of operands that a step of a tile takes from each row: one float, or a pair.
template <class Operand>
inline constexpr int kOperandsPerStep = 1 + kIsPaired<Operand>;

// Points to the cache elements of a tile's width, 16 lanes at a time.
template <class KvT>
using TileElements = std::array<const KvT*, kTilePages>;

// Adds the product of one step's operands, whose rows lie RowStride apart, and the cache elements
// at `offset` to a tile's sums.
template <int RowStride, int Rows, class Operand, class KvT>
TREADLE_INLINE void multiply_step(Sum<Operand> (&sums)[Rows][kTilePanels], const Operand* operands,
                                  TileElements<KvT> elements, size_t offset) {
  auto panel = [=](int p) {
    return elements[p * kLanes / kPageSlots] + offset +
           p * kLanes % kPageSlots * kOperandsPerStep<Operand>;
  };
  if constexpr (kIsPaired<Operand>) {
    dot_add<16>(
        sums, [=](int r) { return load<uint32_t>(operands + r * RowStride); },
        [=](int p) { return load_kv_pairs(panel(p)); });
  } else {
    // This is `multiply_add`, whose barrier would keep these lambdas' captures in memory.
    VecF32 loaded[kTilePanels];
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) loaded[p] =
        keep_in_register(load_kv(panel(p)));
    TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
      VecF32 x = broadcast(operands[r * RowStride]);
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        sums[r][p] = keep_in_register(tile_fma(x, loaded[p], sums[r][p]));
      }
    }
  }
}

// Writes a tile's sums as floats. Integers are multiplied by their rows' scales.
template <int Rows, class Sum>
TREADLE_INLINE void write_sums(Sum (&sums)[Rows][kTilePanels], const float* row_scales,
                               auto write) {
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    VecF32 scale = broadcast(row_scales[r]);
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
      if constexpr (std::is_same_v<Sum, VecI32>) write(r, p, to_floats(sums[r][p]) * scale);
      else write(r, p, sums[r][p]);
    }
  }
}

// Writes the dot products of Rows queries, from `first` on, with one part of the span's keys in
// slots [begin, end), widened to whole tiles, to scores[Rows][slot]. A later part adds to them.
template <int Rows, class Operand, class KvT>
__attribute__((noinline, flatten)) void compute_scores(SpanScores* scores,
                                                       const PackedQueries<Operand>& queries,
                                                       int first, const SpanPages<KvT>& span,
                                                       int begin, int end) {
  // A step may read integers past the part's end, times zero. Floats there might be NaN.
  constexpr int kStep = kIsQuantisedKv<KvT> ? 16 / sizeof(Operand) : 2;  // dimensions
  const KeyPart part = queries.part;
  const Operand* first_query = queries.data + first * queries.kChunk;
  for (size_t slot = begin / kTileWidth * kTileWidth; slot < size_t(end); slot += kTileWidth) {
    TileElements<KvT> keys, next_keys, values;
    TREADLE_UNROLL for (int i = 0; i < kTilePages; ++i) {
      size_t page = slot / kPageSlots + i;
      keys[i] = span.pages[page], next_keys[i] = span.pages[page + kTilePages];
      values[i] = span.values[page];
    }
    Sum<Operand> sums[Rows][kTilePanels];
    for_each_in_tile<Rows>([&](int r, int p) { sums[r][p] = Sum<Operand>{}; });
    size_t d = part.begin / kStep * kStep;
    do {
      const Operand* query = first_query + queries.offset(d);
      TREADLE_UNROLL for (int i = 0; i < kStep; i += kOperandsPerStep<Operand>) {
        size_t offset = (d + i) * kPageSlots;
        TREADLE_UNROLL for (int page = 0; page < kTilePages; ++page) {
          if (i % 2 == 0)
            __builtin_prefetch(next_keys[page] + offset),
                __builtin_prefetch(values[page] + offset, 0, 2);
        }
        multiply_step<PackedQueries<Operand>::kChunk>(sums, query + i, keys, offset);
      }
    } while ((d += kStep) < size_t(part.end));
    write_sums(sums, queries.scales + first, [&](int r, int p, VecF32 x) {
      float* target = scores[r] + slot + p * kLanes;
      if constexpr (kIsQuantisedKv<KvT>) {
        x *= load(span.scales[part.has_value_scale] + slot + p * kLanes);
        if (part.begin) [[unlikely]]
          x += load(target);
      }
      store(target, x);
    });
  }
}

// Turns a query's scores in slots [begin, end) into attention weights times their values' scales,
// and writes those to `weights` as Operands. Returns their scale, which is 1 for floats. It
// overwrites `scores`.
template <class Operand, class KvT>
float compute_weights(const PartialResults& out, Operand* weights, float* scores,
                      const Query& query, const SpanPages<KvT>& span, int begin, int end) {
  constexpr bool kIsInteger = kIsPaired<Operand>;
  VecF32 maxima{}, sums{};
  auto emit = [&](int slot, VecF32(&x)[kSoftmaxChains]) {
    TREADLE_UNROLL for (int i = 0; i < kSoftmaxChains; ++i) {
      if constexpr (kIsQuantisedKv<KvT>) x[i] *= load(span.scales[1] + slot + i * kLanes);
      store(scores + slot + i * kLanes, x[i]);
    }
    maxima = max(max(max(x[0], x[1]), max(x[2], x[3])), maxima);
    sums += (x[0] + x[1]) + (x[2] + x[3]);
  };
  softmax<kIsInteger>(out, scores, begin, end, query.begin - span.start, query.end - span.start,
                      emit);
  if constexpr (!kIsInteger) return 1;
  else {
    float scale =
        reduce_max(max(maxima * (1.f / 32760), broadcast(reduce_sum(sums) * (1 / kMaxWeightSum))));
    VecF32 inverse_scale = safe_reciprocal(broadcast(scale));
    for (int slot = begin; slot < end; slot += 2 * kLanes)
      store_rounded_i16(weights + slot, load(scores + slot), load(scores + slot + kLanes),
                        inverse_scale);
    return scale;
  }
}

// Writes each of Rows queries' weighted sum of the values in slots [begin, end) to `out`. `begin`
// must be a multiple of kPageSlots.
template <int Rows, class Operand, class KvT>
__attribute__((noinline, flatten)) void accumulate_values(const PartialResults& out,
                                                          const Operand (*weights)[kSpanSlots],
                                                          const float* weight_scales,
                                                          const SpanPages<KvT>& span, size_t begin,
                                                          size_t end) {
  constexpr int kStep = kIsPaired<Operand> ? 8 : kPageSlots;  // slots
  float* results = out.values(0);
  size_t value_dim = span.value_dim, value_stride = KvCache::value_stride(span.value_dim),
         stride = out.values(1) - results;
  for (size_t d = 0; d < value_dim; d += kTileWidth) {
    Sum<Operand> sums[Rows][kTilePanels];
    for_each_in_tile<Rows>([&](int r, int p) { sums[r][p] = Sum<Operand>{}; });
    for (size_t slot = begin; slot < end; slot += kStep) {
      size_t page = slot / kPageSlots;
      const KvT* next_keys = span.pages[kSpanPages + page] + (d + slot % kPageSlots) * kPageSlots;
      TileElements<KvT> values, next_values;
      TREADLE_UNROLL for (int i = 0; i < kTilePages; ++i) {
        size_t first = value_index<Operand>(slot % kPageSlots, d + i * kPageSlots, value_stride);
        values[i] = span.values[page] + first, next_values[i] = span.values[page + 1] + first;
      }
      // Pairs past `end` are harmless, since their weights are zero. Floats might be NaN.
      if constexpr (kIsPaired<Operand>) {
        TREADLE_UNROLL for (int i = 0; i < kStep; i += 2) {
          TREADLE_UNROLL for (int j = 0; j < kTilePages; ++j) {
            __builtin_prefetch(next_values[j] + i * kPageSlots);
            __builtin_prefetch(next_keys + (j * kPageSlots + i) * kPageSlots, 0, 2);
          }
          multiply_step<kSpanSlots>(sums, weights[0] + slot + i, values, i * kPageSlots);
        }
      } else {
        for (size_t i = 0; i < std::min<size_t>(kStep, end - slot); ++i) {
          __builtin_prefetch(next_keys + i * kTileWidth, 0, 2);
          multiply_step<kSpanSlots>(sums, weights[0] + slot + i, values, i * value_stride);
        }
      }
    }
    write_sums(sums, weight_scales,
               [&](int r, int p, VecF32 x) { store(results + r * stride + d + p * kLanes, x); });
  }
}

// Adds a head's bias to a query's scores in slots [begin, end). `biases` has one for each offset
// from the query to the key, with 0 in the middle, and is constant for a whole span at each end.
inline void add_position_bias(float* scores, std::span<const float> biases, int first_offset,
                              int begin, int end) {
  int reach = int(biases.size() / 2);
  const float* values = &biases[reach + std::clamp(first_offset, -reach, reach - kSpanSlots)];
  for (int slot = begin; slot < end; slot += kLanes)
    store(scores + slot, load(scores + slot) + load(values + slot));
}

// Writes the partial results of a tile of queries over one span to `out`. They are packed in
// `parts` from `first` on.
template <class Operand, class KvT>
void attend_tile(const PartialResults& out, std::span<const Query> queries,
                 std::span<const PackedQueries<Operand>> parts, int first,
                 const SpanPages<KvT>& span, std::span<const float> position_bias) {
  int num_rows = int(queries.size()), begin = kSpanSlots, end = 0;
  for (const Query& query : queries) {
    begin = std::min(begin, std::max(query.begin - span.start, 0));
    end = std::max(end, std::min(query.end - span.start, kSpanSlots));
  }
  if (begin >= end) return out.clear(num_rows);
  begin = begin / kTileWidth * kTileWidth;

  alignas(kCacheLineBytes) SpanScores scores[kTileRows];
  alignas(kCacheLineBytes) int16_t integer_weights[kTileRows][kSpanSlots];
  float weight_scales[kTileRows];
  auto* weights = [&] {
    if constexpr (kIsPaired<Operand>) return +integer_weights;
    else return +scores;
  }();
  for (const PackedQueries<Operand>& part : parts) {
    dispatch_constant<kTileRows>(num_rows, [&](auto rows) {
      compute_scores<rows()>(scores, part, first, span, begin, end);
    });
  }
  for (int r = 0; r < num_rows && !position_bias.empty(); ++r)
    add_position_bias(scores[r], position_bias, span.start - queries[r].position, begin, end);
  for (int r = 0; r < num_rows; ++r)
    weight_scales[r] =
        compute_weights(out.offset_by(r), weights[r], scores[r], queries[r], span, begin, end);
  dispatch_constant<kTileRows>(num_rows, [&](auto rows) {
    accumulate_values<rows()>(out, weights, weight_scales, span, begin, end);
  });
}

}  // namespace treadle::TREADLE_ISA
