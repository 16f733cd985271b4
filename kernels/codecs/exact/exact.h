#pragma once

#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"

namespace kvtrie {

// Bit for bit, with no profile. It holds any KV and any part, and its payload is never longer than the raw one.
class ExactCodec final : public Codec {
 public:
  explicit ExactCodec(const Backend& backend) : ops_(&backend.bytes()) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kExact; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override;
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

 private:
  const ByteOps* ops_;
};

}  // namespace kvtrie
