// How a put's KV becomes frames, wherever it lies: in the host's memory, on a GPU, or across a team's GPUs.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/core/context.h"
#include "common/base/deadline.h"

namespace kvtrie {

struct FrameOrder {
  const FrameEncoder* encoder = nullptr;
  const KeyChain* keys = nullptr;
  TokenRange range;
  Part part;
  bool urgent = false;  // A reader is waiting for it.
};

class BatchEncoder {
 public:
  struct Made {
    Part part;
    EncodedFrame frame;
  };

  // The frames whose parts tile an order's.
  using Filled = Result<std::vector<Made>>;

  // `usual` is the put's own encoder. Both must outlive it.
  BatchEncoder(const PipelineContext& context, const FrameEncoder& usual) : context_(&context), usual_(&usual) {}
  BatchEncoder(const BatchEncoder&) = delete;
  BatchEncoder& operator=(const BatchEncoder&) = delete;
  virtual ~BatchEncoder() = default;

  // KV that an order's codec cannot hold goes by the fallback. It counts the frames.
  std::vector<Filled> Encode(std::span<const FrameOrder> orders, Deadline deadline);

  // With neither. An order whose KV its codec cannot hold fails with kInvalidArgument.
  virtual std::vector<Filled> TryEncode(std::span<const FrameOrder> orders, Deadline deadline) = 0;

  // The raw bytes that a batch should have.
  [[nodiscard]] virtual uint64_t batch_bytes() const = 0;

  // Whether the put's own task is to encode, and not the codec threads.
  [[nodiscard]] virtual bool runs_inline() const = 0;

  // Gives `use` the slice as it lies on the host, or a copy there that lasts for the call. It may block.
  using SliceUser = std::function<void(const KvSlice&)>;
  virtual Status OnHost(KvSlice /*slice*/, Deadline /*deadline*/, const SliceUser& /*use*/) {
    return Error(Code::kUnavailable, "no one rank has the KV");
  }

 protected:
  [[nodiscard]] const PipelineContext& context() const { return *context_; }
  [[nodiscard]] const FrameEncoder& usual() const { return *usual_; }

  static Filled One(const Part& part, Result<EncodedFrame> frame);

 private:
  const PipelineContext* context_;
  const FrameEncoder* usual_;
};

// One frame at a time.
class HostEncoder final : public BatchEncoder {
 public:
  HostEncoder(const PipelineContext& context, const FrameEncoder& usual, const KvView& kv)
      : BatchEncoder(context, usual), kv_(&kv) {}

  std::vector<Filled> TryEncode(std::span<const FrameOrder> orders, Deadline deadline) override;
  [[nodiscard]] uint64_t batch_bytes() const override { return 0; }
  [[nodiscard]] bool runs_inline() const override { return context().codec->only_copies; }

  Status OnHost(KvSlice slice, Deadline /*deadline*/, const SliceUser& use) override {
    use(slice);
    return {};
  }

 private:
  const KvView* kv_;
};

}  // namespace kvtrie
