// Other ways to describe the same paged KV.
#pragma once

#include "common/base/kv_view.h"

namespace kvtrie::test {

// The odd layers follow a second table, whose numbers are one higher, from memory that begins a page earlier. On a
// GPU that must still lie in the allocation, as it does if the layers share one and each has a page before it.
inline KvView WithTwoTables(KvView view) {
  std::vector<uint32_t> both;
  for (const uint32_t page : view.pages) both.insert(both.end(), {page, page + 1});
  view.pages = both;
  view.tables = 2;
  for (size_t layer = 1; layer < view.layers.size(); layer += 2) {
    for (Plane* plane : {&view.layers[layer].keys, &view.layers[layer].values}) {
      plane->table = 1;
      const int64_t page_bytes = plane->page_stride * static_cast<int64_t>(ElementBytes(view.dtype));
      if (plane->data != nullptr) plane->data = static_cast<uint8_t*>(plane->data) - page_bytes;
    }
  }
  return view;
}

// The first table's pages are cut in two, which needs pages whose rows are evenly spaced from one to the next.
// The second's stay whole.
inline KvView WithPagesOfTwoSizes(KvView view) {
  const uint32_t whole = view.page_tokens;
  std::vector<uint32_t> both;
  const Plane first = view.layers[0].keys;
  const auto halves = static_cast<uint32_t>(first.page_stride / (first.token_stride * whole / 2));
  for (const uint32_t page : view.pages) both.insert(both.end(), {page * halves, page, page * halves + 1, page});
  view.pages = both;
  view.tables = 2;
  view.page_tokens = whole / 2;
  view.page_sizes = {whole / 2, whole};
  view.layers[0].keys.page_stride = view.layers[0].values.page_stride = first.page_stride / halves;
  for (size_t layer = 1; layer < view.layers.size(); ++layer)
    view.layers[layer].keys.table = view.layers[layer].values.table = 1;
  return view;
}

inline KvView WithoutFirst(uint32_t tokens, KvView view) {
  std::fill_n(view.pages.begin(), tokens / view.page_tokens * view.tables, kNoPage);
  return view;
}

}  // namespace kvtrie::test
