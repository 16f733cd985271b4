#include "services/storage/disk/data_folder.h"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iomanip>
#include <map>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// The marker and the name of the drive's folder each give the format, so that damage to one leaves the other.
constexpr std::string_view kMarkerName = "KVTRIE";
constexpr std::string_view kMarkerWord = "format";
constexpr std::string_view kDrivePrefix = "kvtrie-drive-";
constexpr std::string_view kOldDatabase = "kvtrie-rocksdb-1";
constexpr std::string_view kSetAsidePrefix = "kvtrie-rocksdb-1.damaged-";

// Zero if there is none.
int NumberAfter(std::string_view prefix, std::string_view name) {
  int number = 0;
  if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  return std::max(number, 0);
}

// Of a database of format 1: zero for that in use, and higher for those set aside with older rows.
std::optional<int> AgeOfOldDatabase(const std::string& name) {
  const int age = NumberAfter(kSetAsidePrefix, name);
  return name == kOldDatabase || (age > 0 && name == Concat(kSetAsidePrefix, age)) ? std::optional(age) : std::nullopt;
}

// Zero if it gives none.
int FormatIn(const fs::path& marker) {
  std::string word;
  int version = 0;
  std::ifstream(marker) >> std::setw(kMarkerWord.size() + 1) >> word >> version;
  return word == kMarkerWord ? std::max(version, 0) : 0;
}

Status Unusable(const fs::path& path, std::error_code error = {errno, std::generic_category()}) {
  return Invalid("cannot use the data folder ", path, ": ", error.message());
}

// A mistake of the operator's, which is no reason to give up any data.
Status CheckPermissions(const fs::path& folder) {
  const auto denied = [](const fs::path& one) { return access(one.c_str(), R_OK | W_OK) != 0 && errno == EACCES; };
  std::error_code error;
  bool any = denied(folder);
  for (fs::recursive_directory_iterator one(folder, error); !any && !error && one != end(one); one.increment(error))
    any = denied(*one);
  return any ? Invalid("the node's user may not read and write all of ", folder) : Status();
}

bool MakePrivate(const fs::path& folder) {
  constexpr fs::perms kOthers = fs::perms::group_all | fs::perms::others_all;
  std::error_code error;
  fs::permissions(folder, kOthers, fs::perm_options::remove, error);
  return (fs::status(folder, error).permissions() & kOthers) == fs::perms::none;
}

bool WriteMarker(const fs::path& marker) {
  const std::string line = Concat(kMarkerWord, ' ', kDataFolderVersion, '\n');
  const Descriptor file(open(marker.c_str(), O_WRONLY | O_CREAT | O_DSYNC | O_CLOEXEC, S_IRUSR | S_IWUSR));
  return write(file.get(), line.data(), line.size()) == std::ssize(line) &&
         ftruncate(file.get(), std::ssize(line)) == 0;
}

}  // namespace

std::string DriveName::text() const {
  return Concat(kDrivePrefix, kDataFolderVersion, fmt::format(".{:016x}.{}.{:x}.{:x}", node, slot, slots, key_check));
}

std::optional<DriveName> DriveName::Parse(const std::string& text) {
  const std::vector<std::string> fields = absl::StrSplit(text, '.');
  if (fields.size() != 5) return std::nullopt;
  const auto field = [&fields](size_t index, int base) {
    uint64_t number = 0;
    std::from_chars(fields[index].data(), fields[index].data() + fields[index].size(), number, base);
    return number;
  };
  const DriveName name = {field(1, 16), static_cast<uint32_t>(field(2, 10)), field(3, 16), field(4, 16)};
  return name.slot < kMaxDrives && name.text() == text ? std::optional(name) : std::nullopt;
}

Result<DataFolder> DataFolder::Inspect(const fs::path& path) {
  DataFolder folder;
  folder.path_ = path;
  if (std::error_code error; !fs::exists(path, error))
    return error ? Result<DataFolder>(Unusable(path, error)) : std::move(folder);
  KVTRIE_RETURN_IF_ERROR(folder.Lock());
  KVTRIE_RETURN_IF_ERROR(folder.ReadNames());
  for (const fs::path& database : folder.old_databases_) KVTRIE_RETURN_IF_ERROR(CheckPermissions(database));
  if (folder.name_) KVTRIE_RETURN_IF_ERROR(CheckPermissions(path / folder.name_->text()));
  return folder;
}

Status DataFolder::Lock() {
  locked_ = Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (locked_.get() < 0) return Unusable(path_);
  if (flock(locked_.get(), LOCK_EX | LOCK_NB) == 0) return {};
  return errno == EWOULDBLOCK ? Invalid("the data folder ", path_, " is in use by another node") : Unusable(path_);
}

Status DataFolder::ReadNames() {
  int named = 0;
  fs::path other;
  std::map<int, fs::path, std::greater<>> old;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    const std::string text = entry.path().filename();
    const std::optional<DriveName> name = DriveName::Parse(text);
    const std::optional<int> age = AgeOfOldDatabase(text);
    const int format = NumberAfter(kDrivePrefix, text);
    if (!name && !age && format <= kDataFolderVersion && text != kMarkerName) {
      if (text != "lost+found") other = entry;
      continue;
    }
    if (std::error_code unknown; entry.is_symlink(unknown))
      return Invalid(entry.path(), " is a link, and a node changes nothing outside its folder: link the whole folder");
    if (name && name_)
      return Invalid("the data folder ", path_, " holds two drives: move ", text, " to a folder of its own");
    if (name) name_ = name;
    if (age) old[*age] = entry;
    named = std::max({named, format, age ? 1 : 0});
  }
  if (error) return Unusable(path_, error);
  for (const auto& [age, database] : old) old_databases_.push_back(database);
  return CheckFormat(named, other);
}

// Only the marker vouches for a folder that holds other files too.
Status DataFolder::CheckFormat(int named, const fs::path& other) const {
  std::error_code error;
  const int marked = FormatIn(path_ / kMarkerName);
  const bool has_marker = fs::exists(path_ / kMarkerName, error);
  const bool foreign_marker = has_marker && !fs::is_empty(path_ / kMarkerName, error);
  if (marked == 0 && (named == 0 ? !other.empty() || foreign_marker : !other.empty() && !has_marker))
    return Invalid("the folder ", path_, " holds other files and is not a kvtrie data folder: choose an empty one");
  if (const int format = std::max(marked, named); format > kDataFolderVersion) {
    return Invalid("the data folder ", path_, " is of format ", format, ", which is newer than format ",
                   kDataFolderVersion, " of this release: upgrade kvtrie, or choose another folder");
  }
  if (!other.empty()) spdlog::warn("{} is left alone, and does not count towards --disk", other.string());
  return {};
}

Result<fs::path> DataFolder::Claim(const DriveName& name) {
  std::error_code error;
  if (locked_.get() < 0) {
    fs::create_directories(path_, error);
    if (error) return Unusable(path_, error);
    KVTRIE_RETURN_IF_ERROR(Lock());
    KVTRIE_RETURN_IF_ERROR(ReadNames());
    if (name_) return Invalid("the data folder ", path_, " is in use by another node");
  }
  // The root of a mounted volume may belong to another user. What is in it is the node's own.
  const bool is_private = MakePrivate(path_);
  const fs::path marker = path_ / kMarkerName;
  if (const int marked = FormatIn(marker); marked != kDataFolderVersion) {
    if (marked == 0 && name_) spdlog::warn("{} was lost or damaged, and is written anew", marker.string());
    // An earlier release must not open what a migration has begun on.
    if (!WriteMarker(marker) && !name_ && (marked != 0 || old_databases_.empty())) return Unusable(path_);
  }
  const fs::path drive = path_ / name.text();
  if (name_ && name_->text() != name.text()) fs::rename(path_ / name_->text(), drive, error);
  if (std::error_code none; !error && fs::is_regular_file(drive, none)) fs::remove(drive, error);
  if (!error) fs::create_directory(drive, error);
  if (error) return Unusable(path_, error);
  name_ = name;
  if (!MakePrivate(drive) && !is_private)
    return Invalid("other users can read ", drive, ", and the node may not change that: make it its user's");
  if (fsync(locked_.get()) != 0 && errno != EROFS) return Unusable(path_);
  return drive;
}

}  // namespace kvtrie
