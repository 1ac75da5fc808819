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
  constexpr int kElsewhere = -1;
  auto expert_of = [&](int pair) {
    float expert = routes[pair / k][k + pair % k] - float(down.first.value_or(0));
    if (expert >= 0 && expert < float(down.experts)) return int(expert);
    require(down.first.has_value(), "no such expert");
    return kElsewhere;
  };

  std::vector<Segment> groups(down.experts);
  for (int pair = 0; pair < pairs; ++pair)
    if (int expert = expert_of(pair); expert != kElsewhere) ++groups[expert].count;
  int kept = 0;
  for (int expert = 0; expert < down.experts; ++expert)
    kept += std::exchange(groups[expert], {expert, kept, 0}).count;
  std::vector<int> sources(kept), places(pairs, kElsewhere);
  for (int pair = 0; pair < pairs; ++pair) {
    if (expert_of(pair) == kElsewhere) continue;
    Segment& group = groups[expert_of(pair)];
    places[pair] = group.first + group.count++;
    sources[places[pair]] = pair / k;
  }

  Tensor hidden(gate_up.outputs, step.temporaries[0]), results(out.width(), step.temporaries[1]);
  hidden.resize(kept);
  results.resize(kept);
  multiply(step, {hidden, in, gate_up, nullptr, sources.data()}, groups);
  multiply(step, {results, hidden, down}, groups);

  fill_rows(step, out, in.rows(), [&](int row) {
    std::fill_n(out[row], out.width(), 0.f);
    for (int choice = 0; choice < k; ++choice) {
      if (places[row * k + choice] == kElsewhere) continue;
      auto weigh = [weight = broadcast(routes[row][choice])](Vec sum, Vec x) {
        return fma(x, weight, sum);
      };
      map(out[row], out.width(), weigh, out[row], results[places[row * k + choice]]);
    }
  });
}

}  // namespace treadle::TREADLE_ISA
