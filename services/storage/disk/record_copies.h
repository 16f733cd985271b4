#pragma once

#include "services/storage/disk/blob_index.h"
#include "services/storage/tier.h"

namespace kvtrie {

// Reads and tags the copies of records that an index holds.
struct RecordCopies {
  const DiskKey* key = nullptr;  // It may be null.
  Tagger tagger;                 // Likewise.

  [[nodiscard]] Result<Bytes> Open(const IndexedBlob& blob) const {
    FieldReader copy(blob.copy);
    const auto header = copy.Read<BlobHeader>();
    Bytes record(copy.rest().begin(), copy.rest().end());
    KVTRIE_RETURN_IF_ERROR(OpenBlob(header, record, key));
    return record;
  }

  // A plain tag would let the holder of an encrypted drive confirm a guess at a prompt.
  [[nodiscard]] uint64_t Stored(uint64_t tag) const {
    const std::array twice = {tag, tag};  // Nothing else that the key derives from has this size.
    return key == nullptr ? tag : FieldReader(key->Derive(BytesOf(std::span<const uint64_t>(twice)))).Read<uint64_t>();
  }

  [[nodiscard]] std::vector<uint64_t> TagsOf(EntryId entry, ByteSpan record) const {
    std::vector<uint64_t> tags = tagger && entry != kNoEntry ? tagger(record) : std::vector<uint64_t>();
    for (uint64_t& tag : tags) tag = Stored(tag);
    return tags;
  }
};

}  // namespace kvtrie
