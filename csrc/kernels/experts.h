// Mixture of experts, along the routes that routing.h chooses.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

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
