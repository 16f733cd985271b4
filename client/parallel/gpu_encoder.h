#pragma once

#include "client/core/context.h"
#include "client/parallel/gpu_work.h"
#include "client/write/batch_encoder.h"

namespace kvtrie {

// Encodes the heads that this rank holds. A codec that the GPU cannot run gets its KV through the host.
class GpuEncoder final : public BatchEncoder {
 public:
  // All must outlive it.
  GpuEncoder(const PipelineContext& context, const FrameEncoder& usual, const KvView& kv, GpuWork& work)
      : BatchEncoder(context, usual), kv_(&kv), work_(&work) {}

  [[nodiscard]] uint64_t batch_bytes() const override;
  [[nodiscard]] bool runs_inline() const override { return false; }
  std::vector<Filled> TryEncode(std::span<const FrameOrder> orders, Deadline deadline) override;
  Status OnHost(KvSlice slice, Deadline deadline, const SliceUser& use) override;

  // Jobs whose frames are begun, with the memory that their slices point to.
  struct Jobs {
    std::vector<EncodeJob> jobs;
    std::vector<std::vector<TokenRange>> unknown_ids;
  };
  [[nodiscard]] Jobs Begin(std::span<const FrameOrder> orders) const;

  // Seals the frame of a job that succeeded.
  static Filled End(const FrameOrder& order, EncodeJob job);

 private:
  // The orders have one encoder.
  std::vector<Filled> EncodeAlike(std::span<const FrameOrder> orders, Deadline deadline);
  Filled EncodeOnHost(const FrameOrder& order, KvSlice slice, Deadline deadline);

  const KvView* kv_;
  GpuWork* work_;
};

}  // namespace kvtrie
