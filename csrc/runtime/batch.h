#pragma once

#include <vector>

namespace treadle {

// One sequence's run of consecutive tokens in a batch.
struct Chunk {
  int start = 0, count = 0;  // cache positions
  std::vector<int> blocks;
};

struct Batch {
  std::vector<int> tokens, rope_positions;
  std::vector<Chunk> chunks;
  std::vector<int> selected;  // the tokens whose hidden states are wanted
};

}  // namespace treadle
