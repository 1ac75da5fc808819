// Paged attention: writes the batch into the cache, then shares out the reading.
#pragma once

#include "kernels/attention_span.h"

namespace treadle::TREADLE_ISA {

// Queries that go through the context together, so that a span is fetched once for them all.
inline constexpr int kBundleQueries = 48;

struct Bundle {
  int head;  // of the cache
  std::span<const Query> queries;
  int first_span, end_span;
};

template <class Cell>
class Attention {
 public:
  Attention(const Step& step, int layer, float scale, bool causal = true)
      : pool_(step.pool),
        batch_(step.batch),
        cache_(*step.cache),
        layer_(layer),
        scale_(scale),
        causal_(causal) {}

  void read(const Tensor& out, const Tensor& queries, int window, const Tensor& partials) {
    plan(out, queries, window);
    // With too few bundles to keep the threads busy, their spans become the tasks.
    bool long_context = std::ranges::any_of(
        bundles_, [](const Bundle& bundle) { return bundle.end_span - bundle.first_span > 1; });
    if (long_context && int(bundles_.size()) < 4 * (pool_.size() - 1)) read_by_span(partials);
    else read_by_bundle();
  }

 private:
  // Whether two sequences hold the whole of a span in the same blocks: a cached prefix.
  bool share_span(const Chunk& a, const Chunk& b, int span) const {
    if (&a == &b) return true;
    int start = span * kSpan, end = start + kSpan;
    if (a.start < end || b.start < end) return false;
    int first = start / cache_.block_size, last = ceil_div(end, cache_.block_size);
    return std::equal(a.blocks.begin() + first, a.blocks.begin() + last, b.blocks.begin() + first);
  }

  void plan(const Tensor& out, const Tensor& queries, int window) {
    int size = cache_.head_dim, group = queries.width() / size / cache_.heads;
    queries_.reserve(size_t(queries.rows()) * cache_.heads * group);  // bundles point into it
    for (int head = 0; head < cache_.heads; ++head) {
      size_t unbundled = queries_.size();
      for (int row = 0; const Chunk& chunk : batch_.chunks) {
        for (int end = chunk.start + 1; end <= chunk.start + chunk.count; ++end, ++row) {
          int begin = window > 0 ? std::max(end - window, 0) : 0;
          for (int own = head * group; own < (head + 1) * group; ++own) {
            queries_.push_back({queries[row] + own * size, out[row] + own * cache_.value_dim,
                                &chunk, begin, causal_ ? end : chunk.start + chunk.count});
          }
        }
        if (&chunk != &batch_.chunks.back() && share_span(chunk, (&chunk)[1], 0)) continue;
        bundle(head, std::span(queries_).subspan(std::exchange(unbundled, queries_.size())));
      }
    }
  }

  void bundle(int head, std::span<const Query> queries) {
    for (size_t first = 0; first < queries.size(); first += kBundleQueries) {
      auto members =
          queries.subspan(first, std::min<size_t>(kBundleQueries, queries.size() - first));
      int begin = std::ranges::min(members, {}, &Query::begin).begin;
      int end = std::ranges::max(members, {}, &Query::end).end;
      bundles_.push_back({head, members, begin / kSpan, ceil_div(end, kSpan)});
    }
  }

  // Floats of working memory for `attend`: a tile's queries, then a latent span's values.
  int queries_room() const { return kTileRows * KvCache::value_stride(cache_.head_dim); }
  int room() const { return queries_room() + kSpan * KvCache::value_stride(cache_.latent_dim) / 2; }

  SpanPages<Cell> find_pages(int head, const Chunk& chunk, int span, float* unpacked) const {
    SpanPages<Cell> found{cache_, span * kSpan, {}, {}};
    int last = chunk.start + chunk.count - 1, stride = KvCache::value_stride(cache_.latent_dim);
    for (int i = 0; i < int(std::size(found.pages)); ++i) {
      int position = found.start + i * kPageSlots;
      if (position > last && i > 0) {
        found.pages[i] = found.pages[i - 1];
        continue;
      }
      found.pages[i] =
          reinterpret_cast<const Cell*>(cache_.page(layer_, head, chunk, std::min(position, last)));
      if (i >= int(std::size(found.values))) continue;
      found.values[i] = found.pages[i] + cache_.values_offset();
      if constexpr (!kScaled<Cell>) {
        if (!cache_.latent_dim) continue;
        Cell* values = reinterpret_cast<Cell*>(unpacked) + i * kPageSlots * stride;
        unpack_values(values, found.pages[i], stride);
        found.values[i] = values;
      }
    }
    return found;
  }

  void attend(const Partials& out, const Bundle& bundle, int span, float* room) const {
    Vec* packed = reinterpret_cast<Vec*>(room);
    auto queries = bundle.queries;
    for (int first = 0, stop; first < int(queries.size()); first = stop) {
      const Chunk& chunk = *queries[first].chunk;
      for (stop = first + 1; stop < int(queries.size()); ++stop)
        if (!share_span(*queries[stop - 1].chunk, *queries[stop].chunk, span)) break;
      SpanPages<Cell> pages = find_pages(bundle.head, chunk, span, room + queries_room());
      for_even_runs(stop - first, kTileRows, [&](int row, int count) {
        with_constant<kTileRows>(count, [&](auto rows) {
          attend_tile<rows()>(out.from(first + row), &queries[first + row], pages, scale_, packed);
        });
      });
    }
  }

  void read_by_bundle() const {
    pool_.for_each(int(bundles_.size()), [&](int task, Scratch& scratch) {
      const Bundle& bundle = bundles_[task];
      int rows = int(bundle.queries.size()), size = cache_.value_dim;
      Partials merged(scratch.get<float>(2 * rows * Partials::stride(size) + room()), size);
      Partials latest = merged.from(rows);
      attend(merged, bundle, bundle.first_span, latest.values(rows));
      for (int span = bundle.first_span + 1; span < bundle.end_span; ++span) {
        attend(latest, bundle, span, latest.values(rows));
        merged.merge(latest, rows);
      }
      merged.finish(bundle.queries);
    });
  }

  void read_by_span(const Tensor& storage) const {
    struct Piece {
      const Bundle* bundle;
      int span, row;
    };
    std::vector<Piece> pieces;
    std::vector<int> first_rows;
    int rows = 0;
    for (const Bundle& bundle : bundles_) {
      first_rows.push_back(rows);
      for (int span = bundle.first_span; span < bundle.end_span; ++span) {
        pieces.push_back({&bundle, span, rows});
        rows += int(bundle.queries.size());
      }
    }
    storage.resize(rows);
    Partials all(storage[0], cache_.value_dim);
    pool_.for_each(int(pieces.size()), [&](int task, Scratch& scratch) {
      auto [bundle, span, row] = pieces[task];
      attend(all.from(row), *bundle, span, scratch.get<float>(room()));
    });
    pool_.for_each(int(bundles_.size()), [&](int task, Scratch&) {
      const Bundle& bundle = bundles_[task];
      int count = int(bundle.queries.size());
      Partials merged = all.from(first_rows[task]);
      for (int later = 1; later < bundle.end_span - bundle.first_span; ++later)
        merged.merge(merged.from(later * count), count);
      merged.finish(bundle.queries);
    });
  }

  ThreadPool& pool_;
  const Batch& batch_;
  const KvCache& cache_;
  int layer_;
  float scale_;
  bool causal_;
  std::vector<Query> queries_;
  std::vector<Bundle> bundles_;
};

inline void count_attention(const Step& step, int window, int query_heads) {
  const KvCache& cache = *step.cache;
  auto seen = [&](double positions) {
    return window ? std::min<double>(positions, window) : positions;
  };
  for (const Chunk& chunk : step.batch.chunks) {
    step.work.bytes += seen(chunk.start + chunk.count) * cache.heads * cache.slot_bytes();
    step.work.float_operations += 2 * seen(chunk.start + (chunk.count + 1) / 2.) * chunk.count *
                                  query_heads * (cache.head_dim + cache.value_dim);
  }
}

inline void cache_and_attend(const Step& step, const Tensor& out, const Tensor& queries,
                             const Tensor& keys, const Tensor& values, int layer, float scale,
                             int window, bool causal) {
  require(step.cache && layer >= 0 && layer < step.cache->layers, "attention: no such cache layer");
  const KvCache& cache = *step.cache;
  int size = cache.head_dim, width = cache.heads * size, rows = int(step.batch.tokens.size());
  require(keys.width() == width && values.width() == width && queries.width() % width == 0 &&
              out.width() == queries.width() / size * cache.value_dim,
          "attention: wrong width");
  require(queries.rows() == rows && keys.rows() == rows && values.rows() == rows,
          "attention: the rows differ");
  out.resize(rows);
  Tensor partials(Partials::stride(cache.value_dim), step.temporaries[0]);
  if (cache.cells == Cells::kInt8) {
    Tensor rotated(width, step.temporaries[1]), rotated_queries(out.width(), step.temporaries[1]);
    rotate_heads(step, rotated, keys, size);
    write_cache<int8_t>(step, layer, rotated, values);
    rotate_heads(step, rotated_queries, queries, size);
    Attention<int8_t>(step, layer, scale).read(out, rotated_queries, window, partials);
  } else if (cache.cells == Cells::kInt16) {
    write_cache<int16_t>(step, layer, keys, values);
    Attention<int16_t>(step, layer, scale).read(out, queries, window, partials);
  } else {
    write_cache<uint16_t>(step, layer, keys, values);
    Attention<uint16_t>(step, layer, scale, causal).read(out, queries, window, partials);
  }
  count_attention(step, window, queries.width() / size);
}

inline void attention(const Step& step, const Tensor& out, const Tensor& queries,
                      const Tensor& keys, const Tensor& values, int layer, float scale,
                      int window) {
  cache_and_attend(step, out, queries, keys, values, layer, scale, window, true);
}

inline void latent_attention(const Step& step, const Tensor& out, const Tensor& queries,
                             const Tensor& latents, int layer, float scale) {
  cache_and_attend(step, out, queries, latents, latents, layer, scale, 0, true);
}

// An image's windows, or the whole of it, become the sequences of a cache that lasts one call.
inline void patch_attention(const Step& step, const Tensor& out, const Tensor& queries,
                            const Tensor& keys, const Tensor& values, int heads, float scale,
                            bool windowed) {
  require(heads > 0, "patch_attention: no heads");
  Batch batch;
  batch.tokens.resize(queries.rows());
  batch.chunks = windowed ? step.batch.chunks : std::vector<Chunk>{{0, queries.rows(), {}}};
  int blocks = 0;
  for (Chunk& chunk : batch.chunks)
    while (int(chunk.blocks.size()) * kPageSlots < chunk.count) chunk.blocks.push_back(blocks++);
  KvCache cache(1, heads, keys.width() / heads, 0, Cells::kFloat16, blocks, kPageSlots);
  cache.check(batch);
  cache_and_attend({step.pool, batch, &cache, step.temporaries, step.scratch, step.work}, out,
                   queries, keys, values, 0, scale, 0, false);
}

}  // namespace treadle::TREADLE_ISA
