#pragma once

#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/turbo_widths.h"

namespace kvtrie {

// TurboQuant's mean-squared-error quantiser (arXiv 2504.19874): lossy, with no profile. It holds any part, but no KV
// that is not finite. It decodes only payloads of its own widths, which must be valid.
class TurboCodec final : public Codec {
 public:
  TurboCodec(const Backend& backend, TurboWidths widths) : backend_(&backend), widths_(widths) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kTurbo; }
  [[nodiscard]] CodecSpec spec() const override { return {.id = id(), .widths = widths_}; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override;
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

 private:
  const Backend* backend_;
  TurboWidths widths_;
};

}  // namespace kvtrie
