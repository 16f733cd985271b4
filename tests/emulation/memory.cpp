// Device and pinned memory come from the heap, where AddressSanitizer guards them. They start as garbage.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/cuda/runtime/context.h"
#include "tests/emulation/emulation.h"

namespace {

using kvtrie::emulation::Failure;

struct Allocation {
  size_t bytes = 0;
  cudaPointerAttributes attributes{};
  bool is_registered = false;
  std::pair<size_t, size_t> unmapped;
};

struct Heap {
  std::mutex mutex;
  std::map<const uint8_t*, Allocation, std::greater<>> allocations;
  size_t capacity = size_t{80} << 30;
  size_t device_bytes = 0;
  size_t first_bytes = 0;
  size_t peak_bytes = 0;
};

Heap heap;
std::atomic<bool> pinned_copies_fail = false;

// Most of a lane's scratch is never touched, so whole pieces of a large allocation are private maps of one file.
void FillWithGarbage(uint8_t* memory, size_t bytes) {
  static constexpr uint8_t kGarbage = 0xFF;  // NaN as any float, and far out of range as an index.
  constexpr size_t kPiece = size_t{1} << 18;
  static const int kFile = [] {
    const int file = memfd_create("garbage", MFD_CLOEXEC);
    if (std::cmp_not_equal(write(file, std::vector(kPiece, kGarbage).data(), kPiece), kPiece)) std::abort();
    return file;
  }();
  for (uint8_t* const end = memory + bytes; memory < end;) {
    const size_t run =
        std::min(kPiece - reinterpret_cast<uintptr_t>(memory) % kPiece, static_cast<size_t>(end - memory));
    if (run < kPiece) {
      std::memset(memory, kGarbage, run);
    } else if (mmap(memory, run, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, kFile, 0) == MAP_FAILED) {
      std::abort();
    }
    memory += run;
  }
}

cudaError_t Allocate(void** memory, size_t bytes, cudaMemoryType type) {
  const std::scoped_lock lock(heap.mutex);
  if ((type == cudaMemoryTypeDevice && heap.device_bytes + bytes > heap.capacity) ||
      posix_memalign(memory, 256, bytes) != 0)
    return Failure(cudaErrorMemoryAllocation);
  FillWithGarbage(static_cast<uint8_t*>(*memory), bytes);
  Allocation allocation = {bytes, {type, 0}};
  cudaGetDevice(&allocation.attributes.device);
  heap.allocations[static_cast<uint8_t*>(*memory)] = allocation;
  if (type == cudaMemoryTypeDevice) heap.peak_bytes = std::max(heap.peak_bytes, heap.device_bytes += bytes);
  return cudaSuccess;
}

cudaError_t Free(void* memory, cudaMemoryType type) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.allocations.find(static_cast<uint8_t*>(memory));
  if (found == heap.allocations.end() || found->second.attributes.type != type || found->second.is_registered)
    return Failure(cudaErrorInvalidValue);
  if (type == cudaMemoryTypeDevice) heap.device_bytes -= found->second.bytes;
  heap.allocations.erase(found);
  std::free(memory);
  return cudaSuccess;
}

cudaPointerAttributes AttributesOf(const void* pointer) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.allocations.lower_bound(static_cast<const uint8_t*>(pointer));
  const bool inside = found != heap.allocations.end() && pointer < found->first + found->second.bytes;
  return inside ? found->second.attributes : cudaPointerAttributes{cudaMemoryTypeUnregistered, -1};
}

// CUDA refuses a copy that begins in memory it knows, and runs past the end of that.
bool Overruns(const void* pointer, size_t bytes) {
  const auto* const first = static_cast<const uint8_t*>(pointer);
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.allocations.lower_bound(first);
  if (found == heap.allocations.end()) return false;
  const uint8_t* const end = found->first + found->second.bytes;
  return first < end && first + bytes > end;
}

}  // namespace

namespace kvtrie::emulation {

bool IsOnCurrentDevice(const void* pointer) {
  int device = 0;
  cudaGetDevice(&device);
  const cudaPointerAttributes attributes = AttributesOf(pointer);
  return attributes.type == cudaMemoryTypeDevice && attributes.device == device;
}

void FailPinnedCopies(bool fail) { pinned_copies_fail = fail; }

void Unmap(const void* allocation, size_t begin, size_t end) {
  const std::scoped_lock lock(heap.mutex);
  heap.allocations.at(static_cast<const uint8_t*>(allocation)).unmapped = {begin, end};
}

size_t SetFreeDeviceBytes(size_t bytes) {
  const std::scoped_lock lock(heap.mutex);
  return std::exchange(heap.capacity, heap.device_bytes + bytes) - heap.device_bytes;
}

size_t TakePeakDeviceBytes() {
  const std::scoped_lock lock(heap.mutex);
  return std::exchange(heap.peak_bytes, heap.device_bytes) - std::exchange(heap.first_bytes, heap.device_bytes);
}

}  // namespace kvtrie::emulation

kvtrie::cuda::AddressRange kvtrie::cuda::AllocationAt(uintptr_t address) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.allocations.lower_bound(std::bit_cast<const uint8_t*>(address));
  if (found == heap.allocations.end()) return {};
  const AddressRange range = {reinterpret_cast<uintptr_t>(found->first), found->second.bytes};
  const auto& [hole_begin, hole_end] = found->second.unmapped;
  const size_t offset = address - range.begin;
  return offset < range.bytes && (offset < hole_begin || offset >= hole_end) ? range : AddressRange();
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return Allocate(memory, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return Allocate(memory, bytes, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* memory) { return Free(memory, cudaMemoryTypeDevice); }
cudaError_t cudaFreeHost(void* memory) { return Free(memory, cudaMemoryTypeHost); }

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  const auto* const first = static_cast<const uint8_t*>(memory);
  if (first == nullptr || bytes == 0) return Failure(cudaErrorInvalidValue);
  Allocation registered = {bytes, {cudaMemoryTypeHost, 0}, true};
  cudaGetDevice(&registered.attributes.device);
  const std::scoped_lock lock(heap.mutex);
  if (const auto last = heap.allocations.lower_bound(first + bytes - 1);
      last != heap.allocations.end() && first < last->first + last->second.bytes)
    return Failure(last->second.is_registered ? cudaErrorHostMemoryAlreadyRegistered : cudaErrorInvalidValue);
  heap.allocations[first] = registered;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.allocations.find(static_cast<uint8_t*>(memory));
  if (found == heap.allocations.end() || !found->second.is_registered) return Failure(cudaErrorHostMemoryNotRegistered);
  heap.allocations.erase(found);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::scoped_lock lock(heap.mutex);
  *free = heap.capacity - heap.device_bytes;
  *total = heap.capacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = AttributesOf(pointer);
  return cudaSuccess;
}

// A copy from pageable memory reads it late, as CUDA may. One to pageable memory waits for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  using kvtrie::emulation::Enqueue;
  using kvtrie::emulation::IsOnCurrentDevice;
  if (IsOnCurrentDevice(to) != (kind != cudaMemcpyDeviceToHost) ||
      IsOnCurrentDevice(from) != (kind != cudaMemcpyHostToDevice) || Overruns(to, bytes) || Overruns(from, bytes))
    return Failure(cudaErrorInvalidValue);
  if (pinned_copies_fail && AttributesOf(kind == cudaMemcpyHostToDevice ? from : to).type == cudaMemoryTypeHost)
    return Failure(cudaErrorUnknown);
  const cudaError_t error = Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  if (AttributesOf(to).type == cudaMemoryTypeUnregistered) cudaStreamSynchronize(stream);
  return error;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (!kvtrie::emulation::IsOnCurrentDevice(memory)) return cudaErrorInvalidValue;
  return kvtrie::emulation::Enqueue(stream, [=] { std::memset(memory, value, bytes); });
}
