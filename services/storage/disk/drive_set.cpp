#include "services/storage/disk/drive_set.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>
#include <set>

#include "common/base/random_id.h"

namespace kvtrie {
namespace {

uint64_t KeyCheck(const DiskKey* key, uint64_t node) {
  return key == nullptr ? 0 : FieldReader(key->Derive(BytesOf(std::span(&node, 1)))).Read<uint64_t>() | 1;
}

Status CheckKey(const DataFolder& folder, const DriveName& name, const DiskKey* key) {
  if (name.key_check == KeyCheck(key, name.node)) return {};
  if (key == nullptr) return Invalid("the data folder ", folder.path(), " is encrypted: name its key with --disk-key");
  if (name.key_check != 0) return Invalid("--disk-key is not the key of the data folder ", folder.path());
  return Invalid("the data folder ", folder.path(),
                 " is not encrypted: leave --disk-key out, or begin with an empty one");
}

Result<std::vector<DataFolder>> InspectAll(std::span<const std::filesystem::path> paths) {
  if (paths.size() > kMaxDrives) return Invalid("--data-dir is past the limit of ", kMaxDrives, " folders");
  std::set<std::filesystem::path> seen;
  std::vector<DataFolder> folders;
  for (const std::filesystem::path& path : paths) {
    std::error_code error;
    const std::filesystem::path real =
        std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error) / "";
    for (const std::filesystem::path& other : seen) {
      if (!error && (real.string().starts_with(other.string()) || other.string().starts_with(real.string())))
        return Invalid("--data-dir names ", path, " twice, or a folder and one inside it");
    }
    if (!error) seen.insert(real);
    Result<DataFolder> folder = DataFolder::Inspect(path);
    KVTRIE_RETURN_IF_ERROR(folder.status());
    folders.push_back(*std::move(folder));
  }
  return folders;
}

// The node that the folders are of, with the slots that they fill and those that they remember.
struct Census {
  // The entries of format 1 belong in the first slot.
  Status Add(const DataFolder& folder, const DiskKey* key) {
    const std::optional<DriveName>& name = folder.name();
    if (!name && folder.old_databases().empty()) return {};
    const uint64_t own = name ? name->node : RandomId();
    if (first == nullptr) std::tie(first, node) = std::pair(&folder, own);
    if (own != node)
      return Invalid("the data folders ", first->path(), " and ", folder.path(), " are of different nodes");
    const uint64_t bit = uint64_t{1} << (name ? name->slot : 0);
    if ((present & bit) != 0) return Invalid("the data folder ", folder.path(), " holds the same drive as another");
    present |= bit;
    remembered |= name ? name->slots : 0;
    return name ? CheckKey(folder, *name, key) : Status();
  }

  const DataFolder* first = nullptr;
  uint64_t node = RandomId();
  uint64_t present = 0;
  uint64_t remembered = 0;
};

}  // namespace

Result<std::vector<ClaimedFolder>> ClaimFolders(std::span<const std::filesystem::path> paths, const DiskKey* key,
                                                bool allow_missing) {
  Result<std::vector<DataFolder>> folders = InspectAll(paths);
  KVTRIE_RETURN_IF_ERROR(folders.status());
  Census census;
  for (const DataFolder& folder : *folders) KVTRIE_RETURN_IF_ERROR(census.Add(folder, key));
  if (const int missing = std::popcount(census.remembered & ~census.present); missing > 0) {
    const std::string what = Concat(missing, " of the node's ", std::popcount(census.remembered | census.present),
                                    missing == 1 ? " drives is missing" : " drives are missing");
    if (!allow_missing)
      return Invalid(what, ": mount each and name it with --data-dir, or give it up with --allow-missing-drives");
    spdlog::warn("{}, and what lay there is given up", what);
  }

  // No name tells of a drive before that exists, so that a start which is killed here leaves none missing.
  std::vector<ClaimedFolder> claimed;
  for (DataFolder& folder : *folders) claimed.push_back({std::move(folder)});
  std::ranges::stable_partition(claimed, [](const ClaimedFolder& one) { return !one.folder.old_databases().empty(); });
  const auto claim = [&](ClaimedFolder& one) {
    const Result<std::filesystem::path> drive =
        one.folder.Claim({census.node, one.slot, census.present, KeyCheck(key, census.node)});
    if (drive.ok()) one.drive = *drive;
    return drive.status();
  };
  for (ClaimedFolder& one : claimed) {
    if (const std::optional<DriveName>& name = one.folder.name()) {
      one.slot = name->slot;
      continue;
    }
    one.slot = one.folder.old_databases().empty() ? static_cast<uint32_t>(std::countr_one(census.present)) : 0;
    census.present |= uint64_t{1} << one.slot;
    KVTRIE_RETURN_IF_ERROR(claim(one));
  }
  for (ClaimedFolder& one : claimed) KVTRIE_RETURN_IF_ERROR(claim(one));
  return claimed;
}

}  // namespace kvtrie
