#include "services/shard/tombstones.h"

#include <ranges>

#include "common/frame/checksum.h"
#include "common/keys/model_label.h"
#include "kvtrie/records/v1/record.pb.h"

namespace kvtrie {

Status Tombstones::Check(const v1::Tombstone& tombstone) {
  constexpr size_t kLongestNames = 1024;
  const size_t size = tombstone.tenant().size() + tombstone.model().size();
  if (size == 0 && tombstone.salt_tag() == kUnknownSalt) return Invalid("a drop names a model, a tenant or a salt");
  if (size > kLongestNames) return Invalid("a drop's names are past the limit of ", kLongestNames, " bytes");
  return {};
}

bool Tombstones::MayHaveSalt(const v1::Tombstone& tombstone, const Ownership& entry) {
  return tombstone.salt_tag() == kUnknownSalt ||
         (entry.label != nullptr && (entry.salt_tag == tombstone.salt_tag() || entry.salt_tag == kUnknownSalt));
}

bool Tombstones::Covers(const v1::Tombstone& tombstone, const Ownership& entry) {
  return MayHaveSalt(tombstone, entry) && (tombstone.tenant().empty() || tombstone.tenant() == *entry.tenant) &&
         (tombstone.model().empty() || (entry.label != nullptr && IsNamed(entry.label->model, tombstone.model())));
}

std::vector<v1::Tombstone> Tombstones::Merge(const v1::Tombstones& others, EntryId next_entry) {
  std::vector<v1::Tombstone> news;
  for (const v1::Tombstone& other : others.tombstones() | std::views::take(kMost)) {
    if (Add(other, next_entry)) news.push_back(other);
  }
  if (!news.empty()) fingerprint_ = FingerprintOf(All().SerializeAsString());
  return news;
}

bool Tombstones::Add(const v1::Tombstone& tombstone, EntryId next_entry) {
  if (!Check(tombstone).ok()) return false;
  const Name name = NameOf(tombstone);
  const uint64_t time = std::max<uint64_t>(tombstone.unix_microseconds(), 1);
  Drop& drop = drops_[name];
  if (drop.tombstone.unix_microseconds() >= time) return false;
  drop.tombstone.set_tenant(tombstone.tenant());
  drop.tombstone.set_model(tombstone.model());
  drop.tombstone.set_salt_tag(tombstone.salt_tag());
  drop.tombstone.set_unix_microseconds(time);
  drop.first_later_entry = next_entry;
  drop.removed = 0;
  if (drops_.size() > kMost) ForgetOne();
  return drops_.contains(name);
}

// The oldest of the tenant that has the most. What remains does not depend on the order of merging, so nodes agree.
void Tombstones::ForgetOne() {
  std::map<std::string_view, size_t> counts;
  for (const auto& [name, drop] : drops_) ++counts[drop.tombstone.tenant()];
  const std::string tenant(std::ranges::max_element(counts, {}, [](const auto& one) { return one.second; })->first);
  drops_.erase(std::ranges::min_element(drops_, {}, [&tenant](const auto& one) {
    return std::pair(one.second.tombstone.tenant() != tenant, one.second.tombstone.unix_microseconds());
  }));
}

EntryId Tombstones::DroppedBelow(const Ownership& entry) const {
  EntryId below = kNoEntry;
  for (const auto& [name, drop] : drops_) {
    if (Covers(drop.tombstone, entry)) below = std::max(below, drop.first_later_entry);
  }
  return below;
}

void Tombstones::NoteRemoved(std::span<const v1::Tombstone> together, uint64_t entries) {
  for (const v1::Tombstone& one : together) {
    if (const auto drop = drops_.find(NameOf(one)); drop != drops_.end()) drop->second.removed += entries;
  }
}

void Tombstones::NoteRemovedBelow(EntryId first_later, uint64_t entries) {
  for (auto& [name, drop] : drops_) drop.removed += drop.first_later_entry == first_later ? entries : 0;
}

uint64_t Tombstones::RemovedBy(const v1::Tombstone& tombstone) const {
  const auto drop = drops_.find(NameOf(tombstone));
  return drop == drops_.end() ? 0 : drop->second.removed;
}

EntryId Tombstones::first_free_entry() const {
  EntryId first = kNoEntry;
  for (const auto& [name, drop] : drops_) first = std::max(first, drop.first_later_entry);
  return first;
}

std::string Tombstones::Serialise() const {
  records::v1::NodeRecord record;
  for (const auto& [name, drop] : drops_) {
    records::v1::NodeRecord::Drop& stored = *record.add_drops();
    *stored.mutable_tombstone() = drop.tombstone;
    stored.set_first_later_entry(drop.first_later_entry);
  }
  return record.SerializeAsString();
}

void Tombstones::Restore(ByteSpan record) {
  records::v1::NodeRecord stored;
  if (!stored.ParseFromArray(record.data(), static_cast<int>(record.size()))) return;
  for (const auto& drop : stored.drops()) Add(drop.tombstone(), drop.first_later_entry());
  if (!drops_.empty()) fingerprint_ = FingerprintOf(All().SerializeAsString());
}

uint64_t Tombstones::NextTime() const {
  auto next = static_cast<uint64_t>(std::chrono::microseconds(WallNow().time_since_epoch()).count());
  for (const auto& [name, drop] : drops_) next = std::max(next, drop.tombstone.unix_microseconds() + 1);
  return next;
}

v1::Tombstones Tombstones::All() const {
  v1::Tombstones all;
  for (const auto& [name, drop] : drops_) *all.add_tombstones() = drop.tombstone;
  return all;
}

}  // namespace kvtrie
