// The arithmetic of attention, for a tile of queries and one span of the cache.
//
// The context is cut into spans at fixed absolute positions. Each span gets a softmax of its own,
// and a query's spans are merged in order. Hidden positions add exact zeros. So a query's result
// does not depend on which others share its tile, or on which thread computed a span.
#pragma once

#include <cmath>

#include "kernels/attention_cache.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kSpan = 256, kTileWidth = kTilePanels * kLanes;

// One head of one token. It sees the positions from `begin` up to, and not including, `end`.
struct Query {
  const float* values;
  float* out;
  const Chunk* chunk;
  int begin, end;
};

// Results that are not yet normalised: for each query, the weighted sum of values, then the largest
// score and the sum of weights. A sum of zero means that the query has seen nothing.
class Partials {
 public:
  static int stride(int head_dim) { return KvCache::value_stride(head_dim) + 16; }

  Partials(float* data, int head_dim) : data_(data), head_dim_(head_dim) {}

  Partials from(size_t row) const { return {values(row), head_dim_}; }
  float* values(size_t row) const { return data_ + row * stride(head_dim_); }
  float& peak(int row) const { return values(row + 1)[-2]; }
  float& total(int row) const { return values(row + 1)[-1]; }

  void clear(int rows) const {
    for (int row = 0; row < rows; ++row) total(row) = 0;
  }

  void merge(const Partials& later, int rows) const {
    for (int row = 0; row < rows; ++row) {
      if (later.total(row) == 0) continue;
      if (total(row) == 0) {
        std::copy_n(later.values(row), stride(head_dim_), values(row));
        continue;
      }
      float gap = later.peak(row) - peak(row), decay = std::exp(-std::abs(gap));
      float old_share = gap > 0 ? decay : 1, new_share = gap > 0 ? 1 : decay;
      auto blend = [=](Vec a, Vec b) { return a * old_share + b * new_share; };
      map(values(row), head_dim_, blend, values(row), later.values(row));
      total(row) = total(row) * old_share + later.total(row) * new_share;
      peak(row) = std::max(peak(row), later.peak(row));
    }
  }

  void finish(std::span<const Query> queries) const {
    for (int row = 0; const Query& query : queries) {
      float inverse = 1 / total(row);
      map(query.out, head_dim_, [=](Vec x) { return x * inverse; }, values(row++));
    }
  }

 private:
  float* data_;
  int head_dim_;
};

// One head's pages from position `start`. Entries past the last page repeat it, so that whole
// tiles can be read and fetched ahead.
template <class Cell>
struct SpanPages {
  const KvCache& cache;
  int start;
  const Cell* pages[(kSpan + 2 * kTileWidth) / kPageSlots];

  const Cell* keys(int slot) const { return pages[slot / kPageSlots] + slot % kPageSlots; }

  // Multiplies a row of scores by the keys' scales, or one of weights by the values'.
  void apply_scales(float* row, int begin, int end, bool of_values) const {
    if constexpr (kScaled<Cell>) {
      for (int slot = begin / kLanes * kLanes; slot < end; slot += kLanes) {
        auto* scales =
            reinterpret_cast<const uint16_t*>(pages[slot / kPageSlots] + cache.scales_offset());
        store(row + slot,
              load(row + slot) * load_f16(scales + of_values * kPageSlots + slot % kPageSlots));
      }
    }
  }
};

using SpanScores = float[kSpan];

// `packed` holds the queries as [head_dim][Rows].
template <int Rows, class Cell>
void score_keys(SpanScores* scores, const float* packed, const SpanPages<Cell>& span, int begin,
                int end) {
  int head_dim = span.cache.head_dim, values_offset = span.cache.values_offset();
  for (int slot = begin / kTileWidth * kTileWidth; slot < end; slot += kTileWidth) {
    const Cell *keys[kTilePanels], *next_keys[kTilePanels];
    for (int p = 0; p < kTilePanels; ++p) {
      keys[p] = span.keys(slot + p * kLanes);
      next_keys[p] = span.keys(slot + kTileWidth + p * kLanes);
    }
    Vec sums[Rows][kTilePanels] = {};
#pragma GCC unroll 2
    for (int d = 0; d < head_dim; ++d) {
      // Pages are too short for the hardware to prefetch. A line holds two dimensions, so take
      // turns between the next keys and these keys' values.
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; p += kPageSlots / kLanes) {
        __builtin_prefetch((d % 2 ? keys[p] + values_offset : next_keys[p]) + d * kPageSlots, 0, 2);
      }
      multiply_add(
          sums, [&](int r) { return packed[d * Rows + r]; },
          [&](int p) { return load_cells(keys[p] + d * kPageSlots); });
    }
    TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        store(scores[r] + slot + p * kLanes, sums[r][p]);
      }
    }
  }
}

// Turns the scores from `begin` to `end` into weights, zero outside `seen_begin` to `seen_end`.
inline void soften(float* scores, int begin, int end, int seen_begin, int seen_end, float& peak,
                   float& total) {
  begin = begin / kLanes * kLanes;
  end = round_up(end, kLanes);
  for (int slot = begin; slot < std::min(seen_begin, end); ++slot) scores[slot] = -kInfinity;
  for (int slot = std::max(seen_end, begin); slot < end; ++slot) scores[slot] = -kInfinity;
  Vec peaks = broadcast(-kInfinity), totals{};
  for (int slot = begin; slot < end; slot += kLanes) peaks = max(load(scores + slot), peaks);
  float best = max_lanes(peaks);
  for (int slot = begin; slot < end; slot += kLanes) {
    Vec weights = exp_negative(load(scores + slot) - best);
    store(scores + slot, weights);
    totals += weights;
  }
  peak = best;
  total = sum_lanes(totals);
}

template <int Rows, class Cell>
void weigh_values(const Partials& out, const SpanScores* weights, const SpanPages<Cell>& span,
                  int begin, int end) {
  int stride = KvCache::value_stride(span.cache.head_dim), offset = span.cache.values_offset();
  for (int d = 0; d < span.cache.head_dim; d += kTileWidth) {
    Vec sums[Rows][kTilePanels] = {};
    for (int slot = begin; slot < end;) {
      const Cell* values = span.pages[slot / kPageSlots] + offset + slot % kPageSlots * stride + d;
      for (int stop = std::min(end, round_up(slot + 1, kPageSlots)); slot < stop; ++slot) {
        multiply_add(
            sums, [&](int r) { return weights[r][slot]; },
            [&](int p) { return load_cells(values + p * kLanes); });
        values += stride;
      }
    }
    TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
      TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        store(out.values(r) + d + p * kLanes, sums[r][p]);
      }
    }
  }
}

// `packed` is room for Rows * head_dim floats.
template <int Rows, class Cell>
__attribute__((noinline)) void attend_tile(const Partials& out, const Query* queries,
                                           const SpanPages<Cell>& span, float scale,
                                           float* packed) {
  int begin = kSpan, end = 0;
  for (int r = 0; r < Rows; ++r) {
    begin = std::min(begin, std::max(queries[r].begin - span.start, 0));
    end = std::max(end, std::min(queries[r].end - span.start, kSpan));
  }
  if (begin >= end) return out.clear(Rows);
  for (int d = 0; d < span.cache.head_dim; ++d)
    for (int r = 0; r < Rows; ++r) packed[d * Rows + r] = queries[r].values[d] * scale;

  alignas(kCacheLine) SpanScores scores[Rows];
  score_keys<Rows>(scores, packed, span, begin, end);
  for (int r = 0; r < Rows; ++r) {
    span.apply_scales(scores[r], begin, end, false);
    soften(scores[r], begin, end, queries[r].begin - span.start, queries[r].end - span.start,
           out.peak(r), out.total(r));
    span.apply_scales(scores[r], begin, end, true);
  }
  weigh_values<Rows>(out, scores, span, begin, end);
}

}  // namespace treadle::TREADLE_ISA
