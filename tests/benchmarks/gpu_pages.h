#pragma once

#include <numeric>

#include "common/base/kv_view.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/random.h"

namespace kvtrie::test {

// KV on the GPU in vLLM's default layout, in shuffled pages. Every layer holds the same Gaussians.
class GpuPages {
 public:
  static constexpr uint32_t kPageTokens = 16;

  // Past `distinct_tokens`, the pages repeat.
  GpuPages(const Geometry& geometry, uint32_t tokens, uint32_t distinct_tokens = UINT32_MAX)
      : view_{geometry.dtype,     tokens, {}, kPageTokens, std::vector<uint32_t>((tokens - 1) / kPageTokens + 1),
              GpuPlace{TestGpu()}} {
    const LayerGeometry& layer = geometry.layers[0];
    Random random(tokens);
    std::iota(view_.pages.begin(), view_.pages.end(), 0U);
    std::ranges::shuffle(view_.pages, random.engine());
    const uint32_t pages = (std::min(tokens, distinct_tokens) - 1) / kPageTokens + 1;
    for (uint32_t& page : view_.pages) page %= pages;
    std::vector<uint16_t> values(size_t{pages} * kPageTokens * layer.width());
    const size_t drawn = std::min<size_t>(values.size(), size_t{1024} * layer.width());
    for (size_t index = 0; index < values.size(); ++index)
      values[index] = index < drawn ? FloatToBFloat16(random.Normal(1)) : values[index - drawn];
    layer_bytes_ = 2 * values.size();
    for (size_t index = 0; index < geometry.layers.size(); ++index) {
      uint8_t* const data = memory_.emplace_back(AllocateOnGpu(layer_bytes_)).get();
      CopyToGpu(BytesOf(std::span(values)), data);
      const Plane keys = {data, layer.width(), layer.key_dim + layer.value_dim, 1,
                          int64_t{kPageTokens} * layer.width()};
      view_.layers.push_back({keys, keys});
      view_.layers.back().values.data = data + size_t{2} * layer.key_dim;
    }
  }

  [[nodiscard]] const KvView& view() const { return view_; }
  [[nodiscard]] double gigabytes() const { return static_cast<double>(layer_bytes_ * memory_.size()) / 1e9; }

 private:
  KvView view_;
  size_t layer_bytes_ = 0;
  std::vector<std::shared_ptr<uint8_t>> memory_;
};

}  // namespace kvtrie::test
