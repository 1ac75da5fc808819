// Paged attention. It writes the batch's keys and values to the KV cache, then divides the queries
// and the spans of their context among the threads. kernels/attention_span.h does the arithmetic.
#pragma once

#include "kernels/attention_span.h"

namespace treadle::TREADLE_ISA {

// This many queries go through the context together, so that a span is fetched once for them all.
inline constexpr int kQueryBlockSize = 48;
// The most scratch that partial results take at once, unless a single query block needs more.
inline constexpr size_t kMaxPartialBytes = 32 << 20;

// A block of queries that use the same KV head, with the range of spans that they attend to.
struct QueryBlock {
  int kv_head;
  std::span<const Query> queries;
  int first_span, end_span;

  // Returns the number of partial results that it has, at one for each query and span.
  size_t num_partials() const { return queries.size() * (end_span - first_span); }
};

// Computes one layer's attention over a cache that stores elements of type KvT. An object serves
// one call of `run`, and the batch's keys and values must already be in the cache.
template <class KvT>
class PagedAttention {
 public:
  PagedAttention(const OpContext& ctx, int layer, float scale, bool causal)
      : pool_(ctx.pool),
        batch_(ctx.batch),
        cache_(*ctx.cache),
        layer_(layer),
        scale_(scale),
        causal_(causal) {}

  // Writes the attention of `queries`, [tokens][heads * head_dim], to `out`, [tokens][heads *
  // value_dim]. A `window` of 0 means no sliding window. `partials` is scratch.
  void run(const Tensor& out, const Tensor& queries, int window, const Tensor& partials) {
    plan(out, queries, window);
    // With too few query blocks to keep the threads busy, their spans become the tasks.
    bool long_context = std::ranges::any_of(query_blocks_, [](const QueryBlock& block) {
      return block.end_span - block.first_span > 1;
    });
    if (long_context && int(query_blocks_.size()) < 4 * (pool_.size() - 1)) run_in_waves(partials);
    else run_by_query_block();
  }

 private:
  // Returns whether two chunks can read a span from the same pages: either they are one chunk, or
  // the whole span lies in a cached prefix that they share.
  bool shares_span(const SequenceChunk& a, const SequenceChunk& b, int span) const {
    if (&a == &b) return true;
    int start = span * kSpanSlots, end = start + kSpanSlots;
    if (a.start_pos < end || b.start_pos < end) return false;
    int first_block = start / cache_.block_size, end_block = ceil_div(end, cache_.block_size);
    return std::equal(a.block_table.begin() + first_block, a.block_table.begin() + end_block,
                      b.block_table.begin() + first_block);
  }

  // Makes a Query for each head of each token, and groups them into blocks. Neighbouring sequences
  // that share their first span may share a block.
  void plan(const Tensor& out, const Tensor& queries, int window) {
    int head_dim = cache_.head_dim,
        queries_per_kv_head = queries.width() / head_dim / cache_.num_kv_heads;
    // Blocks point into `queries_`, so it must not reallocate.
    queries_.reserve(size_t(queries.rows()) * cache_.num_kv_heads * queries_per_kv_head);
    for (int kv_head = 0; kv_head < cache_.num_kv_heads; ++kv_head) {
      size_t first_unassigned = queries_.size();
      for (int row = 0; const SequenceChunk& chunk : batch_.chunks) {
        for (int end = chunk.start_pos + 1; end <= chunk.start_pos + chunk.num_tokens;
             ++end, ++row) {
          int begin = window > 0 ? std::max(end - window, 0) : 0;
          for (int query_head = kv_head * queries_per_kv_head;
               query_head < (kv_head + 1) * queries_per_kv_head; ++query_head) {
            queries_.push_back({queries[row] + query_head * head_dim,
                                out[row] + query_head * cache_.value_dim, &chunk, begin,
                                causal_ ? end : chunk.start_pos + chunk.num_tokens});
          }
        }
        if (&chunk != &batch_.chunks.back() && shares_span(chunk, (&chunk)[1], 0)) continue;
        add_query_blocks(
            kv_head, std::span(queries_).subspan(std::exchange(first_unassigned, queries_.size())));
      }
    }
  }

  // Splits queries of one KV head into blocks of up to kQueryBlockSize, and appends those.
  void add_query_blocks(int kv_head, std::span<const Query> queries) {
    for (size_t first = 0; first < queries.size(); first += kQueryBlockSize) {
      auto block_queries =
          queries.subspan(first, std::min<size_t>(kQueryBlockSize, queries.size() - first));
      int begin = std::ranges::min(block_queries, {}, &Query::begin).begin;
      int end = std::ranges::max(block_queries, {}, &Query::end).end;
      query_blocks_.push_back(
          {kv_head, block_queries, begin / kSpanSlots, ceil_div(end, kSpanSlots)});
    }
  }

  // The scratch of `attend_span` holds a tile's queries, then a latent span's values. These return
  // the size of the first part and of the whole, in floats.
  int query_scratch_floats() const { return kTileRows * KvCache::value_stride(cache_.head_dim); }
  int scratch_floats() const {
    return query_scratch_floats() + kSpanSlots * KvCache::value_stride(cache_.latent_dim) / 2;
  }

  // Looks up a span's pages in the chunk's block table. For a latent cache, it also transposes the
  // span's values into `latent_values`.
  SpanPages<KvT> find_pages(int kv_head, const SequenceChunk& chunk, int span,
                            float* latent_values) const {
    SpanPages<KvT> result{cache_, span * kSpanSlots, {}, {}};
    int last_position = chunk.start_pos + chunk.num_tokens - 1,
        stride = KvCache::value_stride(cache_.latent_dim);
    for (int i = 0; i < int(std::size(result.pages)); ++i) {
      int position = result.start + i * kPageSlots;
      if (position > last_position && i > 0) {
        result.pages[i] = result.pages[i - 1];
        continue;
      }
      result.pages[i] = reinterpret_cast<const KvT*>(
          cache_.page(layer_, kv_head, chunk, std::min(position, last_position)));
      if (i >= int(std::size(result.values))) continue;
      result.values[i] = result.pages[i] + cache_.values_offset();
      if constexpr (!kIsQuantisedKv<KvT>) {
        if (!cache_.latent_dim) continue;
        KvT* values = reinterpret_cast<KvT*>(latent_values) + i * kPageSlots * stride;
        transpose_latent_values(values, result.pages[i], stride);
        result.values[i] = values;
      }
    }
    return result;
  }

  // Writes the partial results of a block's queries over one span to `out`. Queries that share the
  // span's pages are computed together, a tile at a time.
  void attend_span(const PartialResults& out, const QueryBlock& block, int span,
                   float* scratch) const {
    VecF32* packed_queries = reinterpret_cast<VecF32*>(scratch);
    auto queries = block.queries;
    for (int first = 0, stop; first < int(queries.size()); first = stop) {
      const SequenceChunk& chunk = *queries[first].chunk;
      for (stop = first + 1; stop < int(queries.size()); ++stop)
        if (!shares_span(*queries[stop - 1].chunk, *queries[stop].chunk, span)) break;
      SpanPages<KvT> pages =
          find_pages(block.kv_head, chunk, span, scratch + query_scratch_floats());
      split_evenly(stop - first, kTileRows, [&](int row, int num_rows) {
        dispatch_constant<kTileRows>(num_rows, [&](auto rows) {
          attend_tile<rows()>(out.offset_by(first + row), &queries[first + row], pages, scale_,
                              packed_queries);
        });
      });
    }
  }

  // Runs one task for each query block, which goes through its spans and merges them in order.
  void run_by_query_block() const {
    pool_.for_each(int(query_blocks_.size()), [&](int task, Scratch& scratch) {
      const QueryBlock& block = query_blocks_[task];
      int num_rows = int(block.queries.size()), value_dim = cache_.value_dim;
      PartialResults merged(
          scratch.get<float>(2 * num_rows * PartialResults::stride(value_dim) + scratch_floats()),
          value_dim);
      PartialResults current = merged.offset_by(num_rows);
      attend_span(merged, block, block.first_span, current.values(num_rows));
      for (int span = block.first_span + 1; span < block.end_span; ++span) {
        attend_span(current, block, span, current.values(num_rows));
        merged.merge(current, num_rows);
      }
      merged.write_output(block.queries);
    });
  }

  // Calls `run_split_kv` for as many query blocks at a time as kMaxPartialBytes has room for.
  void run_in_waves(const Tensor& storage) const {
    size_t max_partials = kMaxPartialBytes / (storage.width() * sizeof(float));
    for (auto first = query_blocks_.begin(), end = first; first != query_blocks_.end();
         first = end) {
      size_t num_partials = end++->num_partials();
      while (end != query_blocks_.end() && (num_partials += end->num_partials()) <= max_partials)
        ++end;
      run_split_kv({first, end}, storage);
    }
  }

  // Runs one task for each span of each query block, as flash decoding does, then merges each
  // block's spans in order. `storage` holds all the partial results.
  void run_split_kv(std::span<const QueryBlock> blocks, const Tensor& storage) const {
    struct SpanTask {
      const QueryBlock* block;
      int span, row;
    };
    std::vector<SpanTask> span_tasks;
    std::vector<int> first_rows;
    int num_rows = 0;
    for (const QueryBlock& block : blocks) {
      first_rows.push_back(num_rows);
      for (int span = block.first_span; span < block.end_span; ++span) {
        span_tasks.push_back({&block, span, num_rows});
        num_rows += int(block.queries.size());
      }
    }
    storage.resize(num_rows);
    PartialResults partials(storage[0], cache_.value_dim);
    pool_.for_each(int(span_tasks.size()), [&](int task, Scratch& scratch) {
      auto [block, span, row] = span_tasks[task];
      attend_span(partials.offset_by(row), *block, span, scratch.get<float>(scratch_floats()));
    });
    pool_.for_each(int(blocks.size()), [&](int task, Scratch&) {
      const QueryBlock& block = blocks[task];
      int num_queries = int(block.queries.size());
      PartialResults merged = partials.offset_by(first_rows[task]);
      for (int i = 1; i < block.end_span - block.first_span; ++i)
        merged.merge(merged.offset_by(i * num_queries), num_queries);
      merged.write_output(block.queries);
    });
  }

  ThreadPool& pool_;
  const Batch& batch_;
  const KvCache& cache_;
  int layer_;
  float scale_;
  bool causal_;
  std::vector<Query> queries_;
  std::vector<QueryBlock> query_blocks_;
};

// Adds an attention call's cache reads and arithmetic to the profiler's counters.
inline void count_attention_work(const OpContext& ctx, int window, int num_query_heads) {
  const KvCache& cache = *ctx.cache;
  auto num_visible = [&](double positions) {
    return window ? std::min<double>(positions, window) : positions;
  };
  for (const SequenceChunk& chunk : ctx.batch.chunks) {
    ctx.counters.bytes +=
        num_visible(chunk.start_pos + chunk.num_tokens) * cache.num_kv_heads * cache.slot_bytes();
    ctx.counters.float_ops += 2 * num_visible(chunk.start_pos + (chunk.num_tokens + 1) / 2.) *
                              chunk.num_tokens * num_query_heads *
                              (cache.head_dim + cache.value_dim);
  }
}

// Writes `keys` and `values`, each [tokens][kv_heads * head_dim], to one layer of the cache, then
// attends with `queries`.
inline void cache_and_attend(const OpContext& ctx, const Tensor& out, const Tensor& queries,
                             const Tensor& keys, const Tensor& values, int layer, float scale,
                             int window, bool causal) {
  require(ctx.cache && layer >= 0 && layer < ctx.cache->num_layers,
          "attention: no such cache layer");
  const KvCache& cache = *ctx.cache;
  int head_dim = cache.head_dim, kv_width = cache.num_kv_heads * head_dim,
      num_tokens = int(ctx.batch.tokens.size());
  require(keys.width() == kv_width && values.width() == kv_width &&
              queries.width() % kv_width == 0 &&
              out.width() == queries.width() / head_dim * cache.value_dim,
          "attention: wrong width");
  require(queries.rows() == num_tokens && keys.rows() == num_tokens && values.rows() == num_tokens,
          "attention: the rows differ");
  out.resize(num_tokens);
  Tensor partials(PartialResults::stride(cache.value_dim), ctx.temporaries[0]);
  if (cache.dtype == KvDtype::kInt8) {
    Tensor rotated_keys(kv_width, ctx.temporaries[1]),
        rotated_queries(out.width(), ctx.temporaries[1]);
    rotate_heads(ctx, rotated_keys, keys, head_dim);
    write_cache<int8_t>(ctx, layer, rotated_keys, values);
    rotate_heads(ctx, rotated_queries, queries, head_dim);
    PagedAttention<int8_t>(ctx, layer, scale, causal).run(out, rotated_queries, window, partials);
  } else if (cache.dtype == KvDtype::kInt16) {
    write_cache<int16_t>(ctx, layer, keys, values);
    PagedAttention<int16_t>(ctx, layer, scale, causal).run(out, queries, window, partials);
  } else {
    write_cache<uint16_t>(ctx, layer, keys, values);
    PagedAttention<uint16_t>(ctx, layer, scale, causal).run(out, queries, window, partials);
  }
  count_attention_work(ctx, window, queries.width() / head_dim);
}

// Caches the keys and values, then computes causal attention over the last `window` positions, or
// over all of them if `window` is 0.
inline void attention(const OpContext& ctx, const Tensor& out, const Tensor& queries,
                      const Tensor& keys, const Tensor& values, int layer, float scale,
                      int window) {
  cache_and_attend(ctx, out, queries, keys, values, layer, scale, window, true);
}

// Computes causal multi-head latent attention (MLA). Each token caches one latent, which is the key
// for every head, and whose first `latent_dim` elements are the value.
inline void latent_attention(const OpContext& ctx, const Tensor& out, const Tensor& queries,
                             const Tensor& latents, int layer, float scale) {
  cache_and_attend(ctx, out, queries, latents, latents, layer, scale, 0, true);
}

// Computes a vision encoder's bidirectional attention, within each of the batch's chunks if
// `windowed` and otherwise over all rows. Each window, or the whole image, becomes a sequence in a
// temporary KV cache.
inline void patch_attention(const OpContext& ctx, const Tensor& out, const Tensor& queries,
                            const Tensor& keys, const Tensor& values, int num_heads, float scale,
                            bool windowed) {
  require(num_heads > 0, "patch_attention: no heads");
  Batch batch;
  batch.tokens.resize(queries.rows());
  batch.chunks = windowed ? ctx.batch.chunks : std::vector<SequenceChunk>{{0, queries.rows(), {}}};
  int num_blocks = 0;
  for (SequenceChunk& chunk : batch.chunks)
    while (int(chunk.block_table.size()) * kPageSlots < chunk.num_tokens)
      chunk.block_table.push_back(num_blocks++);
  KvCache cache(1, num_heads, keys.width() / num_heads, 0, KvDtype::kFloat16, num_blocks,
                kPageSlots);
  cache.validate(batch);
  cache_and_attend({ctx.pool, batch, &cache, ctx.temporaries, ctx.scratch, ctx.counters}, out,
                   queries, keys, values, 0, scale, 0, false);
}

}  // namespace treadle::TREADLE_ISA
