// Describes the tokens of one forward pass, and the sequences that they belong to.
#pragma once

#include <span>
#include <vector>

namespace treadle {

// Says how a chunk advances its sequence's recurrent state. backends/base.py describes the fields.
struct StatePlan {
  int source = -1, start = 0, slot = -1, end = 0;
  std::vector<std::pair<int, int>> snapshots = {};  // each is a position and a slot
};

// The consecutive tokens that one sequence contributes to a batch.
struct SequenceChunk {
  int start_pos = 0, num_tokens = 0;   // the chunk covers these positions of the sequence
  std::vector<int> block_table;        // the sequence's KV cache blocks, in order
  std::vector<int> window_table = {};  // the same for the cache of the sliding windows
  StatePlan state = {};
  int lora_slot = -1;  // the adapter that the sequence uses, if it is not negative
};

// Embeddings that replace those of some of a batch's tokens, such as an image's placeholders.
struct InputEmbeddings {
  std::vector<int> token_indices;  // into Batch::tokens
  std::span<const float> values;   // [token_indices.size()][hidden size, then any further features]
};

// The input of one forward pass. `tokens` holds the tokens of all the chunks, one chunk after
// another.
struct Batch {
  std::vector<int> tokens;
  std::vector<int> rope_positions;  // [token][axis]
  std::vector<SequenceChunk> chunks;
  std::vector<int> logits_indices;  // the tokens whose hidden states are wanted
  InputEmbeddings embeddings = {};
};

}  // namespace treadle
