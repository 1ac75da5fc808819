// The mixture-of-experts MLP, which follows the routes that kernels/routing.h chooses.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// Writes each token's weighted sum of its chosen experts' gated MLPs to `out`. The (token, expert)
// pairs are sorted by expert, so that each expert is read once for all its tokens. Experts that
// another rank holds add nothing. Either bias, [expert][output], may be empty.
inline void experts(const OpContext& ctx, const Tensor& out, const Tensor& in, const Tensor& routes,
                    const PackedMatrix& gate_up, const PackedMatrix& down,
                    const Floats& gate_up_bias, const Floats& down_bias) {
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

  std::vector<int> counts(down.num_experts), needed;
  int num_local_pairs = 0;
  for (int pair = 0; pair < num_pairs; ++pair)
    if (int expert = expert_of(pair); expert != kOnOtherRank) ++counts[expert], ++num_local_pairs;
  needed.reserve(std::min(num_pairs, down.num_experts));
  for (int expert = 0; expert < down.num_experts; ++expert)
    if (counts[expert]) needed.push_back(expert);

  Tensor hidden(gate_up.out_features, ctx.temporaries[0]), results(out.width(), ctx.temporaries[1]);
  hidden.resize(num_local_pairs);
  results.resize(num_local_pairs);
  std::vector<int> input_rows(num_local_pairs), sorted_rows(num_pairs, kOnOtherRank),
      next_rows(down.num_experts), slots(down.expert_loader ? down.num_experts : 0);
  std::vector<Segment> groups;
  groups.reserve(needed.size());
  // Each round takes the experts that are in memory, while the others are being read.
  for (int first_row = 0; !needed.empty(); groups.clear()) {
    auto add_group = [&](int expert) {
      groups.push_back({expert, next_rows[expert] = first_row, counts[expert]});
      first_row += std::exchange(counts[expert], 0);
    };
    if (down.expert_loader) {
      for (auto [expert, slot] : (*down.expert_loader)(needed)) {
        require(counts.at(expert) > 0, "experts: the loader gave one that is not needed");
        slots[expert] = slot;
        add_group(expert);
      }
    } else {
      std::ranges::for_each(needed, add_group);
    }
    std::erase_if(needed, [&](int expert) { return !counts[expert]; });
    for (int pair = 0; pair < num_pairs; ++pair) {
      int expert = expert_of(pair);
      if (expert == kOnOtherRank || counts[expert] || sorted_rows[pair] != kOnOtherRank) continue;
      sorted_rows[pair] = next_rows[expert]++;
      input_rows[sorted_rows[pair]] = pair / k;
    }
    const int* expert_slots = slots.empty() ? nullptr : slots.data();
    grouped_matmul(ctx,
                   {hidden, in, gate_up, checked_bias(gate_up, gate_up_bias), input_rows.data(),
                    expert_slots, gate_up_bias.size() / down.num_experts},
                   groups);
    grouped_matmul(ctx,
                   {results, hidden, down, checked_bias(down, down_bias), nullptr, expert_slots,
                    down_bias.size() / down.num_experts},
                   groups);
  }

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
