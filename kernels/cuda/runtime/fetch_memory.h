#pragma once

#include "kernels/cuda/runtime/frame_pool.h"
#include "kernels/cuda/runtime/registered_rings.h"
#include "kernels/cuda/runtime/staging.h"

namespace kvtrie::cuda {

// Where fetched frames wait for a lane: in pinned memory, or on the GPU if they came through a ring.
class FetchMemory final : public FrameMemory {
 public:
  // `device` must last until Close.
  FetchMemory(int ordinal, std::shared_ptr<FramePool> pinned, std::span<uint8_t> device, Stream stream)
      : ordinal_(ordinal),
        pinned_(std::move(pinned)),
        device_(std::make_shared<FramePool>(ordinal, Memory{nullptr, device})),
        stream_(std::move(stream)),
        rings_(std::make_unique<RegisteredRings>(ordinal, stream_)) {}

  WritableBytes Take(size_t bytes) override { return pinned_->Take(bytes); }
  [[nodiscard]] bool Holds(ByteSpan bytes) const override { return pinned_->Holds(bytes); }
  std::shared_ptr<Upload> BeginUpload(ByteSpan frame, const SharedBytes& ring) override;

  // As ParseJob, for a payload that may lie here.
  [[nodiscard]] Decoding Parse(DecodeJob& job) const;

  // Unregisters all rings, and begins no more uploads. It must be called.
  void Close();

 private:
  const int ordinal_;
  const std::shared_ptr<FramePool> pinned_;
  const std::shared_ptr<FramePool> device_;

  Mutex mutex_;
  // All uploads share it, so the room of one that was given up can be dealt out again at once.
  Stream stream_ KVTRIE_GUARDED_BY(mutex_);
  std::unique_ptr<RegisteredRings> rings_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie::cuda
