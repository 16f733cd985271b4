#pragma once

#include <span>

#include "services/eviction/policy.h"
#include "services/eviction/usage.h"

namespace kvtrie {

// What a request does to its branch of the trie. That follows from the last of its blocks that an earlier request has
// named, so in a cluster the node that holds that block is right, and the others take its word from a Stamp.
class Turn {
 public:
  // `known` has, for each of the visit's stops, what is known of it, or null.
  Turn(const Visit& visit, std::span<Usage* const> known, Tick now);

  explicit Turn(const Stamp& stamp);

  // It has no hit yet.
  [[nodiscard]] Stamp stamp() const;

  // A request looks its prompt up several times: to read, and then to write. Only the first is a use.
  [[nodiscard]] bool is_new_request() const { return class_.kind != Kind::kSameRequest; }

  // Writes the request's class into the usage of one of its segments, which was `before` until the request came.
  void Apply(const Usage& before, Tick now, Usage& usage) const;

 private:
  enum class Kind : uint8_t { kFork, kSameRequest, kReread, kExtension };

  // As in Usage. Nodes exchange these bytes.
  struct Class {
    Kind kind = Kind::kFork;
    uint8_t turns = 0;
    uint8_t added = 0;
    uint8_t gap = 0;
    uint8_t rereads = 0;
    std::array<uint8_t, 3> unused{};
  };

  uint32_t known_tokens_ = 0;
  Class class_;
};

}  // namespace kvtrie
