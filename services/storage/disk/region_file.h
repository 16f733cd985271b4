// A region is a file to which blobs are appended. No place in it ever holds a second blob, so a stale location finds
// nothing instead of another's bytes.
#pragma once

#include <filesystem>
#include <map>

#include "common/base/descriptor.h"
#include "services/storage/disk/blob_header.h"

namespace kvtrie {

struct FileExtent {
  uint64_t offset = 0;
  uint64_t bytes = 0;

  [[nodiscard]] uint64_t end() const { return offset + bytes; }
};

// Makes one of those that touch.
std::vector<FileExtent> Joined(std::span<const FileExtent> rising);

// The regions of one drive.
struct RegionFolder {
  std::filesystem::path path;
  Clock::duration bad_sector_timeout{};

  [[nodiscard]] std::filesystem::path PathOf(uint64_t region) const;

  // Their sizes, by number.
  [[nodiscard]] Result<std::map<uint64_t, uint64_t>> List() const;

  // Makes their coming and going outlast a crash.
  [[nodiscard]] Status Sync() const;
};

// Its failures are kDamaged for bytes that are lost, kExhausted for want of room or descriptors, and else kUnavailable.
// Several may be open on one file.
class RegionFile {
 public:
  enum class Access : uint8_t { kRead, kChange, kCreate };

  // The folder must outlive it.
  static Result<RegionFile> Open(const RegionFolder& folder, uint64_t number, Access access);

  [[nodiscard]] uint64_t number() const { return number_; }

  // Reads the header at `offset`, and as much of its blob as `out` has room for. No other thread may be using this.
  [[nodiscard]] Result<BlobHeader> ReadBlob(uint64_t offset, std::span<uint8_t> out = {}) const;
  [[nodiscard]] Status Read(uint64_t offset, std::span<uint8_t> out) const;
  void ReadAhead(FileExtent extent) const;

  // Visits each header that lies with its blob before `end`, gaps too. It returns where it stopped, which is short of
  // `end` at damage: what it found past that could be a writer's forgery, inside a frame.
  using Visitor = std::function<Status(const BlobHeader&, uint64_t offset)>;
  [[nodiscard]] Result<uint64_t> Walk(uint64_t end, const Visitor& visit) const;

  [[nodiscard]] Status Write(uint64_t offset, ByteSpan bytes) const;

  // For a blob whose bytes are in place.
  [[nodiscard]] Status Finish(uint64_t offset, BlobHeader header) const;

  // Turns each into a gap of zeros, which outlasts a crash. They must begin and end at headers.
  [[nodiscard]] Status Wipe(std::span<const FileExtent> extents) const;

  [[nodiscard]] Status Truncate(uint64_t size) const;
  void StartSync() const;
  [[nodiscard]] Status Sync() const;

  // Fails unless the file system would still have some room after so many bytes: `spare`, or a sixteenth of itself.
  [[nodiscard]] Status CheckRoom(uint64_t bytes, uint64_t spare) const;

 private:
  RegionFile(const RegionFolder& folder, uint64_t number, Descriptor file)
      : folder_(&folder), number_(number), file_(std::move(file)) {}

  [[nodiscard]] Status ReadBoth(uint64_t offset, std::span<uint8_t> first, std::span<uint8_t> second) const;
  [[nodiscard]] bool IsCached(uint64_t offset) const;
  [[nodiscard]] bool ReadDirectly(uint64_t offset, std::span<uint8_t> header, std::span<uint8_t> out) const;
  [[nodiscard]] Status WriteHeader(uint64_t offset, BlobHeader header) const;
  [[nodiscard]] Status Zero(FileExtent extent) const;
  [[nodiscard]] Status Failure(std::string_view action, int error = errno) const;

  const RegionFolder* folder_;
  uint64_t number_;
  Descriptor file_;
};

}  // namespace kvtrie
