#include "kernels/cuda/runtime/gpu.h"

#include <condition_variable>
#include <thread>

#include "common/base/mutex.h"
#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/decoding.h"
#include "kernels/cuda/runtime/encoding.h"
#include "kernels/cuda/runtime/gpu_team.h"
#include "kernels/cuda/runtime/pinned_pool.h"

namespace kvtrie::cuda {
namespace {

// The lanes take a third of the memory, and a team's lane a sixth. The rest is for profiles.
constexpr size_t kLanesShare = 3;
constexpr size_t kTeamShare = 6;
constexpr size_t kPinnedPoolShare = 24;

// There are two lanes, and more only if each then has this much.
constexpr size_t kAmpleLane = 128 * kMiB;
constexpr size_t kLargestLane = 2 * kGiB;  // Kernels index their scratch in 32 bits.
constexpr size_t kLeastMemory = kMiB;

class EventFence final : public Fence {
 public:
  EventFence(int ordinal, cudaEvent_t event) : ordinal_(ordinal), event_(event) {}
  EventFence(const EventFence&) = delete;
  EventFence& operator=(const EventFence&) = delete;

  ~EventFence() override {
    const DeviceScope scope(ordinal_);
    cudaEventDestroy(event_);
  }

  // Were a lane to wait for it instead, its call could not end at the deadline.
  [[nodiscard]] Status Wait(Deadline deadline) const override {
    const DeviceScope scope(ordinal_);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    while (true) {
      if (const cudaError_t state = cudaEventQuery(event_); state != cudaErrorNotReady)
        return Checked(state, "do the engine's work");
      if (Passed(deadline))
        return Error(Code::kDeadlineExceeded, "the deadline passed while the engine's stream was busy");
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }

 private:
  int ordinal_;
  cudaEvent_t event_;
};

class Gpu final : public Accelerator {
 public:
  explicit Gpu(AcceleratorOptions options)
      : options_(std::move(options)), budget_(options_.memory), profiles_(options_, budget_) {}
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  ~Gpu() override {
    const DeviceScope scope(options_.ordinal);
    idle_.clear();
    pinned_.reset();
    profiles_.Clear();
  }

  // All lanes come first, or profiles might leave no room for them.
  Status MakeLanes() {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    const size_t bytes = options_.memory / kLanesShare;
    const size_t lanes = std::clamp<size_t>(bytes / kAmpleLane, 2, kMostLanes);
    const MutexLock lock(mutex_);
    while (idle_.size() < lanes) {
      Result<std::unique_ptr<Lane>> lane = NewLane(bytes / lanes);
      KVTRIE_RETURN_IF_ERROR(lane.status());
      idle_.push_back(*std::move(lane));
    }
    Result<std::unique_ptr<PinnedPool>> pool = PinnedPool::Make(options_.memory / kPinnedPoolShare);
    KVTRIE_RETURN_IF_ERROR(pool.status());
    pinned_ = *std::move(pool);
    return {};
  }

  [[nodiscard]] Status Check(const KvView& view) const override {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    for (size_t layer = 0; layer < view.layers.size() && view.tokens > 0; ++layer) {
      for (const void* data : {view.layers[layer].keys.data, view.layers[layer].values.data}) {
        if (data == nullptr) continue;
        cudaPointerAttributes attributes{};
        KVTRIE_RETURN_IF_ERROR(Checked(cudaPointerGetAttributes(&attributes, data), "find the KV"));
        if (attributes.type != cudaMemoryTypeManaged &&
            (attributes.type != cudaMemoryTypeDevice || attributes.device != options_.ordinal))
          return Invalid("layer ", layer, " of the KV does not lie on GPU ", options_.ordinal);
        if (reinterpret_cast<uintptr_t>(data) % ElementBytes(view.dtype) != 0)
          return Invalid("layer ", layer, " of the KV is not aligned to its elements");
      }
    }
    return {};
  }

  Result<std::shared_ptr<const Fence>> Mark(void* stream) override {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    cudaEvent_t event = nullptr;
    KVTRIE_RETURN_IF_ERROR(Checked(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event"));
    const std::shared_ptr<const Fence> fence = std::make_shared<EventFence>(options_.ordinal, event);
    KVTRIE_RETURN_IF_ERROR(
        Checked(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "mark the engine's stream"));
    return fence;
  }

  Result<Prepared> Prepare(const CodecSpec& codec, Direction direction, Deadline deadline) override {
    if (codec.id != CodecId::kPredictive)
      return HasPlainKernels(codec, options_.geometry) ? Result<Prepared>(nullptr) : NoKernels();
    Prepared prepared = profiles_.Find(codec, direction);
    if (prepared) return prepared;
    KVTRIE_RETURN_IF_ERROR(InLane(deadline, [&](Queue& queue) {
      const Result<std::shared_ptr<const LoadedProfile>> loaded = profiles_.Get(codec, direction, queue);
      if (loaded.ok()) prepared = *loaded;
      return loaded.status();
    }));
    return prepared;
  }

  SharedBytes CopyToPinned(ByteSpan payload) override { return pinned_->Copy(payload); }

  void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs, Deadline deadline) override {
    Runs<EncodeJob> runs;
    for (EncodeJob& job : jobs) runs[BatchKey(codec, job.slice.part)].push_back(&job);
    for (const auto& [key, run] : runs) {
      std::span<EncodeJob* const> left = run;
      while (!left.empty()) {
        const Status status = InLane(deadline, [&](Queue& queue) { return EncodeSome(queue, codec, left); });
        if (status.ok()) continue;
        for (EncodeJob* job : std::exchange(left, {})) job->status = status;
      }
    }
  }

  void Decode(std::span<DecodeJob> jobs, Deadline deadline) override {
    std::vector<Decoding> decodings(jobs.size());
    std::ranges::transform(jobs, decodings.begin(), ParseJob);
    for (Decoding& one : decodings) one.is_pinned = pinned_->Holds(one.job->payload);
    const Status status = InLane(deadline, [&](Queue& queue) {
      DecodeAll(queue, decodings, options_, profiles_, deadline);
      return Status();
    });
    for (DecodeJob& job : jobs) {
      if (job.status.ok()) job.status = status;
    }
  }

  Result<std::unique_ptr<Team>> Join(std::shared_ptr<Collective> collective, Deadline deadline,
                                     Clock::duration timeout) override {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    Result<std::unique_ptr<Lane>> lane = NewLane(options_.memory / kTeamShare);
    KVTRIE_RETURN_IF_ERROR(lane.status());
    return FormTeam({std::move(collective), *std::move(lane), &options_, &profiles_, timeout}, deadline);
  }

 private:
  Result<std::unique_ptr<Lane>> NewLane(size_t bytes) { return Lane::Make(budget_, std::min(bytes, kLargestLane)); }

  // Waits for a lane. `work` must leave its queue finished.
  template <typename Work>
  Status InLane(Deadline deadline, const Work& work) {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    MutexLock lock(mutex_);
    if (!freed_.wait_until(mutex_, deadline, [this]() KVTRIE_REQUIRES(mutex_) { return !idle_.empty(); }) ||
        Passed(deadline))
      return DeadlinePassed();
    const auto give_back = [this](Lane* lane) {
      cudaStreamSynchronize(lane->stream());  // For an exception.
      const MutexLock relock(mutex_);
      idle_.emplace_back(lane);
      freed_.notify_all();
    };
    const std::unique_ptr<Lane, decltype(give_back)> lane(idle_.back().release(), give_back);
    idle_.pop_back();
    lock.unlock();
    Queue queue = lane->NewQueue();
    return work(queue);
  }

  // Takes one batch off the jobs, unless it fails.
  Status EncodeSome(Queue& queue, const CodecSpec& codec, std::span<EncodeJob* const>& jobs) {
    EncodeBatch batch = {&codec, nullptr, jobs};
    std::shared_ptr<const LoadedProfile> profile;
    if (codec.id == CodecId::kPredictive) {
      KVTRIE_RETURN_IF_ERROR(codec.profile->SpanOf(jobs.front()->slice.part).status());
      Result<std::shared_ptr<const LoadedProfile>> loaded = profiles_.Get(codec, Direction::kEncode, queue);
      KVTRIE_RETURN_IF_ERROR(loaded.status());
      profile = *std::move(loaded);
      const Result<const SpanWeights*> span = profile->SpanOf(jobs.front()->slice.part);
      KVTRIE_RETURN_IF_ERROR(span.status());
      batch.weights = *span;
    } else if (!HasPlainKernels(codec, options_.geometry)) {
      return NoKernels();
    }
    batch.jobs = jobs.first(std::max<size_t>(batch.MostThatFit(queue), 1));
    batch.Run(queue);
    KVTRIE_RETURN_IF_ERROR(queue.status());
    jobs = jobs.subspan(batch.jobs.size());
    return {};
  }

  const AcceleratorOptions options_;
  Budget budget_;
  DeviceProfiles profiles_;
  std::unique_ptr<PinnedPool> pinned_;
  Mutex mutex_;
  std::condition_variable_any freed_;
  std::vector<std::unique_ptr<Lane>> idle_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace

Result<std::unique_ptr<Accelerator>> OpenGpu(AcceleratorOptions options) {
  if (options.memory < kLeastMemory) return Invalid("gpu_memory must be ", kLeastMemory, " bytes at least");
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return Error(Code::kUnavailable, "there is no GPU to use: ", cudaGetErrorString(error));
  }
  if (options.ordinal < 0 || options.ordinal >= count)
    return Invalid("there is no GPU ", options.ordinal, " among ", count);
  auto gpu = std::make_unique<Gpu>(std::move(options));
  KVTRIE_RETURN_IF_ERROR(gpu->MakeLanes());
  return {std::move(gpu)};
}

}  // namespace kvtrie::cuda
