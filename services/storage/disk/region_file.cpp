#include "services/storage/disk/region_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/uio.h>

#include <charconv>
#include <utility>

#include "common/base/limits.h"
#include "services/storage/disk/bad_sectors.h"
#include "services/storage/tier.h"

namespace kvtrie {
namespace {

Status FileError(std::string_view action, const std::filesystem::path& path, int error) {
  Code code = Code::kUnavailable;
  if (error == ENOENT || error == EISDIR) code = Code::kDamaged;
  if (error == ENOSPC || error == EDQUOT || error == EMFILE || error == ENFILE || error == ENOMEM)
    code = Code::kExhausted;
  return Error(code, "cannot ", action, ' ', path.string(), ": ", std::generic_category().message(error));
}

}  // namespace

std::vector<FileExtent> Joined(std::span<const FileExtent> rising) {
  std::vector<FileExtent> joined;
  for (const FileExtent& extent : rising) {
    if (joined.empty() || joined.back().end() != extent.offset) joined.push_back({extent.offset});
    joined.back().bytes += extent.bytes;
  }
  return joined;
}

std::filesystem::path RegionFolder::PathOf(uint64_t region) const { return path / Concat(region, ".region"); }

Result<std::map<uint64_t, uint64_t>> RegionFolder::List() const {
  std::map<uint64_t, uint64_t> sizes;
  std::error_code error;
  for (std::filesystem::directory_iterator file(path, error); !error && file != end(file); file.increment(error)) {
    const std::string name = file->path().filename();
    uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (file->path() != PathOf(number)) continue;
    const bool regular = file->is_regular_file(error);
    if (!error) sizes[number] = regular ? file->file_size(error) : 0;
    if (error) break;
  }
  if (error) return Error(Code::kUnavailable, "cannot list ", path.string(), ": ", error.message());
  return sizes;
}

Status RegionFolder::Sync() const {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return folder.get() >= 0 && fsync(folder.get()) == 0 ? Status() : FileError("sync", path, errno);
}

Result<RegionFile> RegionFile::Open(const RegionFolder& folder, uint64_t number, Access access) {
  const std::filesystem::path path = folder.PathOf(number);
  const int flags = (access == Access::kRead ? O_RDONLY : O_RDWR) | (access == Access::kCreate ? O_CREAT | O_EXCL : 0);
  Descriptor file(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  if (file.get() < 0) return FileError("open", path, errno);
  return RegionFile(folder, number, std::move(file));
}

Status RegionFile::Failure(std::string_view action, int error) const {
  return FileError(action, folder_->PathOf(number_), error);
}

Status RegionFile::ReadBoth(uint64_t offset, std::span<uint8_t> first, std::span<uint8_t> second) const {
  for (uint64_t done = 0; done < first.size() + second.size();) {
    const std::span<uint8_t> head = first.subspan(std::min(done, first.size()));
    const std::span<uint8_t> tail = second.subspan(done - (first.size() - head.size()));
    const std::array pieces = {iovec{head.data(), head.size()}, iovec{tail.data(), tail.size()}};
    const ssize_t got = preadv(file_.get(), pieces.data(), pieces.size(), static_cast<off_t>(offset + done));
    const int error = errno;
    if (got == 0) return Damaged(folder_->PathOf(number_).string(), " is cut short");
    if (got < 0 && error == EIO && IsBadSector(folder_->PathOf(number_), offset, folder_->bad_sector_timeout))
      return Damaged(folder_->PathOf(number_).string(), " has a bad sector");
    if (got < 0 && error != EINTR) return Failure("read", error);
    done += static_cast<uint64_t>(std::max<ssize_t>(got, 0));
  }
  if (AnyReadHasFailed()) NoteSoundRead(folder_->PathOf(number_), offset);
  return {};
}

Status RegionFile::Read(uint64_t offset, std::span<uint8_t> out) const { return ReadBoth(offset, out, {}); }

// A read that does not wait would tell too, but it begins to fill the cache.
bool RegionFile::IsCached(uint64_t offset) const {
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  void* const mapped =
      mmap(nullptr, page, PROT_READ, MAP_SHARED, file_.get(), static_cast<off_t>(offset / page * page));
  if (mapped == MAP_FAILED) return true;
  uint8_t state = 1;
  mincore(mapped, page, &state);
  munmap(mapped, page);
  return (state & 1) != 0;
}

// Such a read takes whole sectors, into aligned memory. So most go into the middle of `out`, and are then moved to its
// end. After any failure, a usual read finds out why.
bool RegionFile::ReadDirectly(uint64_t offset, std::span<uint8_t> header, std::span<uint8_t> out) const {
  constexpr uint64_t kSector = 4096;
  const uint64_t lead = offset % kSector + header.size();
  std::span<uint8_t> middle = out.subspan(-reinterpret_cast<uintptr_t>(out.data()) % kSector);
  middle = middle.first(middle.size() / kSector * kSector);
  alignas(kSector) std::array<uint8_t, 5 * kSector> scratch;
  const std::span<uint8_t> start = std::span(scratch).first(RoundUp(lead + out.size(), kSector) - middle.size());
  const std::array pieces = {iovec{start.data(), start.size()}, iovec{middle.data(), middle.size()}};
  if (fcntl(file_.get(), F_SETFL, O_DIRECT) != 0) return false;
  const ssize_t got = preadv(file_.get(), pieces.data(), pieces.size(), static_cast<off_t>(offset - offset % kSector));
  fcntl(file_.get(), F_SETFL, 0);
  if (std::cmp_less(got, lead + out.size())) return false;
  const size_t early = start.size() - lead;
  std::memmove(&out[early], middle.data(), out.size() - early);
  std::ranges::copy(start.subspan(lead), out.begin());
  std::ranges::copy(start.subspan(lead - header.size(), header.size()), header.begin());
  return true;
}

Result<BlobHeader> RegionFile::ReadBlob(uint64_t offset, std::span<uint8_t> out) const {
  std::array<uint8_t, BlobHeader::kBytes> bytes{};
  const bool direct = out.size() > kLargestCachedRead && !IsCached(offset + out.size() / 2);
  if (!direct || !ReadDirectly(offset, bytes, out)) KVTRIE_RETURN_IF_ERROR(ReadBoth(offset, bytes, out));
  const auto header = FieldReader(bytes).Read<BlobHeader>();
  if (header.check == header.CheckAt(number_, offset)) return header;
  return Damaged(folder_->PathOf(number_).string(), " has a damaged header");
}

void RegionFile::ReadAhead(FileExtent extent) const {
  // The kernel cuts a hint down to the device's largest request or its read-ahead. Most take this much.
  constexpr uint64_t kHintBytes = kMiB / 2;
  uint8_t last = 0;
  const iovec probe = {&last, 1};
  const bool is_cached = preadv2(file_.get(), &probe, 1, static_cast<off_t>(extent.end() - 1), RWF_NOWAIT) == 1;
  for (uint64_t at = extent.offset; at < extent.end() && !is_cached; at += kHintBytes) {
    posix_fadvise(file_.get(), static_cast<off_t>(at), static_cast<off_t>(std::min(kHintBytes, extent.end() - at)),
                  POSIX_FADV_WILLNEED);
  }
}

Result<uint64_t> RegionFile::Walk(uint64_t end, const Visitor& visit) const {
  uint64_t offset = 0;
  while (offset < end) {
    const Result<BlobHeader> header = ReadBlob(offset);
    if (header.status().code() == Code::kDamaged) break;
    KVTRIE_RETURN_IF_ERROR(header.status());
    if (offset + BlobHeader::StoredBytes(header->size) > end) break;
    KVTRIE_RETURN_IF_ERROR(visit(*header, offset));
    offset += BlobHeader::StoredBytes(header->size);
  }
  return offset;
}

Status RegionFile::Write(uint64_t offset, ByteSpan bytes) const {
  while (!bytes.empty()) {
    const ssize_t put = pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno != EINTR) return Failure("write");
    const auto done = static_cast<size_t>(std::max<ssize_t>(put, 0));
    bytes = bytes.subspan(done);
    offset += done;
  }
  return {};
}

Status RegionFile::WriteHeader(uint64_t offset, BlobHeader header) const {
  header.check = header.CheckAt(number_, offset);
  return Write(offset, BytesOf(std::span(&header, 1)));
}

// The header comes last, so that a process that dies leaves none before half a blob.
Status RegionFile::Finish(uint64_t offset, BlobHeader header) const {
  constexpr std::array<uint8_t, BlobHeader::kBytes> kPadding{};
  const uint64_t end = BlobHeader::kBytes + header.size;
  KVTRIE_RETURN_IF_ERROR(Write(offset + end, ByteSpan(kPadding).first(BlobHeader::StoredBytes(header.size) - end)));
  return WriteHeader(offset, header);
}

// A crash must not leave a header that leads into zeros, so the gaps' own are synced first.
Status RegionFile::Wipe(std::span<const FileExtent> extents) const {
  for (const FileExtent& extent : extents) {
    const auto size = static_cast<uint32_t>(extent.bytes - BlobHeader::kBytes);
    KVTRIE_RETURN_IF_ERROR(WriteHeader(extent.offset, {.entry = BlobHeader::kGap, .size = size}));
  }
  KVTRIE_RETURN_IF_ERROR(Sync());
  for (const FileExtent& extent : extents)
    KVTRIE_RETURN_IF_ERROR(Zero({extent.offset + BlobHeader::kBytes, extent.bytes - BlobHeader::kBytes}));
  return fsync(file_.get()) == 0 ? Status() : Failure("sync");
}

Status RegionFile::Zero(FileExtent extent) const {
  if (extent.bytes == 0 || fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                     static_cast<off_t>(extent.offset), static_cast<off_t>(extent.bytes)) == 0)
    return {};
  if (errno != EOPNOTSUPP) return Failure("wipe");
  const Bytes zeros(std::min(extent.bytes, kMiB));
  for (uint64_t at = extent.offset; at < extent.end(); at += zeros.size())
    KVTRIE_RETURN_IF_ERROR(Write(at, ByteSpan(zeros).first(std::min(zeros.size(), extent.end() - at))));
  return {};
}

Status RegionFile::Truncate(uint64_t size) const {
  return ftruncate(file_.get(), static_cast<off_t>(size)) == 0 ? Status() : Failure("shorten");
}

void RegionFile::StartSync() const { sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

Status RegionFile::Sync() const { return fdatasync(file_.get()) == 0 ? Status() : Failure("sync"); }

Status RegionFile::CheckRoom(uint64_t bytes, uint64_t spare) const {
  struct statvfs system{};
  if (fstatvfs(file_.get(), &system) != 0) return Failure("measure the file system of");
  const uint64_t needed = bytes + std::min(spare, system.f_blocks * system.f_frsize / 16);
  const bool has_no_limit = system.f_blocks == 0;
  return has_no_limit || system.f_bavail * system.f_frsize >= needed ? Status() : Failure("write", ENOSPC);
}

}  // namespace kvtrie
