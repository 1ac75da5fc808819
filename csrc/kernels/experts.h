// The mixture-of-experts MLP, which follows the routes that kernels/routing.h chooses.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// Writes each token's weighted sum of its chosen experts' gated MLPs to `out`. The (token, expert)
// pairs are sorted by expert, so that each expert is read once for all its tokens. Experts that
// another rank holds add nothing.
inline void experts(const OpContext& ctx, const Tensor& out, const Tensor& in, const Tensor& routes,
                    const PackedMatrix& gate_up, const PackedMatrix& down) {
  int k = routes.width() / 2, num_pairs = in.rows() * k;
  require(routes.rows() == in.rows(), "experts: the rows differ");
  require(gate_up.num_experts == down.num_experts, "experts: the matrices differ in number");
  constexpr int kOnOtherRank = -1;
  auto expert_of = [&](int pair) {
    float expert = routes[pair / k][k + pair % k] - float(down.shard_offset.value_or(0));
    if (expert >= 0 && expert < float(down.num_experts)) return int(expert);
    require(down.shard_offset.has_value(), "no such expert");
    return kOnOtherRank;
  };

  std::vector<int> next_rows(down.num_experts);  // first counts each expert's pairs
  for (int pair = 0; pair < num_pairs; ++pair)
    if (int expert = expert_of(pair); expert != kOnOtherRank) ++next_rows[expert];
  std::vector<Segment> groups;
  groups.reserve(std::min(num_pairs, down.num_experts));
  int num_local_pairs = 0;
  for (int expert = 0; expert < down.num_experts; ++expert) {
    if (!next_rows[expert]) continue;
    groups.push_back({expert, num_local_pairs, next_rows[expert]});
    num_local_pairs += std::exchange(next_rows[expert], num_local_pairs);
  }
  std::vector<int> input_rows(num_local_pairs), sorted_rows(num_pairs, kOnOtherRank);
  for (int pair = 0; pair < num_pairs; ++pair) {
    if (expert_of(pair) == kOnOtherRank) continue;
    sorted_rows[pair] = next_rows[expert_of(pair)]++;
    input_rows[sorted_rows[pair]] = pair / k;
  }

  Tensor hidden(gate_up.out_features, ctx.temporaries[0]), results(out.width(), ctx.temporaries[1]);
  hidden.resize(num_local_pairs);
  results.resize(num_local_pairs);
  grouped_matmul(ctx, {hidden, in, gate_up, nullptr, input_rows.data()}, groups);
  grouped_matmul(ctx, {results, hidden, down}, groups);

  constexpr int kColumnsPerTask = 512;
  int tasks_per_row = ceil_div(out.width(), kColumnsPerTask);
  out.resize(in.rows());
  ctx.pool.for_each(in.rows() * tasks_per_row, [&](int task, Scratch&) {
    int row = task / tasks_per_row, column = task % tasks_per_row * kColumnsPerTask,
        width = std::min(kColumnsPerTask, out.width() - column);
    float* sums = out[row] + column;
    std::fill_n(sums, width, 0.f);
    for (int choice = 0; choice < k; ++choice) {
      if (sorted_rows[row * k + choice] == kOnOtherRank) continue;
      auto add_weighted = [weight = broadcast(routes[row][choice])](VecF32 sum, VecF32 x) {
        return fma(x, weight, sum);
      };
      map(sums, width, add_weighted, sums, results[sorted_rows[row * k + choice]] + column);
    }
  });
}

}  // namespace treadle::TREADLE_ISA
