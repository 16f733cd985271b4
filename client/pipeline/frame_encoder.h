#pragma once

#include <memory>
#include <optional>

#include "client/profiles/profile_file.h"
#include "common/frame/frame.h"
#include "kernels/codecs/codec.h"

namespace kvtrie {

// A writer's codec, with the profile that it codes by if it needs one.
struct FrameEncoder {
  std::shared_ptr<const Codec> codec;
  std::optional<ProfileFile> profile;

  [[nodiscard]] std::optional<Digest> profile_hash() const {
    return profile ? std::optional(profile->profile->hash()) : std::nullopt;
  }

  // A whole frame. It fails for KV that the codec cannot hold.
  [[nodiscard]] Result<Bytes> Encode(const KeyChain& keys, const KvSlice& slice) const {
    Bytes frame = BeginFrame(
        {static_cast<uint16_t>(codec->id()), slice.range, slice.part, profile_hash().value_or(Digest())}, keys);
    KVTRIE_RETURN_IF_ERROR(codec->Encode(slice, frame));
    SealFrame(frame);
    return frame;
  }
};

}  // namespace kvtrie
