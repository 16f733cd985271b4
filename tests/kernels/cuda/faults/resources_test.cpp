#include "kernels/cuda/runtime/resources.h"

#include "kernels/cuda/runtime/context.h"
#include "tests/emulation/emulation.h"
#include "tests/kernels/cuda/faults/free_bytes.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using testing::AllOf;
using testing::Gt;
using testing::Le;

class GpuResources : public testing::Test {
 protected:
  GpuResources() {
    options.warn = [this](const std::string& message) { warnings.push_back(message); };
  }
  void TearDown() override { emulation::SetFreeDeviceBytes(free_at_first); }

  [[nodiscard]] size_t Taken() const { return free_at_first - FreeBytes(); }

  Status LoadProfile(cuda::Resources& resources, uint8_t hash = 1) const {
    const auto codec =
        ScalarCodec(CodecId::kPredictive, Quality::kHigh, Must(Profile::Make({{hash}, "toy", model.tensors()})));
    return resources.InLane(Urgency::kUrgent, Patiently(), [&](cuda::Queue& queue) {
      return resources.profiles().Get(codec->spec(), Direction::kDecode, queue).status();
    });
  }

  ToyModel model;
  const Geometry& geometry = model.geometry();
  AcceleratorOptions options = {TestGpu(), 6 * kMiB, geometry, {geometry.whole()}, {geometry.whole()}};
  std::vector<std::string> warnings;
  size_t free_at_first = FreeBytes();
};

TEST_F(GpuResources, AllMemoryIsTakenAtOpenSoTheEngineMayTakeTheRest) {
  int evictions = 0;
  options.on_eviction = [&] { ++evictions; };
  for (const bool expects_team : {true, false}) {
    options.expects_team = expects_team;
    emulation::SetFreeDeviceBytes(free_at_first);
    const auto resources = Must(cuda::Resources::Take(options, 1.0 / 16));
    EXPECT_EQ(Taken(), options.memory);
    EXPECT_EQ(resources->uploads().size(), options.memory / 16);
    emulation::SetFreeDeviceBytes(0);
    Must(resources->TakeTeamLane());
    for (uint8_t hash = 0; hash < 16; ++hash) Must(LoadProfile(*resources, hash));
    EXPECT_GT(std::exchange(evictions, 0), 0);
    EXPECT_EQ(FreeBytes(), 0);
  }
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(GpuResources, WhatIsNotExpectedIsTakenOnlyIfItComes) {
  options.expects_profiles = false;
  emulation::TakeBlasCounts();
  const auto resources = Must(cuda::Resources::Take(options));
  EXPECT_EQ(Taken(), options.memory / 3);
  EXPECT_EQ(emulation::TakeBlasCounts().heuristics, 0);
  const auto lane = Must(resources->TakeTeamLane());
  EXPECT_EQ(Taken(), options.memory / 2);
  const size_t free = emulation::SetFreeDeviceBytes(options.memory / 2);
  EXPECT_TRUE(Fails(LoadProfile(*resources), Code::kExhausted, "cannot spare"));
  emulation::SetFreeDeviceBytes(free);
  Must(LoadProfile(*resources));
  EXPECT_EQ(Taken(), options.memory);
}

TEST_F(GpuResources, OnAFullGpuItLeavesTheEngineHalfAndSaysSo) {
  options.memory = 2 * kGiB;
  emulation::SetFreeDeviceBytes(12 * kMiB);
  const auto resources = Must(cuda::Resources::Take(options));
  EXPECT_THAT(12 * kMiB - FreeBytes(), AllOf(Gt(5 * kMiB), Le(6 * kMiB)));
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("gpu_memory is cut")));
  Must(LoadProfile(*resources));
  emulation::SetFreeDeviceBytes(kMiB);
  EXPECT_TRUE(Fails(cuda::Resources::Take(options), Code::kExhausted, "can spare only"));
  EXPECT_EQ(FreeBytes(), kMiB);
}

TEST_F(GpuResources, AFailedCopyWhileCublasLtIsTriedIsNoRefusal) {
  options.expects_profiles = false;
  const auto resources = Must(cuda::Resources::Take(options));
  FailGpuCall(2);
  EXPECT_TRUE(Fails(LoadProfile(*resources), Code::kUnavailable, "copy"));
  Must(LoadProfile(*resources));
}

TEST_F(GpuResources, ABudgetFillsTheGapsThatItsPiecesLeave) {
  const cuda::DeviceScope scope(TestGpu());
  cuda::Budget budget(4096);
  std::array pieces = {Must(budget.Allocate(1000)), Must(budget.Allocate(1024)), Must(budget.Allocate(2048))};
  EXPECT_TRUE(Fails(budget.Allocate(1), Code::kExhausted, "gpu_memory"));
  const uint8_t* const gap = std::exchange(pieces[1], {}).bytes.data();
  EXPECT_EQ(gap, pieces[0].bytes.data() + 1024);
  EXPECT_FALSE(budget.Allocate(1025).ok());
  EXPECT_EQ(Must(budget.Allocate(1024)).bytes.data(), gap);
}

TEST_F(GpuResources, OnlyUrgentWorkHasPriorityOverTheEngines) {
  const auto resources = Must(cuda::Resources::Take(options));
  int least = 0;
  int greatest = 0;
  cudaDeviceGetStreamPriorityRange(&least, &greatest);
  for (const auto& [urgency, expected] : {std::pair(Urgency::kUsual, least), {Urgency::kUrgent, greatest}}) {
    int priority = 1;
    Must(resources->InLane(urgency, Patiently(), [&](const cuda::Queue& queue) {
      return cuda::Checked(cudaStreamGetPriority(queue.stream(), &priority), "tell");
    }));
    EXPECT_EQ(priority, expected);
  }
}

TEST_F(GpuResources, TheLegacyStreamIsRefusedWhileABlockingOneCaptures) {
  const auto gpu = OpenWhole(geometry, kMiB);
  const cuda::DeviceScope scope(TestGpu());
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamDefault);
  BeginCapture(stream);
  EXPECT_TRUE(Fails(gpu->Mark(nullptr), Code::kUnavailable, "capturing"));
  EXPECT_TRUE(EndCapture(stream));
  Must(gpu->Mark(nullptr));
  cudaStreamDestroy(stream);
}

class GpuViewCheck : public testing::Test {
 protected:
  // A rank of four has two heads of eight in two layers. Their pages are [page][token][head][dim], of 4 tokens.
  static constexpr size_t kPageBytes = size_t{4} * 2 * 16 * 2;

  GpuViewCheck() {
    const Plane plane = {.data = memory.get(), .token_stride = 32, .head_stride = 16, .page_stride = kPageBytes / 2};
    view = {.tokens = 10, .layers = {{plane, plane}, {plane, plane}}, .page_tokens = 4, .pages = {9, 0, 3}};
  }

  testing::AssertionResult Strays() const { return Fails(gpu->Check(view), Code::kInvalidArgument, "reach outside"); }

  Geometry geometry = {DType::kBFloat16, std::vector(4, LayerGeometry{.heads = 8, .key_dim = 16, .value_dim = 16})};
  std::unique_ptr<Accelerator> gpu = Must(KvtrieGpuLibrary()->open({TestGpu(), kMiB, geometry, {{2, 4, 4, 6}}}));
  std::shared_ptr<uint8_t> memory = AllocateOnGpu(10 * kPageBytes + kPageBytes / 2);
  KvView view;
};

TEST_F(GpuViewCheck, ItReachesTheLastByteOfTheLastRowAndNoFurther) {
  view.pages = {9, kNoPage, 10, 4000};
  Must(gpu->Check(view));
  view.layers[1].values.data = memory.get() + 2;
  EXPECT_TRUE(Strays());
  view.layers[1].values.data = memory.get();
  view.tokens = 11;
  EXPECT_TRUE(Strays());
}

TEST_F(GpuViewCheck, NoStrideLeavesTheMemoryInEitherDirectionOrByOverflow) {
  for (const auto stride : {&Plane::page_stride, &Plane::token_stride, &Plane::head_stride, &Plane::dim_stride}) {
    for (const int64_t value : {int64_t{-1}, int64_t{5000}, INT64_MAX, INT64_MIN}) {
      const int64_t sound = std::exchange(view.layers[1].keys.*stride, value);
      EXPECT_TRUE(Strays()) << value;
      view.layers[1].keys.*stride = sound;
    }
  }
  view.layers[0].keys.data = memory.get() + 9 * kPageBytes;
  view.layers[0].keys.page_stride *= -1;
  Must(gpu->Check(view));
}

TEST_F(GpuViewCheck, EachPlaneFollowsItsOwnTableAndSizeOfPage) {
  view.tables = 2;
  view.page_sizes = {4, 8};
  view.pages = {9, 8, 0, 8, 3, 0};
  view.layers[1].keys.table = view.layers[1].values.table = 1;
  Must(gpu->Check(view));
  view.pages[1] = view.pages[3] = 9;
  EXPECT_TRUE(Strays());
}

TEST_F(GpuViewCheck, AReservedRangeNeedsOnlyTheViewsEndsMapped) {
  emulation::Unmap(memory.get(), 9 * kPageBytes, 11 * kPageBytes);
  EXPECT_TRUE(Strays());
  view.pages[0] = 8;
  Must(gpu->Check(view));
}

}  // namespace
}  // namespace kvtrie::test
