// Drawing and scoring tokens without sorting the vocabulary. NaN logits are never chosen.
#pragma once

#include <cmath>
#include <functional>

#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

struct Candidate {
  float logit;
  int index;
};

// The order of a stable descending sort.
inline constexpr auto ranks_higher = [](const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.index < b.index;
};

TREADLE_INLINE Vec load_logits(std::span<const float> logits, int index) {
  return load_some(logits.data() + index, int(logits.size()) - index, -kInfinity);
}

inline float largest(std::span<const float> logits) {
  Vec best[4];
  std::ranges::fill(best, broadcast(-kInfinity));
  for (int i = 0; i < int(logits.size()); i += 4 * kLanes) {
    TREADLE_UNROLL for (int j = 0; j < 4; ++j) {
      best[j] = max(load_logits(logits, i + j * kLanes), best[j]);
    }
  }
  return max_lanes(max(max(best[0], best[1]), max(best[2], best[3])));
}

// The logits from `low` to `high`, in index order.
inline std::vector<Candidate> collect(std::span<const float> logits, float low, float high) {
  std::vector<Candidate> found;
  found.reserve(128);
  int size = int(logits.size());
  for (int i = 0; i < size; i += kLanes) {
    Vec x = load_logits(logits, i);
    if (!any((x >= low) & (x <= high))) continue;
    for (int j = i; j < std::min(i + kLanes, size); ++j)
      if (logits[j] >= low && logits[j] <= high) found.push_back({logits[j], j});
  }
  return found;
}

inline int best_token(std::span<const float> logits) {
  float best = largest(logits);
  auto found = collect(logits, best, best);
  return found.empty() ? 0 : found[0].index;
}

inline float kth_largest(Floats& values, int k) {
  if (size_t(k) > values.size()) return -kInfinity;
  std::ranges::nth_element(values, values.begin() + (k - 1), std::greater());
  return values[k - 1];
}

// The k largest logits and any that tie with the last, in index order. The k-th largest of 2k
// disjoint groups' maxima is a floor for them, and few others pass it.
inline std::vector<Candidate> top_k(std::span<const float> logits, int k) {
  int size = int(logits.size()), groups = round_up(2 * std::min(k, size), kLanes);
  Floats values(groups, -kInfinity);
  for (int start = 0; start < size; start += groups)
    for (int i = 0; i < std::min(groups, size - start); i += kLanes)
      store(&values[i], max(load_logits(logits, start + i), load(&values[i])));
  auto found = collect(logits, kth_largest(values, k), kInfinity);
  values.clear();
  for (Candidate candidate : found) values.push_back(candidate.logit);
  float floor = kth_largest(values, k);
  std::erase_if(found, [=](Candidate candidate) { return candidate.logit < floor; });
  return found;
}

// Sums term(i) for every kLanes-th i, in floats over short runs and in a double across them.
inline constexpr int kSumRun = 32 * kLanes;
TREADLE_INLINE double sum_terms(int begin, int end, auto term) {
  double total = 0;
  for (int start = begin; start < end; start += kSumRun) {
    Vec sums{};
    for (int i = start; i < std::min(start + kSumRun, end); i += kLanes) sums += term(i);
    total += sum_lanes(sums);
  }
  return total;
}

// The unnormalised probabilities that a draw's filters leave.
class Distribution {
 public:
  Distribution(std::span<const float> logits, const Draw& draw, Scratch& scratch)
      : logits_(logits) {
    if (draw.top_k > 0 && size_t(draw.top_k) < logits.size()) {
      survivors_ = top_k(logits, draw.top_k);
      for (Candidate survivor : survivors_) survivor_logits_.push_back(survivor.logit);
      logits_ = survivor_logits_;
    }
    size_ = int(logits_.size());
    weights_ = scratch.get<float>(round_up(size_, kLanes));
    float best = largest(logits_), inverse = std::min(1 / draw.temperature, 1e30f);
    for (int i = 0; i < size_; i += kLanes)
      store(weights_ + i, exp_negative((load_logits(logits_, i) - best) * inverse));
    if (draw.top_p < 1 && std::isfinite(best)) keep_nucleus(draw, best);
    if (draw.min_p > 0)
      map(weights_, size_, [&](Vec w) { return w >= draw.min_p ? w : Vec{}; }, weights_);
  }

  // Inverts the cumulative distribution, in token order. Returns -1 if no token has any weight.
  int pick(double uniform) const {
    double remaining = uniform * mass(0, size_);
    int start = 0;
    for (int run = 0; run < size_; run += kSumRun) {
      double weight = mass(run, std::min(run + kSumRun, size_));
      if (weight == 0) continue;
      start = run;
      if (remaining < weight) break;
      remaining -= weight;
    }
    int chosen = -1;
    for (int i = start; i < std::min(start + kSumRun, size_) && remaining >= 0; ++i)
      if (weights_[i] > 0) chosen = token(i), remaining -= weights_[i];
    return chosen;
  }

  void write_probabilities(float* by_token) const {
    double total = mass(0, size_);
    for (int i = 0; i < size_; ++i) by_token[token(i)] = float(weights_[i] / total);
  }

 private:
  static constexpr int kFewEnoughToSort = 128, kMostBisections = 40;

  int token(int index) const { return survivors_.empty() ? index : survivors_[index].index; }

  double mass(int begin, int end) const {
    return sum_terms(begin, end, [&](int i) { return load(weights_ + i); });
  }

  // Top-p keeps a token while the mass ranked above it is short of p. Bisection narrows the logits
  // among which that happens until they are few, and only those are sorted.
  void keep_nucleus(const Draw& draw, float best) {
    double target = draw.top_p * mass(0, size_), mass_above = 0;
    // Everything below `low` weighs less than 1 - p together.
    float low = best - draw.temperature * float(std::log(size_ / (1 - draw.top_p)) + 1);
    float high = best;
    int from_low = size_, above_high = 0;
    for (int round = 0; round < kMostBisections && from_low - above_high > kFewEnoughToSort;
         ++round) {
      float middle = low / 2 + high / 2;
      Ints counts{};
      double upper = sum_terms(0, size_, [&](int i) {
        Ints above = load_logits(logits_, i) > middle;
        counts -= above;
        return above ? load(weights_ + i) : Vec{};
      });
      int count = int(sum_lanes(to_floats(counts)));
      if (count > 0 && upper >= target) low = middle, from_low = count;
      else high = middle, above_high = count, mass_above = upper;
    }
    auto border = collect(logits_, low, high);
    if (!std::ranges::is_sorted(border, ranks_higher)) std::ranges::sort(border, ranks_higher);
    for (Candidate candidate : border) {
      if (mass_above > 0 && mass_above >= target) weights_[candidate.index] = 0;
      mass_above += weights_[candidate.index];
    }
    map(
        weights_, size_, [=](Vec x, Vec w) { return x >= low ? w : Vec{}; }, logits_.data(),
        weights_);
  }

  std::span<const float> logits_;
  std::vector<Candidate> survivors_;  // of top-k, when it applies
  Floats survivor_logits_;
  float* weights_;
  int size_;
};

inline std::vector<int> sample(ThreadPool& pool, const Logits& logits,
                               std::span<const Draw> draws) {
  require(draws.size() == size_t(logits.rows), "one draw is needed for each row");
  std::vector<int> tokens(logits.rows, -1);
  pool.for_each(logits.rows, [&](int row, Scratch& scratch) {
    std::span values(logits[row], logits.width);
    if (draws[row].temperature > 0)
      tokens[row] = Distribution(values, draws[row], scratch).pick(draws[row].uniform);
    if (tokens[row] < 0) tokens[row] = best_token(values);
  });
  return tokens;
}

// The probabilities that `sample` draws the first row's token from.
inline Floats distribution(const Logits& logits, const Draw& draw) {
  require(logits.rows == 1 && draw.temperature > 0, "one row and a temperature are needed");
  Floats probabilities(logits.width);
  Scratch scratch;
  Distribution({logits[0], size_t(logits.width)}, draw, scratch)
      .write_probabilities(probabilities.data());
  return probabilities;
}

inline std::vector<Score> score(ThreadPool& pool, const Logits& logits, std::span<const int> tokens,
                                int best) {
  require(tokens.size() == size_t(logits.rows), "one token is needed for each row");
  for (int token : tokens) require(token >= 0 && token < logits.width, "no such token");
  std::vector<Score> scores(logits.rows);
  pool.for_each(logits.rows, [&](int row, Scratch&) {
    std::span values(logits[row], logits.width);
    float peak = largest(values), own = values[tokens[row]];
    Ints higher{};
    double total = sum_terms(0, logits.width, [&](int i) {
      Vec x = load_logits(values, i);
      higher -= x > own;
      return exp_negative(x - peak);
    });
    auto logprob = [=, log_total = float(std::log(total))](float x) {
      return x - peak - log_total;
    };
    scores[row] = {logprob(own), 1 + int(sum_lanes(to_floats(higher))), {}};
    if (best <= 0) return;
    auto found = top_k(values, best);
    auto end = found.begin() + std::min<size_t>(best, found.size());
    std::partial_sort(found.begin(), end, found.end(), ranks_higher);
    for (auto it = found.begin(); it != end; ++it)
      scores[row].best.emplace_back(it->index, logprob(it->logit));
  });
  return scores;
}

}  // namespace treadle::TREADLE_ISA
