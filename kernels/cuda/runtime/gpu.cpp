#include "kernels/cuda/runtime/gpu.h"

#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/decoding.h"
#include "kernels/cuda/runtime/encoding.h"
#include "kernels/cuda/runtime/fence.h"
#include "kernels/cuda/runtime/fetch_memory.h"
#include "kernels/cuda/runtime/gpu_team.h"
#include "kernels/cuda/runtime/resources.h"
#include "kernels/cuda/runtime/view_check.h"

namespace kvtrie::cuda {
namespace {

// Of gpu_memory. Gets and puts each pin this much, so that puts which wait for a slow node leave gets their room.
constexpr size_t kPinnedPoolShare = 24;
constexpr double kUploadShare = 1.0 / 32;
constexpr size_t kLeastMemory = kMiB;

class Gpu final : public Accelerator {
 public:
  explicit Gpu(AcceleratorOptions options) : options_(std::move(options)) {}
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  ~Gpu() override {
    if (fetch_memory_) fetch_memory_->Close();
  }

  Status Open() {
    const DeviceScope scope(options_.ordinal);
    KVTRIE_RETURN_IF_ERROR(scope.status());
    Result<std::unique_ptr<Resources>> resources = Resources::Take(options_, kUploadShare);
    KVTRIE_RETURN_IF_ERROR(resources.status());
    resources_ = *std::move(resources);
    const auto pin = [this] { return FramePool::Pin(options_.ordinal, options_.memory / kPinnedPoolShare); };
    Result<std::shared_ptr<FramePool>> for_puts = pin();
    KVTRIE_RETURN_IF_ERROR(for_puts.status());
    put_pool_ = *std::move(for_puts);
    Result<std::shared_ptr<FramePool>> for_gets = pin();
    KVTRIE_RETURN_IF_ERROR(for_gets.status());
    Result<Stream> stream = MakeStream(Urgency::kUrgent);
    KVTRIE_RETURN_IF_ERROR(stream.status());
    fetch_memory_ = std::make_shared<FetchMemory>(options_.ordinal, *std::move(for_gets), resources_->uploads(),
                                                  *std::move(stream));
    return {};
  }

  [[nodiscard]] Status Check(const KvView& view) const override { return CheckView(view, options_); }

  Result<std::shared_ptr<const Fence>> Mark(void* stream) override { return MarkStream(options_.ordinal, stream); }

  Result<Prepared> Prepare(const CodecSpec& codec, Direction direction, Deadline deadline) override {
    if (codec.id != CodecId::kPredictive)
      return HasPlainKernels(codec, options_.geometry) ? Result<Prepared>(nullptr) : NoKernels();
    Prepared prepared = resources_->profiles().Find(codec, direction);
    if (prepared) return prepared;
    KVTRIE_RETURN_IF_ERROR(resources_->InLane(Urgency::kUrgent, deadline, [&](Queue& queue) {
      const Result<std::shared_ptr<const LoadedProfile>> loaded = resources_->profiles().Get(codec, direction, queue);
      if (loaded.ok()) prepared = *loaded;
      return loaded.status();
    }));
    return prepared;
  }

  [[nodiscard]] std::shared_ptr<FrameMemory> fetch_memory() const override { return fetch_memory_; }

  void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs, Deadline deadline) override {
    Runs<EncodeJob> runs;
    for (EncodeJob& job : jobs) runs[BatchKey(codec, job.slice.part)].push_back(&job);
    for (const auto& [key, run] : runs) {
      std::span<EncodeJob* const> left = run;
      const Urgency urgency = std::ranges::max(run, {}, &EncodeJob::urgency)->urgency;
      while (!left.empty()) {
        const Status status =
            resources_->InLane(urgency, deadline, [&](Queue& queue) { return EncodeSome(queue, codec, left); });
        if (status.ok()) continue;
        for (EncodeJob* job : std::exchange(left, {})) job->status = status;
      }
    }
  }

  void Decode(std::span<DecodeJob> jobs, Deadline deadline) override {
    std::vector<Decoding> decodings(jobs.size());
    std::ranges::transform(jobs, decodings.begin(), [this](DecodeJob& job) { return fetch_memory_->Parse(job); });
    const Status status = resources_->InLane(Urgency::kUrgent, deadline, [&](Queue& queue) {
      DecodeAll(queue, decodings, options_, resources_->profiles(), deadline);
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
    Result<std::unique_ptr<Lane>> lane = resources_->TakeTeamLane();
    KVTRIE_RETURN_IF_ERROR(lane.status());
    return FormTeam({std::move(collective), *std::move(lane), &options_, resources_.get(), timeout}, deadline);
  }

 private:
  // Takes one batch off the jobs, unless it fails.
  Status EncodeSome(Queue& queue, const CodecSpec& codec, std::span<EncodeJob* const>& jobs) {
    EncodeBatch batch = {&codec, nullptr, jobs, put_pool_.get()};
    std::shared_ptr<const LoadedProfile> profile;
    if (codec.id == CodecId::kPredictive) {
      KVTRIE_RETURN_IF_ERROR(codec.profile->SpanOf(jobs.front()->slice.part).status());
      Result<std::shared_ptr<const LoadedProfile>> loaded =
          resources_->profiles().Get(codec, Direction::kEncode, queue);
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
  std::unique_ptr<Resources> resources_;
  std::shared_ptr<FramePool> put_pool_;
  std::shared_ptr<FetchMemory> fetch_memory_;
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
  KVTRIE_RETURN_IF_ERROR(gpu->Open());
  return {std::move(gpu)};
}

}  // namespace kvtrie::cuda
