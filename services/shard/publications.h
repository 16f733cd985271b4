#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "common/base/bytes.h"
#include "common/base/result.h"
#include "common/keys/sha256.h"
#include "kvtrie/v1/cluster.pb.h"

namespace kvtrie {

// The profiles that have been published. Nodes that have merged each other's have the same. Its owner serialises the
// calls.
class Publications {
 public:
  // For each checkpoint. The newest are kept.
  static constexpr size_t kMostStanding = 3;
  static constexpr size_t kMostRolledBack = 8;

  static constexpr size_t kMostCheckpoints = 64;  // Of a tenant, with a profile that stands.

  using ProfileOfTenant = std::pair<std::string, Digest>;

  // Whether a caller may add it.
  [[nodiscard]] Status Check(const v1::Publication& publication) const;

  // Returns whether anything has changed. What was published before its whole tenant was dropped goes.
  bool Merge(const v1::Publications& others, const v1::Tombstones& drops);

  // Later than now and than any that it has, whatever the clocks of other nodes say.
  [[nodiscard]] uint64_t NextTime() const;

  // Each checkpoint's are together, the newest first. An empty name matches all.
  [[nodiscard]] v1::Publications Of(const std::string& tenant = "", const std::string& checkpoint = "") const;

  // Those that are current, and those that rolling back would make so.
  [[nodiscard]] std::set<ProfileOfTenant> Standing() const;

  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

 private:
  void Trim();

  // By tenant, checkpoint, the complement of the time, and profile.
  std::map<std::tuple<std::string, std::string, uint64_t, std::string>, v1::Publication> all_;
  uint64_t fingerprint_ = 0;
};

}  // namespace kvtrie
