#include "services/shard/publications.h"

#include <algorithm>

#include "common/base/deadline.h"
#include "common/frame/checksum.h"
#include "common/rpc/wire.h"
#include "services/shard/tombstones.h"

namespace kvtrie {
namespace {

Status CheckFields(const v1::Publication& publication) {
  constexpr size_t kMostBytes = 4096;
  if (publication.tenant().empty() || publication.checkpoint().empty())
    return Invalid("a publication needs a tenant and a checkpoint");
  if (publication.ByteSizeLong() > kMostBytes)
    return Invalid("a publication's names are past the limit of ", kMostBytes, " bytes");
  return DigestFromWire(publication.profile()).status();
}

bool WasDropped(const v1::Publication& publication, const v1::Tombstones& drops) {
  return std::ranges::any_of(drops.tombstones(), [&](const v1::Tombstone& drop) {
    return Tombstones::Covers(drop, {&publication.tenant()}) &&
           drop.unix_microseconds() >= publication.unix_microseconds();
  });
}

}  // namespace

Status Publications::Check(const v1::Publication& publication) const {
  KVTRIE_RETURN_IF_ERROR(CheckFields(publication));
  std::set<std::string_view> checkpoints = {publication.checkpoint()};
  for (const auto& [key, known] : all_) {
    if (known.tenant() == publication.tenant() && !known.rolled_back()) checkpoints.insert(known.checkpoint());
  }
  if (checkpoints.size() <= kMostCheckpoints || publication.rolled_back()) return {};
  return Invalid("a tenant may have profiles for ", kMostCheckpoints, " checkpoints: roll back those of an old one");
}

bool Publications::Merge(const v1::Publications& others, const v1::Tombstones& drops) {
  for (const v1::Publication& other : others.publications()) {
    if (!CheckFields(other).ok()) continue;
    v1::Publication& own = all_[{other.tenant(), other.checkpoint(), ~other.unix_microseconds(), other.profile()}];
    // Any rule would do for two that differ otherwise, as long as all nodes follow it.
    if (std::pair(other.rolled_back(), other.SerializeAsString()) >
        std::pair(own.rolled_back(), own.SerializeAsString())) {
      own = other;
    }
  }
  std::erase_if(all_, [&drops](const auto& entry) { return WasDropped(entry.second, drops); });
  Trim();
  const uint64_t now = all_.empty() ? 0 : FingerprintOf(Of().SerializeAsString());
  return std::exchange(fingerprint_, now) != now;
}

void Publications::Trim() {
  std::map<std::tuple<std::string, std::string, bool>, size_t> newer;
  std::erase_if(all_, [&newer](const auto& entry) {
    const v1::Publication& one = entry.second;
    return newer[{one.tenant(), one.checkpoint(), one.rolled_back()}]++ >=
           (one.rolled_back() ? kMostRolledBack : kMostStanding);
  });
}

uint64_t Publications::NextTime() const {
  auto next = static_cast<uint64_t>(std::chrono::microseconds(WallNow().time_since_epoch()).count());
  for (const auto& [key, known] : all_) next = std::max(next, known.unix_microseconds() + 1);
  return next;
}

v1::Publications Publications::Of(const std::string& tenant, const std::string& checkpoint) const {
  v1::Publications chosen;
  for (auto entry = all_.lower_bound({tenant, checkpoint, 0, ""}); entry != all_.end(); ++entry) {
    const v1::Publication& one = entry->second;
    if ((!tenant.empty() && one.tenant() != tenant) || (!checkpoint.empty() && one.checkpoint() != checkpoint)) break;
    *chosen.add_publications() = one;
  }
  return chosen;
}

std::set<Publications::ProfileOfTenant> Publications::Standing() const {
  std::set<ProfileOfTenant> standing;
  for (const auto& [key, known] : all_) {
    if (!known.rolled_back()) standing.emplace(known.tenant(), *DigestFromWire(known.profile()));
  }
  return standing;
}

}  // namespace kvtrie
