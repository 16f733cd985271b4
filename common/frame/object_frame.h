// The frames of an object, which is cut into pieces. docs/formats.md has the layout.
#pragma once

#include "common/frame/frame.h"
#include "common/keys/object_key.h"

namespace kvtrie {

inline constexpr uint64_t kObjectPieceBytes = 4 * kMiB;
inline constexpr uint64_t kMaxObjectBytes = kMaxHeads * kObjectPieceBytes;

// The object must be within the limit, and have that piece.
Bytes ObjectFrame(const ObjectKey& key, ByteSpan object, uint32_t piece);

// Puts an object together from its frames, which must come in order.
class ObjectAssembler {
 public:
  explicit ObjectAssembler(const ObjectKey& key) : key_(key) {}

  Status Add(ByteSpan frame);

  [[nodiscard]] bool whole() const { return size_ > 0 && bytes_.size() == size_; }
  Bytes Take() { return std::move(bytes_); }

 private:
  ObjectKey key_;
  uint64_t size_ = 0;
  Bytes bytes_;
};

}  // namespace kvtrie
