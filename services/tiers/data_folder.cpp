#include "services/tiers/data_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkerName = "KVTRIE";
constexpr std::string_view kMarkerWord = "format";

// A fresh volume comes with lost+found.
bool IsEmpty(const fs::path& path, std::error_code& error) {
  return std::ranges::all_of(fs::directory_iterator(path, error),
                             [](const fs::directory_entry& entry) { return entry.path().filename() == "lost+found"; });
}

Status CheckFormat(const fs::path& marker) {
  std::string word;
  int version = 0;
  if (!(std::ifstream(marker) >> word >> version) || word != kMarkerWord || version < 1) {
    return Invalid(marker, " does not say which format the data folder has");
  }
  if (version > kDataFolderVersion) {
    return Invalid("the data folder ", marker.parent_path(), " is of format ", version, ", which is newer than format ",
                   kDataFolderVersion, " of this release: upgrade kvtrie, or choose another folder");
  }
  return {};
}

Status Unusable(const fs::path& path, std::error_code error) {
  return Invalid("cannot use the data folder ", path, ": ", error.message());
}

}  // namespace

Result<DataFolder> DataFolder::Open(const fs::path& path) {
  const fs::path marker = path / kMarkerName;
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return Unusable(path, error);
  const bool ours = fs::exists(marker, error) || IsEmpty(path, error);
  if (error) return Unusable(path, error);
  if (!ours)
    return Invalid("the folder ", path, " holds other files and is not a kvtrie data folder: choose an empty one");

  DataFolder folder;
  folder.path_ = path;
  folder.locked_marker_.reset(std::fopen(marker.c_str(), "ae"));
  std::FILE* file = folder.locked_marker_.get();
  if (file == nullptr) return Unusable(path, {errno, std::generic_category()});
  if (flock(fileno(file), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? Invalid("the data folder ", path, " is in use by another node")
                                : Unusable(path, {errno, std::generic_category()});
  }
  if (fs::is_empty(marker, error) && !fs::exists(folder.database(), error)) {
    const std::string line = Concat(kMarkerWord, ' ', kDataFolderVersion, '\n');
    if (std::fputs(line.c_str(), file) < 0 || std::fflush(file) != 0 || fsync(fileno(file)) != 0) {
      return Unusable(path, {errno, std::generic_category()});
    }
  }
  KVTRIE_RETURN_IF_ERROR(CheckFormat(marker));
  return folder;
}

}  // namespace kvtrie
