#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/deadline.h"
#include "kvtrie/v1/cache.pb.h"
#include "services/shard/link_tag.h"

namespace kvtrie {

// What became of the latest segments to go, for `kvtrie explain`. Its owner serialises the calls.
class Ghosts {
 public:
  struct Ghost {
    uint64_t name = 0;
    Clock::time_point when;
    v1::Fate fate = v1::FATE_UNKNOWN;
  };

  explicit Ghosts(uint64_t memory) : most_(std::min<uint64_t>(memory / sizeof(Ghost), 1 << 18)) {
    ring_.reserve(most_);
  }

  // `entrance` is the link by which a walk would have found the segment.
  void Add(const std::string& tenant, const LinkTag& entrance, v1::Fate fate) {
    if (ring_.size() < most_) ring_.emplace_back();
    ring_[added_++ % most_] = {NameOf(tenant, entrance), Clock::now(), fate};
  }

  // The latest that had one of these entrances.
  [[nodiscard]] std::optional<Ghost> Find(const std::string& tenant, std::span<const Link> entrances) const {
    std::vector<uint64_t> names(entrances.size());
    std::ranges::transform(entrances, names.begin(),
                           [&tenant](const Link& link) { return NameOf(tenant, TagOfLink(link)); });
    for (uint64_t age = 1; age <= ring_.size(); ++age) {
      const Ghost& ghost = ring_[(added_ - age) % most_];
      if (std::ranges::find(names, ghost.name) != names.end()) return ghost;
    }
    return std::nullopt;
  }

 private:
  static uint64_t NameOf(const std::string& tenant, const LinkTag& link) {
    return std::hash<std::string>()(tenant) ^ NumberOf(link);
  }

  const uint64_t most_;
  std::vector<Ghost> ring_;
  uint64_t added_ = 0;
};

}  // namespace kvtrie
