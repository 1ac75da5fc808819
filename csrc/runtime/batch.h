#pragma once

#include <span>
#include <vector>

namespace treadle {

// One sequence's run of consecutive tokens in a batch.
struct Chunk {
  int start = 0, count = 0;  // cache positions
  std::vector<int> blocks;
};

// Rows that stand in for some of a batch's tokens, such as an image's.
struct Embeddings {
  std::vector<int> replaced;
  std::span<const float> values;
};

struct Batch {
  std::vector<int> tokens;
  std::vector<int> rope_positions;  // [token][axis]
  std::vector<Chunk> chunks;
  std::vector<int> selected;  // the tokens whose hidden states are wanted
  Embeddings embeddings = {};
};

}  // namespace treadle
