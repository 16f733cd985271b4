#include "services/storage/disk/data_folder.h"

#include <spdlog/spdlog.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <iomanip>
#include <system_error>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// The marker and the database's name each give the format, so that damage to one leaves the other.
constexpr std::string_view kMarkerName = "KVTRIE";
constexpr std::string_view kMarkerWord = "format";
constexpr std::string_view kDatabasePrefix = "kvtrie-rocksdb-";

constexpr std::string_view kSetAsideInfix = ".damaged-";

struct DatabaseName {
  int format = 0;     // Zero for any other name.
  int set_aside = 0;  // Zero for the one in use.

  [[nodiscard]] std::string text() const {
    return Concat(kDatabasePrefix, format, set_aside > 0 ? Concat(kSetAsideInfix, set_aside) : "");
  }

  static DatabaseName Of(const fs::path& path) {
    const std::string name = path.filename();
    const auto number_after = [&name](std::string_view words) {
      int number = 0;
      if (const size_t place = name.find(words); place != std::string::npos)
        std::from_chars(name.data() + place + words.size(), name.data() + name.size(), number);
      return number;
    };
    const DatabaseName parsed = {number_after(kDatabasePrefix), number_after(kSetAsideInfix)};
    return parsed.format > 0 && parsed.text() == name ? parsed : DatabaseName();
  }
};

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

// Zero for an empty folder. Only the marker vouches for one that holds other files too.
Result<int> FormatOf(const fs::path& path) {
  const int marked = FormatIn(path / kMarkerName);
  int named = 0;
  fs::path other;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    const int format = DatabaseName::Of(entry).format;
    const fs::path name = entry.path().filename();
    named = std::max(named, format);
    if (format == 0 && name != kMarkerName) {
      if (name != "lost+found") other = entry;
    } else if (std::error_code unknown; entry.is_symlink(unknown)) {
      return Invalid(entry.path(), " is a link, and a node changes nothing outside its folder: link the whole folder");
    }
  }
  if (error) return Unusable(path, error);
  const bool has_marker = fs::exists(path / kMarkerName, error);
  const bool foreign_marker = has_marker && !fs::is_empty(path / kMarkerName, error);
  if (marked == 0 && (named == 0 ? !other.empty() || foreign_marker : !other.empty() && !has_marker))
    return Invalid("the folder ", path, " holds other files and is not a kvtrie data folder: choose an empty one");
  if (!other.empty()) spdlog::warn("{} is left alone, and does not count towards --disk", other.string());
  return std::max(marked, named);
}

bool MakePrivate(const fs::path& folder) {
  constexpr fs::perms kOthers = fs::perms::group_all | fs::perms::others_all;
  std::error_code error;
  fs::permissions(folder, kOthers, fs::perm_options::remove, error);
  return (fs::status(folder, error).permissions() & kOthers) == fs::perms::none;
}

// The root of a mounted volume may belong to another user. The databases in it are the node's own.
Status KeepOthersOut(const fs::path& path) {
  if (MakePrivate(path)) return {};
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    if (DatabaseName::Of(entry).format > 0 && !MakePrivate(entry))
      return Invalid("other users can read ", entry.path(), ", and the node may not change that: make it its user's");
  }
  return error ? Unusable(path, error) : Status();
}

}  // namespace

Result<DataFolder> DataFolder::Open(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return Unusable(path, error);
  DataFolder folder;
  folder.path_ = path;
  folder.locked_.reset(opendir(path.c_str()));
  if (!folder.locked_) return Unusable(path);
  if (flock(dirfd(folder.locked_.get()), LOCK_EX | LOCK_NB) != 0)
    return errno == EWOULDBLOCK ? Invalid("the data folder ", path, " is in use by another node") : Unusable(path);

  const Result<int> format = FormatOf(path);
  KVTRIE_RETURN_IF_ERROR(format.status());
  if (*format > kDataFolderVersion) {
    return Invalid("the data folder ", path, " is of format ", *format, ", which is newer than format ",
                   kDataFolderVersion, " of this release: upgrade kvtrie, or choose another folder");
  }
  KVTRIE_RETURN_IF_ERROR(KeepOthersOut(path));
  const fs::path marker = path / kMarkerName;
  if (FormatIn(marker) != 0) return folder;
  if (*format != 0) spdlog::warn("{} was lost or damaged, and is written anew", marker.string());
  const bool written = (std::ofstream(marker) << kMarkerWord << ' ' << kDataFolderVersion << '\n').flush().good();
  if (!written && *format == 0) return Unusable(path);
  return folder;
}

fs::path DataFolder::database() const { return path_ / DatabaseName{kDataFolderVersion}.text(); }

Result<std::vector<fs::path>> DataFolder::SetAside() const {
  std::vector<fs::path> paths;
  std::error_code error;
  fs::create_directories(path_, error);  // It may have been deleted under the node.
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    if (DatabaseName::Of(entry).set_aside > 0) paths.push_back(entry);
  }
  if (error) return Unusable(path_, error);
  std::ranges::sort(paths, std::greater(), [](const fs::path& one) { return DatabaseName::Of(one).set_aside; });
  return paths;
}

Status DataFolder::SetDatabaseAside() const {
  const Result<std::vector<fs::path>> earlier = SetAside();
  KVTRIE_RETURN_IF_ERROR(earlier.status());
  const int latest = earlier->empty() ? 0 : DatabaseName::Of(earlier->front()).set_aside;
  std::error_code error;
  fs::rename(database(), path_ / DatabaseName{kDataFolderVersion, latest + 1}.text(), error);
  return error && error != std::errc::no_such_file_or_directory ? Unusable(path_, error) : Status();
}

}  // namespace kvtrie
