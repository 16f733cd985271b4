#include "services/storage/disk/rebuild.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <deque>
#include <fstream>
#include <set>

#include "services/storage/disk/bad_sectors.h"
#include "services/storage/disk/blob_file.h"
#include "services/storage/disk/rows.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Copies rows into a new database, and keeps count of which ones each blob has.
class Salvage {
 public:
  Salvage(rocksdb::DB& db, const std::function<bool(EntryId)>& wanted) : db_(&db), wanted_(&wanted) {}

  // Takes the file's place once its rows would outlast a crash.
  Status Consume(const fs::path& path, Clock::duration bad_sector_timeout) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    std::ifstream file(path, std::ios::binary);
    if (!file && errno != EIO)
      return Error(Code::kUnavailable, "cannot read ", path, ": ", std::generic_category().message(errno));
    const Result<uint64_t> lost =
        ReadSoundRows(file, error ? 0 : size,
                      [this](std::string_view key, std::string_view value, uint64_t) { return Add(key, value); });
    KVTRIE_RETURN_IF_ERROR(lost.status());
    if ((error || !file.is_open() || file.bad()) && !IsBadSector(path, 0, bad_sector_timeout))
      return Error(Code::kUnavailable, "a read of ", path, " has failed");
    if (*lost > 0) spdlog::warn("dropping {} damaged bytes of {}", *lost, path.string());
    KVTRIE_RETURN_IF_ERROR(Checked(db_->Flush({})));
    fs::remove(path, error);
    return {};
  }

  // Erases the blobs that lack a row, and returns the others' sizes.
  Result<std::map<BlobKey, uint64_t>> Finish() {
    std::map<BlobKey, uint64_t> sizes;
    uint64_t dropped = 0;
    while (!found_.empty()) {
      const auto blob = found_.extract(found_.begin());
      const auto& [size, pieces] = blob.mapped();
      if (size && pieces == std::vector(CountPieces(blob.key(), *size), true)) {
        sizes.emplace_hint(sizes.end(), blob.key(), *size);
      } else {
        KVTRIE_RETURN_IF_ERROR(EraseRows(*db_, blob.key(), pieces.size()));
        ++dropped;
      }
    }
    KVTRIE_RETURN_IF_ERROR(Checked(db_->Flush({})));
    spdlog::warn("the database is rebuilt with {} whole blobs; {} partial ones were dropped", sizes.size(), dropped);
    return sizes;
  }

 private:
  struct Found {
    std::optional<uint64_t> size;  // From its blob header.
    std::vector<bool> pieces;
  };

  Status Add(std::string_view key, std::string_view value) {
    const std::optional<RowKey> row = RowKey::Parse(key);
    if (!row || !(*wanted_)(row->blob.entry)) return {};
    Found& found = found_[row->blob];
    if (row->kind == RowKey::Kind::kBlobHeader) {
      found.size = SizeInBlobHeader(value);
    } else {
      const uint64_t piece = row->offset / PieceBytes(row->blob);
      found.pieces.resize(std::max(found.pieces.size(), piece + 1));
      found.pieces[piece] = true;
    }
    rocksdb::WriteBatch batch;
    KVTRIE_RETURN_IF_ERROR(Checked(batch.Put(key, value)));
    return Apply(*db_, batch);
  }

  rocksdb::DB* db_;
  const std::function<bool(EntryId)>* wanted_;
  std::map<BlobKey, Found> found_;
};

// The oldest first, so that a record's last value stands. What an interrupted rebuild had copied was its oldest. The
// other files are of no use, and their room may be needed.
Result<std::deque<fs::path>> KeepOnlyBlobFiles(std::span<const fs::path> databases) {
  std::deque<fs::path> kept;
  for (const fs::path& database : databases) {
    std::error_code error;
    if (fs::is_regular_file(database, error)) continue;
    const Result<BlobFiles> files = BlobFilesIn(database);
    KVTRIE_RETURN_IF_ERROR(files.status());
    std::set<fs::path> own;
    for (const auto& [number, file] : *files) {
      if (fs::is_regular_file(file, error) || error == std::errc::io_error) own.insert(kept.emplace_back(file));
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(database, error)) {
      if (!own.contains(entry)) fs::remove_all(entry, error);
    }
  }
  return kept;
}

// On a full file system, the oldest files make way for the rest.
void MakeRoomToCopy(std::deque<fs::path>& files, const fs::path& folder) {
  std::error_code error;
  const auto size_of = [&error](const fs::path& file) {
    const uint64_t size = fs::file_size(file, error);
    return error ? 0 : size;
  };
  uint64_t needed = 0;
  for (const fs::path& file : files) needed = std::max(needed, size_of(file) + kMiB);
  for (uint64_t room = fs::space(folder, error).available; room < needed && !files.empty(); files.pop_front()) {
    spdlog::warn("dropping {}, since the file system has no room to save its rows", files.front().string());
    room += size_of(files.front());
    fs::remove(files.front(), error);
  }
}

}  // namespace

Result<OpenedDatabase> RebuildDatabase(const rocksdb::Options& options, const DataFolder& folder,
                                       Clock::duration bad_sector_timeout, const std::function<bool(EntryId)>& wanted) {
  KVTRIE_RETURN_IF_ERROR(folder.SetDatabaseAside());
  const Result<std::vector<fs::path>> damaged = folder.SetAside();
  KVTRIE_RETURN_IF_ERROR(damaged.status());
  Result<std::deque<fs::path>> files = KeepOnlyBlobFiles(*damaged);
  KVTRIE_RETURN_IF_ERROR(files.status());
  MakeRoomToCopy(*files, folder.path());
  Result<OpenedDatabase> database = OpenDatabase(options, folder.database());
  KVTRIE_RETURN_IF_ERROR(database.status());
  Salvage salvage(*database->db, wanted);
  for (const fs::path& file : *files) KVTRIE_RETURN_IF_ERROR(salvage.Consume(file, bad_sector_timeout));
  Result<std::map<BlobKey, uint64_t>> sizes = salvage.Finish();
  KVTRIE_RETURN_IF_ERROR(sizes.status());
  database->sizes = *std::move(sizes);
  for (std::error_code error; const fs::path& spent : *damaged) fs::remove_all(spent, error);
  return database;
}

}  // namespace kvtrie
