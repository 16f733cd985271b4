// A frame of another prompt, which residuals are coded against.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "kernels/codecs/residual/residual.h"

namespace kvtrie::near {

struct BaseFrame {
  FrameHeader header;
  Checksum checksum{};
  Bytes payload;
};

using SharedBase = std::shared_ptr<const BaseFrame>;

// Null for a sound frame that cannot be a base. No residual can, so they are one level deep.
Result<SharedBase> OpenBase(ByteSpan frame);

// The name in a residual's reference.
struct BaseName {
  Checksum checksum{};
  Bytes address;

  static BaseName Parse(ByteSpan name);
  [[nodiscard]] Bytes Serialise() const;
};

// `like` is a predictive or a residual codec.
std::shared_ptr<const ResidualCodec> CodecAgainst(std::vector<SharedBase> bases, const Codec& like,
                                                  const Backend& backend);

}  // namespace kvtrie::near
