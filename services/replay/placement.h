// How a simulated cluster is sharded, whatever its policy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtrie {

// SplitMix64's finaliser, which gives only zero for zero.
constexpr uint64_t NameOfBlock(uint32_t block) {
  uint64_t name = uint64_t{block} + 1;
  name = (name ^ (name >> 30)) * 0xBF58476D1CE4E5B9;
  name = (name ^ (name >> 27)) * 0x94D049BB133111EB;
  return name ^ (name >> 31);
}

constexpr size_t NodeOfBlock(uint32_t block, size_t nodes) { return NameOfBlock(block) % nodes; }

constexpr uint64_t RoomOfNode(uint32_t node, uint32_t nodes, uint64_t capacity_blocks) {
  return capacity_blocks / nodes + (node < capacity_blocks % nodes ? 1 : 0);
}

}  // namespace kvtrie
