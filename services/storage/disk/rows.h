// How a blob lies in RocksDB: a blob header, so that a listing need not read any contents, and the contents in pieces.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "common/base/limits.h"
#include "common/frame/checksum.h"
#include "services/storage/blob.h"

namespace kvtrie {

struct RowKey {
  // Blob headers sort first, so a file that is cut short keeps them.
  enum class Kind : char { kBlobHeader = 'b', kContents = 'c' };

  Kind kind = Kind::kBlobHeader;
  BlobKey blob;
  uint64_t offset = 0;

  [[nodiscard]] std::string Serialise() const {
    Bytes bytes = {static_cast<uint8_t>(kind)};
    AppendField(bytes, __builtin_bswap64(blob.entry));
    AppendField(bytes, __builtin_bswap32(blob.index));
    if (offset > 0) AppendField(bytes, __builtin_bswap64(offset));
    return std::string(AsText(bytes));
  }

  static std::optional<RowKey> Parse(std::string_view text) {
    FieldReader reader(AsBytes(text));
    const RowKey key = {static_cast<Kind>(reader.Read<char>()),
                        {__builtin_bswap64(reader.Read<uint64_t>()), __builtin_bswap32(reader.Read<uint32_t>())},
                        __builtin_bswap64(reader.Read<uint64_t>())};
    const bool known = key.kind == Kind::kContents ? key.offset % kMiB == 0 && key.offset < kMaxFrameBytes
                                                   : key.kind == Kind::kBlobHeader && key.offset == 0;
    return known && key.Serialise() == text ? std::optional(key) : std::nullopt;
  }
};

// RocksDB holds two copies of a row as it writes it, which for a whole frame could be more than its memory. A record
// stays whole, so that it is replaced in one step.
inline uint64_t PieceBytes(BlobKey key) { return key.index == BlobKey::kRecord ? UINT32_MAX : kMiB; }

inline uint64_t CountPieces(BlobKey key, uint64_t size) {
  return (std::max<uint64_t>(size, 1) - 1) / PieceBytes(key) + 1;
}

inline std::string BlobHeaderKey(BlobKey key) { return RowKey{RowKey::Kind::kBlobHeader, key}.Serialise(); }

inline std::string PieceKey(BlobKey key, uint64_t piece) {
  return RowKey{RowKey::Kind::kContents, key, piece * PieceBytes(key)}.Serialise();
}

template <typename Byte>
std::span<Byte> PieceOf(std::span<Byte> contents, BlobKey key, uint64_t piece) {
  contents = contents.subspan(piece * PieceBytes(key));
  return contents.first(std::min(PieceBytes(key), contents.size()));
}

inline constexpr uint64_t kBlobHeaderBytes = sizeof(uint64_t) + sizeof(Checksum);

// The size, then a checksum that also covers the key, so that one blob cannot pass for another. It stands in for
// RocksDB's own, which Debian's build computes in software, twelve times slower than it reads.
inline std::string BlobHeaderOf(BlobKey key, ByteSpan contents) {
  Checksum checksum = ChecksumOf(contents);
  checksum[0] ^= key.entry;
  checksum[1] ^= key.index;
  Bytes blob_header;
  AppendField(blob_header, uint64_t{contents.size()});
  AppendField(blob_header, checksum);
  return std::string(AsText(blob_header));
}

inline uint64_t SizeInBlobHeader(std::string_view blob_header) {
  return std::min(FieldReader(AsBytes(blob_header)).Read<uint64_t>(), kMaxFrameBytes);
}

}  // namespace kvtrie
