#include "services/storage/disk/blob_header.h"

#include <openssl/rand.h>

namespace kvtrie {
namespace {

constexpr size_t kEncryptedAtOnce = size_t{256} * 1024;

ByteSpan FieldsOf(const BlobHeader& header, size_t end) { return BytesOf(std::span(&header, 1)).first(end); }

Digest KeyOfBlob(const DiskKey& key, const BlobHeader& header) {
  return key.Derive(FieldsOf(header, offsetof(BlobHeader, moves)));
}

}  // namespace

uint64_t BlobHeader::CheckAt(uint64_t region, uint64_t offset) const {
  return ChecksumOf(FieldsOf(*this, offsetof(BlobHeader, check)))[0] ^ (region << 32) ^ offset;
}

Status SealBlob(BlobHeader& header, ByteSpan bytes, const DiskKey* key, const PieceWriter& write) {
  if (key == nullptr) {
    header.checksum = ChecksumOf(bytes);
    return write(bytes);
  }
  if (RAND_bytes(header.nonce.data(), sizeof(header.nonce)) != 1)
    return Error(Code::kUnavailable, "OpenSSL has no random bytes");
  Cipher cipher(KeyOfBlob(*key, header), Cipher::Way::kEncrypt);
  for (Bytes piece; !bytes.empty(); bytes = bytes.subspan(piece.size())) {
    piece.resize(std::min(bytes.size(), kEncryptedAtOnce));
    cipher.Apply(bytes.first(piece.size()), piece.data());
    KVTRIE_RETURN_IF_ERROR(write(piece));
  }
  const Result<Checksum> tag = cipher.Tag();
  if (tag.ok()) header.checksum = *tag;
  return tag.status();
}

Status OpenBlob(const BlobHeader& header, std::span<uint8_t> bytes, const DiskKey* key) {
  if (key == nullptr)
    return ChecksumOf(bytes) == header.checksum ? Status() : Damaged("a blob on disk does not match its checksum");
  Cipher cipher(KeyOfBlob(*key, header), Cipher::Way::kDecrypt);
  cipher.Apply(bytes, bytes.data());
  return cipher.Check(header.checksum);
}

}  // namespace kvtrie
