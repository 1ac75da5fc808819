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

using LoraFormat = FloatFormat<Float32Pair>;
inline constexpr int kLoraTileRows = 4;

// Multiplies Rows rows by one adapter's panels, from `panel` on, and calls emit(row, panel, sums).
// An adapter's matrices are so thin that packing the rows, as a matmul does, would double the time.
template <int Rows, int Panels>
TREADLE_INLINE void multiply_unpacked(const PackedLayout<LoraFormat>& layout, int adapter,
                                      int panel, int num_inputs, auto input_row, auto emit) {
  constexpr int kBlockK = LoraFormat::kBlockK, kBlocksAhead = 2, kUnrolled = 4;
  VecF32 sums[Rows][Panels] = {};
  const float* inputs[Rows];
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = input_row(r);
  for (int k = 0; k < num_inputs; k += kBlockK) {
    auto locate = [&](int p, int offset) {
      auto [strip, in_strip] = layout.locate_panel(panel + p, false);
      return &layout.strip(adapter, strip)[k / kBlockK + offset].pairs[0][in_strip];
    };
    const Float32Pair* pairs[Panels];
    TREADLE_UNROLL for (int p = 0; p < Panels; ++p) pairs[p] = locate(p, 0);
    const Float32Pair* ahead = locate(0, kBlocksAhead);
    auto step = [&](size_t pair, int odd) {
      TREADLE_UNROLL for (size_t i = 0; i < sizeof(VecF32[Panels]); i += kCacheLineBytes)
          __builtin_prefetch(ahead[pair * kTilePanels].columns + odd * Panels + i / sizeof(VecF32),
                             0, 2);
      TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
        VecF32 x = broadcast(inputs[r][k + 2 * pair + odd]);
        TREADLE_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] =
            fma(x, pairs[p][pair * kTilePanels].get(odd), sums[r][p]);
      }
    };
    size_t i = 0, end = std::min(num_inputs - k, kBlockK);
    for (; i + kUnrolled <= end; i += kUnrolled)
      TREADLE_UNROLL for (int j = 0; j < kUnrolled; ++j) step(i / 2 + j / 2, j % 2);
    for (; i < end; ++i) step(i / 2, i % 2);
  }
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) TREADLE_UNROLL for (int p = 0; p < Panels; ++p)
      emit(r, panel + p, sums[r][p]);
}

// Writes A * x to `hidden`, whose rows `groups` divides by adapter. `rows` has the input of each.
inline void lora_shrink(const OpContext& ctx, const Tensor& hidden, const Tensor& in,
                        const PackedMatrix& lora_a, std::span<const Segment> groups,
                        const int* rows) {
  PackedLayout<LoraFormat> layout(lora_a);
  std::vector<Segment> tiles;
  for (Segment group : groups) {
    split_evenly(group.num_rows, kLoraTileRows, [&](int first, int count) {
      tiles.push_back({group.expert, group.first_row + first, count});
    });
  }
  ctx.pool.for_each(int(tiles.size()) * layout.num_strips, [&](int task, Scratch&) {
    Segment tile = tiles[task / layout.num_strips];
    dispatch_constant<kLoraTileRows>(tile.num_rows, [&](auto num_rows) {
      multiply_unpacked<num_rows(), kTilePanels>(
          layout, tile.expert, task % layout.num_strips * kTilePanels, in.width(),
          [&](int r) { return in[rows[tile.first_row + r]]; },
          [&](int r, int panel, VecF32 sums) {
            int column = panel * kLanes;
            store_partial(hidden[tile.first_row + r] + column, hidden.width() - column, sums);
          });
    });
  });
}

// Adds B * hidden to a strip's products, while they are still in the accumulators. `groups` and
// `rows` are as for `lora_shrink`, and a group's rows must rise.
class LoraExpand : public ProductUpdate {
 public:
  LoraExpand(const Tensor& hidden, std::span<const LoraPart> parts, std::span<const Segment> groups,
             const int* rows)
      : hidden_(hidden), parts_(parts), groups_(groups), rows_(rows) {}

  void add(Segment segment, StripAcc* acc, int acc_panel, int first, int count) const override {
    for (const LoraPart& part : parts_) {
      int start = first - part.first_output;  // among B's outputs
      int begin = std::max(start, 0), end = std::min(start + count, part.lora_b.out_features);
      if (begin >= end) continue;
      auto add_sums = [=](int row, int panel, VecF32 sums) {
        VecF32* target = acc[row - segment.first_row] + acc_panel;
        int column = panel * kLanes - start;
        if (column % kLanes == 0) target[column / kLanes] += sums;
        else add_shifted(target, count, sums, column);
      };
      split_evenly(ceil_div(end, kLanes) - begin / kLanes, kTilePanels, [&](int p, int num_panels) {
        dispatch_constant<kTilePanels>(num_panels, [&](auto panels) {
          multiply<panels()>(part, segment, begin / kLanes + p, add_sums);
        });
      });
    }
  }

 private:
  // Multiplies each of a segment's rows by its adapter's B, and calls emit(row, panel, sums).
  template <int Panels>
  __attribute__((flatten)) void multiply(const LoraPart& part, Segment segment, int panel,
                                         auto emit) const {
    PackedLayout<LoraFormat> layout(part.lora_b);
    for (Segment group : groups_) {
      const int *begin = rows_ + group.first_row, *end = begin + group.num_rows;
      begin = std::lower_bound(begin, end, segment.first_row);
      end = std::lower_bound(begin, end, segment.first_row + segment.num_rows);
      split_evenly(int(end - begin), kLoraTileRows, [&](int first, int count) {
        dispatch_constant<kLoraTileRows>(count, [&](auto num_rows) {
          multiply_unpacked<num_rows(), Panels>(
              layout, group.expert, panel, part.lora_b.in_features,
              [&](int r) { return hidden_[int(begin - rows_) + first + r] + part.first_input; },
              [&](int r, int p, VecF32 sums) { emit(begin[first + r], p, sums); });
        });
      });
    }
  }

  // Adds `values` to the `count` floats at `target`, from `column` on, which may be negative.
  __attribute__((noinline)) static void add_shifted(VecF32* target, int count, VecF32 values,
                                                    int column) {
    for (int i = std::max(column, 0); i < std::min(column + kLanes, count); ++i)
      target[i / kLanes][i % kLanes] += values[i - column];
  }

  const Tensor& hidden_;
  std::span<const LoraPart> parts_;
  std::span<const Segment> groups_;
  const int* rows_;
};

// Computes `linear`, but before any gate adds B * A * x to each row that has an adapter. Adapters
// are the experts of `lora_a` and of each part's B, so that each is read once for all its rows.
inline void lora_linear(const OpContext& ctx, const Tensor& out, const Tensor& in,
                        const PackedMatrix& matrix, const Floats& bias, const PackedMatrix& lora_a,
                        const std::vector<LoraPart>& parts) {
  std::vector<int> adapters = adapters_of_rows(ctx.batch, in.rows()), rows;
  for (int row = 0; row < in.rows(); ++row)
    if (adapters[row] >= 0) rows.push_back(row);
  if (rows.empty()) return linear(ctx, out, in, matrix, bias);
  std::ranges::stable_sort(rows, {}, [&](int row) { return adapters[row]; });
  std::vector<Segment> groups;
  for (int index = 0; int row : rows) {
    require(adapters[row] < lora_a.num_experts, "no such adapter");
    if (groups.empty() || groups.back().expert != adapters[row])
      groups.push_back({adapters[row], index, 0});
    ++groups.back().num_rows, ++index;
  }
  auto check_and_count = [&](const PackedMatrix& stack, bool fits) {
    require(fits && stack.memory && stack.format == Format::kFloat32 && !stack.gated &&
                stack.arithmetic == Arithmetic::kFloat32 && stack.num_experts == lora_a.num_experts,
            "lora_linear: the adapters do not fit");
    ctx.counters.bytes += double(stack.slot_bytes * groups.size());
    ctx.counters.ops_in(Arithmetic::kFloat32) +=
        2. * double(rows.size()) * stack.in_features * stack.out_features;
  };
  check_and_count(lora_a, lora_a.in_features == in.width());
  for (const auto& [lora_b, first_input, first_output] : parts)
    check_and_count(lora_b,
                    first_input >= 0 && first_input + lora_b.in_features <= lora_a.out_features);

  Tensor hidden(lora_a.out_features, ctx.temporaries[0]);
  hidden.resize(int(rows.size()));
  lora_shrink(ctx, hidden, in, lora_a, groups, rows.data());
  LoraExpand update(hidden, parts, groups, rows.data());
  MatmulArgs args{out, in, matrix, checked_bias(matrix, bias)};
  args.update = &update;
  out.resize(in.rows());
  Segment all_rows{0, 0, in.rows()};
  grouped_matmul(ctx, args, {&all_rows, 1});
}

}  // namespace treadle::TREADLE_ISA
