#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "common/base/result.h"
#include "services/entry_id.h"

namespace kvtrie {

// An entry, and the capacity that it takes.
struct CostedEntry {
  EntryId id = kNoEntry;
  uint64_t cost = 0;
};

// The entries that must stay, and the pins that say so. Its owner serialises the calls.
class Pins {
 public:
  // Each pin is in the entry's record, which is written anew for the next one.
  static constexpr size_t kMaxPerEntry = 1024;

  // The most capacity that pins may hold, and the most memory that they may take.
  Pins(uint64_t capacity, uint64_t memory) : capacity_(capacity), memory_(memory) {}

  // Pins all of the entries or none, within the tenant's share of the limits. Returns those that lacked the pin.
  Result<std::vector<EntryId>> Add(const std::string& tenant, double share, uint64_t pin,
                                   std::span<const CostedEntry> entries);

  // Returns the entries that had it.
  std::vector<EntryId> Remove(const std::string& tenant, uint64_t pin);

  // For an entry that has gone all the same.
  void Forget(const std::string& tenant, EntryId id);

  [[nodiscard]] bool Holds(EntryId id) const { return held_.contains(id); }
  [[nodiscard]] std::vector<uint64_t> Of(EntryId id) const;
  [[nodiscard]] uint64_t held_bytes() const { return held_bytes_; }
  [[nodiscard]] uint64_t memory_bytes() const { return pairs_.size() * kPairBytes; }
  [[nodiscard]] uint64_t MemoryOf(const std::string& tenant) { return by_tenant_[tenant].memory; }

 private:
  static constexpr uint64_t kPairBytes = 192;

  struct Holdings {
    uint64_t capacity = 0;
    uint64_t memory = 0;
  };

  struct Hold {
    uint64_t cost = 0;
    std::vector<uint64_t> pins;
  };

  void Unpin(const std::string& tenant, uint64_t pin, EntryId id);

  const uint64_t capacity_;
  const uint64_t memory_;
  std::set<std::tuple<std::string, uint64_t, EntryId>> pairs_;
  std::map<EntryId, Hold> held_;
  std::map<std::string, Holdings> by_tenant_;
  uint64_t held_bytes_ = 0;
};

}  // namespace kvtrie
