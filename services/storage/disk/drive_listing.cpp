// Drive: telling a node that starts what it holds.
#include "services/storage/disk/drive.h"

namespace kvtrie {

Result<ListedEntries> Drive::List(EntryId first, size_t count) {
  if (gave_up_ || first > last_entry_) return ListedEntries();
  const std::shared_lock open = AwaitIndex();
  if (!open) return Closed();
  ListedEntries entries;
  KVTRIE_RETURN_IF_ERROR(ListInto(entries, first, UINT64_MAX, count));
  return entries;
}

Status Drive::ListTagged(uint64_t tag, EntryId first, ListedEntries& into) {
  if (gave_up_ || first > last_entry_) return {};
  const std::shared_lock open = UseIndex();
  if (!open) return Closed();
  const Result<std::vector<EntryId>> tagged = index_->Tagged(options_.copies.Stored(tag), first);
  KVTRIE_RETURN_IF_ERROR(NoteIndexRead(tagged.status()));
  ListedEntries entries;
  for (const EntryId entry : *tagged) KVTRIE_RETURN_IF_ERROR(ListInto(entries, entry, entry, SIZE_MAX));
  into.merge(entries);
  return {};
}

Status Drive::ListInto(ListedEntries& entries, EntryId first, EntryId last, size_t count) {
  Status opened;
  const auto add = [&](BlobKey key, const IndexedBlob& blob) {
    if (entries.size() == count && entries.rbegin()->first != key.entry) return false;
    ListedEntry& entry = entries.try_emplace(entries.end(), key.entry)->second;
    MutexLock lock(mutex_);
    // The copy of a retention record is all that is left of its pins once the one before it is garbage.
    const bool held = key.index == BlobKey::kRetention || regions_.Holds(blob.location);
    lock.unlock();
    // It may have been moved since the visit began.
    if (const Status found = held ? Status() : LocateHeld(key).status(); !found.ok()) {
      if (found.code() != Code::kNotFound) opened = found;
      return opened.ok();
    }
    entry.sizes.emplace_hint(entry.sizes.end(), key.index, blob.location.size);
    if (!key.is_record()) return true;
    Result<Bytes> record = options_.copies.Open(blob);
    if (record.status().code() != Code::kDamaged) opened = record.status();
    if (record.ok()) (key.index == BlobKey::kRecord ? entry.record : entry.retention) = *std::move(record);
    return opened.ok();
  };
  KVTRIE_RETURN_IF_ERROR(NoteIndexRead(index_->VisitBlobs(first, last, add)));
  return NoteIndexRead(opened);
}

void Drive::NoteListed(const ListedEntries& entries, EntryId last) {
  const MutexLock lock(mutex_);
  for (const auto& [entry, listed] : entries) {
    if (entry > last || !IsUnlisted(entry)) continue;
    if (Has(entry)) entries_.insert(entry);
    for (const auto& [index, size] : listed.sizes)
      unlisted_bytes_ -= std::min(unlisted_bytes_.load(), BlobHeader::StoredBytes(size));
  }
  erased_unlisted_.erase(erased_unlisted_.begin(), erased_unlisted_.upper_bound(last));
  first_unlisted_ = std::max(first_unlisted_, std::min(last, last_entry_.load()) + 1);
}

void Drive::GiveUpUnlisted() {
  const MutexLock lock(mutex_);
  if (first_unlisted_ > last_entry_) return;
  first_unlisted_ = last_entry_ + 1;
  unlisted_bytes_ = 0;
  gave_up_ = true;
  NoteFailure(GivenUp(), /*of_index=*/false);  // It may have been mended just now.
}

bool Drive::IsUnlisted(EntryId entry) const { return entry >= first_unlisted_ && entry <= last_entry_; }

bool Drive::Has(EntryId entry) const {
  return entries_.contains(entry) || (IsUnlisted(entry) && !erased_unlisted_.contains(entry));
}

}  // namespace kvtrie
