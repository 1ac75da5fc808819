// A dense layer with LoRA adapters, of which each sequence in a batch may use another.
#pragma once

#include "kernels/matmul.h"

namespace treadle::TREADLE_ISA {

// Returns the adapter of each row, or -1. The rows are the batch's tokens, or its `logits_indices`.
inline std::vector<int> adapters_of_rows(const Batch& batch, int num_rows) {
  std::vector<int> by_token, selected;
  for (const SequenceChunk& chunk : batch.chunks)
    by_token.insert(by_token.end(), chunk.num_tokens, chunk.lora_slot);
  if (int(by_token.size()) == num_rows) return by_token;
  require(int(batch.logits_indices.size()) == num_rows, "lora_linear: the rows differ");
  for (int index : batch.logits_indices) selected.push_back(by_token.at(index));
  return selected;
}

// Computes `linear`, but before any gate adds B * A * x to each row that has an adapter. Adapters
// are the experts of `lora_a` and of each part's B, so that each is read once for all its rows.
inline void lora_linear(const OpContext& ctx, const Tensor& out, const Tensor& in,
                        const PackedMatrix& matrix, const Floats& bias, const PackedMatrix& lora_a,
                        const std::vector<LoraPart>& parts) {
  std::vector<int> adapters = adapters_of_rows(ctx.batch, in.rows()), input_rows,
                   update_rows(in.rows(), -1);
  for (int row = 0; row < in.rows(); ++row)
    if (adapters[row] >= 0) input_rows.push_back(row);
  if (input_rows.empty()) return linear(ctx, out, in, matrix, bias);
  std::ranges::stable_sort(input_rows, {}, [&](int row) { return adapters[row]; });
  std::vector<Segment> groups;
  int num_adapted = 0;
  for (int row : input_rows) {
    require(adapters[row] < lora_a.num_experts, "no such adapter");
    if (groups.empty() || groups.back().expert != adapters[row])
      groups.push_back({adapters[row], num_adapted, 0});
    ++groups.back().num_rows;
    update_rows[row] = num_adapted++;
  }

  int width = num_products(matrix), num_covered = 0;
  Tensor hidden(lora_a.out_features, ctx.temporaries[0]), updates(width, ctx.temporaries[1]);
  hidden.resize(num_adapted);
  updates.resize(num_adapted);
  grouped_matmul(ctx, {hidden, in, lora_a, nullptr, input_rows.data()}, groups);
  for (const LoraPart& part : parts) num_covered += part.lora_b.out_features;
  if (num_covered < width)
    parallel_rows(ctx, updates, num_adapted, [&](int row) { std::fill_n(updates[row], width, 0); });
  for (const auto& [lora_b, first_input, first_output] : parts) {
    require(lora_b.num_experts == lora_a.num_experts, "lora_linear: the adapters differ in number");
    grouped_matmul(ctx,
                   {updates.columns(first_output, lora_b.out_features),
                    hidden.columns(first_input, lora_b.in_features), lora_b},
                   groups);
  }

  out.resize(in.rows());
  MatmulArgs args{out, in, matrix, checked_bias(matrix, bias)};
  args.updates = {updates[0], size_t(width), update_rows.data()};
  Segment all_rows{0, 0, in.rows()};
  grouped_matmul(ctx, args, {&all_rows, 1});
}

}  // namespace treadle::TREADLE_ISA
