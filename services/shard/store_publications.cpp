// The store's published profiles, which it keeps from eviction.
#include "kvtrie/records/v1/record.pb.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

Result<v1::Publication> CacheStore::Publish(v1::Publication publication) {
  const MutexLock lock(mutex_);
  KVTRIE_RETURN_IF_ERROR(publications_.Check(publication));
  if (publication.unix_microseconds() == 0) {
    if (catalog_->FindProfile(publication.tenant(), *DigestFromWire(publication.profile())) == nullptr)
      return Error(Code::kNotFound, "the node does not have the profile");
    publication.set_unix_microseconds(std::max(publications_.NextTime(), tombstones_.NextTime()));
  }
  v1::Publications one;
  *one.add_publications() = publication;
  if (MergePublications(one)) SaveNodeRecord();
  return publication;
}

void CacheStore::Publish(const v1::Publications& publications) {
  if (publications.publications().empty()) return;
  const MutexLock lock(mutex_);
  if (MergePublications(publications)) SaveNodeRecord();
}

v1::Publications CacheStore::publications(const std::string& tenant, const std::string& checkpoint) {
  const MutexLock lock(mutex_);
  return publications_.Of(tenant, checkpoint);
}

std::vector<Publications::ProfileOfTenant> CacheStore::MissingProfiles() {
  std::vector<Publications::ProfileOfTenant> missing;
  const MutexLock lock(mutex_);
  for (const auto& [tenant, hash] : publications_.Standing()) {
    if (catalog_->FindProfile(tenant, hash) == nullptr) missing.emplace_back(tenant, hash);
  }
  return missing;
}

bool CacheStore::MergePublications(const v1::Publications& others) {
  const auto before = publications_.Standing();
  if (!publications_.Merge(others, tombstones_.All())) return false;
  for (const auto& [tenant, hash] : publications_.Standing())
    Catalog::RetainProfile(catalog_->TenantNamed(tenant), hash);
  for (const auto& [tenant, hash] : before) Catalog::ReleaseProfile(catalog_->TenantNamed(tenant), hash);
  published_ = publications_.fingerprint();
  return true;
}

// Messages that are joined read as one with the fields of both.
void CacheStore::SaveNodeRecord() {
  records::v1::NodeRecord published;
  *published.mutable_publications() = publications_.Of();
  tiers_->Replace(kNodeRecord, AsBytes(tombstones_.Serialise() + published.SerializeAsString() + saved_learned_));
}

void CacheStore::RestoreNodeRecord(ByteSpan bytes) {
  tombstones_.Restore(bytes);
  records::v1::NodeRecord record;
  if (!record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return;
  MergePublications(record.publications());
  RestoreLearned(record);
}

}  // namespace kvtrie
