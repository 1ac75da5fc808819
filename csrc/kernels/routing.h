// Chooses experts. A row of routes holds a token's k weights, then its k experts' numbers.
#pragma once

#include <numeric>

#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// An insertion sort of the indices of the `k` largest keys. Ties go to the lower index.
inline void choose_best(std::span<const float> keys, int k, int* chosen) {
  for (int index = 0; index < int(keys.size()); ++index) {
    int place = std::min(index, k);
    for (; place > 0 && keys[index] > keys[chosen[place - 1]]; --place)
      if (place < k) chosen[place] = chosen[place - 1];
    if (place < k) chosen[place] = index;
  }
}

inline void hide_worse_groups(std::span<float> keys, const Routing& routing) {
  size_t size = keys.size() / routing.groups;
  Floats merits(routing.groups);
  std::vector<int> best(std::max(routing.group_best, routing.groups));
  for (int group = 0; group < routing.groups; ++group) {
    auto members = keys.subspan(group * size, size);
    choose_best(members, routing.group_best, best.data());
    for (int i = 0; i < routing.group_best; ++i) merits[group] += members[best[i]];
  }
  choose_best(merits, routing.groups, best.data());
  for (int rank = routing.top_groups; rank < routing.groups; ++rank)
    std::ranges::fill(keys.subspan(best[rank] * size, size), -kInfinity);
}

inline void route(const Step& step, const Tensor& out, const Tensor& logits, const Floats& bias,
                  const Routing& routing) {
  int k = out.width() / 2, count = logits.width();
  require(k > 0 && k <= count, "route: more choices than experts");
  require(bias.empty() || int(bias.size()) == count, "route: the bias does not fit");
  require(routing.groups > 0 && routing.top_groups > 0 && routing.group_best > 0 &&
              (routing.groups == 1 || routing.group_best <= count / routing.groups),
          "route: impossible groups");
  fill_rows(step, out, logits.rows(), [&](int row) {
    // Unless something is added to them, logits rank as scores do, and cannot underflow to a tie.
    Floats keys(logits[row], logits[row] + count), scores(count);
    if (routing.sigmoid) {
      map(scores.data(), count, [](Vec x) { return sigmoid(x); }, keys.data());
    } else {
      float best = std::ranges::max(keys);
      map(scores.data(), count, [=](Vec x) { return exp_negative(x - best); }, keys.data());
      float total = std::accumulate(scores.begin(), scores.end(), 0.f);
      for (float& score : scores) score /= total;
    }
    if (!bias.empty() || routing.group_best > 1)
      for (int i = 0; i < count; ++i) keys[i] = scores[i] + (bias.empty() ? 0 : bias[i]);
    if (routing.groups > 1) hide_worse_groups(keys, routing);

    std::vector<int> chosen(k);
    choose_best(keys, k, chosen.data());
    float total = 0;
    for (int expert : chosen) total += scores[expert];
    float factor = routing.scale / (routing.normalise ? std::max(total, routing.least_total) : 1);
    for (int i = 0; i < k; ++i)
      out[row][i] = scores[chosen[i]] * factor, out[row][k + i] = float(chosen[i]);
  });
}

}  // namespace treadle::TREADLE_ISA
