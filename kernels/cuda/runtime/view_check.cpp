#include "kernels/cuda/runtime/view_check.h"

#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {
namespace {

// Some rows from the start of each page, of pages whose numbers lie between two.
struct PageRun {
  uint32_t least = kNoPage;
  uint32_t greatest = 0;
  uint32_t rows = 0;
};

// A table's whole pages, and the one in which the tokens end.
std::array<PageRun, 2> PagesOf(const KvView& view, uint32_t table) {
  if (view.page_tokens == 0) return {PageRun{0, 0, view.tokens}};
  const uint32_t size = view.page_sizes.empty() ? view.page_tokens : view.page_sizes[table];
  const uint32_t rest = view.tokens % size;
  std::array runs = {PageRun{.rows = size}, PageRun{.rows = rest}};
  for (size_t token = 0, entry = table; token < view.tokens; token += view.page_tokens, entry += view.tables) {
    const uint32_t page = view.pages[entry];
    if (page == kNoPage) continue;
    PageRun& run = runs.at(token < view.tokens - rest ? 0 : 1);
    run = {std::min(run.least, page), std::max(run.greatest, page), run.rows};
  }
  return runs;
}

// Where the least and the greatest of some elements lie from a plane's start. No stride can overflow it.
struct Reach {
  __extension__ using Offset = __int128;

  [[nodiscard]] Reach Along(int64_t stride, uint32_t first, uint32_t last) const {
    const auto [low, high] = std::minmax({Offset{stride} * first, Offset{stride} * last});
    return {least + low, greatest + high};
  }

  Offset least = 0;
  Offset greatest = 0;
};

std::optional<Reach> RowsOf(const Plane& plane, std::span<const PageRun> runs) {
  std::optional<Reach> all;
  for (const PageRun& run : runs) {
    if (run.least == kNoPage) continue;
    const Reach own =
        Reach().Along(plane.page_stride, run.least, run.greatest).Along(plane.token_stride, 0, run.rows - 1);
    all = all ? Reach{std::min(all->least, own.least), std::max(all->greatest, own.greatest)} : own;
  }
  return all;
}

// Both ends must be mapped, and in the plane's own allocation. That may have many mappings, as in PyTorch's expandable
// segments, and those between the ends are not looked at.
bool IsAllocated(const void* data, Reach reach, size_t element_bytes) {
  const auto start = reinterpret_cast<uintptr_t>(data);
  const auto bytes = static_cast<Reach::Offset>(element_bytes);
  return std::ranges::all_of(std::array{start + reach.least * bytes, start + reach.greatest * bytes + bytes - 1},
                             [start](Reach::Offset address) {
                               if (address < 0 || address > UINTPTR_MAX) return false;
                               const AddressRange range = AllocationAt(static_cast<uintptr_t>(address));
                               return start - range.begin < range.bytes;
                             });
}

// The layers of the rank, each with as many heads as it holds.
std::vector<std::pair<const LayerGeometry*, uint32_t>> HeldLayers(const AcceleratorOptions& rank) {
  std::vector<std::pair<const LayerGeometry*, uint32_t>> layers;
  for (const Part& part : rank.held) {
    for (uint32_t index = part.layer_begin; index < part.layer_end; ++index) {
      const LayerGeometry& layer = rank.geometry.layers[index];
      layers.emplace_back(&layer, std::min(part.head_end, layer.heads) - part.head_begin);
    }
  }
  return layers;
}

}  // namespace

Status CheckView(const KvView& view, const AcceleratorOptions& rank) {
  if (view.tokens == 0) return {};
  const DeviceScope scope(rank.ordinal);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  std::vector<std::array<PageRun, 2>> tables(view.tables);
  for (uint32_t table = 0; table < view.tables; ++table) tables[table] = PagesOf(view, table);
  const auto held = HeldLayers(rank);
  if (view.layers.size() > held.size()) return Invalid("the KV has more layers than the rank's ", held.size());
  for (size_t index = 0; index < view.layers.size(); ++index) {
    const auto& [layer, heads] = held[index];
    for (const auto& [plane, dims] :
         {std::pair(view.layers[index].keys, layer->key_dim), std::pair(view.layers[index].values, layer->value_dim)}) {
      if (dims == 0) continue;
      cudaPointerAttributes attributes{};
      KVTRIE_RETURN_IF_ERROR(Checked(cudaPointerGetAttributes(&attributes, plane.data), "find the KV"));
      if (attributes.type != cudaMemoryTypeManaged &&
          (attributes.type != cudaMemoryTypeDevice || attributes.device != rank.ordinal))
        return Invalid("layer ", index, " of the KV does not lie on GPU ", rank.ordinal);
      if (reinterpret_cast<uintptr_t>(plane.data) % ElementBytes(view.dtype) != 0)
        return Invalid("layer ", index, " of the KV is not aligned to its elements");
      const std::optional<Reach> rows = RowsOf(plane, tables[plane.table]);
      if (rows &&
          !IsAllocated(plane.data, rows->Along(plane.head_stride, 0, heads - 1).Along(plane.dim_stride, 0, dims - 1),
                       ElementBytes(view.dtype)))
        return Invalid("the pages or strides of layer ", index, " of the KV reach outside its memory");
    }
  }
  return {};
}

}  // namespace kvtrie::cuda
