// Asks for memory, before it is touched, to lie on given NUMA nodes. Only whole huge pages are
// placed. These are wishes: a full node, or a container that forbids them, costs speed and no more.
#pragma once

#include <cstddef>
#include <span>

namespace treadle {

// Equal parts go to each of `nodes` in order. A node may be named several times.
void divide_among_nodes(std::span<std::byte> memory, std::span<const int> nodes);

void interleave_over_nodes(std::span<std::byte> memory, std::span<const int> nodes);

}  // namespace treadle
