#include "services/storage/disk/region_table.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace kvtrie {
namespace {

std::optional<uint64_t> FirstOutside(const auto& ranking, const std::set<uint64_t>& excepted) {
  const auto found = std::ranges::find_if(ranking, [&](const auto& one) { return !excepted.contains(one.second); });
  return found == ranking.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

const RegionTable::Region* RegionTable::Find(uint64_t number) const {
  const auto found = regions_.find(number);
  return found == regions_.end() ? nullptr : &found->second;
}

bool RegionTable::Holds(const BlobLocation& blob) const {
  const Region* const region = Find(blob.region);
  return region != nullptr && region->live > 0 && blob.extent().end() <= region->size;
}

// No region has the number zero. Its row keeps the last numbers when another goes.
void RegionTable::Save(IndexBatch& batch) {
  for (const uint64_t number : std::exchange(unsaved_, {})) {
    if (const Region* const region = Find(number)) {
      batch.PutRegion(number, {region->size, region->live, region->wiped, last_});
    } else {
      batch.EraseRegion(number);
      batch.PutRegion(0, {.last = last_});
    }
  }
}

void RegionTable::Set(uint64_t number, const Region& region) {
  Remove(number);
  regions_[number] = region;
  bytes_ += region.size;
  live_ += region.live;
  if (region.live + region.wiped < region.size) unwiped_.insert(number);
  if (region.open) return;
  by_live_.emplace(region.live, number);
  if (region.live < region.size) by_garbage_.emplace(region.size - region.live, number);
}

void RegionTable::Remove(uint64_t number) {
  unsaved_.insert(number);
  last_.region = std::max(last_.region, number);
  const auto removed = regions_.extract(number);
  if (!removed) return;
  const Region& region = removed.mapped();
  bytes_ -= region.size;
  live_ -= region.live;
  unwiped_.erase(number);
  by_live_.erase({region.live, number});
  by_garbage_.erase({region.size - region.live, number});
}

void RegionTable::Close(uint64_t number) {
  Region region = regions_.at(number);
  region.open = false;
  Set(number, region);
}

void RegionTable::Append(EntryId entry, const BlobLocation& blob) {
  unsaved_.insert(blob.region);
  if (entry != BlobHeader::kGap) last_.entry = std::max(last_.entry, entry);
  last_.version = std::max(last_.version, blob.version);
  Region& region = regions_.at(blob.region);
  for (uint64_t* const count : {&region.size, &region.live, &bytes_, &live_}) *count += blob.extent().bytes;
}

void RegionTable::Retire(const BlobLocation& blob, IndexBatch& batch) {
  if (!Holds(blob)) return;
  Region region = regions_.at(blob.region);
  region.live -= std::min(region.live, blob.extent().bytes);
  Set(blob.region, region);
  batch.AddGarbage(blob.region, blob.extent());
}

std::optional<uint64_t> RegionTable::MostGarbage(const std::set<uint64_t>& excepted) const {
  return FirstOutside(std::views::reverse(by_garbage_), excepted);
}

std::optional<uint64_t> RegionTable::LeastLive(const std::set<uint64_t>& excepted) const {
  return FirstOutside(by_live_, excepted);
}

}  // namespace kvtrie
