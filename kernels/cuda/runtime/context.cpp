#include "kernels/cuda/runtime/context.h"

#include <cuda.h>
#include <dlfcn.h>

#include <array>

namespace kvtrie::cuda {
namespace {

// Null on a machine without the driver, where this library must still load.
template <typename Function>
Function* DriverFunction(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

}  // namespace

void* CurrentContext() {
  static auto* const kGet = DriverFunction<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return kGet != nullptr && kGet(&context) == CUDA_SUCCESS ? context : nullptr;
}

void SetCurrentContext(void* context) {
  static auto* const kSet = DriverFunction<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  if (kSet != nullptr) kSet(static_cast<CUcontext>(context));
}

AddressRange AllocationAt(uintptr_t address) {
  static auto* const kAsk = DriverFunction<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
  std::array names = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                      CU_POINTER_ATTRIBUTE_MAPPED, CU_POINTER_ATTRIBUTE_IS_MANAGED};
  AddressRange range;
  uint64_t is_mapped = 0;  // The driver writes some of its bytes.
  uint64_t is_managed = 0;
  std::array<void*, names.size()> answers = {&range.begin, &range.bytes, &is_mapped, &is_managed};
  const bool answered = kAsk != nullptr && kAsk(names.size(), names.data(), answers.data(), address) == CUDA_SUCCESS;
  return answered && (is_mapped != 0 || is_managed != 0) ? range : AddressRange();
}

}  // namespace kvtrie::cuda
