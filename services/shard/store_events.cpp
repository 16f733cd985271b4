// CacheStore: what a subscriber asks of it.
#include "common/keys/model_label.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// The journal has only ids, and an entry is told as it is when its turn comes. Whatever happens to it afterwards lies
// past the cursor, so the lock need not be kept between the steps.
void CacheStore::ReadEvents(const Caller& caller, const v1::PollRequest& request, v1::PollResponse& response) {
  constexpr size_t kChangesInAnswer = 4096;
  constexpr size_t kScannedInAnswer = 4096;
  constexpr size_t kEntriesAtOnce = 32;
  v1::EventCursor& cursor = *response.mutable_cursor() = request.cursor();
  const MutexLock lock(mutex_);
  Tenant& tenant = catalog_->TenantNamed(caller.tenant);
  const Journal::Position end = tenant.journal.Subscribe(catalog_->journal_capacity());
  if (!tenant.journal.Holds({cursor.journal(), cursor.next_change()})) {
    response.set_reset(true);
    cursor.Clear();
    cursor.set_journal(end.journal);
    cursor.set_next_change(end.next);
  }
  const std::vector<EntryId> changes = tenant.journal.Read({cursor.journal(), cursor.next_change()}, kChangesInAnswer);
  cursor.set_next_change(cursor.next_change() + changes.size());

  std::map<std::string, bool> is_named;  // By a model's id. Matching a name is slow.
  const auto is_wanted = [&](const Entry& entry) {
    if (entry.block_hash_count == 0 || entry.kind->tenant != &tenant) return false;
    const ModelLabel& label = *entry.kind->model->label;
    const auto [verdict, is_new] = is_named.try_emplace(label.id);
    if (is_new) verdict->second = IsNamed(label.model, request.model());
    return verdict->second;
  };
  const auto tell = [&](EntryId id) {
    const Entry* const entry = catalog_->Find(id);
    if (entry != nullptr && !is_wanted(*entry)) return;
    v1::PollResponse::Segment& segment = *response.add_segments();
    segment.set_id(id);
    if (entry != nullptr)
      segment.mutable_block_hashes()->Assign(entry->block_hashes().begin(), entry->block_hashes().end());
  };
  for (size_t index = 0; index < changes.size(); ++index) {
    tell(changes[index]);
    if ((index + 1) % kEntriesAtOnce == 0) mutex_.GiveWay();
  }

  // A subscriber's cursor can only stand between two buckets.
  Catalog::Cursor scan = {.next_bucket = cursor.next_bucket(), .done = cursor.has_snapshot()};
  for (size_t scanned = 0; !scan.done && (scanned < kScannedInAnswer || !scan.left.empty());
       scanned += kEntriesAtOnce) {
    std::ranges::for_each(catalog_->Select(scan, kEntriesAtOnce, is_wanted), tell);
    mutex_.GiveWay();
  }
  cursor.set_next_bucket(scan.next_bucket);
  cursor.set_has_snapshot(scan.done);
  response.set_current(scan.done && cursor.next_change() == end.next && !loading_);
}

}  // namespace kvtrie
