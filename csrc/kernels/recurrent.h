// The operations that carry a state from each token to the next: a causal convolution, and the
// gated delta rule. Both go token by token, so a result does not depend on where chunks are cut.
//
// A state never advances past a draft token. Those tokens' inputs go to the slot's log, and the
// next step begins by replaying the ones that were accepted.
#pragma once

#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kStateStrip = StateCache::kStripWidth;

// Calls body(chunk, its first row, part, scratch), in parallel, for each of every chunk's parts.
// It first checks that `layer` holds `state_size` floats, and logs `input_size` for each token.
inline void for_each_chunk_part(const OpContext& ctx, int num_rows, int layer, size_t state_size,
                                size_t input_size, int num_parts, auto body) {
  require(ctx.states && layer >= 0 && layer < ctx.states->num_layers, "no such recurrent layer");
  require(ctx.states->state(0, layer).size() == state_size, "the state does not fit the layer");
  const auto& chunks = ctx.batch.chunks;
  std::vector<int> first_rows = {0};
  for (const SequenceChunk& chunk : chunks) {
    size_t num_logged = std::max(chunk.start_pos - chunk.state.start,
                                 chunk.start_pos + chunk.num_tokens - chunk.state.end);
    require(num_logged * input_size <= ctx.states->log(0, layer).size(), "too many draft tokens");
    first_rows.push_back(first_rows.back() + chunk.num_tokens);
  }
  require(first_rows.back() == num_rows, "the chunks do not add up to the rows");
  ctx.counters.bytes += double(chunks.size() * state_size * sizeof(float));
  ctx.pool.for_each(int(chunks.size()) * num_parts, [&](int task, Scratch& scratch) {
    body(chunks[task / num_parts], first_rows[task / num_parts], task % num_parts, scratch);
  });
}

// Convolves each column of `in` with its own taps, over the token and those before it. `weights` is
// [taps][columns], oldest first, and `bias` may be empty. The state is the latest taps - 1 inputs.
inline void causal_conv(const OpContext& ctx, const Tensor& out, const Tensor& in,
                        const Floats& weights, const Floats& bias, int layer, bool applies_silu) {
  constexpr int kColumnsPerTask = 256, kMaxTaps = 64;
  size_t width = in.width(), stride = round_up(width, kStateStrip);
  int num_kept = int(weights.size() / width) - 1;
  require(num_kept > 0 && num_kept < kMaxTaps && weights.size() % width == 0 &&
              out.width() == in.width() && (bias.empty() || bias.size() == width),
          "causal_conv: wrong width");
  out.resize(in.rows());
  auto convolve = [&](const SequenceChunk& chunk, int first_row, int part, Scratch& scratch) {
    const StatePlan& plan = chunk.state;
    int column = part * kColumnsPerTask, count = std::min(kColumnsPerTask, int(width) - column);
    int num_earlier = num_kept + chunk.start_pos - plan.start;
    auto state_row = [&](int slot, int row) {
      return &ctx.states->state(slot, layer)[row * stride + column];
    };
    auto log_row = [&](int row) {
      return &ctx.states->log(plan.slot, layer)[row * width + column];
    };

    float* earlier = scratch.get<float>(size_t(num_earlier) * count);
    for (int i = 0; i < num_earlier; ++i) {
      if (i >= num_kept) std::copy_n(log_row(i - num_kept), count, earlier + i * count);
      else if (plan.start) std::copy_n(state_row(plan.source, i), count, earlier + i * count);
      else std::fill_n(earlier + i * count, count, 0.f);
    }
    auto input = [&](int position) -> const float* {
      int row = position - chunk.start_pos;
      return row < 0 ? earlier + (num_earlier + row) * count : in[first_row + row] + column;
    };
    for (int row = 0; row < chunk.num_tokens; ++row) {
      int position = chunk.start_pos + row;
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap <= num_kept; ++tap) inputs[tap] = input(position - num_kept + tap);
      // Rows lie too far apart for the hardware prefetcher.
      int later_row = first_row + std::min(row + 2, chunk.num_tokens - 1);
      for (int i = 0; i < count; i += kLanes) {
        __builtin_prefetch(in[later_row] + column + i);
        __builtin_prefetch(out[later_row] + column + i, 1);
        VecF32 sum = bias.empty() ? VecF32{} : load_partial(&bias[column + i], count - i);
        for (int tap = 0; tap <= num_kept; ++tap) {
          sum = fma(load_partial(inputs[tap] + i, count - i),
                    load_partial(&weights[tap * width + column + i], count - i), sum);
        }
        store_partial(out[first_row + row] + column + i, count - i, applies_silu ? silu(sum) : sum);
      }
      if (position >= plan.end) std::copy_n(input(position), count, log_row(position - plan.end));
    }
    auto save = [&](int position, int slot) {
      for (int i = 0; i < num_kept; ++i)
        std::copy_n(input(position - num_kept + i), count, state_row(slot, i));
    };
    for (auto [position, slot] : plan.snapshots) save(position, slot);
    save(plan.end, plan.slot);
  };
  for_each_chunk_part(ctx, in.rows(), layer, num_kept * stride, width,
                      ceil_div(in.width(), kColumnsPerTask), convolve);
}

// Runs the gated delta rule for one value head of one chunk. For each token, with a [key_dim]
// [value_dim] state S:
//
//   delta = beta * (v - decay * transpose(S) * k)
//   S     = decay * S + outer(k, delta)
//   out   = transpose(S) * q
//
// Columns of S are independent. They lie in strips, [strip][key_dim][kStateStrip], and each strip
// stays in L1 through all the tokens.
class DeltaRuleHead {
 public:
  // Returns the number of floats that are logged for a token: its key, value, decay and beta.
  static size_t input_size(int key_dim, int value_dim) { return key_dim + value_dim + 2; }

  DeltaRuleHead(const SequenceChunk& chunk, int key_dim, int value_dim, Scratch& scratch)
      : chunk_(chunk),
        plan_(chunk.state),
        stop_(chunk.start_pos + chunk.num_tokens),
        key_dim_(key_dim),
        value_dim_(value_dim),
        input_size_(input_size(key_dim, value_dim)),
        stride_(round_up(input_size_ + key_dim, kStateStrip)),
        strip_size_(key_dim * kStateStrip),
        draft_strip_(scratch.get<float>(strip_size_ + (stop_ - plan_.start) * stride_)) {}

  // Sets a token's inputs. It normalises the query and the key.
  void set_token(int position, const float* query, const float* key, const float* value,
                 float decay, float beta) const {
    float* target = inputs(position);
    normalise(target, key, 1);
    std::copy_n(value, value_dim_, target + key_dim_);
    target[input_size_ - 2] = decay, target[input_size_ - 1] = beta;
    normalise(target + input_size_, query, 1 / std::sqrt(float(key_dim_)));
  }

  // Takes the inputs of the accepted draft tokens from this head's log, and logs the new drafts.
  void exchange_log(float* log) const {
    for (int position = plan_.start; position < chunk_.start_pos; ++position) {
      std::copy_n(log + (position - plan_.start) * input_size_, input_size_, inputs(position));
      std::fill_n(inputs(position) + input_size_, key_dim_, 0.f);
    }
    for (int position = plan_.end; position < stop_; ++position)
      std::copy_n(inputs(position), input_size_, log + (position - plan_.end) * input_size_);
  }

  // Advances the state, which is at head_state(slot), and writes the results at output(row).
  void run(auto head_state, auto output) const {
    for (int column = 0; column < value_dim_; column += kPanels * kLanes) {
      size_t in_strip = column % kStateStrip,
             offset = column / kStateStrip * strip_size_ + in_strip;
      float* state = head_state(plan_.slot) + offset;
      const float* current = plan_.start ? head_state(plan_.source) + offset : state;
      if (!plan_.start) for_each_vector([&](size_t i) { store(state + i, VecF32{}); });

      VecF32 recalled[kPanels] = {}, results[kPanels];
      recall(recalled, current, inputs(plan_.start));
      for (int position = plan_.start; position < stop_; ++position) {
        float* target = position < plan_.end ? state : draft_strip_ + in_strip;
        update(target, std::exchange(current, target), recalled, results, position, column);
        if (int row = position - chunk_.start_pos; row >= 0) {
          if (position + 1 < stop_) prefetch_floats(output(row + 1) + column, kPanels * kLanes);
          for (int p = 0, first = column; p < kPanels; ++p, first += kLanes)
            store_partial(output(row) + first, value_dim_ - first, results[p]);
        }
        for (auto [snapshot_position, slot] : plan_.snapshots) {
          if (snapshot_position != position + 1) continue;
          float* snapshot = head_state(slot) + offset;
          for_each_vector([&](size_t i) { store(snapshot + i, load(state + i)); });
        }
      }
    }
  }

 private:
  static constexpr int kPanels = 2;  // vectors of columns that go through the tokens together

  // Returns a token's key, value, decay and beta, which its query follows.
  float* inputs(int position) const {
    return draft_strip_ + strip_size_ + (position - plan_.start) * stride_;
  }

  void normalise(float* target, const float* values, float length) const {
    float factor = length / std::sqrt(sum_of_squares(values, key_dim_) + 1e-6f);
    map(target, key_dim_, [=](VecF32 x) { return x * factor; }, values);
  }

  TREADLE_INLINE void for_each_vector(auto body) const {
    for (size_t row = 0; row < strip_size_; row += kStateStrip)
      for (int p = 0; p < kPanels; ++p) body(row + p * kLanes);
  }

  // Adds transpose(S) * key to `recalled`. This pass is the one that reads S from memory.
  TREADLE_INLINE void recall(VecF32 (&recalled)[kPanels], const float* state,
                             const float* key) const {
    for (int i = 0; i < key_dim_; ++i, state += kStateStrip) {
      TREADLE_UNROLL for (int p = 0; p < kPanels; ++p) {
        recalled[p] = fma(broadcast(key[i]), load(state + p * kLanes), recalled[p]);
      }
    }
  }

  // Applies one token. In the same pass, it does `recall` for the next token, with the same bits.
  // The first token's pass also prefetches the next strip.
  TREADLE_INLINE void update(float* target, const float* source, VecF32 (&recalled)[kPanels],
                             VecF32 (&results)[kPanels], int position, int column) const {
    const float *key = inputs(position), *query = key + input_size_,
                *next_key = inputs(std::min(position + 1, stop_ - 1));
    VecF32 decay = broadcast(key[input_size_ - 2]), deltas[kPanels];
    TREADLE_UNROLL for (int p = 0; p < kPanels; ++p) {
      int first = column + p * kLanes;
      VecF32 value = load_partial(key + key_dim_ + first, value_dim_ - first);
      deltas[p] = (value - decay * recalled[p]) * key[input_size_ - 1];
      recalled[p] = results[p] = VecF32{};
    }
    size_t ahead = position == plan_.start ? strip_size_ : 0;
    for (int i = 0, end = key_dim_; i < end; ++i, source += kStateStrip, target += kStateStrip) {
      VecF32 k = broadcast(key[i]), q = broadcast(query[i]), next_k = broadcast(next_key[i]);
      TREADLE_UNROLL for (int p = 0; p < kPanels; ++p) {
        __builtin_prefetch(source + ahead + p * kLanes, 0, 2);
        VecF32 updated = fma(k, deltas[p], load(source + p * kLanes) * decay);
        store(target + p * kLanes, updated);
        results[p] = fma(q, updated, results[p]);
        recalled[p] = fma(next_k, updated, recalled[p]);
      }
    }
  }

  const SequenceChunk& chunk_;
  const StatePlan& plan_;
  int stop_, key_dim_, value_dim_;
  size_t input_size_, stride_, strip_size_;
  float* draft_strip_;  // takes the state's place after `plan_.end`; the tokens' inputs follow it
};

// Runs the gated delta rule. A row of `qkv` has the query heads, the key heads and the value heads,
// and value head h uses those at key_heads[h]. A row of `gates` has each value head's b, and then
// each one's a. Beta is sigmoid(b), and the decay is exp(-exp(a_log) * softplus(a + dt_bias)).
inline void delta_rule(const OpContext& ctx, const Tensor& out, const Tensor& qkv,
                       const Tensor& gates, const Floats& a_log, const Floats& dt_bias,
                       const std::vector<int>& key_heads, int layer) {
  int num_heads = int(key_heads.size());
  require(num_heads > 0 && std::ranges::min(key_heads) >= 0 && a_log.size() == key_heads.size() &&
              dt_bias.size() == key_heads.size() && gates.width() == 2 * num_heads,
          "delta_rule: the heads differ");
  int keys_width = (qkv.width() - out.width()) / 2, value_dim = out.width() / num_heads,
      key_dim = keys_width / (std::ranges::max(key_heads) + 1);
  require(key_dim > 0 && value_dim > 0 && gates.rows() == qkv.rows(), "delta_rule: wrong shape");
  size_t head_size = size_t(key_dim) * round_up(value_dim, kStateStrip);
  out.resize(qkv.rows());
  auto run_head = [&](const SequenceChunk& chunk, int first_row, int head, Scratch& scratch) {
    DeltaRuleHead rule(chunk, key_dim, value_dim, scratch);
    float rate = std::exp(a_log[head]);
    for (int i = 0, row = first_row; i < chunk.num_tokens; ++i, ++row) {
      const float* query = qkv[row] + key_heads[head] * key_dim;
      if (i + 2 < chunk.num_tokens) {
        for (int part : {0, keys_width}) prefetch_floats(query + 2 * qkv.stride() + part, key_dim);
        prefetch_floats(qkv[row + 2] + 2 * keys_width + head * value_dim, value_dim);
      }
      float a = gates[row][num_heads + head] + dt_bias[head];
      float softplus = std::max(a, 0.f) + std::log1p(std::exp(-std::abs(a)));
      rule.set_token(chunk.start_pos + i, query, query + keys_width,
                     qkv[row] + 2 * keys_width + head * value_dim, std::exp(-rate * softplus),
                     1 / (1 + std::exp(-gates[row][head])));
    }
    std::span log = ctx.states->log(chunk.state.slot, layer);
    rule.exchange_log(log.data() + log.size() / num_heads * head);
    rule.run([&](int slot) { return &ctx.states->state(slot, layer)[head * head_size]; },
             [&](int row) { return out[first_row + row] + head * value_dim; });
  };
  for_each_chunk_part(ctx, qkv.rows(), layer, num_heads * head_size,
                      num_heads * DeltaRuleHead::input_size(key_dim, value_dim), num_heads,
                      run_head);
  ctx.counters.ops_in(Arithmetic::kFloat32) += 7. * qkv.rows() * key_dim * out.width();
}

}  // namespace treadle::TREADLE_ISA
