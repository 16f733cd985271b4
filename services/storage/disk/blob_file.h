// Reads RocksDB's blob files by themselves. RocksDB finds a blob only through its tables and its manifest.
#pragma once

#include <filesystem>
#include <functional>
#include <istream>
#include <map>
#include <string_view>

#include "common/base/result.h"

namespace kvtrie {

// In a blob file, these and the key precede each value.
inline constexpr size_t kBlobRowHeaderBytes = 32;

// By their numbers, which rise with time.
using BlobFiles = std::map<uint64_t, std::filesystem::path>;
Result<BlobFiles> BlobFilesIn(const std::filesystem::path& database);

// `offset` is where the value lies in the file.
using RowVisitor = std::function<Status(std::string_view key, std::string_view value, uint64_t offset)>;

// Visits the rows that match their checksums, and returns how many bytes it passed over. It stops at a row of contents
// whose size is lost: what it found past that could be a writer's forgery, inside a frame.
Result<uint64_t> ReadSoundRows(std::istream& file, uint64_t size, const RowVisitor& visit);

}  // namespace kvtrie
