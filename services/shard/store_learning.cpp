// CacheStore: what its tenants' eviction policies exchange with clients, other nodes and the data folder.
#include "common/rpc/wire.h"
#include "kvtrie/records/v1/record.pb.h"
#include "services/shard/cache_store.h"
#include "services/shard/learned_wire.h"

namespace kvtrie {
namespace {

// About 150 tenants. The others start anew.
constexpr size_t kMostSavedBytes = kMiB;

}  // namespace

void CacheStore::Restamp(const Caller& caller, const v1::RestampRequest& request) {
  SharedPolicy& policy = TenantOf(caller).policy;
  for (const v1::Stamp& stamp : request.stamps()) policy.Lock()->Restamp(stamp.visit(), FromWire(stamp).stamp);
}

std::vector<std::string> CacheStore::tenants() {
  const MutexLock lock(mutex_);
  return capacity_manager_.tenants();
}

std::optional<Learned> CacheStore::LearnedBy(const std::string& tenant) {
  Tenant* const found = catalog_->FindTenant(tenant);
  return found != nullptr ? found->policy.Lock()->learned() : std::nullopt;
}

void CacheStore::Follow(const std::string& tenant, const Learned* merged) {
  if (Tenant* const found = catalog_->FindTenant(tenant)) found->policy.Lock()->Follow(merged);
}

// A store whose start has failed has learned nothing, and so leaves the record that it has not read.
void CacheStore::SaveLearned() {
  if (tiers_->persistent() == nullptr) return;
  std::string bytes;
  for (const std::string& tenant : tenants()) {
    const std::optional<Learned> learned = bytes.size() < kMostSavedBytes ? LearnedBy(tenant) : std::nullopt;
    if (!learned || learned->samples() == 0) continue;
    records::v1::NodeRecord record;
    ToWire(*learned, (*record.mutable_learned())[tenant]);
    bytes += record.SerializeAsString();
  }
  const MutexLock lock(mutex_);
  if (bytes.empty() || bytes == saved_learned_) return;
  saved_learned_ = std::move(bytes);
  SaveNodeRecord();
}

void CacheStore::RestoreLearned(const records::v1::NodeRecord& record) {
  for (const auto& [name, wire] : record.learned()) {
    Tenant* const tenant = catalog_->FindTenant(name);
    const std::optional<Learned> learned = FromWire(wire);
    if (tenant != nullptr && learned) tenant->policy.Lock()->Restore(*learned);
  }
  records::v1::NodeRecord kept;
  *kept.mutable_learned() = record.learned();
  saved_learned_ = kept.SerializeAsString();
}

}  // namespace kvtrie
