#include "kernels/cuda/runtime/fetch_memory.h"

#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/fence.h"

namespace kvtrie::cuda {
namespace {

class RingUpload final : public Upload {
 public:
  RingUpload(int ordinal, ByteSpan source, WritableBytes copy, cudaStream_t stream, std::shared_ptr<const Fence> fence)
      : ordinal_(ordinal), source_(source), copy_(std::move(copy)), stream_(stream), fence_(std::move(fence)) {}

  [[nodiscard]] Status Wait(Deadline deadline) const override { return fence_->Wait(deadline); }

  bool Adopt(DecodeJob job) override {
    const size_t offset = reinterpret_cast<uintptr_t>(job.payload.data()) - reinterpret_cast<uintptr_t>(source_.data());
    const size_t bytes = job.payload.size();
    if (bytes == 0 || offset > source_.size() || bytes > source_.size() - offset) return false;
    if (job.codec.id != CodecId::kPredictive && !HasPlainKernels(job.codec, *job.slice.geometry)) return false;
    Decoding parsed = ParseJob(job);
    frame_ = std::move(parsed.frame);
    frame_.payload = copy_.span.subspan(offset, bytes);
    head_ = std::move(parsed.head);
    return job.status.ok();
  }

  [[nodiscard]] Result<Bytes> Download() const override {
    const DeviceScope scope(ordinal_);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    Bytes payload(frame_.payload.size());
    KVTRIE_RETURN_IF_ERROR(
        Checked(cudaMemcpyAsync(payload.data(), frame_.payload.data(), payload.size(), cudaMemcpyDeviceToHost, stream_),
                "copy"));
    KVTRIE_RETURN_IF_ERROR(Checked(cudaStreamSynchronize(stream_), "copy"));
    return payload;
  }

  [[nodiscard]] Decoding DecodingOf(DecodeJob& job) const { return {.job = &job, .frame = frame_, .head = head_}; }

 private:
  int ordinal_;
  ByteSpan source_;
  WritableBytes copy_;
  cudaStream_t stream_;
  std::shared_ptr<const Fence> fence_;
  FrameJob frame_;
  predictive::ExpandedHead head_;
};

}  // namespace

std::shared_ptr<Upload> FetchMemory::BeginUpload(ByteSpan frame, const SharedBytes& ring) {
  WritableBytes copy = device_->Take(frame.size());
  if (!copy.owner) return nullptr;
  const DeviceScope scope(ordinal_);
  const MutexLock lock(mutex_);
  if (!scope.status().ok() || !rings_ || !rings_->Has(ring) ||
      cudaMemcpyAsync(copy.span.data(), frame.data(), frame.size(), cudaMemcpyHostToDevice, stream_.get()) !=
          cudaSuccess)
    return nullptr;
  Result<std::shared_ptr<const Fence>> fence = MarkStream(ordinal_, stream_.get());
  if (!fence.ok()) return nullptr;
  return std::make_shared<RingUpload>(ordinal_, frame, std::move(copy), stream_.get(), *std::move(fence));
}

Decoding FetchMemory::Parse(DecodeJob& job) const {
  if (job.upload != nullptr) {
    job.status = {};
    return dynamic_cast<const RingUpload&>(*job.upload).DecodingOf(job);
  }
  Decoding decoding = ParseJob(job);
  decoding.is_pinned = Holds(job.payload);
  return decoding;
}

void FetchMemory::Close() {
  const DeviceScope scope(ordinal_);
  MutexLock lock(mutex_);
  const std::unique_ptr<RegisteredRings> rings = std::move(rings_);
  stream_.reset();
  lock.unlock();
}

}  // namespace kvtrie::cuda
