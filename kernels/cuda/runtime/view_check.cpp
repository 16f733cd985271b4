#include "kernels/cuda/runtime/view_check.h"

#include "kernels/cuda/runtime/context.h"

namespace kvtrie::cuda {

Status CheckView(const KvView& view, const AcceleratorOptions& rank) {
  const DeviceScope scope(rank.ordinal);
  KVTRIE_RETURN_IF_ERROR(scope.status());
  for (size_t layer = 0; layer < view.layers.size() && view.tokens > 0; ++layer) {
    for (const void* data : {view.layers[layer].keys.data, view.layers[layer].values.data}) {
      if (data == nullptr) continue;
      cudaPointerAttributes attributes{};
      KVTRIE_RETURN_IF_ERROR(Checked(cudaPointerGetAttributes(&attributes, data), "find the KV"));
      if (attributes.type != cudaMemoryTypeManaged &&
          (attributes.type != cudaMemoryTypeDevice || attributes.device != rank.ordinal))
        return Invalid("layer ", layer, " of the KV does not lie on GPU ", rank.ordinal);
      if (reinterpret_cast<uintptr_t>(data) % ElementBytes(view.dtype) != 0)
        return Invalid("layer ", layer, " of the KV is not aligned to its elements");
    }
  }
  return {};
}

}  // namespace kvtrie::cuda
