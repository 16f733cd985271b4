#pragma once

#include "kernels/codecs/codec.h"

namespace kvtrie {

// The elements as they are. It holds any KV and any part, so every other codec can fall back to it.
class RawCodec final : public Codec {
 public:
  [[nodiscard]] CodecId id() const override { return CodecId::kRaw; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override;
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;
};

}  // namespace kvtrie
