// What the index keeps for each tenant.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "services/eviction/policy.h"
#include "services/shard/journal.h"
#include "services/shard/leases.h"

namespace kvtrie {

struct ModelUse {
  std::string tenant;
  std::shared_ptr<const ModelLabel> label;
  uint64_t segments = 0;
  uint64_t tokens = 0;
  uint64_t bytes = 0;
};

struct ProfileUse {
  Entry* entry = nullptr;  // A damaged profile is dropped even while it is retained.
  size_t users = 0;
};

struct Tenant;

// What many entries have in common. A profile has one to itself.
struct EntryKind {
  struct Key {
    std::string model;              // Its id. Empty for a profile.
    std::optional<Digest> profile;  // The one that it needs or that it is.
    std::vector<std::array<uint32_t, 4>> parts;

    auto operator<=>(const Key&) const = default;
  };

  const Key* key = nullptr;
  Tenant* tenant = nullptr;
  ModelUse* model = nullptr;  // Null for a profile.
  size_t entries = 0;
};

// A policy that any thread may call, through Lock.
class SharedPolicy {
 public:
  class Locked {
   public:
    EvictionPolicy* operator->() const { return policy_; }
    EvictionPolicy& operator*() const { return *policy_; }

   private:
    friend class SharedPolicy;
    Locked(EvictionPolicy& policy, std::unique_lock<std::mutex> lock) : policy_(&policy), lock_(std::move(lock)) {}

    EvictionPolicy* policy_;
    std::unique_lock<std::mutex> lock_;
  };

  explicit SharedPolicy(std::unique_ptr<EvictionPolicy> policy) : policy_(std::move(policy)) {}

  // A call takes less time than it takes to sleep and wake, so this spins first.
  Locked Lock() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      for (const Deadline end = After(std::chrono::microseconds(20)); !lock.try_lock() && !Passed(end);) continue;
      if (!lock) lock.lock();
    }
    return {*policy_, std::move(lock)};
  }

 private:
  const std::unique_ptr<EvictionPolicy> policy_;
  alignas(64) std::mutex mutex_;
};

struct Tenant {
  Tenant(std::string own_name, TenantNumber own_number, std::unique_ptr<EvictionPolicy> own_policy)
      : name(std::move(own_name)), number(own_number), policy(std::move(own_policy)) {}

  // Any thread may use these. Each tenant has a policy of its own, so that no other's traffic changes what it learns.
  const std::string name;
  const TenantNumber number;
  Tenant* next_in_bucket = nullptr;
  SharedPolicy policy;
  Leases::Account leases;

  std::map<Digest, ProfileUse> profiles;
  std::map<EntryKind::Key, EntryKind> kinds;
  std::map<std::string, ModelUse> models;  // By id.
  Journal journal;                         // Of its segments that have block hashes.
  size_t entries = 0;
  uint64_t bytes = 0;
};

}  // namespace kvtrie
