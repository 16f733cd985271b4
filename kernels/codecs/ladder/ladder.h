#pragma once

#include <memory>

#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"
#include "kernels/format/profile.h"

namespace kvtrie {

// The codec `exact` with a profile: bit for bit, with each value coded by its distance from an integer prediction.
class LadderCodec final : public Codec {
 public:
  // The profile must fit the geometry of every slice.
  LadderCodec(const Backend& backend, std::shared_ptr<const Profile> profile)
      : backend_(&backend), profile_(std::move(profile)) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kLadder; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& /*geometry*/) const override { return profile_->Parts(); }

  // It fails for KV that is not finite, and for KV that it would not make smaller.
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

 private:
  const Backend* backend_;
  std::shared_ptr<const Profile> profile_;
};

}  // namespace kvtrie
