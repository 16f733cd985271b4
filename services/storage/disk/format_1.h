// Reads the blob files of a data folder of format 1, which docs/formats.md describes.
#pragma once

#include <filesystem>
#include <functional>
#include <istream>
#include <map>
#include <optional>

#include "common/base/result.h"
#include "common/frame/checksum.h"
#include "services/storage/blob.h"

namespace kvtrie::format_1 {

// A blob has a stamp, and its contents in pieces.
struct Row {
  BlobKey blob;
  bool is_stamp = false;
  uint64_t offset_in_blob = 0;
  uint64_t offset_in_file = 0;  // Of its value.
  uint64_t size = 0;

  static std::optional<Row> OfKey(std::string_view key);
};

struct Stamp {
  uint64_t size = 0;
  Checksum checksum{};

  static Stamp Of(BlobKey key, ByteSpan contents);
  bool operator==(const Stamp&) const = default;
};

// Reads only the rows' headers and keys. It stops at one that is damaged, since what it found past that could be a
// writer's forgery, inside a frame. False if it did.
bool VisitRows(std::istream& file, uint64_t size, const std::function<void(const Row&)>& visit);

// The entries that a database has not erased. kDamaged if it cannot tell.
Result<std::vector<EntryId>> ListEntries(const std::filesystem::path& database);

}  // namespace kvtrie::format_1
