// A pin or a retention, under a name of the caller's choice. Several prompts may share one.
#pragma once

#include <chrono>
#include <cstdint>

namespace kvtrie {

struct HoldTerms {
  uint64_t name = 0;

  // Zero makes a pin. Otherwise it is a retention, which keeps from eviction alone, for an hour at most.
  std::chrono::milliseconds duration{};

  // Of a retention: the caller has stored the prompt from this token on, so an invalidation may remove that.
  uint32_t own_from = UINT32_MAX;
};

enum class HoldEnd : uint8_t {
  kUnpin,
  kRelease,
  kInvalidate,  // Releases a retention, and removes its own segments past the last that anything else needs.
};

}  // namespace kvtrie
