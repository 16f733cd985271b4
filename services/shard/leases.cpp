#include "services/shard/leases.h"

#include <utility>

#include "common/base/random_id.h"

namespace kvtrie {

Leases::Hold::Hold(Hold&& other) noexcept
    : leases_(other.leases_),
      account_(std::exchange(other.account_, nullptr)),
      entries_(std::move(other.entries_)),
      unbooked_(other.unbooked_),
      memory_(other.memory_) {}

Leases::Hold::~Hold() {
  if (account_ == nullptr || entries_.empty()) return;
  for (const Entry::Reference& entry : entries_) {
    if (--entry->leases == 0) unbooked_ -= static_cast<int64_t>(entry->cost);
  }
  leases_->Book(*account_, unbooked_, -memory_);
}

Leases::Leases(uint64_t capacity, uint64_t memory, const TimeSource& time, NodeMetrics& metrics)
    : capacity_(capacity), memory_(memory), time_(&time), metrics_(&metrics), first_lease_(RandomId() / 2 / kStripes) {}

void Leases::Book(Account& account, int64_t capacity, int64_t memory) {
  account.memory += memory;
  if (capacity == 0) return;
  account.capacity += capacity;
  metrics_->leased_bytes.Increment(static_cast<double>(capacity));
}

bool Leases::IsWithinLimits(const Account& account) const {
  return static_cast<double>(account.capacity) <= account.share * static_cast<double>(capacity_) &&
         static_cast<double>(account.memory) <= account.share * static_cast<double>(memory_);
}

uint64_t Leases::Grant(Hold hold, Clock::duration duration) {
  if (hold.entries_.empty()) return 0;
  hold.memory_ = 256 + 64 * std::ssize(hold.entries_);
  Book(*hold.account_, std::exchange(hold.unbooked_, 0), hold.memory_);
  if (!IsWithinLimits(*hold.account_)) {
    Expire();
    if (!IsWithinLimits(*hold.account_)) {
      metrics_->refused_leases.Increment();
      return 0;
    }
  }
  static std::atomic<uint64_t> threads = 0;
  thread_local const uint64_t kOwnStripe = threads++ % kStripes;
  Stripe& stripe = stripes_.at(kOwnStripe);
  const Deadline ends = time_->Now() + std::min<Clock::duration>(duration, kLongest);
  const MutexLock lock(stripe.mutex);
  const uint64_t lease = (first_lease_ + ++stripe.granted) * kStripes + kOwnStripe;
  stripe.endings.emplace(ends, lease);
  stripe.leases.try_emplace(lease, Lease{ends, std::move(hold)});
  return lease;
}

void Leases::Release(const Account& account, uint64_t lease) {
  Stripe& stripe = stripes_.at(lease % kStripes);
  const MutexLock lock(stripe.mutex);
  const auto found = stripe.leases.find(lease);
  if (found == stripe.leases.end() || found->second.hold.account_ != &account) return;
  stripe.endings.erase({found->second.ends, lease});
  stripe.leases.erase(found);
}

void Leases::Expire() {
  const Deadline now = time_->Now();
  for (Stripe& stripe : stripes_) {
    const MutexLock lock(stripe.mutex);
    while (!stripe.endings.empty() && stripe.endings.begin()->first <= now) {
      stripe.leases.erase(stripe.endings.extract(stripe.endings.begin()).value().second);
      stripe.mutex.GiveWay();
    }
  }
}

}  // namespace kvtrie
