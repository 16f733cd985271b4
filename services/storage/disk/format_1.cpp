#include "services/storage/disk/format_1.h"

#include <rocksdb/file_checksum.h>

#include <bit>

#include "common/base/limits.h"
#include "services/storage/disk/rocksdb_support.h"

namespace kvtrie::format_1 {
namespace {

constexpr uint64_t kFileHeaderBytes = 30;
constexpr size_t kShortKeyBytes = 13;
constexpr size_t kLongKeyBytes = 21;

// A file's footer is as long.
struct RowHeader {
  uint64_t key_size = 0;
  uint64_t value_size = 0;
  uint64_t expiration = 0;
  uint32_t header_crc = 0;  // Of the fields above.
  uint32_t row_crc = 0;
};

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

std::optional<Row> Row::OfKey(std::string_view key) {
  FieldReader reader(AsBytes(key));
  const auto kind = reader.Read<char>();
  const Row row = {{__builtin_bswap64(reader.Read<uint64_t>()), __builtin_bswap32(reader.Read<uint32_t>())},
                   kind == 'b',
                   __builtin_bswap64(reader.Read<uint64_t>())};
  const bool known =
      key.size() == kShortKeyBytes ? kind == 'b' || kind == 'c' : key.size() == kLongKeyBytes && kind == 'c';
  return known && row.offset_in_blob < kMaxFrameBytes ? std::optional(row) : std::nullopt;
}

Stamp Stamp::Of(BlobKey key, ByteSpan contents) {
  const Checksum checksum = ChecksumOf(contents);
  return {contents.size(), {checksum[0] ^ key.entry, checksum[1] ^ key.index}};
}

bool VisitRows(std::istream& file, uint64_t size, const std::function<void(const Row&)>& visit) {
  std::string bytes;
  bool among_stamps = true;  // They come first, and all are of one size.
  uint64_t offset = kFileHeaderBytes;
  while (offset + sizeof(RowHeader) < size) {
    if (!ReadInto(bytes, sizeof(RowHeader), file.seekg(static_cast<std::streamoff>(offset)))) return false;
    auto header = FieldReader(AsBytes(bytes)).Read<RowHeader>();
    among_stamps = among_stamps && file.peek() == 'b';
    if (among_stamps) {
      header = {kShortKeyBytes, sizeof(Stamp)};
    } else if (header.header_crc != MaskedCrc32c({bytes.data(), offsetof(RowHeader, header_crc)})) {
      return false;
    }
    offset += sizeof(RowHeader) + header.key_size;
    if (header.key_size > kLongKeyBytes || header.value_size > kMaxFrameBytes || offset + header.value_size > size ||
        !ReadInto(bytes, header.key_size, file))
      return false;
    if (std::optional<Row> row = Row::OfKey(bytes); row && row->is_stamp == among_stamps) {
      row->offset_in_file = offset;
      row->size = header.value_size;
      visit(*row);
    }
    offset += header.value_size;
  }
  return offset + sizeof(RowHeader) == size;
}

Result<std::vector<EntryId>> ListEntries(const std::filesystem::path& database) {
  rocksdb::Options options = QuietOptions();
  options.max_open_files = 64;
  const rocksdb::Slice past_stamps = "c";
  rocksdb::ReadOptions reading;
  reading.iterate_upper_bound = &past_stamps;
  std::vector<EntryId> entries;
  KVTRIE_RETURN_IF_ERROR(CallRocksDb([&] {
    std::unique_ptr<rocksdb::DB> db;
    if (rocksdb::Status opened = OpenRocksDb(options, database, /*read_only=*/true, db); !opened.ok()) return opened;
    const std::unique_ptr<rocksdb::Iterator> rows(db->NewIterator(reading));
    for (rows->SeekToFirst(); rows->Valid(); rows->Next()) {
      const std::optional<Row> row = Row::OfKey(rows->key().ToStringView());
      if (row && row->blob.index == BlobKey::kRecord) entries.push_back(row->blob.entry);
    }
    return rows->status();
  }));
  return entries;
}

}  // namespace kvtrie::format_1
