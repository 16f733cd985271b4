// The GPU as a shared resource: its memory, its streams and its failures.
#include <future>

#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using std::chrono::milliseconds;

class GpuRuntime : public testing::Test {
 protected:
  static constexpr TokenRange kRange = {0, 20};

  [[nodiscard]] std::shared_ptr<const Codec> Predictive(uint8_t hash = 1) const {
    return ScalarCodec(CodecId::kPredictive, Quality::kHigh, Must(Profile::Make({{hash}, "toy", model.tensors()})));
  }

  ToyModel model;
  const Geometry& geometry = model.geometry();
  Part part = geometry.Layers(0, 2);
  std::vector<Token> tokens = ToyModel::Text(1, kRange.end);
  GpuKv source{model.Prefill(tokens)};
};

TEST_F(GpuRuntime, SaysWhatIsWrongWithItsOptionsOrAView) {
  EXPECT_TRUE(Fails(KvtrieGpuLibrary()->open({GpuCount(), kGiB, geometry}), Code::kInvalidArgument, "there is no GPU"));
  EXPECT_TRUE(Fails(KvtrieGpuLibrary()->open({0, 1000, geometry}), Code::kInvalidArgument, "gpu_memory"));
  const auto gpu = OpenWhole(geometry, kMiB);
  Must(gpu->Check(source.view()));
  EXPECT_TRUE(Fails(gpu->Check(source.Read().view()), Code::kInvalidArgument, "layer 0 of the KV does not lie on GPU"));
}

TEST_F(GpuRuntime, RefusesAViewThatRunsPastItsMemory) {
  KvView view = source.view();
  view.layers.back().keys.token_stride = kGiB;
  EXPECT_TRUE(Fails(OpenWhole(geometry, kMiB)->Check(view), Code::kInvalidArgument, "reach outside its memory"));
}

TEST_F(GpuRuntime, RefusesACapturingStreamAndLeavesItsGraphSound) {
  const auto gpu = OpenWhole(geometry, kMiB);
  const std::shared_ptr<void> stream = NewStream();
  BeginCapture(stream.get());
  Must(gpu->Check(source.view()));
  EXPECT_TRUE(Fails(gpu->Mark(stream.get()), Code::kUnavailable, "capturing a CUDA graph"));
  EXPECT_TRUE(EndCapture(stream.get()));
  Must(Must(gpu->Mark(stream.get()))->Wait(Patiently()));
}

TEST_F(GpuRuntime, AGpuThatCannotLoadTheKernelsDoesNotOpen) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation can fail a call";
  FailGpuCall(1);
  EXPECT_TRUE(Fails(KvtrieGpuLibrary()->open({0, kMiB, geometry}), Code::kUnavailable, "load the kernels"));
}

TEST_F(GpuRuntime, OldProfilesMakeRoomAndTheCapHolds) {
  TakePeakGpuBytes();
  int evictions = 0;
  const auto gpu = Must(KvtrieGpuLibrary()->open(
      {TestGpu(), 3 * kMiB, geometry, {geometry.whole()}, {geometry.whole()}, [&] { ++evictions; }}));
  const auto prepare = [&](uint8_t hash, Deadline deadline) {
    return gpu->Prepare(Predictive(hash)->spec(), Direction::kDecode, deadline);
  };
  for (uint8_t hash = 0; hash < 16; ++hash) Must(prepare(hash, Patiently()));
  EXPECT_GT(evictions, 0);
  EXPECT_EQ(prepare(0, Clock::now()).status().code(), Code::kDeadlineExceeded);
  const Prepared held = Must(prepare(15, Clock::now()));
  for (uint8_t hash = 0; hash < 15; ++hash) std::ignore = prepare(hash, Patiently());
  Must(prepare(15, Clock::now()));
  if (IsEmulated()) {
    EXPECT_THAT(TakePeakGpuBytes(), testing::AllOf(testing::Gt(2 * kMiB), testing::Le(3 * kMiB)));
  }
  Geometry wide = geometry;
  wide.layers[0].heads = 12;
  const auto codec = ScalarCodec(CodecId::kPredictive, Quality::kHigh, Must(ToyModel(wide).MakeProfile()));
  EXPECT_TRUE(Fails(OpenWhole(wide, 3 * kMiB)->Prepare(codec->spec(), Direction::kDecode, Patiently()),
                    Code::kExhausted, "gpu_memory"));
}

SharedBytes CopyTo(FrameMemory& memory, ByteSpan payload) {
  WritableBytes room = memory.Take(payload.size());
  if (room.owner) std::ranges::copy(payload, room.span.begin());
  return std::move(room).Share();
}

TEST_F(GpuRuntime, PinnedBuffersOutliveTheAcceleratorAndMakeRoomOnceDropped) {
  const auto memory = OpenWhole(geometry, 24 * kMiB)->fetch_memory();
  EXPECT_FALSE(memory->Take(kMiB / 4).owner);
  Random random(1);
  std::vector<std::pair<Bytes, SharedBytes>> held;
  for (int round = 0; round < 4; ++round) {
    for (size_t bytes = 0;;) {
      Bytes payload(random.Between<size_t>(1, 9000), random.Between<uint8_t>(0, 255));
      SharedBytes copy = CopyTo(*memory, payload);
      if (!copy.owner) {
        EXPECT_THAT(bytes, testing::AllOf(testing::Gt(kMiB / 4), testing::Le(kMiB)));
        break;
      }
      bytes += held.emplace_back(std::move(payload), std::move(copy)).first.size();
    }
    for (const auto& [payload, copy] : held) ASSERT_TRUE(std::ranges::equal(payload, copy.span));
    std::erase_if(held, [&](const auto& /*one*/) { return random.Between(0, 19) > 0; });
  }
}

TEST_F(GpuRuntime, OneBatchTakesPayloadsFromPinnedAndFromOrdinaryMemory) {
  const auto gpu = OpenWhole(geometry);
  const auto codec = ScalarCodec(CodecId::kExact);
  const Part rest = geometry.Layers(2, 4);
  const SharedBytes pinned =
      CopyTo(*gpu->fetch_memory(), Must(EncodeOnGpu(*gpu, *codec, source.Slice(kRange, part, tokens))));
  const Bytes ordinary = Must(EncodeOnGpu(*gpu, *codec, source.Slice(kRange, rest, tokens)));
  GpuKv target(OwnedKv(geometry, kRange.end));
  std::array jobs = {DecodeJob{codec->spec(), target.Slice(kRange, part, tokens), kRange.end, pinned.span},
                     DecodeJob{codec->spec(), target.Slice(kRange, rest, tokens), kRange.end, ordinary}};
  gpu->Decode(jobs, Patiently());
  for (const DecodeJob& job : jobs) Must(job.status);
  EXPECT_TRUE(target.Read().SameMemory(source.Read()));
}

TEST_F(GpuRuntime, AFenceEndsAtItsDeadlineOrWithTheStreamsWork) {
  const auto gpu = OpenWhole(geometry, kMiB);
  const std::shared_ptr<void> stream = NewStream();
  GpuKv filled(OwnedKv(geometry, kRange.end));
  QueueDelay(stream.get(), milliseconds(500));
  filled.QueueFill(stream.get(), source);
  const auto fence = Must(gpu->Mark(stream.get()));
  EXPECT_TRUE(Fails(fence->Wait(Clock::now()), Code::kDeadlineExceeded, "stream was busy"));
  Must(fence->Wait(Patiently()));
  EXPECT_TRUE(filled.Read().SameMemory(source.Read()));
}

TEST_F(GpuRuntime, NewThreadsShareItsLanes) {
  const auto gpu = OpenWhole(geometry);
  const auto codec = Predictive();
  std::array<std::future<Bytes>, 5> threads;
  for (auto& thread : threads)
    thread = std::async(std::launch::async,
                        [&] { return Must(EncodeOnGpu(*gpu, *codec, source.Slice(kRange, part, tokens))); });
  const Bytes expected = Must(EncodeOnGpu(*gpu, *codec, source.Slice(kRange, part, tokens)));
  for (auto& thread : threads) EXPECT_EQ(thread.get(), expected);
}

TEST_F(GpuRuntime, WhicheverCallFailsTheFrameIsReportedAndTheNextOneWorks) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation can fail a call";
  for (const auto& codec : {ScalarCodec(CodecId::kExact), Predictive()}) {
    const auto gpu = OpenWhole(geometry);
    const KvSlice slice = source.Slice(kRange, part, tokens);
    const Bytes payload = Must(EncodeOnGpu(*gpu, *codec, slice));
    GpuKv target(OwnedKv(geometry, kRange.end));
    const std::array<std::function<Status()>, 2> calls = {
        [&] { return EncodeOnGpu(*gpu, *codec, slice).status(); },
        [&] { return DecodeOnGpu(*gpu, *codec, payload, target.Slice(kRange, part, tokens), kRange.end); }};
    for (const auto& call : calls) {
      for (int number = 1;; ++number) {
        FailGpuCall(number);
        const Status status = call();
        if (FailGpuCall(0) > 0) {
          Must(status);
          EXPECT_GT(number, 5);
          break;
        }
        ASSERT_EQ(status.code(), Code::kUnavailable) << number;
      }
    }
    EXPECT_EQ(Must(EncodeOnGpu(*gpu, *codec, slice)), payload);
    EXPECT_NEAR(target.Read().Row(19)[100], source.Read().Row(19)[100], ToyModel::Tolerance(Quality::kHigh));
  }
}

}  // namespace
}  // namespace kvtrie::test
