#include "services/shard/leases.h"

#include "common/base/random_id.h"

namespace kvtrie {

Leases::Leases(uint64_t capacity, uint64_t memory, const TimeSource& time)
    : capacity_(capacity), memory_(memory), time_(&time), last_lease_(RandomId() / 2) {}

uint64_t Leases::Grant(const std::string& tenant, double share, std::span<const CostedEntry> entries,
                       Clock::duration duration) {
  if (entries.empty() || MemoryFor(entries.size()) > memory_) return 0;
  Holdings& own = by_tenant_[tenant];
  own.memory += MemoryFor(entries.size());
  Lease& lease = leases_[++last_lease_] = {tenant, time_->Now() + std::min<Clock::duration>(duration, kLongest)};
  endings_.emplace(lease.ends, last_lease_);
  lease.entries.reserve(entries.size());
  for (const auto& [id, cost] : entries) {
    lease.entries.push_back(id);
    if (held_.try_emplace(id, Hold{cost}).first->second.leases++ > 0) continue;
    held_bytes_ += cost;
    own.capacity += cost;
  }
  if (own.Within(share, capacity_, memory_)) return last_lease_;
  End(last_lease_);
  return 0;
}

void Leases::Release(const std::string& tenant, uint64_t lease) {
  if (const auto found = leases_.find(lease); found != leases_.end() && found->second.tenant == tenant) End(lease);
}

void Leases::Expire() {
  while (!endings_.empty() && endings_.begin()->first <= time_->Now()) End(endings_.begin()->second);
}

void Leases::End(uint64_t lease) {
  const Lease ended = std::move(leases_.extract(lease).mapped());
  endings_.erase({ended.ends, lease});
  Holdings& own = by_tenant_.at(ended.tenant);
  own.memory -= MemoryFor(ended.entries.size());
  for (const EntryId id : ended.entries) {
    const auto hold = held_.find(id);
    if (--hold->second.leases > 0) continue;
    held_bytes_ -= hold->second.cost;
    own.capacity -= hold->second.cost;
    held_.erase(hold);
  }
}

}  // namespace kvtrie
