#include "kernels/cuda/launch/queue.h"

#include <thread>

#include "kernels/cuda/launch/multiplier.h"

namespace kvtrie::cuda {
namespace {

// For the kernels ahead of a collective that failed, which may read the engine's KV. The collective may never end.
constexpr auto kWaitAfterFailure = std::chrono::seconds(1);

}  // namespace

Queue Queue::Rehearsal() const {
  Queue copy = *this;
  copy.device_ = device_.Rehearsal();
  copy.pinned_ = pinned_.Rehearsal();
  copy.rehearsing_ = true;
  return copy;
}

double Queue::LoadSince(Level level) const {
  const auto share = [](const Arena& arena, size_t before) {
    return static_cast<double>(arena.used() - before) / static_cast<double>(arena.capacity() - before);
  };
  return std::max(share(device_, level.device), share(pinned_, level.pinned));
}

Status Queue::status() const {
  if (device_.fits() && pinned_.fits()) return status_;
  return Error(Code::kExhausted, "the work needs ", device_.used(), " bytes of scratch on the GPU and ", pinned_.used(),
               " pinned, and gpu_memory leaves ", device_.capacity(), " and ", pinned_.capacity());
}

void Queue::Copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (live() && bytes > 0) status_ = Checked(cudaMemcpyAsync(to, from, bytes, kind, stream_), "copy");
}

void Queue::Clear(void* memory, size_t bytes) {
  if (live() && bytes > 0) status_ = Checked(cudaMemsetAsync(memory, 0, bytes, stream_), "clear memory");
}

void Queue::Multiply(const Product& product) {
  if (live() && product.rows > 0 && product.right.outputs > 0 && product.right.inputs > 0)
    status_ = scratch_.multiplier->Multiply(product, scratch_.blas_workspace, stream_);
}

void Queue::AllGather(void* all, size_t bytes) {
  if (MeetsOthers()) Await(collective_->AllGather(all, bytes, stream_, After(timeout_)));
}

void Queue::ReduceScatter(const void* all, void* own, size_t count, Collective::Summand summand) {
  if (MeetsOthers()) Await(collective_->ReduceScatter(all, own, count, summand, stream_, After(timeout_)));
}

// A launch behind a pending collective may have to load its kernel, and would then wait for a dead rank for ever.
void Queue::Await(Status queued) {
  if (queued.ok()) queued = collective_->Await(stream_, After(timeout_));
  if (!queued.ok() && !last_wait_) last_wait_ = After(kWaitAfterFailure);
  Note(std::move(queued));
}

Status Queue::Finish() {
  if (rehearsing_) return status();
  if (!last_wait_) Note(Checked(cudaStreamSynchronize(stream_), "finish its work"));
  while (last_wait_ && !Passed(*last_wait_) && cudaStreamQuery(stream_) == cudaErrorNotReady)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  return status();
}

void Queue::Rewind(Level level) {
  device_.Rewind(level.device);
  pinned_.Rewind(level.pinned);
}

void Queue::Note(Status status) {
  if (status_.ok()) status_ = std::move(status);
}

}  // namespace kvtrie::cuda
