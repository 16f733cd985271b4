#include "client/parallel/gpu_loader.h"

#include <deque>
#include <map>

#include "client/core/scratch_kv.h"
#include "client/core/task_window.h"
#include "kernels/codecs/raw/raw.h"

namespace kvtrie {
namespace {

// A batch takes the GPU about this long however small it is.
constexpr auto kBatchLatency = std::chrono::milliseconds(1);

// Each lane's batch, and the next that is being filled, then fit the accelerator's pinned memory.
uint64_t BatchPayloadBytes(const PipelineContext& context) {
  return std::min<uint64_t>(8 * kMiB, context.gpu_memory / 256);
}

// A batch leaves when it is full or the GPU is idle, so batches are large only when the network is ahead. Each span of
// the codec predictive has its own, and the GPU's lanes take them side by side.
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
    arrival.frame.KeepIn([this](ByteSpan payload) { return work_->accelerator().CopyToPinned(payload); });
    Batch& batch = waiting_[arrival.codec->id() == CodecId::kPredictive ? arrival.frame.header().part : Part()];
    batch.bytes += arrival.frame.payload().size();
    batch.frames.push_back(std::move(arrival));
    while (window_.full() || window_.oldest_is_done()) co_await SettleOldest(settle);
    if (batch.bytes >= BatchPayloadBytes(*context_)) Send(batch);
    if (window_.empty() && Passed(last_sent_ + kBatchLatency)) SendAll();
  }

  Task<> Finish(const Settle& settle) override {
    SendAll();
    while (!window_.empty()) co_await SettleOldest(settle);
  }

 private:
  struct Batch {
    std::vector<ArrivedFrame> frames;
    uint64_t bytes = 0;
  };

  Task<> SettleOldest(const Settle& settle) {
    const std::vector<Settled> settled = co_await window_.Pop();
    sent_.pop_front();
    std::ranges::for_each(settled, settle);
  }

  void SendAll() {
    for (auto& [span, batch] : waiting_) {
      if (!batch.frames.empty()) Send(batch);
    }
  }

  // A task owns no frames, since a codec thread may hold it for longer than the read lasts.
  void Send(Batch& batch) {
    last_sent_ = Clock::now();
    std::vector<ArrivedFrame>* const frames = &sent_.emplace_back(std::exchange(batch.frames, {}));
    window_.Push(std::exchange(batch.bytes, 0), [this, frames] { return Decode(std::exchange(*frames, {})); });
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
  std::map<Part, Batch> waiting_;
  std::deque<std::vector<ArrivedFrame>> sent_;  // One for each task of the window.
  Clock::time_point last_sent_ = Clock::now();
  TaskWindow<std::vector<Settled>> window_;  // Last, since its tasks use the rest.
};

}  // namespace

LoaderMaker GpuLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work) {
  return [&](const FrameDecoder& decoder) {
    return std::make_unique<GpuLoader>(context, keys, destination, work, decoder.deadline());
  };
}

size_t StreamsToGpu(const PipelineContext& context, const RowRead& read) {
  if (read.arriving || context.codec->id == CodecId::kPredictive || read.range.begin >= read.range.end) return 1;
  uint64_t bytes = 0;
  for (const Part& held : read.cache_group.Clip(context.shard->held()))
    bytes += context.geometry->BytesOf(held, read.range.size());
  return std::clamp<size_t>(bytes / BatchPayloadBytes(context), 1, EventLoop::SharedCount());
}

}  // namespace kvtrie
