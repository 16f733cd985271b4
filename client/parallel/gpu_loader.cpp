#include "client/parallel/gpu_loader.h"

#include <condition_variable>
#include <deque>

#include "client/core/scratch_kv.h"
#include "client/core/task_window.h"
#include "kernels/codecs/raw/raw.h"

namespace kvtrie {
namespace {

// A batch takes the GPU about a millisecond however small it is, so its first frame waits this long for more.
constexpr auto kLinger = std::chrono::milliseconds(2);

// An upload ends about when its frame's checksum does, unless other copies are ahead of it. An event loop cannot sleep
// for less than a millisecond.
constexpr auto kLongestSpin = std::chrono::microseconds(500);

// Each lane's batch, and those that are being filled, then fit the accelerator's memory for fetched frames.
uint64_t BatchPayloadBytes(const PipelineContext& context) {
  return std::min<uint64_t>(8 * kMiB, context.gpu_memory / 256);
}

// About what a lane decodes of the codec predictive in one pass.
uint64_t BatchKvBytes(const PipelineContext& context) { return std::min<uint64_t>(256 * kMiB, context.gpu_memory / 8); }

struct StagedFrame {
  ArrivedFrame arrival;
  std::shared_ptr<Upload> upload;  // With one, the frame has no payload on the host.
};

// The frames of one call of the accelerator, of any codecs and spans. A fetch fills it while a codec thread waits, so
// a node that stalls keeps no frames in pinned memory.
class Batch {
 public:
  // False, and the frame stays the caller's, if the batch is closed.
  bool Add(StagedFrame& frame) {
    const MutexLock lock(mutex_);
    if (!closed_) frames_.push_back(std::move(frame));
    return !closed_;
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  // Waits until it is closed or has lingered.
  std::vector<StagedFrame> Take() {
    const MutexLock lock(mutex_);
    changed_.wait_until(mutex_, due_, [this]() KVTRIE_REQUIRES(mutex_) { return closed_; });
    closed_ = true;
    return std::move(frames_);
  }

 private:
  const Deadline due_ = After(kLinger);
  Mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<StagedFrame> frames_ KVTRIE_GUARDED_BY(mutex_);
  bool closed_ KVTRIE_GUARDED_BY(mutex_) = false;
};

class GpuLoader final : public Loader {
 public:
  GpuLoader(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work,
            Deadline deadline)
      : context_(&context),
        keys_(&keys),
        destination_(&destination),
        work_(&work),
        memory_(work.accelerator().fetch_memory()),
        deadline_(deadline),
        window_(*context.codec_threads, ThreadPool::Urgency::kUrgent, deadline) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    const uint64_t payload_bytes = arrival.frame.payload().size();
    const uint64_t kv_bytes =
        context_->geometry->BytesOf(arrival.frame.header().part, arrival.frame.header().range.size());
    std::shared_ptr<Upload> upload = co_await GiveBackRing(arrival);
    StagedFrame staged = {std::move(arrival), std::move(upload)};
    while (window_.oldest_is_done()) co_await SettleOldest(settle);
    if (batches_.empty() || !batches_.back().Add(staged)) {
      while (window_.full()) co_await SettleOldest(settle);
      BeginBatch(staged);
    }
    payload_bytes_ += payload_bytes;
    kv_bytes_ += kv_bytes;
    if (payload_bytes_ >= BatchPayloadBytes(*context_) || kv_bytes_ >= BatchKvBytes(*context_)) batches_.back().Close();
  }

  Task<> Finish(const Settle& settle) override {
    if (!batches_.empty()) batches_.back().Close();
    while (!window_.empty()) co_await SettleOldest(settle);
  }

 private:
  // Gives the frame's upload once that has ended. Without one, the frame is kept in pinned memory if there is room.
  Task<std::shared_ptr<Upload>> GiveBackRing(ArrivedFrame& arrival) const {
    std::shared_ptr<Upload> upload = arrival.frame.upload();
    if (upload && upload->Adopt(JobOf(arrival))) {
      const Deadline spin_until = After(kLongestSpin);
      Status ended = upload->Wait(Clock::now());
      for (; ended.code() == Code::kDeadlineExceeded && !Passed(deadline_); ended = upload->Wait(Clock::now())) {
        if (Passed(spin_until)) co_await Sleep(kLongestSpin);
        co_await EventLoop::Yield();
      }
      if (ended.ok()) {
        arrival.frame.DropPayload();
        co_return upload;
      }
    }
    arrival.frame.Keep(memory_.get());
    co_return nullptr;
  }

  // A task owns no frames, since a codec thread may hold it for longer than the read lasts.
  void BeginBatch(StagedFrame& first) {
    Batch* const batch = &batches_.emplace_back();
    batch->Add(first);
    payload_bytes_ = kv_bytes_ = 0;
    window_.Push(BatchPayloadBytes(*context_), [this, batch] { return Decode(*batch); });
  }

  Task<> SettleOldest(const Settle& settle) {
    const std::vector<Settled> settled = co_await window_.Pop();
    batches_.pop_front();
    std::ranges::for_each(settled, settle);
  }

  [[nodiscard]] DecodeJob JobOf(const ArrivedFrame& arrival) const {
    const FrameHeader& header = arrival.frame.header();
    return {arrival.codec->spec(),
            {context_->geometry, destination_, header.part, header.range, keys_->tokens()},
            arrival.frame.usable_end(),
            arrival.frame.payload()};
  }

  [[nodiscard]] std::vector<Settled> Decode(Batch& batch) const {
    const Status ready = work_->Await(context_->geometry->whole(), deadline_);
    const std::vector<StagedFrame> frames = batch.Take();
    std::vector<DecodeJob> jobs;
    jobs.reserve(frames.size());
    for (const StagedFrame& one : frames) {
      jobs.emplace_back(JobOf(one.arrival)).status = ready;
      jobs.back().upload = one.upload.get();
    }
    if (ready.ok()) work_->accelerator().Decode(jobs, deadline_);
    std::vector<Settled> settled(frames.size());
    std::ranges::transform(frames, jobs, settled.begin(), [&](const StagedFrame& one, const DecodeJob& job) {
      const bool unfit = ready.ok() && job.status.code() == Code::kExhausted;
      return Settled{one.arrival.path, one.arrival.segment_id,
                     unfit ? DecodeOnHost(*one.arrival.codec, job) : job.status};
    });
    return settled;
  }

  [[nodiscard]] Status DecodeOnHost(const Codec& codec, const DecodeJob& job) const {
    if (Passed(deadline_)) return Error(Code::kDeadlineExceeded, "the deadline passed while decoding");
    const Result<Bytes> downloaded = job.upload != nullptr ? job.upload->Download() : Bytes();
    KVTRIE_RETURN_IF_ERROR(downloaded.status());
    const ScratchKv scratch(*context_->geometry, job.slice.part, job.slice.range);
    KvSlice slice = job.slice;
    slice.view = &scratch.view();
    KVTRIE_RETURN_IF_ERROR(codec.Decode(job.upload != nullptr ? *downloaded : job.payload, slice, job.stop));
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
  std::shared_ptr<FrameMemory> memory_;
  Deadline deadline_;
  std::deque<Batch> batches_;   // One for each task of the window. Only the last may be open.
  uint64_t payload_bytes_ = 0;  // Of the last.
  uint64_t kv_bytes_ = 0;
  TaskWindow<std::vector<Settled>> window_;  // Last, since its tasks use the rest.
};

}  // namespace

LoaderMaker GpuLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work) {
  return [&](const FrameDecoder& decoder) {
    return std::make_unique<GpuLoader>(context, keys, destination, work, decoder.deadline());
  };
}

size_t StreamsToGpu(const PipelineContext& context, const RowRead& read) {
  if (read.arriving || read.range.begin >= read.range.end) return 1;
  uint64_t bytes = 0;
  for (const Part& held : read.cache_group.Clip(context.shard->held()))
    bytes += context.geometry->BytesOf(held, read.range.size());
  const bool predictive = context.codec->id == CodecId::kPredictive;
  return std::clamp<size_t>(bytes / (predictive ? BatchKvBytes(context) : BatchPayloadBytes(context)), 1,
                            EventLoop::SharedCount());
}

}  // namespace kvtrie
