// The shape of a model's KV cache, layer by layer.
#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <vector>

#include "common/base/dtype.h"
#include "common/base/limits.h"
#include "common/base/result.h"

namespace kvtrie {

enum class RopePairing : uint8_t {
  kSplitHalves = 0,  // Dimension i turns with i + frequencies.size().
  kNeighbours = 1,   // Dimension 2i turns with 2i + 1.
};

// How a layer's keys are rotated by position, as the model's own table rather than as a formula.
struct Rope {
  std::vector<float> frequencies;  // Radians a position, one for each rotated pair. Empty for a layer without RoPE.
  RopePairing pairing = RopePairing::kSplitHalves;
  float gain = 1;  // What the model multiplies cosine and sine by.

  bool operator==(const Rope&) const = default;
};

struct LayerGeometry {
  uint32_t heads = 0;  // KV heads of the whole model, not of one rank.
  uint32_t key_dim = 0;
  uint32_t value_dim = 0;
  Rope rope;
  uint32_t window = 0;  // A token attends to this many at most, itself included. Zero for full attention.

  // An element of an fp8 cache stands for itself times its scale. Other dtypes have scales of 1.
  float key_scale = 1;
  float value_scale = 1;

  [[nodiscard]] bool has_scales() const { return key_scale != 1 || value_scale != 1; }

  // The values that one token has in this layer.
  [[nodiscard]] uint32_t width() const { return heads * (key_dim + value_dim); }

  bool operator==(const LayerGeometry&) const = default;
};

// A rectangle of layers and heads: the share of a segment that one frame holds.
struct Part {
  uint32_t layer_begin = 0;
  uint32_t layer_end = 0;
  uint32_t head_begin = 0;
  uint32_t head_end = 0;  // A layer with fewer heads gives those that it has.

  [[nodiscard]] uint64_t area() const { return uint64_t{layer_end - layer_begin} * (head_end - head_begin); }

  // What both hold. It may have no area.
  [[nodiscard]] Part Overlap(const Part& other) const {
    const uint32_t layer = std::max(layer_begin, other.layer_begin);
    const uint32_t head = std::max(head_begin, other.head_begin);
    return {layer, std::max(layer, std::min(layer_end, other.layer_end)), head,
            std::max(head, std::min(head_end, other.head_end))};
  }

  auto operator<=>(const Part&) const = default;
};

struct Geometry {
  DType dtype = DType::kBFloat16;
  std::vector<LayerGeometry> layers;  // Those that keep a row for each token; full attention first.
  bool recurrent = false;             // Other layers keep a state that sums up all tokens so far.

  [[nodiscard]] uint32_t full_layers() const {
    return static_cast<uint32_t>(std::ranges::count(layers, 0U, &LayerGeometry::window));
  }

  [[nodiscard]] bool has_rope() const {
    return std::ranges::any_of(layers, [](const LayerGeometry& layer) { return !layer.rope.frequencies.empty(); });
  }

  [[nodiscard]] bool has_scales() const { return std::ranges::any_of(layers, &LayerGeometry::has_scales); }

  // Whether a hit needs more than the rows of full attention.
  [[nodiscard]] bool has_state() const { return recurrent || full_layers() < layers.size(); }

  [[nodiscard]] Geometry FullAttention() const { return {dtype, {layers.begin(), layers.begin() + full_layers()}}; }

  // The first row of any windowed layer that the token after these attends to.
  [[nodiscard]] uint32_t FirstWindowedRow(uint32_t tokens) const {
    uint32_t widest = 1;
    for (const LayerGeometry& layer : layers) widest = std::max(widest, layer.window);
    return tokens - std::min(tokens, widest - 1);
  }

  // The part that holds everything.
  [[nodiscard]] Part whole() const {
    Part part{.layer_end = static_cast<uint32_t>(layers.size())};
    for (const LayerGeometry& layer : layers) part.head_end = std::max(part.head_end, layer.heads);
    return part;
  }

  // The values that one token has in these layers.
  [[nodiscard]] uint64_t Width(uint32_t begin, uint32_t end) const {
    uint64_t width = 0;
    for (uint32_t layer = begin; layer < end; ++layer) width += layers[layer].width();
    return width;
  }

  // Of the KV that this many tokens have in a part.
  [[nodiscard]] uint64_t BytesOf(const Part& part, uint32_t tokens) const {
    uint64_t values = 0;
    for (uint32_t index = part.layer_begin; index < part.layer_end; ++index) {
      const LayerGeometry& layer = layers[index];
      const uint32_t heads = std::min(part.head_end, layer.heads) - std::min(part.head_begin, layer.heads);
      values += uint64_t{heads} * (layer.key_dim + layer.value_dim);
    }
    return values * tokens * ElementBytes(dtype);
  }

  // The part that holds all heads of these layers.
  [[nodiscard]] Part Layers(uint32_t begin, uint32_t end) const { return {begin, end, 0, whole().head_end}; }

  bool operator==(const Geometry&) const = default;
};

inline Status Validate(const Geometry& geometry) {
  if ((geometry.layers.empty() && !geometry.recurrent) || geometry.layers.size() > kMaxLayers) {
    return Invalid("a geometry has 1 to ", kMaxLayers, " layers, not ", geometry.layers.size());
  }
  for (size_t index = 0; index < geometry.layers.size(); ++index) {
    const LayerGeometry& layer = geometry.layers[index];
    if (layer.heads == 0 || layer.heads > kMaxHeads || layer.key_dim == 0) {
      return Invalid("layer ", index, " needs keys and 1 to ", kMaxHeads, " heads");
    }
    if (index > 0 && layer.window == 0 && geometry.layers[index - 1].window > 0) {
      return Invalid("layer ", index, " has full attention, so it must be listed before the windowed layers");
    }
    if (layer.heads * (uint64_t{layer.key_dim} + layer.value_dim) > kMaxLayerValues) {
      return Invalid("layer ", index, " is past the limit of ", kMaxLayerValues, " values a token");
    }
    if (2 * layer.rope.frequencies.size() > layer.key_dim) {
      return Invalid("layer ", index, " rotates ", 2 * layer.rope.frequencies.size(), " dimensions of keys that have ",
                     layer.key_dim);
    }
    if (!std::ranges::all_of(layer.rope.frequencies, [](float frequency) { return std::isfinite(frequency); })) {
      return Invalid("layer ", index, " has a RoPE frequency that is not finite");
    }
    // A subnormal scale has no finite reciprocal.
    for (const float scale : {layer.key_scale, layer.value_scale}) {
      if (!std::isnormal(scale) || scale < 0)
        return Invalid("layer ", index, " has a scale of ", scale, ", but scales must be finite and positive");
    }
    if (layer.has_scales() && ElementBytes(geometry.dtype) != 1)
      return Invalid("layer ", index, " has scales, which are only for fp8 and not for ", DTypeName(geometry.dtype));
  }
  return {};
}

}  // namespace kvtrie
