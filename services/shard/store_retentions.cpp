// CacheStore: ending a retention.
#include "services/shard/cache_store.h"

namespace kvtrie {

v1::ReleaseResponse CacheStore::EndRetention(const Caller& caller, const v1::RetentionEnd& end) {
  const Tenant& tenant = TenantOf(caller);
  v1::ReleaseResponse response;
  const MutexLock lock(mutex_);
  if (end.step() == v1::RetentionEnd::STEP_ASK) {
    response.set_shared_end(retentions_.SharedEnd(tenant, end.name()));
    return response;
  }
  const std::vector<EntryId> own = retentions_.Remove(tenant, end.name());
  if (end.step() != v1::RetentionEnd::STEP_INVALIDATE) return response;
  for (const EntryId id : own) {
    Entry* const entry = catalog_->Find(id);
    if (entry == nullptr || entry->range.begin < end.shared_end()) continue;
    if (entry->pinned || retentions_.Holds(id) || entry->first_child() != nullptr) continue;
    capacity_manager_.Remove(*entry, v1::FATE_DROPPED, Catalog::Leased::kSpare);
    Pause();
  }
  return response;
}

}  // namespace kvtrie
