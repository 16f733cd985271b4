#include "services/storage/disk/migration.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <charconv>
#include <fstream>

#include "common/base/limits.h"
#include "services/storage/disk/bad_sectors.h"
#include "services/storage/disk/format_1.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;
using format_1::Row;
using format_1::Stamp;

// A later file has a row's later value.
struct FileName {
  int64_t database = 0;  // Zero for that in use, and less for older ones.
  uint64_t number = 0;

  auto operator<=>(const FileName&) const = default;
};

// One piece of a blob. The plan is these as they lie, and their checksum. It is stored before any file is deleted,
// since a blob's stamp may lie in an earlier file than its pieces, and only RocksDB's tables say what was erased.
struct Piece {
  EntryId entry = kNoEntry;
  uint64_t index = 0;
  uint64_t offset_in_blob = 0;
  Stamp stamp;
  FileName file;
  uint64_t offset_in_file = 0;
  uint64_t size = 0;

  [[nodiscard]] BlobKey blob() const { return {entry, static_cast<uint32_t>(index)}; }
};

class Migration {
 public:
  Migration(std::span<const fs::path> databases, Drive& drive, Clock::duration bad_sector_timeout)
      : databases_(databases),
        drive_(&drive),
        bad_sector_timeout_(bad_sector_timeout),
        plan_path_(drive.path() / "migration") {}

  Status Run() {
    KVTRIE_RETURN_IF_ERROR(ListFiles());
    if (!LoadPlan()) KVTRIE_RETURN_IF_ERROR(MakePlan());
    std::map<FileName, std::vector<std::span<const Piece>>> by_last_file;
    for (auto first = plan_.cbegin(); first != plan_.cend();) {
      const auto last =
          std::find_if(first, plan_.cend(), [&](const Piece& one) { return one.blob() != first->blob(); });
      const std::span<const Piece> pieces(std::exchange(first, last), last);
      by_last_file[std::ranges::max(pieces, {}, &Piece::file).file].push_back(pieces);
      for (const Piece& piece : pieces) ++pieces_left_[piece.file];
    }
    for (const auto& [file, blobs] : by_last_file) {
      KVTRIE_RETURN_IF_ERROR(DeleteSpentFiles());
      for (const std::span<const Piece> pieces : blobs) KVTRIE_RETURN_IF_ERROR(Move(pieces));
      KVTRIE_RETURN_IF_ERROR(drive_->Flush());
    }
    KVTRIE_RETURN_IF_ERROR(DeleteSpentFiles());
    if (lost_ > 0) spdlog::warn("dropping {} blobs of format 1: they are damaged or unfinished", lost_);
    KVTRIE_RETURN_IF_ERROR(Delete(plan_path_));
    for (const fs::path& database : databases_) KVTRIE_RETURN_IF_ERROR(Delete(database));
    return {};
  }

 private:
  static Status Delete(const fs::path& path) {
    std::error_code error;
    fs::remove_all(path, error);
    return error ? Error(Code::kUnavailable, "cannot delete ", path.string(), ": ", error.message()) : Status();
  }

  Status ListFiles() {
    for (const fs::path& database : databases_) {
      std::error_code error;
      if (fs::is_regular_file(database, error)) continue;
      const auto age = static_cast<int64_t>(&databases_.back() - &database);
      for (const fs::directory_entry& entry : fs::directory_iterator(database, error)) {
        const std::string name = entry.path().filename();
        uint64_t number = 0;
        std::from_chars(name.data(), name.data() + name.size(), number);
        if (std::error_code unknown; name.ends_with(".blob") && !entry.is_directory(unknown))
          files_[{-age, number}] = entry;
      }
      if (error) return Error(Code::kUnavailable, "cannot list ", database.string(), ": ", error.message());
    }
    return {};
  }

  bool LoadPlan() {
    std::error_code error;
    const uint64_t size = fs::file_size(plan_path_, error);
    if (error) return false;
    plan_.resize(size / sizeof(Piece));
    Checksum checksum{};
    std::ifstream file(plan_path_, std::ios::binary);
    file.read(reinterpret_cast<char*>(plan_.data()), std::ssize(BytesOf(std::span(plan_))));
    file.read(reinterpret_cast<char*>(checksum.data()), sizeof(checksum));
    return file.good() && checksum == ChecksumOf(BytesOf(std::span(plan_)));
  }

  // Where the tables are damaged, or know less than the files, what was evicted comes back. It is as right as ever.
  Status MakePlan() {
    const Result<std::vector<EntryId>> listed = format_1::ListEntries(databases_.back());
    if (listed.status().code() == Code::kUnavailable)
      KVTRIE_RETURN_IF_ERROR(ExcuseBadSector(databases_.back() / "CURRENT", listed.status()));
    const bool filters = listed.ok() && databases_.size() == 1 && !listed->empty();
    const auto wanted = [&](EntryId entry) {
      return !filters || entry == kNoEntry || entry > listed->back() || std::ranges::binary_search(*listed, entry);
    };
    std::map<BlobKey, Stamp> stamps;
    std::map<std::pair<BlobKey, uint64_t>, Piece> pieces;
    for (const auto& [name, path] : files_) {
      std::error_code error;
      std::ifstream file(path, std::ios::binary);
      const bool whole = format_1::VisitRows(file, fs::file_size(path, error), [&, from = name](const Row& row) {
        if (!wanted(row.blob.entry)) return;
        if (row.is_stamp) {
          file.read(reinterpret_cast<char*>(&stamps[row.blob]), sizeof(Stamp));
        } else {
          pieces[{row.blob, row.offset_in_blob}] = {row.blob.entry,     row.blob.index, row.offset_in_blob, {}, from,
                                                    row.offset_in_file, row.size};
        }
      });
      if (error || !file.is_open() || file.bad()) KVTRIE_RETURN_IF_ERROR(ExcuseBadSector(path, Unreadable(path)));
      if (!whole) spdlog::warn("dropping the rest of {}, which is damaged or unfinished", path.string());
    }
    plan_.clear();
    for (const auto& [place, piece] : pieces) {
      if (const auto stamp = stamps.find(place.first); stamp != stamps.end())
        plan_.emplace_back(piece).stamp = stamp->second;
    }
    return StorePlan();
  }

  [[nodiscard]] Status StorePlan() const {
    const Checksum checksum = ChecksumOf(BytesOf(std::span(plan_)));
    const bool written = (std::ofstream(plan_path_, std::ios::binary)
                          << AsText(BytesOf(std::span(plan_))) << AsText(BytesOf(std::span<const uint64_t>(checksum))))
                             .flush()
                             .good();
    const Descriptor file(written ? open(plan_path_.c_str(), O_RDONLY | O_CLOEXEC) : -1);
    if (file.get() < 0 || fsync(file.get()) != 0) return SystemError(Concat("write ", plan_path_.string()));
    return RegionFolder{drive_->path()}.Sync();
  }

  static Status Unreadable(const fs::path& path) { return SystemError(Concat("read ", path.string())); }

  [[nodiscard]] Status ExcuseBadSector(const fs::path& path, const Status& failure) const {
    const bool of_medium = failure.message().find(std::generic_category().message(EIO)) != std::string::npos;
    return of_medium && IsBadSector(path, 0, bad_sector_timeout_) ? Status() : failure;
  }

  Status Move(std::span<const Piece> pieces) {
    for (const Piece& piece : pieces) --pieces_left_[piece.file];
    const BlobKey key = pieces.front().blob();
    if (const Status found = drive_->Locate(key).status(); found.code() != Code::kNotFound) return found;
    contents_.clear();
    for (const Piece& piece : pieces) {
      const auto path = files_.find(piece.file);
      if (path == files_.end() || piece.offset_in_blob != contents_.size()) break;
      contents_.resize(contents_.size() + piece.size);
      std::ifstream file(path->second, std::ios::binary);
      file.seekg(static_cast<std::streamoff>(piece.offset_in_file))
          .read(reinterpret_cast<char*>(contents_.data() + piece.offset_in_blob),
                static_cast<std::streamsize>(piece.size));
      if (!file.is_open() || file.bad())
        KVTRIE_RETURN_IF_ERROR(ExcuseBadSector(path->second, Unreadable(path->second)));
    }
    if (Stamp::Of(key, contents_) == pieces.front().stamp) return drive_->Write(key, contents_, Drive::Limit::kWaived);
    ++lost_;
    return {};
  }

  Status DeleteSpentFiles() {
    for (auto file = files_.begin(); file != files_.end();) {
      if (pieces_left_[file->first] > 0) {
        ++file;
        continue;
      }
      KVTRIE_RETURN_IF_ERROR(Delete(file->second));
      file = files_.erase(file);
    }
    return {};
  }

  std::span<const fs::path> databases_;
  Drive* drive_;
  Clock::duration bad_sector_timeout_;
  fs::path plan_path_;
  std::map<FileName, fs::path> files_;
  std::vector<Piece> plan_;  // By blob, and by offset in that.
  std::map<FileName, uint64_t> pieces_left_;
  Bytes contents_;
  uint64_t lost_ = 0;
};

}  // namespace

Status MigrateFormat1(std::span<const fs::path> databases, Drive& drive, Clock::duration bad_sector_timeout) {
  spdlog::info("migrating {} from format 1", databases.back().string());
  const Status status = Migration(databases, drive, bad_sector_timeout).Run();
  return status.ok()
             ? status
             : Error(status.code(),
                     "its migration from format 1 has stopped, and the next start goes on with it: ", status.message());
}

}  // namespace kvtrie
