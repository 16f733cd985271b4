// What is stored with each entry, for the catalog to be rebuilt from.
#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/base/result.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

struct Record {
  std::string tenant;
  std::variant<SegmentKey, Digest> subject;  // A segment, or a profile by its hash.
  std::vector<uint64_t> blob_sizes;
  std::vector<Part> parts;  // For a segment, one for each blob.

  // Null unless it is a segment that names a profile.
  [[nodiscard]] const Digest* needed_profile() const {
    const auto* key = std::get_if<SegmentKey>(&subject);
    return key != nullptr && key->profile ? &*key->profile : nullptr;
  }

  [[nodiscard]] std::string Serialise() const;
  static Result<Record> Parse(ByteSpan bytes);
};

}  // namespace kvtrie
