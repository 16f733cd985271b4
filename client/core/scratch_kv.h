#pragma once

#include "common/base/bytes.h"
#include "common/base/kv_view.h"
#include "common/base/token_range.h"

namespace kvtrie {

// The host's memory for one part of one block.
class ScratchKv {
 public:
  ScratchKv(const Geometry& geometry, const Part& part, TokenRange range)
      : view_{geometry.dtype, range.end, std::vector<LayerView>(geometry.layers.size()), kBlockTokens,
              std::vector<uint32_t>(range.begin / kBlockTokens + 1)} {
    const size_t element = ElementBytes(geometry.dtype);
    memory_.resize(geometry.Width(part.layer_begin, part.layer_end) * kBlockTokens * element);
    uint8_t* next = memory_.data();
    for (uint32_t index = part.layer_begin; index < part.layer_end; ++index) {
      const LayerGeometry& layer = geometry.layers[index];
      const auto take_plane = [&](uint32_t dim) {
        const Plane plane = {next, dim, int64_t{dim} * kBlockTokens};
        next += size_t{layer.heads} * dim * kBlockTokens * element;
        return plane;
      };
      view_.layers[index] = {take_plane(layer.key_dim), take_plane(layer.value_dim)};
    }
  }

  [[nodiscard]] const KvView& view() const { return view_; }

 private:
  Bytes memory_;
  KvView view_;
};

}  // namespace kvtrie
