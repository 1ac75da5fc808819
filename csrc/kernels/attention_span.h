// The arithmetic of attention, for a tile of queries and one span of the cache.
//
// The context is cut into spans of kSpanSlots positions, at fixed absolute positions. Each span
// gets a separate softmax, and a query's spans are merged in order, as in flash attention. Masked
// positions add exact zeros. So a query's result does not depend on which others share its tile, or
// on which thread computed a span.
#pragma once

#include <cmath>

#include "kernels/kv_cache_ops.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kSpanSlots = 256, kTileWidth = kTilePanels * kLanes;

// The query of one head of one token. It attends to the positions in [begin, end).
struct Query {
  const float* values;  // [head_dim]
  float* out;           // [value_dim]
  const SequenceChunk* chunk;
  int begin, end;
};

// A view of attention results that are not yet normalised. Each query has a row that holds its
// weighted sum of values, and ends with its largest score and its sum of weights. A sum of zero
// means that the query has attended to nothing.
class PartialResults {
 public:
  // Returns the number of floats in a row.
  static int stride(int value_dim) { return KvCache::value_stride(value_dim) + 16; }

  PartialResults(float* data, int value_dim) : data_(data), value_dim_(value_dim) {}

  PartialResults offset_by(size_t row) const { return {values(row), value_dim_}; }
  float* values(size_t row) const { return data_ + row * stride(value_dim_); }
  float& max_score(int row) const { return values(row + 1)[-2]; }
  float& sum_exp(int row) const { return values(row + 1)[-1]; }

  // Marks the first `num_rows` queries as having attended to nothing.
  void clear(int num_rows) const {
    for (int row = 0; row < num_rows; ++row) sum_exp(row) = 0;
  }

  // Merges the results of a later span into these, rescaling both to the larger maximum score.
  void merge(const PartialResults& later, int num_rows) const {
    for (int row = 0; row < num_rows; ++row) {
      if (later.sum_exp(row) == 0) continue;
      if (sum_exp(row) == 0) {
        std::copy_n(later.values(row), stride(value_dim_), values(row));
        continue;
      }
      float gap = later.max_score(row) - max_score(row), decay = std::exp(-std::abs(gap));
      float old_factor = gap > 0 ? decay : 1, new_factor = gap > 0 ? 1 : decay;
      auto blend = [=](VecF32 a, VecF32 b) { return a * old_factor + b * new_factor; };
      map(values(row), value_dim_, blend, values(row), later.values(row));
      sum_exp(row) = sum_exp(row) * old_factor + later.sum_exp(row) * new_factor;
      max_score(row) = std::max(max_score(row), later.max_score(row));
    }
  }

  // Divides each row by its sum of weights, and writes it to its query's output.
  void write_output(std::span<const Query> queries) const {
    for (int row = 0; const Query& query : queries) {
      float inverse = 1 / sum_exp(row);
      map(query.out, value_dim_, [=](VecF32 x) { return x * inverse; }, values(row++));
    }
  }

 private:
  float* data_;
  int value_dim_;
};

// Points to one head's pages for the span that begins at `start`, and for the next span. Entries
// past the last page repeat it, so that whole tiles can be read and prefetched. Pages are too short
// for the hardware prefetcher, so `compute_scores` prefetches this span's values, and
// `accumulate_values` the next span's keys.
template <class KvT>
struct SpanPages {
  const KvCache& cache;
  int start;
  const KvT* pages[2 * kSpanSlots / kPageSlots];
  const KvT* values[kSpanSlots / kPageSlots];

  // Multiplies a row of scores by the keys' scales or, if `of_values`, a row of weights by the
  // values' scales. It does nothing for a float16 cache.
  void apply_scales(float* row, int begin, int end, bool of_values) const {
    if constexpr (kIsQuantisedKv<KvT>) {
      for (int slot = begin / kLanes * kLanes; slot < end; slot += kLanes) {
        auto* scales =
            reinterpret_cast<const uint16_t*>(pages[slot / kPageSlots] + cache.scales_offset());
        VecF32 scale = load_f16(scales + of_values * kPageSlots + slot % kPageSlots);
        store(row + slot, load(row + slot) * (scale * (1 / kCodeAtScale<KvT>)));
      }
    }
  }
};

using SpanScores = float[kSpanSlots];

// Writes the dot products of Rows queries with the span's keys in slots [begin, end), widened to
// whole tiles, to scores[Rows][slot]. `packed_queries` is laid out as [head_dim / kLanes][Rows]
// vectors, padded with zeros.
template <int Rows, class KvT>
void compute_scores(SpanScores* scores, const VecF32* packed_queries, const SpanPages<KvT>& span,
                    int begin, int end) {
  for (int slot = begin / kTileWidth * kTileWidth; slot < end; slot += kTileWidth) {
    const KvT *keys[kTileWidth / kPageSlots], *next_keys[kTileWidth / kPageSlots];
    for (int page = 0; page < kTileWidth / kPageSlots; ++page) {
      keys[page] = span.pages[slot / kPageSlots + page];
      next_keys[page] = span.pages[(slot + kTileWidth) / kPageSlots + page];
    }
    VecF32 sums[Rows][kTilePanels] = {};
    for (int d = 0, head_dim = span.cache.head_dim; d < head_dim; d += 4) {
      const float* queries =
          reinterpret_cast<const float*>(packed_queries + d / kLanes * Rows) + d % kLanes;
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        for (int page = 0; page < kTileWidth / kPageSlots; ++page) {
          if (i % 2) __builtin_prefetch(keys[page] + (head_dim + d + i) * kPageSlots, 0, 2);
          else __builtin_prefetch(next_keys[page] + (d + i) * kPageSlots);
        }
        multiply_add(
            sums, [&](int r) { return queries[r * kLanes + i]; },
            [&](int p) {
              return load_kv(keys[p * kLanes / kPageSlots] + (d + i) * kPageSlots +
                             p * kLanes % kPageSlots);
            });
      }
    }
    for_each_in_tile<Rows>([&](int r, int p) { store(scores[r] + slot + p * kLanes, sums[r][p]); });
  }
}

// Replaces the scores in slots [begin, end) with the softmax's numerators, exp(score - max_score),
// and returns their sum in `sum_exp` without dividing by it. Slots outside [visible_begin,
// visible_end) are masked, and get zero.
inline void softmax(float* scores, int begin, int end, int visible_begin, int visible_end,
                    float& max_score, float& sum_exp) {
  constexpr int kChains = 4, kStep = kChains * kLanes;  // independent chains hide the latency
  begin = begin / kStep * kStep;
  end = round_up(end, kStep);
  for (int slot = begin; slot < std::min(visible_begin, end); ++slot) scores[slot] = -kInfinity;
  for (int slot = std::max(visible_end, begin); slot < end; ++slot) scores[slot] = -kInfinity;
  VecF32 maxima = broadcast(-kInfinity), sums{};
  for (float* cursor = scores + begin; cursor < scores + end; cursor += kStep) {
    VecF32 low = max(load(cursor), load(cursor + kLanes)),
           high = max(load(cursor + 2 * kLanes), load(cursor + 3 * kLanes));
    maxima = max(max(low, high), maxima);
  }
  float maximum = reduce_max(maxima);
  for (float* cursor = scores + begin; cursor < scores + end; cursor += kStep) {
    VecF32 weights[kChains];
    TREADLE_UNROLL for (int i = 0; i < kChains; ++i) weights[i] =
        load(cursor + i * kLanes) - maximum;
    exp_nonpositive(weights);
    TREADLE_UNROLL for (int i = 0; i < kChains; ++i) {
      store(cursor + i * kLanes, weights[i]);
      sums += weights[i];
    }
  }
  max_score = maximum;
  sum_exp = reduce_sum(sums);
}

// Writes each of Rows queries' weighted sum of the values in slots [begin, end) to `out`.
template <int Rows, class KvT>
void accumulate_values(const PartialResults& out, const SpanScores* weights,
                       const SpanPages<KvT>& span, int begin, int end) {
  int stride = KvCache::value_stride(span.cache.value_dim);
  for (int d = 0; d < span.cache.value_dim; d += kTileWidth) {
    VecF32 sums[Rows][kTilePanels] = {};
    for (int slot = begin; slot < end;) {
      const KvT* values = span.values[slot / kPageSlots] + slot % kPageSlots * stride + d;
      const KvT* next_keys = span.pages[(slot + kSpanSlots) / kPageSlots] + d * kPageSlots;
      for (int stop = std::min(end, round_up(slot + 1, kPageSlots)); slot < stop; ++slot) {
        __builtin_prefetch(next_keys, 0, 2);
        next_keys += kTileWidth;
        multiply_add(
            sums, [&](int r) { return weights[r][slot]; },
            [&](int p) { return load_kv(values + p * kLanes); });
        values += stride;
      }
    }
    for_each_in_tile<Rows>(
        [&](int r, int p) { store(out.values(r) + d + p * kLanes, sums[r][p]); });
  }
}

// Writes the partial results of Rows queries over one span to `out`. `packed_queries` is scratch
// for the scaled queries.
template <int Rows, class KvT>
__attribute__((noinline)) void attend_tile(const PartialResults& out, const Query* queries,
                                           const SpanPages<KvT>& span, float scale,
                                           VecF32* packed_queries) {
  int begin = kSpanSlots, end = 0;
  for (int r = 0; r < Rows; ++r) {
    begin = std::min(begin, std::max(queries[r].begin - span.start, 0));
    end = std::max(end, std::min(queries[r].end - span.start, kSpanSlots));
  }
  if (begin >= end) return out.clear(Rows);
  for (int d = 0, head_dim = span.cache.head_dim; d < head_dim; d += kLanes)
    for (int r = 0; r < Rows; ++r)
      packed_queries[d / kLanes * Rows + r] =
          load_partial(queries[r].values + d, head_dim - d) * scale;

  alignas(kCacheLineBytes) SpanScores scores[Rows];
  compute_scores<Rows>(scores, packed_queries, span, begin, end);
  for (int r = 0; r < Rows; ++r) {
    span.apply_scales(scores[r], begin, end, false);
    softmax(scores[r], begin, end, queries[r].begin - span.start, queries[r].end - span.start,
            out.max_score(r), out.sum_exp(r));
    span.apply_scales(scores[r], begin, end, true);
  }
  accumulate_values<Rows>(out, scores, span, begin, end);
}

}  // namespace treadle::TREADLE_ISA
