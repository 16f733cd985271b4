#include "services/shard/arrivals.h"

#include <algorithm>
#include <ranges>

namespace kvtrie {
namespace {

// Every layer, at a tensor-parallel width of sixteen.
constexpr size_t kMaxParts = size_t{16} * kMaxLayers;

Status WriteFailed() { return Error(Code::kNotFound, "the write was given up by one of its writers"); }

}  // namespace

// An arrival takes about a KiB, so they get a thirty-second of memory.
Arrivals::Arrivals(Inventory& inventory, NodeMetrics& metrics)
    : inventory_(&inventory),
      metrics_(&metrics),
      most_(std::max<size_t>(inventory.tiers().budget().limit() / 32 / 1024, 512)) {
  inventory.OnDebt([this](const std::string& tenant) { return AbandonLatestOf(tenant); });
}

Result<SharedArrival> Arrivals::Open(const Caller& caller, const std::variant<SegmentKey, Digest>& subject,
                                     std::shared_ptr<const WriteTerms> terms, EntryId follows) {
  Record record = {.tenant = caller.tenant, .subject = subject, .label = terms->label, .hand_off = terms->hand_off};
  const SegmentKey* key = std::get_if<SegmentKey>(&subject);
  const WriteName write_name = {caller.tenant, terms->write_id};
  if (const auto write = writes_.find(write_name); write != writes_.end()) {
    if (write->second.failed) return WriteFailed();
    if (const auto begun = write->second.segments.find(NameOf(*key)); begun != write->second.segments.end()) {
      const SegmentKey& theirs = *begun->second->record.segment();
      if (theirs.whole == key->whole && theirs.profile == key->profile) return begun->second;
      return Invalid("the streams of one write differ in a segment's layers, heads or profile");
    }
  }
  if (!caller.MayTake(counts_[caller.tenant], open_.size() + writes_.size(), most_)) {
    return Error(Code::kExhausted, "the node is at its limit of ", most_,
                 " unfinished segments, or at this tenant's part of that");
  }
  if (const Digest* profile = record.needed_profile()) {
    if (inventory_->catalog().FindProfile(caller.tenant, *profile) == kNoEntry) {
      return Error(Code::kNotFound, "the node does not have the segment's profile");
    }
    inventory_->catalog().RetainProfile(caller.tenant, *profile);
  }
  auto arrival = std::make_shared<Arrival>(Arrival{inventory_->NewId(), std::move(record), std::move(terms), follows,
                                                   Coverage(key != nullptr ? key->whole : Part())});
  open_[arrival->id] = arrival;
  ++counts_[caller.tenant];
  if (arrival->terms->write_id != 0) Join(write_name, caller.deadline)->second.segments[NameOf(*key)] = arrival;
  if (arrival->terms->hand_off) hand_offs_.emplace(key->path.home, arrival);
  metrics_->arriving_entries.Set(static_cast<double>(open_.size()));
  return arrival;
}

Status Arrivals::Announce(Arrival& arrival, const StoredBlob& blob) {
  if (arrival.ended) return arrival.ended->ok() ? Invalid("a part came for a segment that is whole") : *arrival.ended;
  if (arrival.record.segment() != nullptr) {
    if (arrival.record.blobs.size() + arrival.filling == kMaxParts) {
      return Invalid("a segment is past the limit of ", kMaxParts, " parts");
    }
    if (!arrival.announced.Add(blob.part))
      return Invalid("a part is empty, lies outside its segment or overlaps another");
  }
  const uint64_t cost = inventory_->CostOfBlob(blob.size);
  KVTRIE_RETURN_IF_ERROR(inventory_->CouldAllocate(blob.size));
  KVTRIE_RETURN_IF_ERROR(inventory_->CouldHold(arrival.reserved + cost));
  KVTRIE_RETURN_IF_ERROR(inventory_->TakeRoom(arrival.record.tenant, cost, SparedFor(arrival)));
  if (arrival.reserved == 0 && IsDoubtful(arrival)) inventory_->tiers().HoldBack(arrival.id);
  arrival.reserved += cost;
  ++arrival.filling;
  return {};
}

Status Arrivals::Append(Arrival& arrival, const StoredBlob& blob, SharedBlob bytes) {
  if (arrival.ended) return *arrival.ended;
  --arrival.filling;
  arrival.record.blobs.push_back(blob);
  inventory_->tiers().Put({arrival.id, blob.index}, std::move(bytes));
  for (Arrival::Watcher& watcher : arrival.watchers) {
    watcher.pattern.blob = blob;
    watcher.watch->ready.push_back(watcher.pattern);
    watcher.watch->changed.notify_one();
  }
  return {};
}

Result<bool> Arrivals::Commit(const SharedArrival& arrival) {
  if (arrival->ended) return *arrival->ended;
  const WriteTerms& terms = *arrival->terms;
  if (terms.ttl) arrival->record.expires = WallNow() + *terms.ttl;
  // Segments that are cut the same way then share one list of parts.
  std::ranges::sort(arrival->record.blobs, {}, &StoredBlob::index);
  const bool can_try_again = terms.write_id == 0 && !terms.mover_drops;
  Result<bool> stored = inventory_->Add(arrival->id, arrival->record,
                                        can_try_again ? PrefixTrie::Overlap::kRefused : PrefixTrie::Overlap::kAllowed,
                                        arrival->follows, SparedFor(*arrival));
  if (stored.ok() && *stored) {
    arrival->reserved = 0;
  } else {
    metrics_->abandoned_writes.Increment();
  }
  End(arrival, {});  // Its watchers have every frame, whether it stays or not.
  return stored;
}

void Arrivals::Abandon(const SharedArrival& arrival, const Status& reason) {
  if (arrival->ended) return;
  metrics_->abandoned_writes.Increment();
  if (const SegmentKey* key = arrival->record.segment()) {
    inventory_->ghosts().Add(arrival->record.tenant, key->own_links().front(), v1::FATE_ABANDONED);
  }
  End(arrival, reason);
}

void Arrivals::AbandonWrite(const Caller& caller, uint64_t write_id) {
  const auto write = Join({caller.tenant, write_id}, caller.deadline);
  write->second.failed = true;
  for (const SharedArrival& arrival : SegmentsOf(write->second)) Abandon(arrival, WriteFailed());
  // It is remembered for the streams that come late, unless that would crowd out other writes.
  if (!caller.MayTake(counts_[caller.tenant], writes_.size(), most_ / 2)) Forget(write);
}

Arrivals::Writes::iterator Arrivals::Join(const WriteName& name, Deadline expires) {
  const auto [write, is_new] = writes_.try_emplace(name, JointWrite{expires});
  if (is_new) ++counts_[name.first];
  return write;
}

void Arrivals::Forget(Writes::iterator write) {
  --counts_[write->first.first];
  writes_.erase(write);
}

void Arrivals::AbandonIf(const std::function<bool(const Record&)>& doomed, const Status& reason) {
  for (auto next = open_.begin(); next != open_.end();) {
    const SharedArrival arrival = (next++)->second;
    if (doomed(arrival->record)) Abandon(arrival, reason);
  }
}

bool Arrivals::AbandonLatestOf(const std::string& tenant) {
  const auto latest = std::ranges::find_if(std::views::reverse(open_), [&tenant](const auto& one) {
    return one.second->reserved > 0 && one.second->record.tenant == tenant;
  });
  if (latest == open_.rend()) return false;
  Abandon(SharedArrival(latest->second),
          Error(Code::kExhausted, "another tenant needs the room that the write had borrowed"));
  return true;
}

void Arrivals::Expire() {
  for (auto next = writes_.begin(); next != writes_.end();) {
    const auto write = next++;
    if (!Passed(write->second.expires)) continue;
    write->second.failed = true;
    for (const SharedArrival& arrival : SegmentsOf(write->second)) {
      Abandon(arrival, Error(Code::kNotFound, "the write was not whole by its deadline"));
    }
    Forget(write);
  }
}

std::vector<SharedArrival> Arrivals::HandOffsAt(const std::string& tenant, const Link& home) const {
  std::vector<SharedArrival> found;
  for (auto [next, end] = hand_offs_.equal_range(home); next != end; ++next) {
    if (next->second->record.tenant == tenant) found.push_back(next->second);
  }
  return found;
}

bool Arrivals::AnyHolds(const std::string& tenant, std::span<const Link> links) const {
  return std::ranges::any_of(open_, [&](const auto& entry) {
    const Record& record = entry.second->record;
    if (record.tenant != tenant || record.segment() == nullptr) return false;
    return std::ranges::find_first_of(links, record.segment()->own_links()) != links.end();
  });
}

void Arrivals::AddToWatch(const SharedArrival& arrival, const Delivery& pattern, Watch& watch) {
  if (!arrival->watchers.empty() && arrival->watchers.back().watch == &watch) return;  // A path was named twice.
  for (const StoredBlob& blob : arrival->record.blobs) watch.ready.emplace_back(pattern).blob = blob;
  arrival->watchers.push_back({&watch, pattern});
  watch.watched.push_back(arrival);
  ++watch.awaited;
}

bool Arrivals::AwaitsOnlyWhatIsStored(const Watch& watch) {
  std::vector<PrefixTrie::Step> steps;
  return std::ranges::all_of(watch.watched, [&](const SharedArrival& arrival) {
    if (arrival->ended) return true;
    const uint32_t wanted = std::ranges::find(arrival->watchers, &watch, &Arrival::Watcher::watch)->pattern.matched_end;
    return inventory_->catalog().TrieOf(arrival->record.tenant).Walk(arrival->record.segment()->path, steps) >= wanted;
  });
}

void Arrivals::EndWatch(Watch& watch) {
  for (const SharedArrival& arrival : watch.watched) {
    std::erase_if(arrival->watchers, [&watch](const Arrival::Watcher& watcher) { return watcher.watch == &watch; });
    if (arrival->ended) DiscardUnlessWatched(*arrival);
  }
}

// A prompt larger than the node keeps its head: a segment never evicts the one before it.
EntryId Arrivals::SparedFor(const Arrival& arrival) {
  const SegmentKey* key = arrival.record.segment();
  const EntryId parent = key == nullptr ? kNoEntry : inventory_->catalog().TrieOf(arrival.record.tenant).ParentOf(*key);
  return parent != kNoEntry ? parent : arrival.follows;
}

// A hand-off is about to be read, and a mover gives its own copy up.
bool Arrivals::IsDoubtful(const Arrival& arrival) {
  const SegmentKey* key = arrival.record.segment();
  if (key == nullptr || arrival.terms->hand_off || arrival.terms->mover_drops) return false;
  return inventory_->catalog()
      .PolicyOf(arrival.record.tenant)
      .Doubts(NameOfSegment(arrival.record.tenant, key->own_links().front()));
}

void Arrivals::End(const SharedArrival& arrival, const Status& status) {
  arrival->ended = status;
  if (const Digest* profile = arrival->record.needed_profile()) {
    inventory_->catalog().ReleaseProfile(arrival->record.tenant, *profile);
  }
  for (const Arrival::Watcher& watcher : arrival->watchers) {
    --watcher.watch->awaited;
    if (!status.ok()) watcher.watch->failure = status;
    watcher.watch->changed.notify_one();
  }
  DiscardUnlessWatched(*arrival);
  Unlist(*arrival);
}

void Arrivals::Unlist(const Arrival& arrival) {
  if (const auto write = writes_.find({arrival.record.tenant, arrival.terms->write_id}); write != writes_.end()) {
    write->second.segments.erase(NameOf(*arrival.record.segment()));
    if (write->second.segments.empty() && !write->second.failed) Forget(write);
  }
  if (arrival.terms->hand_off) {
    const auto [first, last] = hand_offs_.equal_range(arrival.record.segment()->path.home);
    hand_offs_.erase(std::find_if(first, last, [&arrival](const auto& one) { return one.second.get() == &arrival; }));
  }
  --counts_[arrival.record.tenant];
  open_.erase(arrival.id);
  metrics_->arriving_entries.Set(static_cast<double>(open_.size()));
}

void Arrivals::DiscardUnlessWatched(Arrival& arrival) {
  if (!arrival.watchers.empty() || arrival.reserved == 0) return;
  for (const StoredBlob& blob : arrival.record.blobs) inventory_->tiers().Erase({arrival.id, blob.index});
  inventory_->GiveRoom(arrival.record.tenant, std::exchange(arrival.reserved, 0));
}

std::vector<SharedArrival> Arrivals::SegmentsOf(const JointWrite& write) {
  std::vector<SharedArrival> segments;
  segments.reserve(write.segments.size());
  for (const auto& [name, arrival] : write.segments) segments.push_back(arrival);
  return segments;
}

}  // namespace kvtrie
