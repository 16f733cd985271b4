#include "services/shard/pins.h"

namespace kvtrie {

Result<std::vector<EntryId>> Pins::Add(const std::string& tenant, double share, uint64_t pin,
                                       std::span<const CostedEntry> entries) {
  std::vector<EntryId> added;
  bool crowded = false;
  Holdings& own = by_tenant_[tenant];
  for (const auto& [id, cost] : entries) {
    if (!pairs_.emplace(tenant, pin, id).second) continue;
    Hold& hold = held_.try_emplace(id, Hold{cost}).first->second;
    if (hold.pins.empty()) {
      held_bytes_ += cost;
      own.capacity += cost;
    }
    own.memory += kPairBytes;
    hold.pins.push_back(pin);
    crowded = crowded || hold.pins.size() > kMaxPerEntry;
    added.push_back(id);
  }
  const bool fits = static_cast<double>(own.capacity) <= share * static_cast<double>(capacity_) &&
                    static_cast<double>(own.memory) <= share * static_cast<double>(memory_);
  if (fits && !crowded) return added;
  for (const EntryId id : added) Unpin(tenant, pin, id);
  if (crowded) return Error(Code::kExhausted, "a prefix is past the limit of ", kMaxPerEntry, " pins");
  return Error(Code::kExhausted, "pins are past the limit of a quarter of the tenant's quota, ",
               static_cast<uint64_t>(share * static_cast<double>(capacity_)), " bytes");
}

std::vector<EntryId> Pins::Remove(const std::string& tenant, uint64_t pin) {
  std::vector<EntryId> ids;
  const auto end = pairs_.upper_bound({tenant, pin, UINT64_MAX});
  for (auto pair = pairs_.lower_bound({tenant, pin, kNoEntry}); pair != end; ++pair) ids.push_back(std::get<2>(*pair));
  for (const EntryId id : ids) Unpin(tenant, pin, id);
  return ids;
}

void Pins::Forget(const std::string& tenant, EntryId id) {
  for (const uint64_t pin : Of(id)) Unpin(tenant, pin, id);
}

std::vector<uint64_t> Pins::Of(EntryId id) const {
  const auto hold = held_.find(id);
  return hold == held_.end() ? std::vector<uint64_t>() : hold->second.pins;
}

void Pins::Unpin(const std::string& tenant, uint64_t pin, EntryId id) {
  pairs_.erase({tenant, pin, id});
  Holdings& own = by_tenant_.at(tenant);
  own.memory -= kPairBytes;
  const auto hold = held_.find(id);
  std::erase(hold->second.pins, pin);
  if (!hold->second.pins.empty()) return;
  held_bytes_ -= hold->second.cost;
  own.capacity -= hold->second.cost;
  held_.erase(hold);
}

}  // namespace kvtrie
