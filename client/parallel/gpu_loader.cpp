#include "client/parallel/gpu_loader.h"

#include "client/core/scratch_kv.h"
#include "client/core/task_window.h"
#include "kernels/codecs/raw/raw.h"

namespace kvtrie {
namespace {

constexpr uint64_t kBatchPayloadBytes = 16 * kMiB;

// A batch leaves when it is full or the GPU is idle, so batches are large only when the network is ahead.
class GpuLoader final : public Loader {
 public:
  GpuLoader(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work,
            Deadline deadline)
      : context_(&context),
        keys_(&keys),
        destination_(&destination),
        work_(&work),
        deadline_(deadline),
        window_(*context.codec_threads, ThreadPool::Urgency::kUrgent, deadline) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    arrival.frame.Keep();
    waiting_bytes_ += arrival.frame.payload().size();
    waiting_.push_back(std::move(arrival));
    while (window_.full() || window_.oldest_is_done()) co_await SettleOldest(settle);
    if (window_.empty() || waiting_bytes_ >= kBatchPayloadBytes) Send();
  }

  Task<> Finish(const Settle& settle) override {
    if (!waiting_.empty()) Send();
    while (!window_.empty()) co_await SettleOldest(settle);
  }

 private:
  Task<> SettleOldest(const Settle& settle) {
    const std::vector<Settled> settled = co_await window_.Pop();
    std::ranges::for_each(settled, settle);
  }

  void Send() {
    window_.Push(std::exchange(waiting_bytes_, 0),
                 [this, batch = std::exchange(waiting_, {})] { return Decode(batch); });
  }

  [[nodiscard]] std::vector<Settled> Decode(std::span<const ArrivedFrame> batch) const {
    const Status ready = work_->Await(context_->geometry->whole(), deadline_);
    std::vector<DecodeJob> jobs(batch.size());
    std::ranges::transform(batch, jobs.begin(), [&](const ArrivedFrame& one) {
      const FrameHeader& header = one.frame.header();
      return DecodeJob{one.codec->spec(),
                       {context_->geometry, destination_, header.part, header.range, keys_->tokens()},
                       one.frame.usable_end(),
                       one.frame.payload(),
                       ready};
    });
    if (ready.ok()) work_->accelerator().Decode(jobs, deadline_);
    std::vector<Settled> settled(batch.size());
    std::ranges::transform(batch, jobs, settled.begin(), [&](const ArrivedFrame& one, const DecodeJob& job) {
      const bool unfit = ready.ok() && job.status.code() == Code::kExhausted;
      return Settled{one.path, one.segment_id, unfit ? DecodeOnHost(*one.codec, job) : job.status};
    });
    return settled;
  }

  [[nodiscard]] Status DecodeOnHost(const Codec& codec, const DecodeJob& job) const {
    if (Passed(deadline_)) return Error(Code::kDeadlineExceeded, "the deadline passed while decoding");
    const ScratchKv scratch(*context_->geometry, job.slice.part, job.slice.range);
    KvSlice slice = job.slice;
    slice.view = &scratch.view();
    KVTRIE_RETURN_IF_ERROR(codec.Decode(job.payload, slice, job.stop));
    slice.range.end = job.stop;
    context_->counters->host_frames->Increment();
    for (const Part& held : context_->shard->held()) {
      slice.part = held.Overlap(job.slice.part);
      if (slice.part.area() > 0) KVTRIE_RETURN_IF_ERROR(CopyToGpu(slice));
    }
    return {};
  }

  [[nodiscard]] Status CopyToGpu(KvSlice slice) const {
    const RawCodec raw;
    Bytes rows;
    KVTRIE_RETURN_IF_ERROR(raw.Encode(slice, rows));
    slice.view = destination_;
    std::array copy = {DecodeJob{raw.spec(), slice, slice.range.end, rows}};
    work_->accelerator().Decode(copy, deadline_);
    return copy[0].status;
  }

  const PipelineContext* context_;
  const KeyChain* keys_;
  const KvView* destination_;
  GpuWork* work_;
  Deadline deadline_;
  std::vector<ArrivedFrame> waiting_;
  uint64_t waiting_bytes_ = 0;
  TaskWindow<std::vector<Settled>> window_;  // Last, since its tasks use the rest.
};

}  // namespace

LoaderMaker GpuLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work) {
  return [&](const FrameDecoder& decoder) {
    return std::make_unique<GpuLoader>(context, keys, destination, work, decoder.deadline());
  };
}

}  // namespace kvtrie
