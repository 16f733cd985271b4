#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "services/entry_id.h"

namespace kvtrie {

class EvictionPolicy;
struct Evictable;

enum class PolicyChoice : uint8_t { kReuse, kLru };

// What a node with that much --memory sets aside for its policy to learn in.
uint64_t LearningBytes(PolicyChoice choice, uint64_t memory_bytes);

std::unique_ptr<EvictionPolicy> MakePolicy(PolicyChoice choice, uint64_t learning_bytes,
                                           std::function<Evictable*(EntryId)> find);

}  // namespace kvtrie
