#pragma once

#include <memory>

#include "kernels/codecs/predictive/predictive.h"
#include "kernels/codecs/residual/reference.h"

namespace kvtrie {

// The predictive codec, against frames of another prompt that has much of the same text. docs/near-duplicates.md
// describes it.
class ResidualCodec final : public Codec {
 public:
  // The frames that one residual is coded against.
  struct Bases {
    std::vector<residual::BaseFrame> frames;
    std::shared_ptr<const void> memory;  // Keeps their payloads alive.
  };

  // Without the bases that a payload names, decoding it fails with kNotFound.
  ResidualCodec(const Backend& backend, std::shared_ptr<const Profile> profile, Quality quality, Bases bases = {})
      : alone_(backend, std::move(profile), quality), bases_(std::move(bases)) {}

  [[nodiscard]] CodecId id() const override { return CodecId::kResidual; }
  [[nodiscard]] CodecSpec spec() const override;
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override { return alone_.Parts(geometry); }

  // It always fails, since a residual needs references.
  Status Encode(const KvSlice& slice, Bytes& out) const override;

  // Appends the predictive payload to `alone`, and fails as that codec does. If a residual keeps the quality, it
  // appends that to `out`. There is a reference for each base.
  Status EncodeBoth(const KvSlice& slice, std::span<const residual::Reference> references, Bytes& alone,
                    Bytes& out) const;

  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

  static Result<std::vector<residual::Reference>> ReferencesOf(ByteSpan payload, TokenRange range);

 private:
  PredictiveCodec alone_;
  Bases bases_;
};

}  // namespace kvtrie
