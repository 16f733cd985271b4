// The GPU's codecs at the geometries of real models, in GB of bf16 KV a second. docs/gpu.md says what the columns mean.
//
// gpu_benchmark [TOKENS [ROUNDS [MOST_LAYERS [MOST_MODELS]]]]
#include <cstdio>
#include <future>

#include "kernels/codecs/payload.h"
#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/decoding.h"
#include "kernels/cuda/runtime/encoding.h"
#include "kernels/cuda/runtime/lane.h"
#include "tests/benchmarks/gpu_pages.h"
#include "tests/benchmarks/measure.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/real_shapes.h"

namespace kvtrie::test {
namespace {

constexpr uint64_t kMemory = 3 * kGiB;
constexpr size_t kLaneBytes = 2 * kGiB / 3 / kMostLanes;  // As with the default gpu_memory.

class Contest {
 public:
  Contest(const Geometry& geometry, uint32_t tokens, uint32_t rounds)
      : rounds_(rounds),
        rank_{TestGpu(), kMemory, geometry, {geometry.whole()}, {geometry.whole()}},
        profile_(Must(Profile::Make(RandomProfile(geometry, Guarding::kRefinesFirstSpan)))),
        tokens_(RepetitiveTokens(tokens)),
        source_(geometry, tokens),
        target_(geometry, tokens),
        gpu_(Must(KvtrieGpuLibrary()->open(rank_))) {
    const cuda::DeviceScope scope(TestGpu());
    for (auto& lane : lanes_) lane = Must(cuda::Lane::Make(budget_, kLaneBytes));
  }

  void Run(const char* model, const char* name) {
    const CodecId id = Must(ParseCodec(name));
    codec_ = ScalarCodec(id, Quality::kHigh, id == CodecId::kPredictive ? profile_ : nullptr);
    const double encode_to_host = Rate([this](size_t lane) { EncodeToHost(lane); }, [this] { PlanEncoding(); });
    const uint64_t payload_bytes = PlanDecoding();
    const double decode_from_host = Rate([this](size_t lane) { gpu_->Decode(ShareOf(decodes_, lane), Patiently()); });
    for (const DecodeJob& job : decodes_) Must(job.status);
    const double decode = Rate([this](size_t lane) { DecodeOnDevice(lane); });
    for (const DecodeJob& job : decodes_) Must(job.status);
    const double encode =
        id == CodecId::kPredictive ? encode_to_host : Rate([this](size_t lane) { EncodeOnDevice(lane); });
    std::printf("| %s | %s | %.1fx | %.3g | %.3g | %.3g | %.3g |\n", model, name,
                1e9 * source_.gigabytes() / static_cast<double>(payload_bytes), encode, decode, encode_to_host,
                decode_from_host);
    std::fflush(stdout);
  }

 private:
  template <typename T>
  static std::span<T> ShareOf(std::vector<T>& jobs, size_t lane) {
    const size_t first = jobs.size() * lane / kMostLanes;
    return std::span(jobs).subspan(first, jobs.size() * (lane + 1) / kMostLanes - first);
  }

  // Each of a client's lanes has a thread, and an equal share of the frames. The first round only warms up.
  double Rate(const std::function<void(size_t)>& work, const std::function<void()>& prepare = [] {}) const {
    std::vector<double> times;
    for (uint32_t round = 0; round <= rounds_; ++round) {
      prepare();
      const double seconds = Seconds([&] {
        std::array<std::future<void>, kMostLanes> lanes;
        for (size_t lane = 0; lane < kMostLanes; ++lane) lanes.at(lane) = std::async(std::launch::async, work, lane);
        for (std::future<void>& lane : lanes) lane.get();
      });
      if (round > 0) times.push_back(seconds);
    }
    return source_.gigabytes() / Median(times);
  }

  void PlanEncoding() {
    encodes_.clear();
    const uint32_t end = source_.view().tokens;
    for (const Part& part : codec_->Parts(rank_.geometry)) {
      for (uint32_t first = 0; first < end; first += kBlockTokens)
        encodes_.push_back(
            {{&rank_.geometry, &source_.view(), part, {first, std::min(first + kBlockTokens, end)}, tokens_}});
    }
  }

  void EncodeToHost(size_t lane) { gpu_->Encode(codec_->spec(), ShareOf(encodes_, lane), Patiently()); }

  void EncodeOnDevice(size_t lane) {
    const cuda::DeviceScope scope(TestGpu());
    std::vector<KvSlice> all;
    std::ranges::transform(ShareOf(encodes_, lane), std::back_inserter(all), &EncodeJob::slice);
    for (std::span<const KvSlice> left = all; !left.empty();) {
      cuda::Queue queue = lanes_.at(lane)->NewQueue();
      const auto launch = [&](cuda::Queue& target, size_t count) {
        LaunchPlainEncode(target, codec_->spec(), left.first(count));
      };
      const size_t count = MostThatFit(queue, left.size(), launch);
      launch(queue, count);
      Must(queue.Finish());
      left = left.subspan(count);
    }
  }

  // Returns the bytes of all payloads, which it also puts on the GPU.
  uint64_t PlanDecoding() {
    decodes_.clear();
    decodings_.clear();
    uint64_t bytes = 0;
    for (const EncodeJob& job : encodes_) {
      Must(job.status);
      decodes_.push_back({codec_->spec(), job.slice, job.slice.range.end, job.out});
      decodes_.back().slice.view = &target_.view();
      bytes += job.out.size();
    }
    payloads_ = AllocateOnGpu(bytes + sizeof(uint64_t));
    uint8_t* next = payloads_.get();
    for (DecodeJob& job : decodes_) {
      decodings_.emplace_back(cuda::ParseJob(job)).frame.payload = {next, job.payload.size()};
      CopyToGpu(job.payload, std::exchange(next, next + job.payload.size()));
    }
    return bytes;
  }

  void DecodeOnDevice(size_t lane) {
    const cuda::DeviceScope scope(TestGpu());
    cuda::Queue queue = lanes_.at(lane)->NewQueue();
    DecodeAll(queue, ShareOf(decodings_, lane), rank_, shelf_, Patiently());
  }

  uint32_t rounds_;
  AcceleratorOptions rank_;
  std::shared_ptr<const Profile> profile_;
  std::vector<Token> tokens_;
  GpuPages source_;
  GpuPages target_;
  std::unique_ptr<Accelerator> gpu_;
  cuda::Budget budget_{kMemory};
  cuda::DeviceProfiles shelf_{rank_, budget_};
  std::array<std::unique_ptr<cuda::Lane>, kMostLanes> lanes_;
  std::shared_ptr<const Codec> codec_;
  std::vector<EncodeJob> encodes_;
  std::vector<DecodeJob> decodes_;
  std::vector<cuda::Decoding> decodings_;
  std::shared_ptr<uint8_t> payloads_;
};

void RunAll(std::span<char*> arguments) {
  constexpr std::array kModels = {kLlama8B, kLlama70B, kDeepSeekV3};
  const auto [tokens, rounds, layers, models] = Counts(arguments, std::array{8192U, 7U, kMaxLayers, 3U});
  if (GpuCount() == 0) Must(Invalid("there is no GPU"));
  std::puts("| Model | Codec | Smaller | Encode | Decode | Encode to the host | Decode from the host |");
  std::puts("| --- | --- | --- | --- | --- | --- | --- |");
  for (const RealShape& model : std::span(kModels).first(std::min<size_t>(models, kModels.size()))) {
    Contest contest(model.MakeGeometry(layers), tokens, rounds);
    for (const char* codec : {"predictive", "exact", "turbo", "raw"}) contest.Run(model.name, codec);
  }
}

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) try {
  kvtrie::test::RunAll({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_benchmark [TOKENS [ROUNDS [MOST_LAYERS [MOST_MODELS]]]]: %s\n", error.what());
  return EXIT_FAILURE;
}
