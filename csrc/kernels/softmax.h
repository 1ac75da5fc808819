// The softmax of attention, computed for one span of the context at a time and then merged, as in
// flash attention.
#pragma once

#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

// A view of attention results that are not yet normalised. Each query has a row that holds its
// weighted sum of values, and ends with its largest score and its sum of weights. A sum of zero
// means that the query has attended to nothing.
class PartialResults {
 public:
  // Returns the number of floats in a row.
  static int stride(int value_dim) { return KvCache::value_stride(value_dim) + 16; }

  PartialResults(float* data, int value_dim) : data_(data), value_dim_(value_dim) {}

  PartialResults offset_by(size_t row) const { return {values(row), value_dim_}; }
  float* values(size_t row) const { return data_ + row * stride(value_dim_); }
  float& max_score(int row) const { return values(row + 1)[-2]; }
  float& sum_exp(int row) const { return values(row + 1)[-1]; }

  // Marks the first `num_rows` queries as having attended to nothing.
  void clear(int num_rows) const {
    for (int row = 0; row < num_rows; ++row) sum_exp(row) = 0;
  }

  // Merges the results of a later span into these, rescaling both to the larger maximum score.
  void merge(const PartialResults& later, int num_rows) const {
    for (int row = 0; row < num_rows; ++row) {
      if (later.sum_exp(row) == 0) continue;
      if (sum_exp(row) == 0) {
        std::copy_n(later.values(row), stride(value_dim_), values(row));
        continue;
      }
      float gap = later.max_score(row) - max_score(row), decay = std::exp(-std::abs(gap));
      float old_factor = gap > 0 ? decay : 1, new_factor = gap > 0 ? 1 : decay;
      auto blend = [=](VecF32 a, VecF32 b) { return a * old_factor + b * new_factor; };
      map(values(row), value_dim_, blend, values(row), later.values(row));
      sum_exp(row) = sum_exp(row) * old_factor + later.sum_exp(row) * new_factor;
      max_score(row) = std::max(max_score(row), later.max_score(row));
    }
  }

  // Divides a row by its sum of weights, and writes it to `out`. A `sink` is one more score,
  // which joins only that sum.
  void write_output(int row, float* out, const float* sink) const {
    float inverse = 1 / (sum_exp(row) + (sink ? std::exp(*sink - max_score(row)) : 0));
    map(out, value_dim_, [=](VecF32 x) { return x * inverse; }, values(row));
  }

 private:
  float* data_;
  int value_dim_;
};

// The softmax takes this many scores at a time, since independent chains hide the latency.
inline constexpr int kSoftmaxChains = 4, kSoftmaxStep = kSoftmaxChains * kLanes;

// Computes the softmax's numerators, exp(score - max_score), for the slots in [begin, end), widened
// to whole steps, and calls emit(slot, numerators) for each step. It stores the largest
// score and their sum in the first row of `out`. Slots outside [visible_begin, visible_end) are
// masked, and get zero. If `IsCoarse`, numerators are about as precise as int16.
template <bool IsCoarse>
TREADLE_INLINE void softmax(const PartialResults& out, float* scores, int begin, int end,
                            int visible_begin, int visible_end, auto emit) {
  begin = begin / kSoftmaxStep * kSoftmaxStep;
  end = round_up(end, kSoftmaxStep);
  for (int slot = begin; slot < std::min(visible_begin, end); ++slot) scores[slot] = -kInfinity;
  for (int slot = std::max(visible_end, begin); slot < end; ++slot) scores[slot] = -kInfinity;
  VecF32 maxima = broadcast(-kInfinity), sums{};
  for (float* cursor = scores + begin; cursor < scores + end; cursor += kSoftmaxStep) {
    VecF32 low = max(load(cursor), load(cursor + kLanes)),
           high = max(load(cursor + 2 * kLanes), load(cursor + 3 * kLanes));
    maxima = max(max(low, high), maxima);
  }
  float maximum = reduce_max(maxima);
  for (int slot = begin; slot < end; slot += kSoftmaxStep) {
    VecF32 weights[kSoftmaxChains];
    TREADLE_UNROLL for (int i = 0; i < kSoftmaxChains; ++i) {
      weights[i] = (load(scores + slot + i * kLanes) - maximum) * (IsCoarse ? 1.44269504f : 1);
    }
    if constexpr (IsCoarse) coarse_exp2_nonpositive(weights);
    else exp_nonpositive(weights);
    sums += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    emit(slot, weights);
  }
  out.max_score(0) = maximum;
  out.sum_exp(0) = reduce_sum(sums);
}

}  // namespace treadle::TREADLE_ISA
