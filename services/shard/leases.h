#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/node_hash_map.h>

#include <vector>

#include "common/base/mutex.h"
#include "common/base/time_source.h"
#include "services/metrics.h"
#include "services/shard/entry.h"

namespace kvtrie {

// The entries that lookups have promised to fetches. Any thread may call.
class Leases {
 public:
  static constexpr auto kLongest = std::chrono::minutes(1);

  // What one tenant's leases come to. Each may be off for a moment.
  struct alignas(64) Account {
    std::atomic<double> share = 0;
    std::atomic<int64_t> capacity = 0;
    std::atomic<int64_t> memory = 0;
  };

  // Entries that a lookup has found. They stay in memory while this lives, and with an account they are not evicted.
  class Hold {
   public:
    Hold(Leases& leases, Account* account, size_t expected) : leases_(&leases), account_(account) {
      entries_.reserve(expected);
    }
    Hold(Hold&& other) noexcept;
    Hold& operator=(Hold&&) = delete;
    ~Hold();

    // Under the lock of its shard.
    void Add(Entry& entry) {
      entries_.push_back(entry.Refer());
      if (account_ != nullptr && entry.leases++ == 0) unbooked_ += static_cast<int64_t>(entry.cost);
    }

   private:
    friend class Leases;

    Leases* leases_;
    Account* account_;
    std::vector<Entry::Reference> entries_;
    int64_t unbooked_ = 0;  // Capacity that it was the first to hold, and that the account lacks.
    int64_t memory_ = 0;    // That the account has.
  };

  // The most capacity that leases may hold, and the most memory that they may take. Accounts must outlive it.
  Leases(uint64_t capacity, uint64_t memory, const TimeSource& time, NodeMetrics& metrics);

  // Zero if it would go past the tenant's share of a limit.
  uint64_t Grant(Hold hold, Clock::duration duration);
  void Release(const Account& account, uint64_t lease);
  void Expire();

 private:
  struct Lease {
    Deadline ends;
    Hold hold;
  };

  // Each thread grants from one, and a lease's number names it.
  struct alignas(64) Stripe {
    Mutex mutex;
    uint64_t granted KVTRIE_GUARDED_BY(mutex) = 0;
    absl::node_hash_map<uint64_t, Lease> leases KVTRIE_GUARDED_BY(mutex);
    absl::btree_set<std::pair<Deadline, uint64_t>> endings KVTRIE_GUARDED_BY(mutex);
  };

  static constexpr uint64_t kStripes = 16;

  void Book(Account& account, int64_t capacity, int64_t memory);
  [[nodiscard]] bool IsWithinLimits(const Account& account) const;

  const uint64_t capacity_;
  const uint64_t memory_;
  const TimeSource* time_;
  NodeMetrics* metrics_;
  const uint64_t first_lease_;  // It is random, so that a lease of an earlier run names none of this one's.
  std::array<Stripe, kStripes> stripes_;
};

}  // namespace kvtrie
