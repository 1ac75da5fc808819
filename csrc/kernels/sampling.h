// Samples tokens and computes log-probabilities, without sorting the vocabulary. A NaN logit is
// never chosen, nor is one of minus infinity. A row that has no other gives the token -1.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/rowwise.h"
#include "runtime/subnormals.h"

namespace treadle::TREADLE_ISA {

struct Candidate {
  float logit;
  int index;
};

// Orders candidates as a stable descending sort would: by logit, and then by lower index.
inline constexpr auto ranks_higher = [](const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.index < b.index;
};

// Loads kLanes logits from `index` on. Lanes past the end are minus infinity.
TREADLE_INLINE VecF32 load_logits(std::span<const float> logits, int index) {
  return load_partial(logits.data() + index, int(logits.size()) - index, -kInfinity);
}

// Returns the largest logit, ignoring NaN.
inline float max_logit(std::span<const float> logits) {
  VecF32 maxima[4];
  std::ranges::fill(maxima, broadcast(-kInfinity));
  for (int i = 0; i < int(logits.size()); i += 4 * kLanes) {
    TREADLE_UNROLL for (int j = 0; j < 4; ++j) {
      maxima[j] = max(load_logits(logits, i + j * kLanes), maxima[j]);
    }
  }
  return reduce_max(max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3])));
}

// Returns the logits in [low, high], in index order.
inline std::vector<Candidate> collect_in_range(std::span<const float> logits, float low,
                                               float high) {
  std::vector<Candidate> candidates;
  candidates.reserve(128);
  int size = int(logits.size());
  for (int i = 0; i < size; i += kLanes) {
    VecF32 x = load_logits(logits, i);
    if (!any_lane((x >= low) & (x <= high))) continue;
    for (int j = i; j < std::min(i + kLanes, size); ++j)
      if (logits[j] >= low && logits[j] <= high) candidates.push_back({logits[j], j});
  }
  return candidates;
}

// Returns the index of the first largest logit, or -1 if each is NaN or minus infinity.
inline int argmax(std::span<const float> logits) {
  float maximum = max_logit(logits);
  return maximum == -kInfinity ? -1 : collect_in_range(logits, maximum, maximum).front().index;
}

// Returns the k-th largest value, or minus infinity if there are fewer than k. Reorders `values`.
inline float kth_largest(Floats& values, int k) {
  if (size_t(k) > values.size()) return -kInfinity;
  std::ranges::nth_element(values, values.begin() + (k - 1), std::greater());
  return values[k - 1];
}

// Returns the k largest logits and any that tie with the last, in index order. It first takes the
// maxima of at least 2k disjoint groups. The k-th largest of those is a lower bound for the result,
// and few other logits pass it.
inline std::vector<Candidate> top_k(std::span<const float> logits, int k) {
  int size = int(logits.size()), num_groups = round_up(2 * std::min(k, size), kLanes);
  Floats values(num_groups, -kInfinity);
  for (int start = 0; start < size; start += num_groups)
    for (int i = 0; i < std::min(num_groups, size - start); i += kLanes)
      store(&values[i], max(load_logits(logits, start + i), load(&values[i])));
  auto candidates = collect_in_range(logits, kth_largest(values, k), kInfinity);
  values.clear();
  for (Candidate candidate : candidates) values.push_back(candidate.logit);
  float threshold = kth_largest(values, k);
  std::erase_if(candidates, [=](Candidate candidate) { return candidate.logit < threshold; });
  return candidates;
}

// Sums are taken in floats over chunks of this many values, and in a double across the chunks.
inline constexpr int kSumChunk = 32 * kLanes;
// Returns the sum of all lanes of term(i), for i from `begin` up to `end` in steps of kLanes.
TREADLE_INLINE double sum_terms(int begin, int end, auto term) {
  double total = 0;
  for (int start = begin; start < end; start += kSumChunk) {
    VecF32 sums{};
    for (int i = start; i < std::min(start + kSumChunk, end); i += kLanes) sums += term(i);
    total += reduce_sum(sums);
  }
  return total;
}

// Writes a row's adjusted logits to `out`, and returns them.
inline std::span<const float> adjust_logits(float* out, std::span<const float> logits,
                                            const LogitAdjustments& adjustments) {
  auto [penalty, seen_tokens, biased_tokens, biases, banned_tokens, mask] = adjustments;
  require(biases.size() == biased_tokens.size(), "one bias is needed for each token");
  size_t size = logits.size();
  std::ranges::copy(logits, out);
  for (size_t token : seen_tokens)
    if (token < size) out[token] = out[token] > 0 ? out[token] / penalty : out[token] * penalty;
  for (size_t i = 0; i < biases.size(); ++i)
    if (size_t token = biased_tokens[i]; token < size) out[token] += biases[i];
  for (size_t token : banned_tokens)
    if (token < size) out[token] = -kInfinity;
  if (!mask.empty()) {
    size_t num_known = std::min(mask.size(), size);
    auto* is_allowed = reinterpret_cast<const uint8_t*>(mask.data());  // bools do not vectorise
    for (size_t i = 0; i < num_known; ++i) out[i] = is_allowed[i] ? out[i] : -kInfinity;
    std::fill(out + num_known, out + size, -kInfinity);
  }
  return {out, size};
}

// Holds one row's unnormalised probabilities after temperature, top-k, top-p and min-p, in that
// order. They live in `weights`, which must have room for the row in whole vectors. With a pool,
// the passes over the row run in parallel. Their sums are kept by chunk, so no bit changes.
class FilteredDistribution {
 public:
  FilteredDistribution(std::span<const float> logits, const SamplingMetadata& sampling,
                       float* weights, ThreadPool* pool = nullptr)
      : logits_(logits), weights_(weights), pool_(pool) {
    if (sampling.top_k > 0 && size_t(sampling.top_k) < logits.size()) {
      top_k_candidates_ = top_k(logits, sampling.top_k);
      for (Candidate candidate : top_k_candidates_) top_k_logits_.push_back(candidate.logit);
      logits_ = top_k_logits_;
    }
    size_ = int(logits_.size());
    masses_.resize(ceil_div(size_, kSumChunk));
    Floats maxima(masses_.size());
    for_each_chunk([&](int chunk, int begin, int end) {
      maxima[chunk] = max_logit(logits_.subspan(begin, end - begin));
    });
    float maximum = max_logit(maxima),
          inverse_temperature = std::min(1 / sampling.temperature, 1e30f);
    set_weights([=](VecF32 logit, const float*) {
      return exp_nonpositive((logit - maximum) * inverse_temperature);
    });
    if (sampling.top_p < 1 && std::isfinite(maximum)) apply_top_p(sampling, maximum);
    if (float min_p = sampling.min_p; min_p > 0)
      set_weights(
          [=](VecF32, const float* old) { return load(old) >= min_p ? load(old) : VecF32{}; });
  }

  // Returns the token at which the cumulative distribution, in token order, passes `uniform`.
  // Returns -1 if no token has any weight.
  int sample_token(double uniform) const {
    double remaining = uniform * total(masses_);
    int start = 0;
    for (int chunk = 0; chunk < int(masses_.size()); ++chunk) {
      if (masses_[chunk] == 0) continue;
      start = chunk * kSumChunk;
      if (remaining < masses_[chunk]) break;
      remaining -= masses_[chunk];
    }
    int chosen = -1;
    for (int i = start; i < std::min(start + kSumChunk, size_) && remaining >= 0; ++i)
      if (weights_[i] > 0) chosen = token_at(i), remaining -= weights_[i];
    return chosen;
  }

  // Writes normalised probabilities, indexed by token. Tokens that top-k removed are not written.
  void write_probabilities(float* probabilities) const {
    double mass = total(masses_);
    for (int i = 0; i < size_; ++i) probabilities[token_at(i)] = float(weights_[i] / mass);
  }

 private:
  static constexpr int kMaxCandidatesToSort = 128, kMaxBisections = 40;

  // Returns the token whose weight is weights_[index].
  int token_at(int index) const {
    return top_k_candidates_.empty() ? index : top_k_candidates_[index].index;
  }

  static double total(std::span<const double> by_chunk) {
    return std::accumulate(by_chunk.begin(), by_chunk.end(), 0.);
  }

  // Calls body(chunk, begin, end) for each chunk of the row, in parallel if there is a pool.
  void for_each_chunk(auto body) const {
    auto run_chunks = [&](int first, int last) {
      for (int chunk = first; chunk < last; ++chunk)
        body(chunk, chunk * kSumChunk, std::min((chunk + 1) * kSumChunk, size_));
    };
    if (pool_) for_each_row_range(*pool_, int(masses_.size()), kSumChunk, run_chunks);
    else run_chunks(0, int(masses_.size()));
  }

  // Replaces each vector of weights by weight_of(its logits, its address), and updates the masses.
  void set_weights(auto weight_of) {
    for_each_chunk([&](int chunk, int begin, int end) {
      masses_[chunk] = sum_terms(begin, end, [&, logits = logits_, weights = weights_](int i) {
        VecF32 weight = weight_of(load_logits(logits, i), weights + i);
        store(weights + i, weight);
        return weight;
      });
    });
  }

  // Sets the weights outside the top-p nucleus to zero. A token is kept if the mass ranked above it
  // is less than p. Bisection narrows the range of logits that holds the cut-off until few are in
  // it, and only those are sorted.
  void apply_top_p(const SamplingMetadata& sampling, float maximum) {
    double target = sampling.top_p * total(masses_), mass_above = 0;
    // The tokens below `low` together have a probability of less than 1 - p.
    float low = maximum - sampling.temperature * float(std::log(size_ / (1 - sampling.top_p)) + 1);
    float high = maximum;
    int num_above_low = size_, num_above_high = 0;
    std::vector<double> masses_above(masses_.size()), counts_above(masses_.size());
    for (int round = 0;
         round < kMaxBisections && num_above_low - num_above_high > kMaxCandidatesToSort; ++round) {
      float middle = low / 2 + high / 2;
      for_each_chunk([&](int chunk, int begin, int end) {
        VecI32 counts{};
        masses_above[chunk] = sum_terms(begin, end, [&](int i) {
          VecI32 above = load_logits(logits_, i) > middle;
          counts -= above;
          return above ? load(weights_ + i) : VecF32{};
        });
        counts_above[chunk] = reduce_sum(to_floats(counts));
      });
      double mass_above_middle = total(masses_above);
      int count = int(total(counts_above));
      if (count > 0 && mass_above_middle >= target) low = middle, num_above_low = count;
      else high = middle, num_above_high = count, mass_above = mass_above_middle;
    }
    auto boundary = collect_in_range(logits_, low, high);
    if (!std::ranges::is_sorted(boundary, ranks_higher)) std::ranges::sort(boundary, ranks_higher);
    for (Candidate candidate : boundary) {
      if (mass_above > 0 && mass_above >= target) weights_[candidate.index] = 0;
      mass_above += weights_[candidate.index];
    }
    set_weights(
        [=](VecF32 logit, const float* old) { return logit >= low ? load(old) : VecF32{}; });
  }

  std::span<const float> logits_;
  std::vector<Candidate> top_k_candidates_;  // empty unless top-k applies
  Floats top_k_logits_;
  float* weights_;
  ThreadPool* pool_;
  int size_;
  std::vector<double> masses_;  // the sum of each chunk's weights
};

// Samples one token from a row of logits. It takes the argmax if the temperature is 0, or if no
// token has any weight. `pool` may be null.
inline int sample_row(std::span<const float> logits, const SamplingMetadata& sampling,
                      Scratch& scratch, ThreadPool* pool) {
  size_t padded_size = round_up(logits.size(), kLanes);
  float* weights = scratch.get<float>(2 * padded_size);
  if (sampling.adjustments)
    logits = adjust_logits(weights + padded_size, logits, *sampling.adjustments);
  int token = -1;
  if (sampling.temperature > 0)
    token = FilteredDistribution(logits, sampling, weights, pool).sample_token(sampling.uniform);
  return token < 0 ? argmax(logits) : token;
}

// Samples one token from each row of logits. The threads take a row each, or share a single one.
inline std::vector<int> sample(ThreadPool& pool, const LogitsView& logits,
                               std::span<const SamplingMetadata> sampling) {
  require(sampling.size() == size_t(logits.num_rows), "one draw is needed for each row");
  size_t vocab_size = logits.vocab_size;
  if (logits.num_rows == 1) {
    FlushSubnormals flush;  // as in the pool's tasks
    return {sample_row({logits[0], vocab_size}, sampling[0], pool.caller_scratch(), &pool)};
  }
  std::vector<int> tokens(logits.num_rows);
  pool.for_each(logits.num_rows, [&](int row, Scratch& scratch) {
    tokens[row] = sample_row({logits[row], vocab_size}, sampling[row], scratch, nullptr);
  });
  return tokens;
}

// Returns the probabilities from which `sample` would draw a token, for a single row of logits.
inline Floats sampling_probs(const LogitsView& logits, const SamplingMetadata& sampling) {
  require(logits.num_rows == 1 && sampling.temperature > 0, "one row and a temperature are needed");
  Floats probabilities(logits.vocab_size), weights(round_up(logits.vocab_size, kLanes));
  FilteredDistribution({logits[0], size_t(logits.vocab_size)}, sampling, weights.data())
      .write_probabilities(probabilities.data());
  return probabilities;
}

// Returns the log-probability and rank of tokens[row] in each row of logits, with the row's
// `num_top` most likely tokens.
inline std::vector<TokenLogprobs> compute_logprobs(ThreadPool& pool, const LogitsView& logits,
                                                   std::span<const int> tokens, int num_top) {
  require(tokens.size() == size_t(logits.num_rows), "one token is needed for each row");
  for (int token : tokens) require(token >= 0 && token < logits.vocab_size, "no such token");
  std::vector<TokenLogprobs> results(logits.num_rows);
  pool.for_each(logits.num_rows, [&](int row, Scratch&) {
    std::span values(logits[row], logits.vocab_size);
    float maximum = max_logit(values), token_logit = values[tokens[row]];
    VecI32 num_higher{};
    double sum_exp = sum_terms(0, logits.vocab_size, [&](int i) {
      VecF32 x = load_logits(values, i);
      num_higher -= x > token_logit;
      return exp_nonpositive(x - maximum);
    });
    auto logprob = [=, log_sum_exp = float(std::log(sum_exp))](float x) {
      return x - maximum - log_sum_exp;
    };
    results[row] = {logprob(token_logit), 1 + int(reduce_sum(to_floats(num_higher))), {}};
    if (num_top <= 0) return;
    auto candidates = top_k(values, num_top);
    auto end = candidates.begin() + std::min<size_t>(num_top, candidates.size());
    std::partial_sort(candidates.begin(), end, candidates.end(), ranks_higher);
    for (auto it = candidates.begin(); it != end; ++it)
      results[row].top_logprobs.emplace_back(it->index, logprob(it->logit));
  });
  return results;
}

}  // namespace treadle::TREADLE_ISA
