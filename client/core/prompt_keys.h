// A prompt's KV is stored in up to three cache groups: the rows of its full-attention layers, the rows of its windowed
// layers, and states. A hit needs the first, and one of the other two if the model has such layers.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "common/base/geometry.h"
#include "common/keys/block_hashes.h"
#include "common/keys/key_chain.h"
#include "common/keys/salt_tag.h"

namespace kvtrie {

struct PromptKeys {
  KeyChain full;                     // States are named from these too.
  std::optional<KeyChain> windowed;  // Only for a model whose windowed layers can be stored as rows.
  SaltTag salt_tag = kUnknownSalt;
  std::string weights_label;
  bool uncounted = false;
  BlockHashes block_hashes;
};

// The rows of a run of layers, under keys of their own.
struct CacheGroup {
  const KeyChain* keys = nullptr;
  Part layers;  // With all heads.

  static CacheGroup Full(const PromptKeys& keys, const Geometry& geometry) {
    return {&keys.full, geometry.Layers(0, geometry.full_layers())};
  }

  static CacheGroup Windowed(const KeyChain& keys, const Geometry& geometry) {
    return {&keys, geometry.Layers(geometry.full_layers(), geometry.whole().layer_end)};
  }

  // What lies in the cache group of some parts.
  [[nodiscard]] std::vector<Part> Clip(std::vector<Part> parts) const {
    for (Part& part : parts) part = part.Overlap(layers);
    std::erase_if(parts, [](const Part& part) { return part.area() == 0; });
    return parts;
  }

  // A segment counts its layers from the cache group's first, and a frame from the model's. An earlier layer wraps
  // around to a number that no segment has.
  [[nodiscard]] Part InSegment(Part part) const {
    part.layer_begin -= layers.layer_begin;
    part.layer_end -= layers.layer_begin;
    return part;
  }
};

}  // namespace kvtrie
