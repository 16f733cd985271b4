#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "services/shard/tenant.h"

namespace kvtrie {

// Keeps entries from eviction for a time, under names that callers choose. It lies in memory alone, and stays behind
// when an entry moves. Its owner serialises the calls with all that removes entries.
class Retentions {
 public:
  static constexpr std::chrono::milliseconds kLongest = std::chrono::hours(1);
  static constexpr size_t kMaxEntries = 16384;  // Of one retention, since it ends in one step.

  // The most capacity that retentions may hold, and the most memory that they may take.
  Retentions(uint64_t capacity, uint64_t memory, Leases& leases, const TimeSource& time, NodeMetrics& metrics)
      : capacity_(capacity), memory_(memory), leases_(&leases), time_(&time), metrics_(&metrics) {}

  // Adds all of the entries, which must differ, or none. It never brings a retention's end forward.
  Status Add(Tenant& tenant, const v1::Retention& terms, std::span<Entry* const> entries);

  // The end of the last segment of its own that a pin, a reader, another retention or another prompt needs.
  [[nodiscard]] uint32_t SharedEnd(const Tenant& tenant, uint64_t name) const;

  // Returns the entries that were its own, children first.
  std::vector<EntryId> Remove(const Tenant& tenant, uint64_t name);

  // Ends one retention whose time has come. False if there is none.
  bool Expire();

  // For an entry that has to go.
  void LetGo(EntryId id);

  [[nodiscard]] bool Holds(EntryId id) const { return held_.contains(id); }

 private:
  static constexpr uint64_t kRecordBytes = 256;  // For a retention, and for each of its entries.

  using Key = std::pair<TenantNumber, uint64_t>;

  struct Retention {
    Deadline ends;
    std::map<EntryId, bool> is_own;
  };

  struct Held {
    Entry* entry = nullptr;
    Leases::Hold hold;
    size_t retentions = 0;
  };

  struct Holdings {
    uint64_t capacity = 0;
    uint64_t memory = 0;
  };

  std::vector<EntryId> Remove(Key key);

  const uint64_t capacity_;
  const uint64_t memory_;
  Leases* leases_;
  const TimeSource* time_;
  NodeMetrics* metrics_;
  std::map<Key, Retention> retentions_;
  std::set<std::pair<Deadline, Key>> endings_;
  std::map<EntryId, Held> held_;
  std::map<TenantNumber, Holdings> by_tenant_;
};

}  // namespace kvtrie
