#include "services/storage/disk/disk_tier.h"

#include <future>
#include <ranges>

#include "services/storage/disk/drive.h"
#include "services/storage/disk/drive_set.h"
#include "services/storage/disk/migration.h"

namespace kvtrie {
namespace {

// Of the limit, in percent. The rest is for garbage: the more there may be, the less must be moved to reclaim it.
constexpr uint64_t kLiveShare = 70;

// A header, padding, and rows in the index, which holds each more than once until it is compacted.
constexpr uint64_t kBlobOverheadBytes = 256;
constexpr uint64_t kCopiesOfRecord = 3;

constexpr size_t kWritersOfDrive = 2;
constexpr int kIndexFiles = 48;
constexpr size_t kListedAtOnce = 256;

// From here on, an id's last bits are its drive's slot. Those of format 1 lie below, and all in slot 0.
constexpr EntryId kFirstPlacedId = EntryId{1} << 56;

uint32_t SlotOf(EntryId entry) { return entry < kFirstPlacedId ? 0 : static_cast<uint32_t>(entry % kMaxDrives); }

// The node's own record lies on every drive, and each other entry on one.
class DiskTier final : public Tier {
 public:
  DiskTier(const DiskOptions& options, std::unique_ptr<DiskKey> key, std::vector<ClaimedFolder> folders)
      : drive_bytes_(options.bytes / folders.size()), key_(std::move(key)), folders_(std::move(folders)) {}

  Status Start(const DiskOptions& options, NodeMetrics& metrics) {
    const auto open = [&](const ClaimedFolder& claimed) -> Result<std::unique_ptr<Drive>> {
      Result<std::unique_ptr<Drive>> drive = Drive::Open({{claimed.drive, options.bad_sector_timeout},
                                                          drive_bytes_,
                                                          options.memory_bytes / folders_.size(),
                                                          kIndexFiles,
                                                          {key_.get(), options.tagger},
                                                          options.wipe_interval},
                                                         metrics);
      Status status = drive.status();
      if (status.ok() && !claimed.folder.old_databases().empty())
        status = MigrateFormat1(claimed.folder.old_databases(), **drive, options.bad_sector_timeout);
      if (status.ok()) return drive;
      return Error(status.code() == Code::kUnavailable ? status.code() : Code::kInvalidArgument,
                   "cannot open the data folder ", claimed.folder.path(), ": ", status.message());
    };
    std::vector<std::future<Result<std::unique_ptr<Drive>>>> opening;
    opening.reserve(folders_.size());
    for (const ClaimedFolder& claimed : folders_)
      opening.push_back(std::async(std::launch::async, open, std::cref(claimed)));
    for (size_t index = 0; index < folders_.size(); ++index) {
      Result<std::unique_ptr<Drive>> drive = opening[index].get();
      KVTRIE_RETURN_IF_ERROR(drive.status());
      by_slot_.at(folders_[index].slot) = index;
      drives_.push_back(*std::move(drive));
    }
    std::ranges::for_each(drives_, &Drive::BeginService);
    return {};
  }

  [[nodiscard]] uint64_t capacity() const override {
    const auto kept = std::ranges::count_if(drives_, [this](const auto& drive) { return !IsLost(*drive); });
    return drive_bytes_ / 100 * kLiveShare * static_cast<uint64_t>(kept);
  }

  [[nodiscard]] uint64_t CostOf(uint64_t size) const override { return size + kBlobOverheadBytes; }

  // An entry of format 1 costs what it did there, so that a full folder opens whole.
  [[nodiscard]] uint64_t CostOfRecord(EntryId entry, uint64_t size) const override {
    return CostOf(entry < kFirstPlacedId ? size : kCopiesOfRecord * size);
  }

  // The drives take turns, so that a prompt is read from all at once. One that fails or is ahead misses its own.
  EntryId Place(EntryId least) override {
    uint64_t lightest = UINT64_MAX;
    for (const auto& drive : drives_) {
      if (drive->failed_for() == Clock::duration()) lightest = std::min(lightest, drive->live_bytes());
    }
    const auto is_fit = [&](const Drive& drive) {
      const bool ahead = drive.live_bytes() > std::max(lightest + drive_bytes_ / 20, drive_bytes_ / 100 * kLiveShare);
      return lightest == UINT64_MAX || (drive.failed_for() == Clock::duration() && !ahead);
    };
    size_t index = turn_++ % drives_.size();
    for (size_t tries = 1; tries < drives_.size() && !is_fit(*drives_[index]); ++tries)
      index = turn_++ % drives_.size();
    least = std::max(least, kFirstPlacedId);
    return least + (folders_[index].slot - least) % kMaxDrives;
  }

  [[nodiscard]] bool HasLost(EntryId entry) const override {
    const Drive* const drive = DriveOf(entry);
    return drive == nullptr || IsLost(*drive);
  }

  [[nodiscard]] size_t queues() const override { return kWritersOfDrive * drives_.size(); }

  // Neighbouring segments of a prompt mostly die together, so runs of them share a writer, and thus a region.
  [[nodiscard]] size_t QueueOf(EntryId entry) const override {
    constexpr uint64_t kRun = 8;
    return by_slot_.at(SlotOf(entry)).value_or(0) * kWritersOfDrive + entry / kMaxDrives / kRun % kWritersOfDrive;
  }

  [[nodiscard]] EntryId last_entry() const override {
    return std::ranges::max(drives_ | std::views::transform(&Drive::last_entry));
  }

  [[nodiscard]] uint64_t unlisted_bytes() const override {
    uint64_t bytes = 0;
    for (const auto& drive : drives_) bytes += IsLost(*drive) ? 0 : drive->unlisted_bytes();
    return bytes;
  }

  Result<ListedEntries> List(EntryId first) override {
    std::vector<ListedEntries> by_drive(drives_.size());
    EntryId last = UINT64_MAX;
    for (size_t index = 0; index < drives_.size(); ++index) {
      if (IsLost(*drives_[index])) drives_[index]->GiveUpUnlisted();
      Result<ListedEntries> listed = drives_[index]->List(first, kListedAtOnce);
      KVTRIE_RETURN_IF_ERROR(listed.status());
      by_drive[index] = *std::move(listed);
      if (by_drive[index].size() == kListedAtOnce) last = std::min(last, by_drive[index].rbegin()->first);
    }
    ListedEntries entries;
    if (first == kNoEntry) KVTRIE_RETURN_IF_ERROR(ListNodeRecord(entries));
    for (size_t index = 0; index < drives_.size(); ++index) {
      drives_[index]->NoteListed(by_drive[index], last);
      by_drive[index].erase(kNoEntry);
      entries.merge(by_drive[index]);
    }
    entries.erase(entries.upper_bound(last), entries.end());
    return entries;
  }

  Status ListTagged(uint64_t tag, EntryId first, ListedEntries& into) override {
    return OnEach([&](Drive& drive) { return drive.ListTagged(tag, first, into); });
  }

  Status Read(BlobKey key, std::span<uint8_t> out, Verify verify) const override {
    Drive* const drive = DriveOf(key.entry);
    if (drive == nullptr || IsLost(*drive)) return Gone();
    return drive->Read(key, out, verify);
  }

  void ReadAhead(EntryId entry) const override {
    if (!HasLost(entry)) DriveOf(entry)->ReadAhead(entry);
  }

  Status Write(BlobKey key, ByteSpan bytes) override {
    if (key == kNodeRecord) return OnEach([&](Drive& drive) { return drive.Write(key, bytes); });
    Drive* const drive = DriveOf(key.entry);
    return drive == nullptr ? Gone() : drive->Write(key, bytes);
  }

  Status Erase(EntryId entry) override {
    Drive* const drive = DriveOf(entry);
    if (drive == nullptr) return {};
    Status status = drive->Erase(entry);
    return IsLost(*drive) ? Status() : status;
  }

  Status Flush() override {
    return OnEach([](Drive& drive) { return drive.Flush(); });
  }

  // A lost drive fails it, since that may hold the bytes still.
  Status Wipe(Deadline deadline) override {
    std::vector<uint64_t> wipes(drives_.size());
    std::ranges::transform(drives_, wipes.begin(), &Drive::StartWipe);
    Status outcome;
    for (size_t index = 0; index < drives_.size(); ++index) {
      if (Status status = drives_[index]->AwaitWipe(wipes[index], deadline); !status.ok()) outcome = std::move(status);
    }
    return outcome;
  }

 private:
  static Status Gone() { return Error(Code::kNotFound, "the blob's drive is lost"); }

  [[nodiscard]] Drive* DriveOf(EntryId entry) const {
    const std::optional<size_t> index = by_slot_.at(SlotOf(entry));
    return index ? drives_[*index].get() : nullptr;
  }

  // Where all fail, the cause is more likely the machine's, and may pass.
  [[nodiscard]] bool IsLost(const Drive& drive) const {
    const auto works = [](const auto& other) { return other->failed_for() == Clock::duration(); };
    return drives_.size() > 1 && drive.is_stuck() && std::ranges::any_of(drives_, works);
  }

  // The latest that is sound. An error that may pass fails it, or a start would forget a drop.
  Status ListNodeRecord(ListedEntries& entries) const {
    uint64_t latest = 0;
    for (const auto& drive : drives_) {
      const Result<BlobLocation> location = IsLost(*drive) ? Gone() : drive->Locate(kNodeRecord);
      Bytes record(location.ok() ? location->size : 0);
      const Status read = location.ok() ? drive->Read(kNodeRecord, record, Verify::kHere) : location.status();
      if (read.code() == Code::kNotFound || read.code() == Code::kDamaged) continue;
      KVTRIE_RETURN_IF_ERROR(read);
      if (location->version < latest) continue;
      latest = location->version;
      entries[kNoEntry] = {{{kNodeRecord.index, record.size()}}, record};
    }
    return {};
  }

  template <typename Work>
  Status OnEach(const Work& work) {
    Status outcome;
    for (const auto& drive : drives_) {
      if (Status status = IsLost(*drive) ? Status() : work(*drive); !status.ok()) outcome = std::move(status);
    }
    return outcome;
  }

  const uint64_t drive_bytes_;
  const std::unique_ptr<DiskKey> key_;
  const std::vector<ClaimedFolder> folders_;
  std::vector<std::unique_ptr<Drive>> drives_;  // One for each folder.
  std::array<std::optional<size_t>, kMaxDrives> by_slot_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace

uint64_t DescriptorsOfDisk(size_t drives) {
  constexpr uint64_t kOthers = 8;  // Its lock, its mover, and what a flush or a wipe has open.
  return drives * (kIndexFiles + kWritersOfDrive + kOthers);
}

Result<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options, NodeMetrics& metrics) {
  std::unique_ptr<DiskKey> key;
  if (!options.key_file.empty()) {
    const Result<DiskKey> loaded = DiskKey::Load(options.key_file);
    KVTRIE_RETURN_IF_ERROR(loaded.status());
    key = std::make_unique<DiskKey>(*loaded);
  }
  Result<std::vector<ClaimedFolder>> folders = ClaimFolders(options.folders, key.get(), options.allow_missing_drives);
  KVTRIE_RETURN_IF_ERROR(folders.status());
  auto tier = std::make_unique<DiskTier>(options, std::move(key), *std::move(folders));
  KVTRIE_RETURN_IF_ERROR(tier->Start(options, metrics));
  return {std::move(tier)};
}

}  // namespace kvtrie
