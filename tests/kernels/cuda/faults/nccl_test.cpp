// A call that waited for the mock would hang its test.
#include <nccl.h>

#include <thread>

#include "kernels/cuda/runtime/nccl_collective.h"
#include "tests/kernels/cuda/faults/free_bytes.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

class GpuNccl : public testing::Test {
 protected:
  static constexpr auto kBriefly = std::chrono::milliseconds(300);

  // Every communicator is aborted in the end, and all memory comes back.
  void TearDown() override {
    mock_nccl.blocks = mock_nccl.others_are_dead = mock_nccl.reports_error = mock_nccl.abort_hangs = false;
    team.reset();
    gpu.reset();
    const Deadline deadline = After(std::chrono::seconds(30));
    while ((mock_nccl.communicators > 0 || FreeBytes() < free_at_first) && !Passed(deadline)) std::this_thread::yield();
    EXPECT_EQ(mock_nccl.communicators, 0);
    EXPECT_EQ(FreeBytes(), free_at_first);
  }

  static Result<std::shared_ptr<Collective>> Connect(Deadline deadline) {
    return cuda::ConnectNccl(Must(cuda::NewNcclId()), TestGpu(), 0, 2, deadline);
  }

  void Form(Clock::duration timeout) { team = Must(gpu->Join(Must(Connect(Patiently())), Patiently(), timeout)); }

  ToyModel model;
  size_t free_at_first = FreeBytes();
  std::unique_ptr<Accelerator> gpu = OpenWhole(model.geometry(), 12 * kMiB);
  std::unique_ptr<Team> team;
  Bytes said = {1, 2, 3};
};

TEST_F(GpuNccl, RanksHearEachOtherWhetherItsCallsBlockOrNot) {
  for (const bool blocks : {false, true}) {
    mock_nccl.blocks = blocks;
    Form(std::chrono::minutes(1));
    EXPECT_THAT(Must(team->Exchange(said)), testing::ElementsAre(said, said));
    team.reset();
  }
}

TEST_F(GpuNccl, JoiningEndsAtItsDeadlineWhetherItsCallsBlockOrNot) {
  mock_nccl.others_are_dead = true;
  for (const bool blocks : {false, true}) {
    mock_nccl.blocks = blocks;
    EXPECT_TRUE(Fails(Connect(After(kBriefly)), Code::kUnavailable, "did not reach a collective in time"));
  }
}

TEST_F(GpuNccl, AnAbortThatHangsKeepsNoCallWaitingAndItsMemoryIsKeptUntilItEnds) {
  Form(kBriefly);
  mock_nccl.others_are_dead = mock_nccl.abort_hangs = true;
  EXPECT_TRUE(Fails(team->Exchange(said), Code::kUnavailable, "did not reach a collective in time"));
  EXPECT_FALSE(team->status().ok());
  {
    const auto codec = ScalarCodec(CodecId::kExact);
    const GpuKv kv(model.Prefill(ToyModel::Text(1, 20)));
    Must(EncodeOnGpu(*gpu, *codec, kv.Slice({0, 20}, model.geometry().whole())));
  }
  const size_t free = FreeBytes();
  team.reset();
  gpu.reset();
  EXPECT_EQ(FreeBytes(), free);
  EXPECT_EQ(mock_nccl.communicators, 1);
}

TEST_F(GpuNccl, AnErrorEndsAPendingCollectiveBeforeItsDeadline) {
  const std::shared_ptr<Collective> collective = Must(Connect(Patiently()));
  const std::shared_ptr<uint8_t> all = AllocateOnGpu(16);
  const std::shared_ptr<void> stream = NewStream();
  mock_nccl.others_are_dead = true;
  Must(collective->AllGather(all.get(), 8, stream.get(), Patiently()));
  mock_nccl.reports_error = true;
  EXPECT_TRUE(Fails(collective->Await(stream.get(), Patiently()), Code::kUnavailable, "remote process exited"));
  EXPECT_TRUE(Fails(collective->AllGather(all.get(), 8, stream.get(), Patiently()), Code::kUnavailable, "exited"));
}

TEST_F(GpuNccl, AnOldReleaseIsRefused) {
  const int release = mock_nccl.release.exchange(21605);
  EXPECT_TRUE(Fails(cuda::NewNcclId(), Code::kUnavailable, "2.17 or later"));
  mock_nccl.release = release;
}

}  // namespace
}  // namespace kvtrie::test
