#include "services/shard/pending_writes.h"

#include <algorithm>
#include <ranges>

namespace kvtrie {
namespace {

// Every layer, at a tensor-parallel width of sixteen.
constexpr size_t kMaxParts = size_t{16} * kMaxLayers;

constexpr uint64_t kPendingWriteBytes = 1024;

// A hand-off that lives no longer than this is only passing through, so it stays off the disk.
constexpr auto kLongestTransient = std::chrono::minutes(1);

std::optional<Clock::duration> TimeOffDisk(const WriteTerms& terms) {
  if (!terms.hand_off || !terms.ttl || *terms.ttl > kLongestTransient) return std::nullopt;
  return *terms.ttl + std::chrono::seconds(1);
}

Status WriteFailed() { return Error(Code::kNotFound, "the write was given up by one of its writers"); }

Status CheckHasProfile(Catalog& catalog, const Record& record) {
  const Digest* profile = record.needed_profile();
  if (profile == nullptr || catalog.FindProfile(record.tenant, *profile) != nullptr) return {};
  return Error(Code::kNotFound, "the node does not have the segment's profile");
}

}  // namespace

// Those without a promise get a thirty-second of memory.
PendingWrites::PendingWrites(CapacityManager& capacity_manager, NodeMetrics& metrics)
    : capacity_manager_(&capacity_manager),
      metrics_(&metrics),
      most_(std::max<size_t>(capacity_manager.tiers().budget().limit() / 32 / kPendingWriteBytes, 512)) {
  capacity_manager.OnDebt([this](const std::string& tenant) { return AbandonLatestOf(tenant); });
}

Result<SharedPendingWrite> PendingWrites::Open(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                               std::shared_ptr<const WriteTerms> terms, EntryId follows,
                                               uint64_t expected_bytes) {
  Record record = {.tenant = caller.tenant,
                   .subject = subject,
                   .label = terms->label,
                   .salt_tag = terms->salt_tag,
                   .hand_off = terms->hand_off};
  const SegmentKey* key = std::get_if<SegmentKey>(&subject);
  const WriteName write_name = {caller.tenant, terms->write_id};
  if (const auto write = writes_.find(write_name); write != writes_.end()) {
    if (write->second.failed) return WriteFailed();
    if (const auto begun = write->second.segments.find(NameOf(*key)); begun != write->second.segments.end()) {
      const SegmentKey& theirs = *begun->second->record.segment();
      if (theirs.whole == key->whole && theirs.profile == key->profile) return begun->second;
      return Invalid("the streams of one write differ in a segment's layers, heads or profile");
    }
    if (write->second.cut && expected_bytes > 0) return SharedPendingWrite();
  }
  if (!caller.MayTake(counts_[caller.tenant], open_.size() - promises_ + writes_.size(), most_)) {
    return Error(Code::kExhausted, "the node is at its limit of ", most_,
                 " unfinished segments, or at this tenant's part of that");
  }
  const uint64_t promise =
      expected_bytes == 0 ? 0 : std::min(expected_bytes, capacity_manager_->capacity()) + 2 * kPendingWriteBytes;
  if (promise > 0 && !CanPromise(caller, promise)) {
    Join(write_name, caller.deadline)->second.cut = true;
    metrics_->cut_hand_offs.Increment();
    return SharedPendingWrite();
  }
  if (const Digest* profile = record.needed_profile()) {
    if (!terms->hand_off) KVTRIE_RETURN_IF_ERROR(CheckHasProfile(capacity_manager_->catalog(), record));
    Catalog::RetainProfile(OwnerOf(record), *profile);
  }
  auto pending_write =
      std::make_shared<PendingWrite>(PendingWrite{capacity_manager_->NewId(), std::move(record), std::move(terms),
                                                  follows, Coverage(key != nullptr ? key->whole : Part())});
  open_[pending_write->id] = pending_write;
  pending_write->promised = promise;
  CountIn(*pending_write);
  if (pending_write->terms->write_id != 0)
    Join(write_name, caller.deadline)->second.segments[NameOf(*key)] = pending_write;
  if (pending_write->terms->hand_off) {
    Shard& shard = ShardOf(pending_write->record);
    const std::scoped_lock lock(shard.mutex);
    shard.hand_offs.push_back(pending_write);
  }
  metrics_->arriving_entries.Set(static_cast<double>(open_.size()));
  return pending_write;
}

// A hand-off's segments are all unfinished until its last layer, and none of those can be evicted. So together they may
// have what eviction could free, less an eighth for puts. The count matters where the capacity is a disk's.
bool PendingWrites::CanPromise(const Caller& caller, uint64_t bytes) {
  const uint64_t limit = capacity_manager_->unheld() / 8 * 7;
  return promises_ < 8 * most_ && caller.MayTake(promised_to_[caller.tenant] + bytes, promised_ + bytes, limit);
}

void PendingWrites::CountIn(const PendingWrite& pending_write) {
  if (pending_write.promised == 0) {
    ++counts_[pending_write.record.tenant];
    return;
  }
  ++promises_;
  promised_to_[pending_write.record.tenant] += pending_write.promised;
  metrics_->promised_bytes.Set(static_cast<double>(promised_ += pending_write.promised));
  capacity_manager_->tiers().budget().Overdraw(kPendingWriteBytes);
}

void PendingWrites::CountOut(const PendingWrite& pending_write) {
  if (pending_write.promised == 0) {
    --counts_[pending_write.record.tenant];
    return;
  }
  --promises_;
  promised_to_[pending_write.record.tenant] -= pending_write.promised;
  metrics_->promised_bytes.Set(static_cast<double>(promised_ -= pending_write.promised));
  capacity_manager_->tiers().budget().Give(kPendingWriteBytes);
}

void PendingWrites::Withdraw(const Caller& caller, uint64_t write_id, std::span<const SharedPendingWrite> segments) {
  if (const auto write = writes_.find({caller.tenant, write_id}); write != writes_.end()) write->second.cut = true;
  for (const SharedPendingWrite& pending_write : segments) {
    if (pending_write) Abandon(pending_write, Error(Code::kNotFound, "the hand-off was cut, for want of room"));
  }
}

Status PendingWrites::Announce(PendingWrite& pending_write, const StoredBlob& blob) {
  if (pending_write.ended)
    return pending_write.ended->ok() ? Invalid("a part came for a segment that is whole") : *pending_write.ended;
  if (pending_write.record.segment() != nullptr) {
    if (pending_write.terms->hand_off && pending_write.reserved == 0)
      KVTRIE_RETURN_IF_ERROR(CheckHasProfile(capacity_manager_->catalog(), pending_write.record));
    if (pending_write.record.blobs.size() + pending_write.filling == kMaxParts) {
      return Invalid("a segment is past the limit of ", kMaxParts, " parts");
    }
    if (!pending_write.announced.Add(blob.part))
      return Invalid("a part is empty, lies outside its segment or overlaps another");
  }
  const uint64_t cost = capacity_manager_->CostOfBlob(blob.size);
  KVTRIE_RETURN_IF_ERROR(capacity_manager_->CouldAllocate(blob.size));
  KVTRIE_RETURN_IF_ERROR(capacity_manager_->CouldHold(pending_write.reserved + cost));
  KVTRIE_RETURN_IF_ERROR(capacity_manager_->TakeCapacity(pending_write.record.tenant, cost, SparedFor(pending_write)));
  if (pending_write.reserved == 0 && IsDoubtful(pending_write)) capacity_manager_->tiers().Defer(pending_write.id);
  if (pending_write.reserved == 0 && TimeOffDisk(*pending_write.terms))
    capacity_manager_->tiers().Defer(pending_write.id, kLongestTransient);
  pending_write.reserved += cost;
  ++pending_write.filling;
  return {};
}

Status PendingWrites::Append(PendingWrite& pending_write, const StoredBlob& blob, SharedBlob bytes) {
  if (pending_write.ended) return *pending_write.ended;
  --pending_write.filling;
  pending_write.record.blobs.push_back(blob);
  capacity_manager_->tiers().Put({pending_write.id, blob.index}, std::move(bytes));
  for (PendingWrite::Watcher& watcher : pending_write.watchers) {
    watcher.pattern.blob = blob;
    watcher.watch->ready.push_back(watcher.pattern);
    watcher.watch->changed.Notify();
  }
  return {};
}

Result<bool> PendingWrites::Commit(const SharedPendingWrite& pending_write) {
  if (pending_write->ended) return *pending_write->ended;
  const WriteTerms& terms = *pending_write->terms;
  if (terms.ttl) pending_write->record.expires = capacity_manager_->now() + *terms.ttl;
  if (const auto duration = TimeOffDisk(terms)) capacity_manager_->tiers().Prolong(pending_write->id, *duration);
  // Segments that are cut the same way then share one list of parts.
  std::ranges::sort(pending_write->record.blobs, {}, &StoredBlob::index);
  const bool can_try_again = terms.write_id == 0 && !terms.mover_drops;
  Result<bool> stored =
      capacity_manager_->Add(pending_write->id, pending_write->record,
                             can_try_again ? PrefixTrie::Overlap::kRefused : PrefixTrie::Overlap::kAllowed,
                             pending_write->follows, SparedFor(*pending_write));
  if (stored.ok() && *stored) {
    pending_write->reserved = 0;
  } else {
    metrics_->abandoned_writes.Increment();
  }
  End(pending_write, {});  // Its watchers have every frame, whether it stays or not.
  return stored;
}

void PendingWrites::Abandon(const SharedPendingWrite& pending_write, const Status& reason) {
  if (pending_write->ended) return;
  metrics_->abandoned_writes.Increment();
  if (const SegmentKey* key = pending_write->record.segment()) {
    capacity_manager_->ghosts().Add(pending_write->record.tenant, TagOfLink(key->own_links().front()),
                                    v1::FATE_ABANDONED);
  }
  End(pending_write, reason);
}

void PendingWrites::AbandonWrite(const Caller& caller, uint64_t write_id) {
  const auto write = Join({caller.tenant, write_id}, caller.deadline);
  write->second.failed = true;
  for (const SharedPendingWrite& pending_write : SegmentsOf(write->second)) Abandon(pending_write, WriteFailed());
  // It is remembered for the streams that come late, unless that would crowd out other writes.
  if (!caller.MayTake(counts_[caller.tenant], writes_.size(), most_ / 2)) Forget(write);
}

PendingWrites::Writes::iterator PendingWrites::Join(const WriteName& name, Deadline expires) {
  const auto [write, is_new] = writes_.try_emplace(name, JointWrite{expires});
  if (is_new) ++counts_[name.first];
  return write;
}

void PendingWrites::Forget(Writes::iterator write) {
  --counts_[write->first.first];
  writes_.erase(write);
}

void PendingWrites::AbandonIf(const std::function<bool(const Record&)>& doomed, const Status& reason) {
  for (auto next = open_.begin(); next != open_.end();) {
    const SharedPendingWrite pending_write = (next++)->second;
    if (doomed(pending_write->record)) Abandon(pending_write, reason);
  }
  for (auto next = only_watched_.begin(); next != only_watched_.end();) {
    const SharedPendingWrite pending_write = (next++)->second;
    if (doomed(pending_write->record)) Discard(*pending_write);
  }
}

bool PendingWrites::AbandonLatestOf(const std::string& tenant) {
  const auto latest = std::ranges::find_if(std::views::reverse(open_), [&tenant](const auto& one) {
    return one.second->reserved > 0 && one.second->record.tenant == tenant;
  });
  if (latest == open_.rend()) return false;
  Abandon(SharedPendingWrite(latest->second),
          Error(Code::kExhausted, "another tenant needs the room that the write had borrowed"));
  return true;
}

void PendingWrites::Expire() {
  for (auto next = writes_.begin(); next != writes_.end();) {
    const auto write = next++;
    if (!Passed(write->second.expires)) continue;
    write->second.failed = true;
    for (const SharedPendingWrite& pending_write : SegmentsOf(write->second)) {
      Abandon(pending_write, Error(Code::kNotFound, "the write was not whole by its deadline"));
    }
    Forget(write);
  }
}

Shard& PendingWrites::ShardOf(const Record& segment) {
  return capacity_manager_->catalog().shards().Of(OwnerOf(segment).number, segment.segment()->path.placement_key);
}

bool PendingWrites::AnyHolds(const std::string& tenant, std::span<const Link> links) const {
  return std::ranges::any_of(open_, [&](const auto& entry) {
    const Record& record = entry.second->record;
    if (record.tenant != tenant || record.segment() == nullptr) return false;
    return std::ranges::find_first_of(links, record.segment()->own_links()) != links.end();
  });
}

void PendingWrites::AddToWatch(const SharedPendingWrite& pending_write, const Delivery& pattern, Watch& watch) {
  if (!pending_write->watchers.empty() && pending_write->watchers.back().watch == &watch)
    return;  // A path was named twice.
  for (const StoredBlob& blob : pending_write->record.blobs) watch.ready.emplace_back(pattern).blob = blob;
  pending_write->watchers.push_back({&watch, pattern});
  watch.watched.push_back(pending_write);
  ++watch.awaited;
}

bool PendingWrites::AwaitsOnlyWhatIsStored(const Watch& watch) {
  std::vector<PrefixTrie::Step> steps;
  return std::ranges::all_of(watch.watched, [&](const SharedPendingWrite& pending_write) {
    if (pending_write->ended) return true;
    const uint32_t wanted =
        std::ranges::find(pending_write->watchers, &watch, &PendingWrite::Watcher::watch)->pattern.matched_end;
    const Record& record = pending_write->record;
    return ShardOf(record).trie.Walk(OwnerOf(record).number, record.segment()->path, steps) >= wanted;
  });
}

void PendingWrites::EndWatch(Watch& watch) {
  for (const SharedPendingWrite& pending_write : watch.watched) {
    std::erase_if(pending_write->watchers,
                  [&watch](const PendingWrite::Watcher& watcher) { return watcher.watch == &watch; });
    if (pending_write->ended) DiscardUnlessWatched(pending_write);
  }
}

// A prompt larger than the node keeps its head: a segment never evicts the one before it.
EntryId PendingWrites::SparedFor(const PendingWrite& pending_write) {
  const SegmentKey* key = pending_write.record.segment();
  const EntryId parent =
      key == nullptr ? kNoEntry : capacity_manager_->catalog().ParentOf(OwnerOf(pending_write.record), *key);
  return parent != kNoEntry ? parent : pending_write.follows;
}

// A hand-off is about to be read, and a mover gives its own copy up.
bool PendingWrites::IsDoubtful(const PendingWrite& pending_write) {
  const SegmentKey* key = pending_write.record.segment();
  if (key == nullptr || pending_write.terms->hand_off || pending_write.terms->mover_drops) return false;
  Tenant& owner = OwnerOf(pending_write.record);
  return owner.policy.Lock()->Doubts(NameOfSegment(owner.name, key->own_links().front()));
}

void PendingWrites::End(const SharedPendingWrite& pending_write, const Status& status) {
  pending_write->ended = status;
  if (const Digest* profile = pending_write->record.needed_profile()) {
    Catalog::ReleaseProfile(OwnerOf(pending_write->record), *profile);
  }
  for (const PendingWrite::Watcher& watcher : pending_write->watchers) {
    --watcher.watch->awaited;
    if (!status.ok()) watcher.watch->failure = status;
    watcher.watch->changed.Notify();
  }
  DiscardUnlessWatched(pending_write);
  Unlist(*pending_write);
}

void PendingWrites::Unlist(const PendingWrite& pending_write) {
  if (const auto write = writes_.find({pending_write.record.tenant, pending_write.terms->write_id});
      write != writes_.end()) {
    write->second.segments.erase(NameOf(*pending_write.record.segment()));
    if (write->second.segments.empty() && !write->second.failed && !write->second.cut) Forget(write);
  }
  if (pending_write.terms->hand_off) {
    Shard& shard = ShardOf(pending_write.record);
    const std::scoped_lock lock(shard.mutex);
    shard.hand_offs.erase(std::ranges::find(shard.hand_offs, &pending_write, &SharedPendingWrite::get));
  }
  CountOut(pending_write);
  open_.erase(pending_write.id);
  metrics_->arriving_entries.Set(static_cast<double>(open_.size()));
}

void PendingWrites::DiscardUnlessWatched(const SharedPendingWrite& pending_write) {
  if (pending_write->reserved == 0) return;
  if (pending_write->watchers.empty()) {
    Discard(*pending_write);
  } else {
    only_watched_[pending_write->id] = pending_write;
  }
}

void PendingWrites::Discard(PendingWrite& pending_write) {
  only_watched_.erase(pending_write.id);
  capacity_manager_->tiers().Erase(pending_write.id);
  capacity_manager_->GiveCapacity(pending_write.record.tenant, std::exchange(pending_write.reserved, 0));
}

std::vector<SharedPendingWrite> PendingWrites::SegmentsOf(const JointWrite& write) {
  std::vector<SharedPendingWrite> segments;
  segments.reserve(write.segments.size());
  for (const auto& [name, pending_write] : write.segments) segments.push_back(pending_write);
  return segments;
}

}  // namespace kvtrie
