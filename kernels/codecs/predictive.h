#pragma once

#include <memory>

#include "kernels/backend/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"

namespace kvtrie {

// Codes what a token's id and the tokens before it leave unexplained. docs/codec.md describes it.
class PredictiveCodec final : public Codec {
 public:
  // `quality` must be lossy, and the profile must fit the geometry of every slice.
  PredictiveCodec(const Backend& backend, std::shared_ptr<const Profile> profile, Quality quality)
      : backend_(&backend), profile_(std::move(profile)), quality_(quality) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kPredictive; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override;
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

  // The tokens of a segment that are predicted. Attention leans on a sequence's first token far more than on any
  // other, so that one is stored as it is.
  static TokenRange Coded(TokenRange range) { return {std::max(range.begin, 1U), range.end}; }

 private:
  [[nodiscard]] Result<size_t> GroupOf(const KvSlice& slice) const;

  const Backend* backend_;
  std::shared_ptr<const Profile> profile_;
  Quality quality_;
};

}  // namespace kvtrie
