// A description of KV that lies in someone else's memory, strided or paged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/geometry.h"
#include "common/base/result.h"
#include "common/base/token_range.h"

namespace kvtrie {

// In a page table, for rows that the view leaves out: a get does not write them, and a put stops before them.
inline constexpr uint32_t kNoPage = UINT32_MAX;

// The keys or the values of one layer. Strides count elements.
struct Plane {
  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t dim_stride = 1;
  int64_t page_stride = 0;  // Only for a paged view.
  uint32_t first_head = 0;  // The head that lies at `data`. The client sets it for the share of a rank.
  uint32_t table = 0;       // Which of the view's page tables it follows.
};

struct LayerView {
  Plane keys;
  Plane values;
};

// Where KV on a GPU lies, and the cudaStream_t whose work so far a call waits for before it touches that KV.
struct GpuPlace {
  int ordinal = 0;
  void* stream = nullptr;
};

// The KV of tokens [0, tokens) of one sequence. It owns none of the memory that its planes point to.
struct KvView {
  DType dtype = DType::kBFloat16;
  uint32_t tokens = 0;
  std::vector<LayerView> layers;
  uint32_t page_tokens = 0;     // Zero for a strided view.
  std::vector<uint32_t> pages;  // Token t lies in page pages[t / page_tokens * tables + table], at t % page_tokens.
  std::optional<GpuPlace> gpu;  // Empty for the host's memory.
  uint32_t tables = 1;          // An engine may page each group of layers by itself.

  // Empty, or for each table the tokens in one of its pages, a multiple of page_tokens. A table of larger pages names
  // each as many times in a row.
  std::vector<uint32_t> page_sizes;

  [[nodiscard]] uint32_t PageOf(const Plane& plane, uint32_t token) const {
    return page_tokens == 0 ? 0 : pages[size_t{token / page_tokens} * tables + plane.table];
  }

  [[nodiscard]] uint32_t RowInPage(const Plane& plane, uint32_t token) const {
    return page_tokens == 0 ? token : token % (page_sizes.empty() ? page_tokens : page_sizes[plane.table]);
  }

  // The first of these tokens for which a plane of the part has a page, or lacks one. Or else the end of the range.
  [[nodiscard]] uint32_t FirstHeld(const Part& part, TokenRange range) const { return First(part, range, true); }
  [[nodiscard]] uint32_t FirstLeftOut(const Part& part, TokenRange range) const { return First(part, range, false); }

  // The address of one head's first dimension.
  [[nodiscard]] uint8_t* At(const Plane& plane, uint32_t token, uint32_t head) const {
    const int64_t in_sequence = PageOf(plane, token) * plane.page_stride + RowInPage(plane, token) * plane.token_stride;
    return static_cast<uint8_t*>(plane.data) +
           (in_sequence + (head - plane.first_head) * plane.head_stride) * static_cast<int64_t>(ElementBytes(dtype));
  }

 private:
  [[nodiscard]] uint32_t First(const Part& part, TokenRange range, bool held) const {
    if (page_tokens == 0) return held ? range.begin : range.end;
    for (uint32_t token = range.begin; token < range.end; token += page_tokens - token % page_tokens) {
      for (uint32_t layer = part.layer_begin; layer < part.layer_end; ++layer) {
        const Plane& keys = layers[layer].keys;
        if (keys.data != nullptr && (PageOf(keys, token) != kNoPage) == held) return token;
      }
    }
    return range.end;
  }
};

inline Status Validate(const KvView& view, const Geometry& geometry) {
  if (view.dtype != geometry.dtype) {
    return Invalid("the KV is ", DTypeName(view.dtype), ", but the model's is ", DTypeName(geometry.dtype));
  }
  if (view.layers.size() != geometry.layers.size()) {
    return Invalid("the KV has ", view.layers.size(), " layers, but the model has ", geometry.layers.size());
  }
  if (view.tables == 0 || view.tables > kMaxLayers) return Invalid("a view has 1 to ", kMaxLayers, " page tables");
  if (const size_t pages = view.pages.size() / view.tables;
      view.page_tokens != 0 && pages * view.page_tokens < view.tokens) {
    return Invalid(pages, " pages of ", view.page_tokens, " tokens cannot hold ", view.tokens, " tokens");
  }
  const auto is_multiple = [&](uint32_t size) {
    return view.page_tokens > 0 && size > 0 && size % view.page_tokens == 0;
  };
  if (!view.page_sizes.empty() &&
      (view.page_sizes.size() != view.tables || !std::ranges::all_of(view.page_sizes, is_multiple))) {
    return Invalid("page_sizes must have a multiple of page_tokens for each table");
  }
  for (size_t index = 0; index < view.layers.size() && view.tokens > 0; ++index) {
    const LayerView& layer = view.layers[index];
    if (layer.keys.data == nullptr || (layer.values.data == nullptr && geometry.layers[index].value_dim > 0)) {
      return Invalid("layer ", index, " of the KV has no memory");
    }
    if (layer.keys.table >= view.tables || layer.values.table != layer.keys.table) {
      return Invalid("the keys and values of layer ", index, " must follow the same one of the view's page tables");
    }
  }
  return {};
}

}  // namespace kvtrie
