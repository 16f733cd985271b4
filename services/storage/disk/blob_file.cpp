#include "services/storage/disk/blob_file.h"

#include <rocksdb/file_checksum.h>

#include <bit>
#include <charconv>

#include "services/storage/disk/rows.h"

namespace kvtrie {
namespace {

constexpr uint64_t kFileHeaderBytes = 30;

// The footer begins with it, and is as long as a row's header.
constexpr uint32_t kFooterMagic = 2395959;

struct BlobRowHeader {
  uint64_t key_size = 0;
  uint64_t value_size = 0;
  uint64_t expiration = 0;
  uint32_t header_crc = 0;  // Of the fields above.
  uint32_t row_crc = 0;     // Of the key and the value.
};
static_assert(sizeof(BlobRowHeader) == kBlobRowHeaderBytes);

// As RocksDB stores it.
uint32_t MaskedCrc32c(std::string_view bytes) {
  const auto crc = rocksdb::GetFileChecksumGenCrc32cFactory()->CreateFileChecksumGenerator({});
  crc->Update(bytes.data(), bytes.size());
  crc->Finalize();
  return std::rotr(__builtin_bswap32(FieldReader(AsBytes(crc->GetChecksum())).Read<uint32_t>()), 15) + 0xA282EAD8;
}

bool ReadInto(std::string& bytes, uint64_t size, std::istream& file) {
  bytes.resize(size);
  return file.read(bytes.data(), static_cast<std::streamsize>(size)).good();
}

}  // namespace

Result<BlobFiles> BlobFilesIn(const std::filesystem::path& database) {
  BlobFiles files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(database, error)) {
    const std::string name = entry.path().filename();
    uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (name.ends_with(".blob")) files.try_emplace(number, entry);
  }
  if (error) return Error(Code::kUnavailable, "cannot list ", database, ": ", error.message());
  return files;
}

Result<uint64_t> ReadSoundRows(std::istream& file, uint64_t size, const RowVisitor& visit) {
  uint64_t sound = kFileHeaderBytes;
  bool among_blob_headers = true;
  std::string bytes;
  file.seekg(kFileHeaderBytes);
  for (uint64_t offset = kFileHeaderBytes; ReadInto(bytes, kBlobRowHeaderBytes, file); offset += bytes.size()) {
    offset += kBlobRowHeaderBytes;
    auto header = FieldReader(AsBytes(bytes)).Read<BlobRowHeader>();
    const uint64_t left = size - std::min(size, offset);
    if (left == 0 && FieldReader(AsBytes(bytes)).Read<uint32_t>() == kFooterMagic) sound += kBlobRowHeaderBytes;
    among_blob_headers = among_blob_headers && file.peek() == static_cast<int>(RowKey::Kind::kBlobHeader);
    const bool size_known =
        among_blob_headers || header.header_crc == MaskedCrc32c({bytes.data(), offsetof(BlobRowHeader, header_crc)});
    if (among_blob_headers) header = {BlobHeaderKey({}).size(), kBlobHeaderBytes, 0, 0, header.row_crc};
    if (header.key_size > left || header.value_size > std::min(left - header.key_size, kMaxFrameBytes) ||
        !ReadInto(bytes, header.key_size + header.value_size, file)) {
      break;
    }
    if (header.row_crc != MaskedCrc32c(bytes)) {
      if (size_known) continue;
      break;
    }
    const std::string_view row = bytes;
    KVTRIE_RETURN_IF_ERROR(
        visit(row.substr(0, header.key_size), row.substr(header.key_size), offset + header.key_size));
    sound += kBlobRowHeaderBytes + bytes.size();
  }
  return size - std::min(size, sound);
}

}  // namespace kvtrie
