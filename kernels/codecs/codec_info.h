// All that the rest of kvtrie knows of a codec. CONTRIBUTING.md says how to add one.
#pragma once

#include <string_view>

#include "kernels/backends/backend.h"
#include "kernels/codecs/codec.h"

namespace kvtrie {

struct CodecInfo {
  CodecId id = CodecId::kRaw;
  std::string_view name;
  bool selectable = true;  // If not, it is a form of the codec with the same name, and chosen for the user.
  bool lossy = false;
  bool needs_profile = false;
  bool own_keys = false;               // The root names it, so only readers that name it too meet its frames.
  bool holds_kv = true;                // If not, an extension says what its views hold.
  bool only_copies = false;            // It then costs less than a change of threads.
  CodecId fallback = CodecId::kExact;  // For what it cannot hold. That one must be lossless, and hold anything.

  // The spec has the profile if it needs one.
  std::shared_ptr<const Codec> (*make)(const CodecSpec& spec, const Backend& backend) = nullptr;
};

#define KVTRIE_CODEC(info) CodecInfo info();
#include "kernels/codecs/built_in.inc"
#undef KVTRIE_CODEC

}  // namespace kvtrie
