#pragma once

#include <absl/container/flat_hash_map.h>

#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/time_source.h"
#include "services/entry_id.h"

namespace kvtrie {

// An entry, and the capacity that it takes.
struct CostedEntry {
  EntryId id = kNoEntry;
  uint64_t cost = 0;
};

// What one tenant's leases, or its pins, come to.
struct Holdings {
  uint64_t capacity = 0;
  uint64_t memory = 0;

  [[nodiscard]] bool Within(double share, uint64_t all_capacity, uint64_t all_memory) const {
    return static_cast<double>(capacity) <= share * static_cast<double>(all_capacity) &&
           static_cast<double>(memory) <= share * static_cast<double>(all_memory);
  }
};

// The entries that lookups have promised to fetches. Its owner serialises the calls.
class Leases {
 public:
  static constexpr auto kLongest = std::chrono::minutes(1);

  // The most capacity that leases may hold, and the most memory that they may take.
  Leases(uint64_t capacity, uint64_t memory, const TimeSource& time);

  // Zero if it would go past a limit, or past the tenant's share of one.
  uint64_t Grant(const std::string& tenant, double share, std::span<const CostedEntry> entries,
                 Clock::duration duration);
  void Release(const std::string& tenant, uint64_t lease);
  void Expire();

  [[nodiscard]] bool Holds(EntryId id) const { return held_.contains(id); }
  [[nodiscard]] uint64_t held_bytes() const { return held_bytes_; }

 private:
  struct Lease {
    std::string tenant;
    Deadline ends;
    std::vector<EntryId> entries;
  };

  struct Hold {
    uint64_t cost = 0;
    size_t leases = 0;
  };

  static uint64_t MemoryFor(size_t entries) { return 256 + 64 * entries; }
  void End(uint64_t lease);

  const uint64_t capacity_;
  const uint64_t memory_;
  const TimeSource* time_;
  std::unordered_map<std::string, Holdings> by_tenant_;
  uint64_t last_lease_;  // It starts at random, so that a lease of an earlier run names none of this one's.
  std::unordered_map<uint64_t, Lease> leases_;
  std::set<std::pair<Deadline, uint64_t>> endings_;
  absl::flat_hash_map<EntryId, Hold> held_;
  uint64_t held_bytes_ = 0;
};

}  // namespace kvtrie
