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

// One head's pages for the span from `start`, and for the next. Entries past the last page repeat
// it, so that whole tiles can be read and fetched ahead. Pages are too short for the hardware to do
// that: scoring fetches this span's values, and weighing them fetches the next span's keys.
template <class Cell>
struct SpanPages {
  const KvCache& cache;
  int start;
  const Cell* pages[2 * kSpan / kPageSlots];
  const Cell* values[kSpan / kPageSlots];

  // Multiplies a row of scores by the keys' scales, or one of weights by the values'.
  void apply_scales(float* row, int begin, int end, bool of_values) const {
    if constexpr (kScaled<Cell>) {
      for (int slot = begin / kLanes * kLanes; slot < end; slot += kLanes) {
        auto* scales =
            reinterpret_cast<const uint16_t*>(pages[slot / kPageSlots] + cache.scales_offset());
        Vec scale = load_f16(scales + of_values * kPageSlots + slot % kPageSlots);
        store(row + slot, load(row + slot) * (scale * (1 / kUnit<Cell>)));
      }
    }
  }
};

using SpanScores = float[kSpan];

// `packed` holds the queries as [vector of dimensions][Rows], padded with zeros.
template <int Rows, class Cell>
void score_keys(SpanScores* scores, const Vec* packed, const SpanPages<Cell>& span, int begin,
                int end) {
  for (int slot = begin / kTileWidth * kTileWidth; slot < end; slot += kTileWidth) {
    const Cell *keys[kTileWidth / kPageSlots], *next[kTileWidth / kPageSlots];
    for (int page = 0; page < kTileWidth / kPageSlots; ++page) {
      keys[page] = span.pages[slot / kPageSlots + page];
      next[page] = span.pages[(slot + kTileWidth) / kPageSlots + page];
    }
    Vec sums[Rows][kTilePanels] = {};
    for (int d = 0, head_dim = span.cache.head_dim; d < head_dim; d += 4) {
      const float* queries =
          reinterpret_cast<const float*>(packed + d / kLanes * Rows) + d % kLanes;
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        for (int page = 0; page < kTileWidth / kPageSlots; ++page) {
          if (i % 2) __builtin_prefetch(keys[page] + (head_dim + d + i) * kPageSlots, 0, 2);
          else __builtin_prefetch(next[page] + (d + i) * kPageSlots);
        }
        multiply_add(
            sums, [&](int r) { return queries[r * kLanes + i]; },
            [&](int p) {
              return load_cells(keys[p * kLanes / kPageSlots] + (d + i) * kPageSlots +
                                p * kLanes % kPageSlots);
            });
      }
    }
    for_tile<Rows>([&](int r, int p) { store(scores[r] + slot + p * kLanes, sums[r][p]); });
  }
}

// Turns the scores from `begin` to `end` into weights, zero outside `seen_begin` to `seen_end`.
inline void soften(float* scores, int begin, int end, int seen_begin, int seen_end, float& peak,
                   float& total) {
  constexpr int kChains = 4, kStep = kChains * kLanes;  // side by side, to hide their latency
  begin = begin / kStep * kStep;
  end = round_up(end, kStep);
  for (int slot = begin; slot < std::min(seen_begin, end); ++slot) scores[slot] = -kInfinity;
  for (int slot = std::max(seen_end, begin); slot < end; ++slot) scores[slot] = -kInfinity;
  Vec peaks = broadcast(-kInfinity), totals{};
  for (float* at = scores + begin; at < scores + end; at += kStep) {
    Vec low = max(load(at), load(at + kLanes)),
        high = max(load(at + 2 * kLanes), load(at + 3 * kLanes));
    peaks = max(max(low, high), peaks);
  }
  float best = max_lanes(peaks);
  for (float* at = scores + begin; at < scores + end; at += kStep) {
    Vec weights[kChains];
    TREADLE_UNROLL for (int i = 0; i < kChains; ++i) weights[i] = load(at + i * kLanes) - best;
    exp_negative(weights);
    TREADLE_UNROLL for (int i = 0; i < kChains; ++i) {
      store(at + i * kLanes, weights[i]);
      totals += weights[i];
    }
  }
  peak = best;
  total = sum_lanes(totals);
}

template <int Rows, class Cell>
void weigh_values(const Partials& out, const SpanScores* weights, const SpanPages<Cell>& span,
                  int begin, int end) {
  int stride = KvCache::value_stride(span.cache.value_dim);
  for (int d = 0; d < span.cache.value_dim; d += kTileWidth) {
    Vec sums[Rows][kTilePanels] = {};
    for (int slot = begin; slot < end;) {
      const Cell* values = span.values[slot / kPageSlots] + slot % kPageSlots * stride + d;
      const Cell* next = span.pages[(slot + kSpan) / kPageSlots] + d * kPageSlots;
      for (int stop = std::min(end, round_up(slot + 1, kPageSlots)); slot < stop; ++slot) {
        __builtin_prefetch(next, 0, 2);
        next += kTileWidth;
        multiply_add(
            sums, [&](int r) { return weights[r][slot]; },
            [&](int p) { return load_cells(values + p * kLanes); });
        values += stride;
      }
    }
    for_tile<Rows>([&](int r, int p) { store(out.values(r) + d + p * kLanes, sums[r][p]); });
  }
}

template <int Rows, class Cell>
__attribute__((noinline)) void attend_tile(const Partials& out, const Query* queries,
                                           const SpanPages<Cell>& span, float scale, Vec* packed) {
  int begin = kSpan, end = 0;
  for (int r = 0; r < Rows; ++r) {
    begin = std::min(begin, std::max(queries[r].begin - span.start, 0));
    end = std::max(end, std::min(queries[r].end - span.start, kSpan));
  }
  if (begin >= end) return out.clear(Rows);
  for (int d = 0, size = span.cache.head_dim; d < size; d += kLanes)
    for (int r = 0; r < Rows; ++r)
      packed[d / kLanes * Rows + r] = load_some(queries[r].values + d, size - d) * scale;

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
