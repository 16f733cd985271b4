// What precedes each blob in a region. docs/formats.md has the layout.
#pragma once

#include <functional>

#include "services/storage/blob.h"
#include "services/storage/disk/disk_key.h"

namespace kvtrie {

struct BlobHeader {
  // Blobs are padded to it, so no header lies across two sectors.
  static constexpr uint64_t kBytes = 64;

  // The entry of a header that stands for wiped bytes.
  static constexpr EntryId kGap = UINT64_MAX;

  EntryId entry = kNoEntry;
  uint32_t index = 0;
  uint32_t size = 0;
  uint64_t version = 0;  // Of two copies, that with the later version counts, and then that with more moves.
  std::array<uint8_t, 12> nonce{};
  uint32_t moves = 0;
  Checksum checksum{};  // Or the cipher's tag.
  uint64_t check = 0;   // Of the rest, and of where it lies.

  static constexpr uint64_t StoredBytes(uint64_t blob_size) { return kBytes + RoundUp(blob_size, kBytes); }

  [[nodiscard]] BlobKey key() const { return {entry, index}; }
  [[nodiscard]] uint64_t CheckAt(uint64_t region, uint64_t offset) const;
};

static_assert(sizeof(BlobHeader) == BlobHeader::kBytes, "it is stored as it lies");

using PieceWriter = std::function<Status(ByteSpan)>;

// Hands on the bytes as they are to be stored, and sets the header's nonce and checksum. `key` may be null.
Status SealBlob(BlobHeader& header, ByteSpan bytes, const DiskKey* key, const PieceWriter& write);

// Checks stored bytes, and decrypts them where they lie.
Status OpenBlob(const BlobHeader& header, std::span<uint8_t> bytes, const DiskKey* key);

}  // namespace kvtrie
