// The mixture-of-experts router. Its output has a row of 2k floats for each token: the weights of
// the k chosen experts, then their indices.
#pragma once

#include <numeric>

#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// Writes the indices of the `k` largest values to `chosen`, largest first, by insertion sort. Ties
// go to the lower index.
inline void top_k_indices(std::span<const float> values, int k, int* chosen) {
  for (int index = 0; index < int(values.size()); ++index) {
    int position = std::min(index, k);
    for (; position > 0 && values[index] > values[chosen[position - 1]]; --position)
      if (position < k) chosen[position] = chosen[position - 1];
    if (position < k) chosen[position] = index;
  }
}

// Sets the score of every expert outside the best `topk_groups` groups to minus infinity.
inline void mask_unselected_groups(std::span<float> rank_scores, const RoutingConfig& config) {
  size_t group_size = rank_scores.size() / config.num_groups;
  Floats group_scores(config.num_groups);
  std::vector<int> top_indices(std::max(config.group_score_topk, config.num_groups));
  for (int group = 0; group < config.num_groups; ++group) {
    auto group_experts = rank_scores.subspan(group * group_size, group_size);
    top_k_indices(group_experts, config.group_score_topk, top_indices.data());
    for (int i = 0; i < config.group_score_topk; ++i)
      group_scores[group] += group_experts[top_indices[i]];
  }
  top_k_indices(group_scores, config.num_groups, top_indices.data());
  for (int rank = config.topk_groups; rank < config.num_groups; ++rank)
    std::ranges::fill(rank_scores.subspan(top_indices[rank] * group_size, group_size), -kInfinity);
}

// Chooses k experts and their weights for each row of `logits`, [tokens][experts]. `bias`, which
// may be empty, affects which experts are chosen but not their weights. Those are multiplied by
// `expert_scales`, unless it is empty.
inline void route(const OpContext& ctx, const Tensor& out, const Tensor& logits, const Floats& bias,
                  const RoutingConfig& config, const Floats& expert_scales) {
  int k = out.width() / 2, num_experts = logits.width();
  require(k > 0 && k <= num_experts, "route: more choices than experts");
  for (const Floats* vector : {&bias, &expert_scales})
    require(vector->empty() || int(vector->size()) == num_experts, "route: a vector does not fit");
  require(
      config.num_groups > 0 && config.topk_groups > 0 && config.group_score_topk > 0 &&
          (config.num_groups == 1 || config.group_score_topk <= num_experts / config.num_groups),
      "route: impossible groups");
  auto route_row = [&](int row) {
    // Rank by logits unless a bias or a group's sum needs the scores. The order is the same, and
    // logits cannot underflow to a tie.
    Floats rank_scores(logits[row], logits[row] + num_experts), scores(num_experts);
    if (config.use_sigmoid) {
      map(scores.data(), num_experts, [](VecF32 x) { return sigmoid(x); }, rank_scores.data());
    } else {
      float max_logit = std::ranges::max(rank_scores);
      map(
          scores.data(), num_experts, [=](VecF32 x) { return exp_nonpositive(x - max_logit); },
          rank_scores.data());
      float total = std::accumulate(scores.begin(), scores.end(), 0.f);
      for (float& score : scores) score /= total;
    }
    if (!bias.empty() || config.group_score_topk > 1)
      for (int i = 0; i < num_experts; ++i)
        rank_scores[i] = scores[i] + (bias.empty() ? 0 : bias[i]);
    if (config.num_groups > 1) mask_unselected_groups(rank_scores, config);

    std::vector<int> chosen(k);
    top_k_indices(rank_scores, k, chosen.data());
    float total = 0;
    for (int expert : chosen) total += scores[expert];
    float factor = config.scale / (config.renormalise ? std::max(total, config.min_score_sum) : 1);
    for (int i = 0; i < k; ++i)
      out[row][i] = scores[chosen[i]] * factor, out[row][k + i] = float(chosen[i]);
    if (!expert_scales.empty())
      for (int i = 0; i < k; ++i) out[row][i] *= expert_scales[chosen[i]];
  };
  // Ranking an expert costs as much as adding this many values.
  constexpr int kValuesPerExpert = 32;
  parallel_rows(ctx, out, logits.rows(), route_row, kValuesPerExpert * num_experts);
}

}  // namespace treadle::TREADLE_ISA
