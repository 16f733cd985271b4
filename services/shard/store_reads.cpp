// CacheStore: finding and reading what it holds.
#include <spdlog/spdlog.h>

#include "common/frame/frame.h"
#include "services/shard/cache_store.h"
#include "services/shard/route.h"

namespace kvtrie {
namespace {

Status EvictedMeanwhile() { return Error(Code::kNotFound, "a segment was evicted during the fetch"); }

// Only the client can tell which short link is its own, so a lease covers them all.
void AddListedSegments(const PrefixTrie& trie, std::span<const BlockPath> paths, std::span<const BlockMatch> matches,
                       std::vector<EntryId>& found) {
  std::vector<PrefixTrie::Step> steps;
  for (size_t index = 0; index < paths.size(); ++index) {
    for (const ShortLink& link : matches[index].short_links) {
      steps.clear();
      trie.Walk(paths[index].CutAt(link.end, link.link), steps);
      if (!steps.empty()) found.push_back(steps.back().segment);
    }
  }
}

// What a node can tell without the codecs. Of another format than it knows, it checks only the checksum.
Status CheckStoredFrame(ByteSpan bytes, const SegmentKey& key) {
  KVTRIE_RETURN_IF_ERROR(CheckSeal(bytes));
  const Result<OpenedFrame> frame = OpenFrame(bytes);
  if (!frame.ok() || (frame->header.range == key.range() && std::ranges::equal(frame->links, key.own_links())))
    return {};
  return Damaged("a frame is not of its segment's tokens");
}

}  // namespace

Result<LookupAnswer> CacheStore::Lookup(const Caller& caller, std::span<const BlockPath> paths,
                                        const LookupTerms& terms) {
  LookupAnswer answer;
  answer.matches.reserve(paths.size());
  std::vector<EntryId> found;
  found.reserve(paths.size());
  Route route;
  Visits visits(caller.tenant, terms.purpose, terms.origins);

  const MutexLock lock(mutex_);
  capacity_manager_.ExpireAlong(caller.tenant, paths);
  const PrefixTrie& trie = capacity_manager_.catalog().TrieOf(caller.tenant);
  trie.Prefetch(paths);
  for (const BlockPath& path : paths) {
    const auto hand_offs = terms.arriving ? pending_writes_.HandOffsAt(caller.tenant, path.placement_key)
                                          : std::vector<SharedPendingWrite>();
    route.Find(path, trie, hand_offs);
    BlockMatch& match = answer.matches.emplace_back(trie.MatchAt(path, route.end));
    AddShortLinks(path, hand_offs, match);
    const size_t first = found.size();
    for (const PrefixTrie::Step& step : route.stored) found.push_back(step.segment);
    if (match.split) found.push_back(trie.SplitMarkerAt(path, match.end));
    visits.Add(path, std::span(found).subspan(first), match.split ? path.range.end : route.stored_end(path));
  }
  if (terms.purpose == v1::LookupRequest::PURPOSE_PEEK) return answer;

  visits.Tell(capacity_manager_.catalog().PolicyOf(caller.tenant));
  if (terms.purpose == v1::LookupRequest::PURPOSE_WRITE) {
    capacity_manager_.KeepUntil(found, terms.ttl ? capacity_manager_.now() + *terms.ttl : kNever);
  }
  if (!terms.pins.empty()) {
    std::ranges::sort(found);
    found.erase(std::ranges::unique(found).begin(), found.end());
  }
  for (const uint64_t pin : terms.pins) KVTRIE_RETURN_IF_ERROR(capacity_manager_.Pin(caller.tenant, pin, found));
  if (terms.lease > Clock::duration()) {
    AddListedSegments(trie, paths, answer.matches, found);
    answer.lease = capacity_manager_.Lease(caller.tenant, found, terms.lease);
  }
  return answer;
}

void CacheStore::Release(const Caller& caller, std::span<const uint64_t> leases, std::span<const uint64_t> pins) {
  const MutexLock lock(mutex_);
  for (const uint64_t lease : leases) capacity_manager_.EndLease(caller.tenant, lease);
  for (const uint64_t pin : pins) capacity_manager_.Unpin(caller.tenant, pin);
}

std::optional<StoredEntry> CacheStore::FindProfile(const Caller& caller, const Digest& hash) {
  const MutexLock lock(mutex_);
  const EntryId id = capacity_manager_.catalog().FindProfile(caller.tenant, hash);
  if (id == kNoEntry) return std::nullopt;
  return StoredEntry{id, capacity_manager_.RecordOf(id)};
}

std::vector<Delivery> CacheStore::Resolve(const Caller& caller, std::span<const BlockPath> paths, Watch* watch) {
  std::vector<Delivery> deliveries;
  std::vector<EntryId> found;
  Route route;

  const MutexLock lock(mutex_);
  capacity_manager_.ExpireAlong(caller.tenant, paths);
  Catalog& catalog = capacity_manager_.catalog();
  const PrefixTrie& trie = catalog.TrieOf(caller.tenant);
  trie.Prefetch(paths);
  for (uint32_t index = 0; index < paths.size(); ++index) {
    const BlockPath& path = paths[index];
    route.Find(path, trie,
               watch != nullptr ? pending_writes_.HandOffsAt(caller.tenant, path.placement_key)
                                : std::vector<SharedPendingWrite>());
    for (const auto& [segment, end] : route.stored) {
      found.push_back(segment);
      if (end > 0) deliveries.push_back({index, segment, end});
    }
    for (const auto& [pending_write, end] : route.awaited)
      PendingWrites::AddToWatch(pending_write, {index, pending_write->id, end}, *watch);
  }
  catalog.PolicyOf(caller.tenant).Touch(found);
  return deliveries;
}

Result<std::vector<Delivery>> CacheStore::FramesOf(const Delivery& segment) {
  const MutexLock lock(mutex_);
  if (!capacity_manager_.catalog().Has(segment.segment)) return EvictedMeanwhile();
  const std::vector<StoredBlob> blobs = capacity_manager_.catalog().BlobsOf(segment.segment);
  std::vector<Delivery> frames(blobs.size(), segment);
  for (size_t index = 0; index < blobs.size(); ++index) frames[index].blob = blobs[index];
  return frames;
}

std::optional<std::vector<Delivery>> CacheStore::Poll(Watch& watch, bool overdue) {
  const MutexLock lock(mutex_);
  if (watch.ready.empty() && watch.awaited == 0) return std::nullopt;
  // Such a hand-off may never end: ranks that find a block stored leave their part of it out.
  if (overdue && watch.ready.empty() && pending_writes_.AwaitsOnlyWhatIsStored(watch)) {
    watch.failure = Error(Code::kNotFound, "another write has overtaken the hand-off");
    return std::nullopt;
  }
  return std::exchange(watch.ready, {});
}

Status CacheStore::EndWatch(Watch& watch) {
  const MutexLock lock(mutex_);
  pending_writes_.EndWatch(watch);
  return watch.failure;
}

Result<SharedBlob> CacheStore::Read(const Caller& caller, EntryId id, const StoredBlob& blob, Verify verify) {
  Result<SharedBlob> bytes = tiers_->Get({id, blob.index}, blob.size, caller.deadline, verify);
  const Code code = bytes.status().code();
  if (code != Code::kDamaged && code != Code::kNotFound) return bytes;
  {
    const MutexLock lock(mutex_);
    if (!capacity_manager_.catalog().Has(id)) return EvictedMeanwhile();
  }
  // What is not found is what the disk did not take, or has lost with a file or a drive. Each was logged then.
  code == Code::kDamaged ? DropDamaged(caller, id, bytes.status().message()) : Evict(caller, id);
  return bytes;
}

void CacheStore::DropIfDamaged(const Caller& caller, EntryId segment) {
  MutexLock lock(mutex_);
  if (!capacity_manager_.catalog().Has(caller.tenant, segment)) return;
  const Record record = capacity_manager_.RecordOf(segment);
  const Digest* const profile = record.needed_profile();
  const bool lacks_profile =
      profile != nullptr && capacity_manager_.catalog().FindProfile(caller.tenant, *profile) == kNoEntry;
  lock.unlock();
  if (record.segment() == nullptr) return;
  Status status = lacks_profile ? Damaged("its profile is gone") : Status();
  for (auto blob = record.blobs.begin(); status.ok() && blob != record.blobs.end(); ++blob) {
    const Result<SharedBlob> bytes = Read(caller, segment, *blob, Verify::kByReader);
    if (!bytes.ok()) return;
    status = CheckStoredFrame((*bytes)->bytes(), *record.segment());
  }
  if (!status.ok()) DropDamaged(caller, segment, status.message());
}

void CacheStore::DropDamaged(const Caller& caller, EntryId id, std::string_view cause) {
  const MutexLock lock(mutex_);
  if (!capacity_manager_.catalog().Has(caller.tenant, id)) return;
  spdlog::warn("dropping entry {}: {}", id, cause);
  metrics_->integrity_failures.Increment();
  capacity_manager_.Remove(id, v1::FATE_DAMAGED);
}

void CacheStore::Evict(const Caller& caller, EntryId id) {
  const MutexLock lock(mutex_);
  if (capacity_manager_.catalog().Has(caller.tenant, id))
    Count(metrics_->evictions, capacity_manager_.Remove(id, v1::FATE_EVICTED));
}

}  // namespace kvtrie
