#pragma once

#include <vector>

namespace kvtrie::emulation {

// A kernel must have been loaded by cudaFuncGetAttributes. Its address is that of its name.
bool IsLoaded(const void* kernel);
cudaError_t Launch(const void* kernel, dim3 grid, dim3 block, std::vector<uint8_t> arguments, cudaStream_t stream);

}  // namespace kvtrie::emulation

template <typename Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** arguments, size_t /*shared*/,
                             cudaStream_t stream) {
  const auto* const bytes = static_cast<const uint8_t*>(*arguments);
  return kvtrie::emulation::Launch(reinterpret_cast<const void*>(kernel), grid, block, {bytes, bytes + sizeof(Args)},
                                   stream);
}
