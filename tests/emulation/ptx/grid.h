// Runs nvcc's PTX on the CPU, a warp at a time, and counts its instructions.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace kvtrie::emulation {

// In instructions of whole warps. Lanes that have parted count once for each way.
struct KernelCounts {
  uint64_t launches = 0;
  uint64_t instructions = 0;

  // Of each launch, the longest chain that a block runs one after another: what a GPU with room for all blocks at once
  // would still wait for.
  uint64_t serial = 0;
};

// Since the last call, by name, for every kernel that is loaded.
std::map<std::string, KernelCounts> TakeKernelCounts();

// For the files that embed.cmake writes. The text must last.
bool AddPtx(const char* text);

}  // namespace kvtrie::emulation
