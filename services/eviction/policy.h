#pragma once

#include <optional>
#include <span>

#include "common/base/token_range.h"
#include "common/cluster/stamp.h"
#include "services/eviction/evictable.h"
#include "services/eviction/learned.h"

namespace kvtrie {

struct Newcomer {
  EntryId parent = kNoEntry;  // Holds the tokens before it. It may be an entry that the policy does not hold.
  SegmentName name = 0;
  TokenRange range;  // Empty for a profile.
  uint64_t bytes = 1;
  bool hand_off = false;
  bool reloaded = false;  // From before the start, so it counts as older than all that has been used since.
};

// One lookup of one prompt, as far as its blocks belong on this node.
struct Visit {
  struct Stop {
    Evictable* entry = nullptr;  // Of what is stored.
    SegmentName name = 0;        // Of what is not.
    TokenRange range;            // Of the block that it lies in.
    std::optional<float> log_probability;
  };

  bool writes = false;
  uint32_t tokens = 0;          // Of the whole prompt.
  std::span<const Stop> stops;  // From the head to the tail.
  SegmentName state = 0;        // Of the state that a writer is about to store after these rows, if any.
};

// How a policy has lately done.
struct PolicyState {
  double gain = 1;   // Its hits over those that LRU would have had.
  double trust = 1;  // From 1 down to 0, at which it evicts just as LRU does.
};

// Decides which entry goes next. It sees no bytes and no clock, and passes over entries that it does not hold. Its
// owner serialises the calls.
class EvictionPolicy {
 public:
  EvictionPolicy() = default;
  EvictionPolicy(const EvictionPolicy&) = delete;
  EvictionPolicy& operator=(const EvictionPolicy&) = delete;
  virtual ~EvictionPolicy() = default;

  virtual void Add(Evictable& entry, const Newcomer& newcomer) = 0;

  // A request came for these tokens. What is stored of them counts as used. Only a policy that learns has a stamp.
  virtual std::optional<ProposedStamp> Observe(const Visit& visit) = 0;

  // Replaces the stamp that it proposed for a visit, unless that was long ago.
  virtual void Restamp(uint64_t /*visit*/, const Stamp& /*merged*/) {}

  // These entries, listed from the head of a prompt to its tail, were used in a way that foretells nothing.
  virtual void Touch(std::span<Evictable* const> path) = 0;

  // The same, for entries that others depend on. Their own traits do not show that, so they stay as under LRU.
  virtual void Shelter(std::span<Evictable* const> path) = 0;

  // The victim cannot go now, so another is to come first.
  virtual void PassOver(Evictable& victim) = 0;

  virtual void Remove(Evictable& entry) = 0;

  // Null when it holds none. It is `spared` only if the policy has nothing that it would sooner lose.
  virtual Evictable* Victim(EntryId spared) = 0;

  // Whether a segment that is about to arrive is expected to be among the next victims.
  [[nodiscard]] virtual bool Doubts(SegmentName name) const = 0;

  [[nodiscard]] virtual PolicyState standing() const = 0;

  // This node's own part. Empty from a policy that learns nothing.
  [[nodiscard]] virtual std::optional<Learned> learned() const { return std::nullopt; }

  // It evicts by what the cluster has learned until the next call, which should come at even intervals. With null, the
  // node is alone.
  virtual void Follow(const Learned* /*merged*/) {}

  // Starts from what was learned before a restart. Its own evidence replaces that as it comes.
  virtual void Restore(const Learned& /*earlier*/) {}
};

}  // namespace kvtrie
