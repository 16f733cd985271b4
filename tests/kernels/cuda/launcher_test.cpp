// The launchers by themselves, on payloads that end where their memory does.
#include <future>

#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/launch/span_decoder.h"
#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/decoding.h"
#include "kernels/cuda/runtime/lane.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using cuda::FrameStatus;

class GpuLaunchers : public testing::Test {
 protected:
  static constexpr TokenRange kRange = {0, 37};

  GpuLaunchers() {
    kv.SetRow(11, std::vector(300, 1e6F));
    lane = Must(cuda::Lane::Make(budget, 32 * kMiB));
    cuda::Queue queue = lane->NewQueue();
    loaded = Must(shelf.Get(CodecOf(CodecId::kPredictive)->spec(), Direction::kDecode, queue));
  }

  [[nodiscard]] std::shared_ptr<const Codec> CodecOf(CodecId id) const {
    return ScalarCodec(id, Quality::kHigh, profile);
  }
  [[nodiscard]] KvSlice SliceOf(const KvView& view) const {
    return {&model.geometry(), &view, part, kRange, tokens, unknown};
  }

  // `told` is the payload that the host reads the levels from.
  cuda::FrameJob JobFor(const Codec& codec, ByteSpan payload, ByteSpan told, const GpuKv& target) {
    DecodeJob job = {codec.spec(), SliceOf(target.view()), kRange.end, told};
    cuda::FrameJob frame = cuda::ParseJob(job).frame;
    Must(job.status);
    const size_t room = RoundUp(payload.size(), sizeof(uint64_t));
    frame.payload = {payloads.emplace_back(AllocateOnGpu(room)).get() + room - payload.size(), payload.size()};
    CopyToGpu(payload, frame.payload.data());
    return frame;
  }

  std::vector<cuda::Report> Decode(const Codec& codec, std::span<const cuda::FrameJob> jobs,
                                   uint64_t product_overhead = 0) {
    cuda::Queue queue = lane->NewQueue();
    const cuda::Report* const reports =
        codec.id() == CodecId::kPredictive
            ? LaunchSpanDecode(queue, std::vector(jobs.size(), loaded->spans.data()), jobs, product_overhead)
            : LaunchPlainDecode(queue, codec.spec(), jobs, rank.held);
    const std::span<const cuda::Report> copied = queue.Download(reports, jobs.size());
    Must(queue.Finish());
    return {copied.begin(), copied.end()};
  }

  cuda::DeviceScope scope{TestGpu()};
  ToyModel model;
  std::shared_ptr<const Profile> profile = Must(model.MakeProfile());
  Part part = model.geometry().Layers(0, 2);
  std::vector<Token> tokens = ToyModel::Text(1, kRange.end);
  std::vector<TokenRange> unknown = {{20, 23}};
  OwnedKv kv = model.Prefill(tokens);
  AcceleratorOptions rank = {.geometry = model.geometry(), .held = {model.geometry().whole()}};
  cuda::Budget budget{64 * kMiB};
  cuda::DeviceProfiles shelf{rank, budget};
  std::unique_ptr<cuda::Lane> lane;
  std::shared_ptr<const cuda::LoadedProfile> loaded;
  std::vector<std::shared_ptr<uint8_t>> payloads;
};

Bytes Corrupted(Bytes payload, Random& random) {
  const auto anywhere = [&] { return random.Between<size_t>(0, payload.size() - 1); };
  const auto early = random.Between<size_t>(0, std::min<size_t>(payload.size() - 1, 40));
  switch (random.Between(0, 5)) {
    case 0:
      payload.resize(random.Between(0, 1) == 0 ? early : anywhere());
      break;
    case 1:
      AppendBytes(payload, random.Many<uint8_t>(random.Between<size_t>(1, 300), 0, 255));
      break;
    case 2:
      payload[early] ^= static_cast<uint8_t>(1 << random.Between(0, 7));
      break;
    case 3:
      std::fill(payload.begin() + static_cast<ptrdiff_t>(anywhere()), payload.end(), random.Between(0, 1) * 255);
      break;
    default:
      payload[anywhere()] = random.Between<uint8_t>(0, 255);
  }
  return payload;
}

TEST_F(GpuLaunchers, JudgeCorruptPayloadsAsTheCpuDoesAndWriteNothingOfThose) {
  Random random(5);
  for (const CodecId id : {CodecId::kRaw, CodecId::kExact, CodecId::kTurbo, CodecId::kPredictive}) {
    const auto codec = CodecOf(id);
    const Bytes sound = EncodeOnCpu(*codec, SliceOf(kv.view()));
    std::vector<Bytes> corrupt(id == CodecId::kExact ? 160 : 60);
    std::ranges::generate(corrupt, [&] { return Corrupted(sound, random); });
    // The fields between the first token, the one exact row of each group, and the words.
    const size_t row = 2 * model.geometry().Width(0, 2);
    for (size_t at = 4 + row; id == CodecId::kPredictive && at < 4 + 2 * row + 50; at += at == 24 + row ? row - 5 : 1)
      corrupt.emplace_back(sound)[at] ^= static_cast<uint8_t>(1 << random.Between(0, 7));

    size_t refused = 0;
    for (const Bytes& payload : corrupt) {
      OwnedKv expected(model.geometry(), kRange.end);
      const Status verdict = codec->Decode(payload, SliceOf(expected.view()), kRange.end);
      GpuKv target(OwnedKv(model.geometry(), kRange.end));
      const FrameStatus status = Decode(*codec, std::array{JobFor(*codec, payload, sound, target)})[0].status;
      ASSERT_EQ(status == FrameStatus::kOk, verdict.ok()) << verdict.message();
      EXPECT_EQ(status == FrameStatus::kNewer, verdict.code() == Code::kIncompatible);
      if (!verdict.ok() || id == CodecId::kRaw || id == CodecId::kExact) {
        EXPECT_TRUE(target.Read().SameMemory(expected));
      }
      refused += verdict.ok() ? 0U : 1U;
    }
    EXPECT_GT(refused, 10);
  }
}

TEST_F(GpuLaunchers, GiveTheSameRowsHoweverTheLevelsShareProducts) {
  const auto codec = CodecOf(CodecId::kPredictive);
  const Bytes sound = EncodeOnCpu(*codec, SliceOf(kv.view()));
  const ByteSpan cut = ByteSpan(sound).first(sound.size() - 2);
  GpuKv alone(OwnedKv(model.geometry(), kRange.end));
  Decode(*codec, std::array{JobFor(*codec, sound, sound, alone)}, cuda::kProductOverhead);
  EXPECT_EQ(alone.Read().Row(11)[0], kv.Row(11)[0]);

  std::array targets = {GpuKv(OwnedKv(model.geometry(), kRange.end)), GpuKv(OwnedKv(model.geometry(), kRange.end)),
                        GpuKv(OwnedKv(model.geometry(), kRange.end, Layout::kPagedHalves))};
  const std::vector<cuda::Report> reports =
      Decode(*codec, std::array{JobFor(*codec, sound, sound, targets[0]), JobFor(*codec, cut, sound, targets[1]),
                                JobFor(*codec, sound, sound, targets[2])});
  EXPECT_EQ(reports[1].status, FrameStatus::kDamaged);
  for (const size_t index : {0U, 2U}) EXPECT_LT(LargestError(targets.at(index).Read(), alone.Read(), kRange), 0.02);
}

TEST_F(GpuLaunchers, ReportAFrameWhoseLevelsTheHostMiscounted) {
  const auto codec = CodecOf(CodecId::kPredictive);
  const Bytes sound = EncodeOnCpu(*codec, SliceOf(kv.view()));
  GpuKv target(OwnedKv(model.geometry(), kRange.end));
  cuda::FrameJob job = JobFor(*codec, sound, sound, target);
  std::ranges::rotate(job.levels[1], job.levels[1].begin() + 3);
  EXPECT_EQ(Decode(*codec, std::array{job})[0].status, FrameStatus::kDamaged);
  EXPECT_TRUE(target.Read().Untouched(kRange));
}

TEST_F(GpuLaunchers, NeitherWaitForTheStreamNorAllocate) {
  const auto codec = CodecOf(CodecId::kPredictive);
  const Bytes sound = EncodeOnCpu(*codec, SliceOf(kv.view()));
  const GpuKv target(OwnedKv(model.geometry(), kRange.end));
  const std::array jobs = {JobFor(*codec, sound, sound, target)};
  const auto launch = [&](cuda::Queue& queue) {
    LaunchSpanDecode(queue, std::array{loaded->spans.data()}, jobs);
    LaunchPlainEncode(queue, {CodecId::kExact}, std::array{jobs[0].slice});
  };
  cuda::Queue warm = lane->NewQueue();  // CUDA waits for the whole GPU when it first loads a kernel of cuBLASLt.
  launch(warm);
  Must(warm.Finish());

  std::promise<void> launched;
  std::future<void> authenticator = launched.get_future();
  const auto hold = [](void* future) {
    EXPECT_EQ(static_cast<std::future<void>*>(future)->wait_for(std::chrono::seconds(20)), std::future_status::ready);
  };
  ASSERT_EQ(cudaLaunchHostFunc(lane->stream(), hold, &authenticator), cudaSuccess);
  TakePeakGpuBytes();
  cuda::Queue queue = lane->NewQueue();
  launch(queue);
  launched.set_value();
  Must(queue.Finish());
  EXPECT_EQ(TakePeakGpuBytes(), 0);
}

TEST_F(GpuLaunchers, ABatchFillsWhatIsLeftOfTheScratch) {
  cuda::Queue queue = lane->NewQueue();
  const size_t hundredth = lane->scratch().pinned.size() / 100;
  queue.TakePinned<uint8_t>(60 * hundredth);
  const auto launch = [&](cuda::Queue& target, size_t count) { target.TakePinned<uint8_t>(count * hundredth); };
  EXPECT_THAT(MostThatFit(queue, 1000, launch), testing::AllOf(testing::Ge(38), testing::Le(40)));
}

TEST_F(GpuLaunchers, AThreadKeepsItsContextOrItsLackOfOneAndItsModeOfCapture) {
  const GpuKv source(model.Prefill(tokens));
  for (const bool has_context : {false, true}) {
    std::async(std::launch::async, [&] {
      if (has_context) cudaSetDevice(0);
      const void* const before = cuda::CurrentContext();
      EXPECT_EQ(before != nullptr, has_context);
      auto gpu = OpenWhole(model.geometry(), 8 * kMiB);
      Must(gpu->Check(source.view()));
      Must(Must(gpu->Mark(nullptr))->Wait(Patiently()));
      Must(EncodeOnGpu(*gpu, *CodecOf(CodecId::kRaw), SliceOf(source.view())));
      gpu.reset();
      EXPECT_EQ(cuda::CurrentContext(), before);
      cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
      cudaThreadExchangeStreamCaptureMode(&mode);
      EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
    }).get();
  }
}

}  // namespace
}  // namespace kvtrie::test
