// Requests in the format of Mooncake's traces.
#pragma once

#include <istream>
#include <vector>

#include "common/base/result.h"

namespace kvtrie {

// Each request is a path from a root of one forest of blocks.
struct Trace {
  struct Request {
    std::vector<uint32_t> blocks;  // Numbered from zero.
    std::vector<float> log_probs;  // Empty, or of the prompt up to the end of each block.
    uint64_t tokens = 0;
  };

  static constexpr uint32_t kMooncakeBlockTokens = 512;

  std::vector<Request> requests;  // In the order of their timestamps.
  uint32_t distinct_blocks = 0;
  double seconds = 0;
  uint32_t block_tokens = kMooncakeBlockTokens;

  [[nodiscard]] uint64_t requested_blocks() const {
    uint64_t count = 0;
    for (const Request& request : requests) count += request.blocks.size();
    return count;
  }

  [[nodiscard]] uint64_t requested_tokens() const {
    uint64_t count = 0;
    for (const Request& request : requests) count += request.tokens;
    return count;
  }
};

// For each request, how many of its first blocks a cache had.
using Hits = std::vector<uint32_t>;

// An error names the first bad line. `block_tokens` is what an id stands for in a trace that does not say, and one that
// does is cut anew into blocks of that size. Zero leaves the size to the trace.
Result<Trace> ReadTrace(std::istream& text, uint32_t block_tokens = 0);

}  // namespace kvtrie
