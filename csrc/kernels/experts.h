// Mixture of experts. A row of routes holds a token's k weights, then its k experts' numbers.
#pragma once

#include <numeric>

#include "kernels/matmul.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

inline void route(const Step& step, const Tensor& out, const Tensor& logits) {
  int k = out.width() / 2;
  require(k > 0 && k <= logits.width(), "route: more choices than experts");
  fill_rows(step, out, logits.rows(), [&](int row) {
    float *weights = out[row], *chosen = weights + k;
    // An insertion sort of the best k. Ties go to the lower number.
    for (int expert = 0; expert < logits.width(); ++expert) {
      float logit = logits[row][expert];
      int place = std::min(expert, k);
      for (; place > 0 && logit > weights[place - 1]; --place)
        if (place < k) weights[place] = weights[place - 1], chosen[place] = chosen[place - 1];
      if (place < k) weights[place] = logit, chosen[place] = float(expert);
    }
    map(weights, k, [best = weights[0]](Vec x) { return exp_negative(x - best); }, weights);
    float total = std::accumulate(weights, weights + k, 0.f);
    map(weights, k, [=](Vec x) { return x / total; }, weights);
  });
}

// Sorts the (token, expert) pairs by expert, so that each expert is read once for all its tokens.
inline void experts(const Step& step, const Tensor& out, const Tensor& in, const Tensor& routes,
                    const Matrix& gate_up, const Matrix& down) {
  int k = routes.width() / 2, pairs = in.rows() * k;
  require(routes.rows() == in.rows(), "experts: the rows differ");
  require(gate_up.experts == down.experts, "experts: the matrices differ in number");
  auto expert_of = [&](int pair) {
    float expert = routes[pair / k][k + pair % k];
    require(expert >= 0 && expert < float(down.experts), "no such expert");
    return int(expert);
  };

  std::vector<Segment> groups(down.experts);
  for (int pair = 0; pair < pairs; ++pair) ++groups[expert_of(pair)].count;
  for (int expert = 0, first = 0; expert < down.experts; ++expert)
    first += std::exchange(groups[expert], {expert, first, 0}).count;
  std::vector<int> sources(pairs), places(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    Segment& group = groups[expert_of(pair)];
    places[pair] = group.first + group.count++;
    sources[places[pair]] = pair / k;
  }

  Tensor hidden(gate_up.outputs, step.temporaries[0]), results(out.width(), step.temporaries[1]);
  hidden.resize(pairs);
  results.resize(pairs);
  multiply(step, {hidden, in, gate_up, nullptr, sources.data()}, groups);
  multiply(step, {results, hidden, down}, groups);

  fill_rows(step, out, in.rows(), [&](int row) {
    std::fill_n(out[row], out.width(), 0.f);
    for (int choice = 0; choice < k; ++choice) {
      auto weigh = [weight = broadcast(routes[row][choice])](Vec sum, Vec x) {
        return fma(x, weight, sum);
      };
      map(out[row], out.width(), weigh, out[row], results[places[row * k + choice]]);
    }
  });
}

}  // namespace treadle::TREADLE_ISA
