#pragma once

#include <memory>

#include "kernels/codecs/codec.h"
#include "kernels/codecs/predictive/encoder.h"

namespace kvtrie {

// Codes what a token's id, the layers below and the tokens before it leave unexplained. docs/codec.md describes it.
class PredictiveCodec final : public Codec {
 public:
  // `quality` must be lossy, and the profile must fit the geometry of every slice.
  PredictiveCodec(const Backend& backend, std::shared_ptr<const Profile> profile, Quality quality)
      : backend_(&backend), profile_(std::move(profile)), quality_(quality) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kPredictive; }
  [[nodiscard]] CodecSpec spec() const override { return {id(), quality_, {}, profile_}; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& /*geometry*/) const override { return profile_->Parts(); }

  // It also fails for KV that the guard cannot bring to the quality.
  Status Encode(const KvSlice& slice, Bytes& out) const override { return Encode(slice, out, {}); }
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;
  [[nodiscard]] bool WasRefined(ByteSpan payload) const override;

  // `observe` sees each group of each attempt. The last attempt is the one that is written.
  Status Encode(const KvSlice& slice, Bytes& out, const predictive::Observer& observe) const;

  [[nodiscard]] Result<predictive::Coding> CodingOf(const Part& part) const;

 private:
  const Backend* backend_;
  std::shared_ptr<const Profile> profile_;
  Quality quality_;
};

}  // namespace kvtrie
