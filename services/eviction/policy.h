#pragma once

#include <span>

#include "services/entry_id.h"

namespace kvtrie {

// Decides which entry goes next. It sees ids only, and its owner serialises the calls.
class EvictionPolicy {
 public:
  EvictionPolicy() = default;
  EvictionPolicy(const EvictionPolicy&) = delete;
  EvictionPolicy& operator=(const EvictionPolicy&) = delete;
  virtual ~EvictionPolicy() = default;

  // `parent` holds the tokens just before the entry's. It may be kNoEntry, or an entry that the policy does not hold.
  virtual void Add(EntryId entry, EntryId parent) = 0;

  // One request used these entries, listed from the head of its prompt to the tail.
  virtual void Touch(std::span<const EntryId> path) = 0;

  // Does nothing for an entry that it does not hold.
  virtual void Remove(EntryId entry) = 0;

  // kNoEntry when it holds none.
  [[nodiscard]] virtual EntryId Victim() const = 0;
};

}  // namespace kvtrie
