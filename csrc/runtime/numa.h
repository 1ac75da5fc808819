// Asks the system to place memory on given NUMA nodes, before it is first touched. Only whole huge
// pages are placed. Placement is best effort: a full node, or a container that forbids it, only
// costs speed.
#pragma once

#include <cstddef>
#include <span>

namespace treadle {

// Tries to place a page on each node. Returns 0, or the error number with which the system refused.
int probe_nodes(std::span<const int> nodes);

// Splits `memory` into equal parts and places part i on nodes[i]. A node may appear several times.
void divide_among_nodes(std::span<std::byte> memory, std::span<const int> nodes);

// Places the pages of `memory` on `nodes` in round-robin order.
void interleave_over_nodes(std::span<std::byte> memory, std::span<const int> nodes);

}  // namespace treadle
