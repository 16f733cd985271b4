#include "services/shard/retentions.h"

#include <algorithm>
#include <ranges>

namespace kvtrie {

Status Retentions::Add(Tenant& tenant, const v1::Retention& terms, std::span<Entry* const> entries) {
  if (entries.empty()) return {};
  const Key key = {tenant.number, terms.name()};
  const auto known = retentions_.find(key);
  const bool is_new = known == retentions_.end();
  Holdings after = by_tenant_[tenant.number];
  size_t added = 0;
  for (const Entry* const entry : entries) {
    if (!Holds(entry->id)) after.capacity += entry->cost;
    if (is_new || !known->second.is_own.contains(entry->id)) ++added;
  }
  after.memory += kRecordBytes * (added + (is_new ? 1 : 0));
  if (added + (is_new ? 0 : known->second.is_own.size()) > kMaxEntries)
    return Error(Code::kExhausted, "a retention is past the limit of ", kMaxEntries, " segments");
  const auto share_of = [&tenant](uint64_t limit) {
    return static_cast<uint64_t>(tenant.leases.share * static_cast<double>(limit));
  };
  if (after.capacity > share_of(capacity_) || after.memory > share_of(memory_)) {
    return Error(Code::kExhausted, "retentions are past the tenant's limit of ", share_of(capacity_), " bytes, or of ",
                 share_of(memory_) / kRecordBytes, " records");
  }

  by_tenant_[tenant.number] = after;
  Retention& retention = retentions_[key];
  endings_.erase({retention.ends, key});
  const std::chrono::milliseconds duration(std::min<uint64_t>(terms.milliseconds(), kLongest.count()));
  retention.ends = std::max<Deadline>(retention.ends, time_->Now() + duration);
  endings_.emplace(retention.ends, key);
  for (Entry* const entry : entries) {
    const auto [is_own, joins] = retention.is_own.try_emplace(entry->id);
    is_own->second = is_own->second || entry->range.begin >= terms.own_from();
    const auto [held, is_first] = held_.try_emplace(entry->id, Held{entry, {*leases_, &tenant.leases, 1}});
    if (is_first) {
      held->second.hold.Add(*entry);
      metrics_->retained_bytes.Increment(static_cast<double>(entry->cost));
    }
    if (joins || is_first) ++held->second.retentions;
  }
  return {};
}

uint32_t Retentions::SharedEnd(const Tenant& tenant, uint64_t name) const {
  const auto retention = retentions_.find({tenant.number, name});
  if (retention == retentions_.end()) return 0;
  const std::map<EntryId, bool>& is_own = retention->second.is_own;
  uint32_t end = 0;
  for (const auto& [id, own] : is_own) {
    const auto held = held_.find(id);
    if (!own || held == held_.end() || held->second.entry->kind == nullptr) continue;
    const Entry& entry = *held->second.entry;
    // One lease is that of the retentions.
    bool is_shared = entry.pinned || held->second.retentions > 1 || entry.leases > 1;
    for (TrieNode* child = entry.first_child(); child != nullptr && !is_shared;
         child = child->relatives->siblings.next) {
      const auto listed = is_own.find(static_cast<Entry*>(child)->id);
      is_shared = listed == is_own.end() || !listed->second;
    }
    if (is_shared) end = std::max(end, entry.range.end);
  }
  return end;
}

std::vector<EntryId> Retentions::Remove(const Tenant& tenant, uint64_t name) { return Remove({tenant.number, name}); }

std::vector<EntryId> Retentions::Remove(Key key) {
  const auto retention = retentions_.extract(key);
  if (retention.empty()) return {};
  endings_.erase({retention.mapped().ends, key});
  by_tenant_[key.first].memory -= kRecordBytes * (retention.mapped().is_own.size() + 1);
  std::vector<std::pair<uint32_t, EntryId>> by_begin;
  for (const auto& [id, is_own] : retention.mapped().is_own) {
    const auto held = held_.find(id);
    if (held == held_.end()) continue;
    if (is_own) by_begin.emplace_back(held->second.entry->range.begin, id);
    if (--held->second.retentions == 0) LetGo(id);
  }
  std::ranges::sort(by_begin, std::greater());
  const auto ids = std::views::values(by_begin);
  return {ids.begin(), ids.end()};
}

bool Retentions::Expire() {
  if (endings_.empty() || endings_.begin()->first > time_->Now()) return false;
  Remove(endings_.begin()->second);
  return true;
}

void Retentions::LetGo(EntryId id) {
  const auto held = held_.extract(id);
  if (held.empty()) return;
  const Entry& entry = *held.mapped().entry;
  by_tenant_[entry.tenant].capacity -= entry.cost;
  metrics_->retained_bytes.Decrement(static_cast<double>(entry.cost));
}

}  // namespace kvtrie
