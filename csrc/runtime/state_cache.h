// The states of recurrent layers: their memory and its layout. kernels/recurrent.h advances them.
#pragma once

#include <numeric>
#include <span>

#include "runtime/batch.h"
#include "runtime/common.h"
#include "runtime/memory.h"

namespace treadle {

// Holds slots, each with every recurrent layer's state for one sequence at one position. After all
// of a slot's states come the layers' logs, which hold the inputs of the latest draft tokens.
//
// States are sent between instances, so a change of layout needs a new `cache_format` in
// backends/cpu/backend.py.
class StateCache {
 public:
  // The rows of a state are padded to a multiple of this many floats.
  static constexpr int kStripWidth = 32;

  // `sizes` has the number of floats in each layer's state, and then in each layer's log.
  StateCache(const std::vector<size_t>& sizes, int num_slots)
      : num_layers(int(sizes.size() / 2)), num_slots(num_slots), offsets_(sizes.size() + 1) {
    require(num_layers > 0 && sizes.size() % 2 == 0 && num_slots > 0, "an empty state cache");
    std::partial_sum(sizes.begin(), sizes.end(), offsets_.begin() + 1);
    require(double(num_slots) * slot_size() < 0x1p45, "too large a state cache");
    memory_ = reserve_memory(num_slots * slot_size() * sizeof(float));
  }

  float* data() const { return reinterpret_cast<float*>(memory_.get()); }
  size_t slot_size() const { return round_up(offsets_.back(), kStripWidth); }
  size_t states_size() const { return offsets_[num_layers]; }

  std::span<float> state(int slot, int layer) const { return region(slot, layer); }
  std::span<float> log(int slot, int layer) const { return region(slot, num_layers + layer); }

  // Throws unless every chunk's plan names real slots, and positions that fit the chunk.
  void validate(const Batch& batch) const {
    auto is_slot = [&](int slot) { return slot >= 0 && slot < num_slots; };
    for (const SequenceChunk& chunk : batch.chunks) {
      const StatePlan& plan = chunk.state;
      require(is_slot(plan.slot) && (is_slot(plan.source) || plan.start == 0), "no such state");
      require(plan.start >= 0 && plan.start <= chunk.start_pos && chunk.start_pos < plan.end &&
                  plan.end <= chunk.start_pos + chunk.num_tokens,
              "the state does not fit the chunk");
      for (auto [position, slot] : plan.snapshots)
        require(is_slot(slot) && position > plan.start && position <= plan.end, "no such snapshot");
    }
  }

  const int num_layers, num_slots;

 private:
  std::span<float> region(int slot, int index) const {
    return {data() + slot * slot_size() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

  std::vector<size_t> offsets_;
  Memory memory_;
};

}  // namespace treadle
