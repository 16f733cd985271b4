// Tensor-parallel ranks, over the CPU's collective and, where there are GPUs, over NCCL.
#include <future>
#include <set>

#include "kernels/parallel/collective_scheduler.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/cpu_collective.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using std::chrono::milliseconds;

struct Teammate {
  AcceleratorOptions options;
  std::unique_ptr<Accelerator> gpu;
  std::unique_ptr<Team> team;
};

AcceleratorOptions ShareOf(const Geometry& geometry, uint32_t rank, uint32_t width) {
  AcceleratorOptions options = {TestGpu(), (rank == 1 ? 48 : 72) * kMiB, geometry};
  for (uint32_t layer = 0; layer < geometry.layers.size(); ++layer) {
    const uint32_t heads = geometry.layers[layer].heads;
    options.held.push_back(
        {layer, layer + 1, rank * heads / width, rank * heads / width + std::max(heads / width, 1U)});
    if (rank * heads % width == 0) options.written.push_back(options.held.back());
  }
  return options;
}

// Overwrites the heads outside the parts.
OwnedKv Only(OwnedKv kv, std::span<const Part> parts) {
  const size_t element = ElementBytes(kv.geometry().dtype);
  for (uint32_t token = 0; token < kv.view().tokens; ++token) {
    Bytes row = kv.Bits({token, token + 1});
    uint8_t* next = row.data();
    for (uint32_t index = 0; index < kv.geometry().layers.size(); ++index) {
      const LayerGeometry& layer = kv.geometry().layers[index];
      for (uint32_t slot = 0; slot < 2 * layer.heads; ++slot) {
        const size_t bytes = element * (slot < layer.heads ? layer.key_dim : layer.value_dim);
        const Part head = {index, index + 1, slot % layer.heads, slot % layer.heads + 1};
        if (std::ranges::none_of(parts, [&](const Part& part) { return part.Overlap(head).area() > 0; }))
          std::fill_n(next, bytes, OwnedKv::kUntouched);
        next += bytes;
      }
    }
    kv.SetBits(token, row);
  }
  return kv;
}

class GpuTeam : public testing::TestWithParam<uint32_t> {
 protected:
  static constexpr uint32_t kTokens = 66;

  void Form(Clock::duration timeout = std::chrono::minutes(1), bool nccl = false) {
    std::vector<std::shared_ptr<Collective>> collectives = CpuCollectives(width);
    const Bytes id = nccl ? Must(KvtrieGpuLibrary()->new_team_id()) : Bytes();
    ranks = std::vector<Teammate>(width);
    OnEachRank(width, [&](uint32_t rank) {
      Teammate& own = ranks[rank];
      own.options = ShareOf(model.geometry(), rank, width);
      if (nccl) {
        own.options.ordinal = static_cast<int>(rank);
        collectives[rank] = Must(KvtrieGpuLibrary()->connect(id, own.options.ordinal, rank, width, Patiently()));
      }
      own.gpu = Must(KvtrieGpuLibrary()->open(own.options));
      own.team = Must(own.gpu->Join(std::move(collectives[rank]), Patiently(), timeout));
    });
  }

  // It has a stretch without ids, and a row that is stored as it is.
  [[nodiscard]] OwnedKv Prefill() const {
    OwnedKv kv = model.Prefill(tokens, Layout::kPagedFused);
    kv.SetRow(30, std::vector(400, 1e6F));
    return kv;
  }

  [[nodiscard]] std::vector<KvSlice> Slices(const KvView& view) const {
    std::vector<KvSlice> slices;
    for (const TokenRange range : {TokenRange{0, 20}, {20, 53}, {53, kTokens}}) {
      for (const Part& part : profile->Parts())
        slices.push_back({&model.geometry(), &view, part, range, tokens, unknown});
    }
    return slices;
  }

  std::vector<EncodeJob> Encode(uint32_t rank, size_t count = 6, int failing_call = 0, const Codec* own = nullptr,
                                Deadline until = Deadline::max()) {
    const CodecSpec spec = (own != nullptr ? *own : *codec).spec();
    const Prepared prepared = Must(ranks[rank].gpu->Prepare(spec, Direction::kEncode, Patiently()));
    const GpuKv kv(Only(Prefill(), ranks[rank].options.written), nullptr, ranks[rank].options.ordinal);
    std::vector<EncodeJob> jobs;
    for (const KvSlice& slice : Slices(kv.view())) jobs.push_back({slice});
    jobs.resize(count);
    FailGpuCall(failing_call);
    ranks[rank].team->Encode(spec, jobs, until);
    FailGpuCall(0);
    return jobs;
  }

  void ExpectRoundTrip() {
    std::vector<std::vector<EncodeJob>> encoded(width);
    OnEachRank(width, [&](uint32_t rank) { encoded[rank] = Encode(rank); });
    const auto decode_on_cpu = [&] {
      OwnedKv kv(model.geometry(), kTokens);
      for (size_t index = 0; const KvSlice& slice : Slices(kv.view()))
        Must(codec->Decode(encoded[0][index++].out, slice, slice.range.end));
      return kv;
    };
    const OwnedKv source = Prefill();
    const DType dtype = model.geometry().dtype;
    EXPECT_LT(LargestError(decode_on_cpu(), source, {0, kTokens}), ToyModel::Tolerance(Quality::kHigh, dtype));
    // The huge row saturates unevenly under scales. The CPU rounds its lesser planes away, and the GPU codes them.
    const double slack = model.geometry().has_scales() ? 0.05 : 0.03;
    for (size_t index = 0; const KvSlice& slice : Slices(source.view())) {
      const auto size = static_cast<double>(EncodeOnCpu(*codec, slice).size());
      EXPECT_NEAR(static_cast<double>(encoded[0][index].out.size()), size, slack * size);
      EXPECT_EQ(encoded.back()[index].out, encoded[0][index].out);
      ++index;
    }

    OnEachRank(width, [&](uint32_t rank) {
      GpuKv kv(OwnedKv(model.geometry(), kTokens, Layout::kPaged), nullptr, ranks[rank].options.ordinal);
      std::vector<DecodeJob> jobs;
      std::vector<TeamPayload> payloads;
      const std::vector<KvSlice> slices = Slices(kv.view());
      jobs.reserve(slices.size());
      for (const KvSlice& slice : slices) {
        const auto owner = static_cast<uint32_t>(jobs.size() % width);
        DecodeJob& job = jobs.emplace_back(codec->spec(), slice, slice.range.end, encoded[0][jobs.size()].out);
        Bytes parsed = ranks[rank].team->Parse(job);
        payloads.push_back({owner, static_cast<uint32_t>(job.payload.size()), std::move(parsed),
                            owner == rank ? job.payload : ByteSpan()});
        job.payload = {};
      }
      const Gathered gathered = Must(ranks[rank].team->Gather(payloads));
      ASSERT_EQ(gathered->size(), jobs.size());
      EXPECT_TRUE(kv.Read().Untouched({0, kTokens}));
      ranks[rank].team->Decode(jobs, payloads, gathered, Patiently());
      for (const DecodeJob& job : jobs) Must(job.status);
      // An element may be rounded the other way.
      EXPECT_LT(LargestError(kv.Read(), Only(decode_on_cpu(), ranks[rank].options.held), {0, kTokens}),
                ElementBytes(dtype) == 1 ? 0.4 : 0.04);
    });
  }

  // Each rank steps until its own work is done and all have said so.
  void WhileStepping(const std::function<void(uint32_t, CollectiveScheduler&)>& work) {
    std::atomic<uint32_t> working = width;
    OnEachRank(width, [&](uint32_t rank) {
      CollectiveScheduler scheduler(*ranks[rank].team);
      std::future<void> job = std::async(std::launch::async, [&] {
        work(rank, scheduler);
        --working;
      });
      for (bool more = true; more;) {
        Must(scheduler.Step());
        more = Must(ranks[rank].team->Exchange(Bytes(working == 0 ? 0 : 1))).front().size() == 1;
      }
      job.get();
    });
  }

  [[nodiscard]] bool HasNccl() const {
    return KvtrieGpuLibrary()->connect != nullptr && std::cmp_greater_equal(GpuCount(), width);
  }

  void ExpectTimeoutWithoutLastRank() {
    OnEachRank(width - 1, [&](uint32_t rank) {
      CollectiveScheduler scheduler(*ranks[rank].team);
      auto job = std::async(std::launch::async,
                            [&] { return scheduler.Attend({1}, Patiently(), [](Team&) { return Status(); }); });
      // NCCL may notice another rank's abort before the timeout.
      EXPECT_EQ(scheduler.Step().code(), Code::kUnavailable);
      EXPECT_EQ(job.get().code(), Code::kUnavailable);
      EXPECT_EQ(scheduler.Step().code(), Code::kUnavailable);
    });
  }

  uint32_t width = GetParam();
  ToyModel model{EightHeads()};
  std::shared_ptr<const Profile> profile = Must(model.MakeProfile());
  std::shared_ptr<const Codec> codec = ScalarCodec(CodecId::kPredictive, Quality::kHigh, profile);
  std::vector<Token> tokens = ToyModel::Text(2, kTokens);
  std::vector<TokenRange> unknown = {{40, 45}};
  std::vector<Teammate> ranks;
};

TEST_P(GpuTeam, SumsItsTransformsAndEachRankRebuildsOnlyItsOwnHeads) {
  Form();
  ExpectRoundTrip();
}

TEST_P(GpuTeam, DoesSoInScaledFloat8) {
  model = ToyModel(ScaledFloat8(EightHeads()));
  Form();
  ExpectRoundTrip();
}

TEST_P(GpuTeam, DoesSoOverNccl) {
  if (!HasNccl()) GTEST_SKIP() << "it needs NCCL, and a GPU for each rank";
  Form(std::chrono::minutes(1), true);
  ExpectRoundTrip();
}

TEST_P(GpuTeam, ExchangesMessagesOfAnyLength) {
  Form();
  const auto message = [](uint32_t rank) {
    return Bytes(std::array{1500000, 0, 504, 505}.at(rank % 4), static_cast<uint8_t>(rank + 1));
  };
  OnEachRank(width, [&](uint32_t rank) {
    const std::vector<Bytes> heard = Must(ranks[rank].team->Exchange(message(rank)));
    for (uint32_t other = 0; other < width; ++other) EXPECT_TRUE(heard[other] == message(other));
  });
}

TEST_P(GpuTeam, GatheredPayloadsKeepTheirRoomUntilEveryRankHasDecodedThem) {
  Form();
  const auto exact = ScalarCodec(CodecId::kExact);
  const OwnedKv source = GaussianKv(model.geometry(), 40);
  const Bytes payload = EncodeOnCpu(*exact, source.Slice({0, 40}));
  const Bytes bloated(300'000);
  OnEachRank(width, [&](uint32_t rank) {
    Team& team = *ranks[rank].team;
    std::vector<TeamPayload> payloads(100, {0, 300'000, {}, bloated});
    payloads[0] = {width - 1, static_cast<uint32_t>(payload.size()), {}, payload};
    Gathered first = Must(team.Gather(payloads));
    ASSERT_THAT(first->size(), testing::AllOf(testing::Gt(1), testing::Lt(100)));
    EXPECT_TRUE(Must(team.Gather(std::span(payloads).subspan(1)))->empty());
    EXPECT_TRUE(Fails(team.Gather(std::array{TeamPayload{0, 100 * kMiB}}).status(), Code::kExhausted, "too large"));

    // Other work goes on beside them, or is put off.
    const Code put = Encode(rank, 1).front().status.code();
    EXPECT_THAT(put, testing::AnyOf(Code::kOk, Code::kDeadlineExceeded));
    Must(team.Exchange(bloated));

    GpuKv kv(OwnedKv(model.geometry(), 40, Layout::kPagedFused));
    std::vector<DecodeJob> jobs(2, {exact->spec(), kv.Slice({0, 40}, model.geometry().whole()), 40});
    team.Decode(jobs, payloads, first, Patiently());
    Must(jobs[0].status);
    EXPECT_EQ(jobs[1].status.code(), Code::kDamaged);
    EXPECT_EQ(kv.Read().Bits({0, 40}), Only(GaussianKv(model.geometry(), 40), ranks[rank].options.held).Bits({0, 40}));

    if (rank != std::min(width - 1, 1U)) first.reset();  // That rank has the least memory.
    EXPECT_TRUE(Must(team.Gather(std::span(payloads).subspan(1)))->empty());
    first.reset();
    EXPECT_FALSE(Must(team.Gather(std::span(payloads).subspan(1)))->empty());
  });
}

TEST_P(GpuTeam, OnceOneRanksTimeIsUpAllPutOffEveryBatchButTheFirst) {
  Form();
  OnEachRank(width, [&](uint32_t rank) {
    const std::vector<EncodeJob> jobs = Encode(rank, 2, 0, nullptr, rank == width - 1 ? Deadline() : Deadline::max());
    Must(jobs[0].status);
    EXPECT_EQ(jobs[1].status.code(), Code::kDeadlineExceeded);  // It is of another span.
  });
}

TEST_P(GpuTeam, AStepWithoutTimeHoldsOnePut) {
  Form();
  OnEachRank(width, [&](uint32_t rank) {
    CollectiveScheduler scheduler(*ranks[rank].team);
    std::vector<int> step_of(3, -1);
    int step = 0;
    std::vector<std::future<Status>> jobs(step_of.size());
    for (uint64_t job = 0; job < jobs.size(); ++job) {
      jobs[job] = std::async(std::launch::async, [&, job] {
        return scheduler.Attend({.job = job, .is_put = true}, Patiently(), [&](Team& /*team*/) {
          step_of[job] = step;
          return Status();
        });
      });
    }
    for (; std::ranges::count(step_of, -1) > 0; ++step)
      Must(scheduler.Step(rank == width - 1 ? Deadline() : Deadline::max()));
    for (std::future<Status>& job : jobs) Must(job.get());
    EXPECT_EQ(std::set(step_of.begin(), step_of.end()).size(), 3);
  });
}

TEST_P(GpuTeam, OneRanksFailedCallSpoilsTheFrameOnAllAndHangsNone) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation can fail a call";
  Form();
  for (const int call : {4, 14, 20}) {
    OnEachRank(width, [&](uint32_t rank) {
      const EncodeJob job = Encode(rank, 1, rank == width - 1 ? call : 0).front();
      EXPECT_TRUE(Fails(job.status, Code::kUnavailable, Concat("rank ", width - 1, " failed")));
      EXPECT_TRUE(job.out.empty());
    });
  }
  OnEachRank(width, [&](uint32_t rank) { Must(Encode(rank, 1).front().status); });
}

TEST_P(GpuTeam, CollectiveOpsAreHeldInOneOrderWhateverOrderTheyAreAskedIn) {
  Form();
  std::vector<std::vector<uint64_t>> held(width);
  WhileStepping([&](uint32_t rank, CollectiveScheduler& scheduler) {
    OnEachRank(5, [&](uint32_t index) {
      const uint64_t job = (index + 2 * rank) % 5;
      std::this_thread::sleep_for(milliseconds(3 * index));
      Must(scheduler.Attend({job}, Patiently(), [&](Team& team) {
        held[rank].push_back(job);
        EXPECT_THAT(Must(team.Exchange(Bytes(job))), testing::Each(Bytes(job)));
        return Status();
      }));
    });
  });
  EXPECT_THAT(held[0], testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(held, testing::Each(held[0]));
}

TEST_P(GpuTeam, AJobThatOneRankDropsOrMeansOtherwiseOrNeverHasKeepsNoneWaiting) {
  Form();
  const auto never = [](Team& /*team*/) { return Invalid("the meeting was held"); };
  WhileStepping([&](uint32_t rank, CollectiveScheduler& scheduler) {
    const bool odd_one = rank == width - 1;
    if (odd_one) scheduler.Drop(1);
    EXPECT_TRUE(Fails(scheduler.Attend({1}, Patiently(), never), Code::kUnavailable, "dropped"));
    if (width == 1) return;
    EXPECT_TRUE(Fails(scheduler.Attend({2, {static_cast<uint8_t>(odd_one)}}, Patiently(), never), Code::kUnavailable,
                      "dropped"));
    if (!odd_one) {
      EXPECT_TRUE(Fails(scheduler.Attend({3}, After(milliseconds(50)), never), Code::kDeadlineExceeded, "all ranks"));
    }
    Must(scheduler.Attend({4}, Patiently(), [](Team& team) { return team.Exchange({}).status(); }));
  });
}

TEST_P(GpuTeam, ARankThatStopsSteppingBreaksUpTheTeamAfterOneTimeout) {
  if (width == 1) GTEST_SKIP() << "a lone rank waits for none";
  Form(milliseconds(200));
  ExpectTimeoutWithoutLastRank();
  EXPECT_TRUE(Fails(ranks[0].team->status(), Code::kUnavailable, "in time"));
}

TEST_P(GpuTeam, DoesSoOverNcclToo) {
  if (width == 1 || !HasNccl()) GTEST_SKIP() << "it needs NCCL, and a GPU for each of several ranks";
  Form(std::chrono::seconds(2), true);
  ExpectTimeoutWithoutLastRank();
}

TEST_P(GpuTeam, ARankThatStopsInsideACollectiveOpFailsThatStep) {
  if (width == 1) GTEST_SKIP() << "a lone rank waits for none";
  Form(std::chrono::seconds(3));
  OnEachRank(width, [&](uint32_t rank) {
    CollectiveScheduler scheduler(*ranks[rank].team);
    bool held = false;
    auto job = std::async(std::launch::async, [&] {
      return scheduler.Attend({1}, Patiently(), [&](Team& team) {
        held = true;
        return rank == width - 1 ? Status() : team.Exchange({}).status();
      });
    });
    Status stepped;
    while (stepped.ok() && !held) stepped = scheduler.Step();
    EXPECT_EQ(stepped.ok(), rank == width - 1);
    EXPECT_EQ(job.get().ok(), rank == width - 1);
  });
}

TEST_P(GpuTeam, ARequestEndsAtItsDeadlineHoweverCloselyStepsFollow) {
  if (width == 1) GTEST_SKIP() << "a lone rank waits for none";
  Form();
  constexpr int kSteps = 60;
  OnEachRank(width, [&](uint32_t rank) {
    CollectiveScheduler scheduler(*ranks[rank].team);
    auto job = std::async(std::launch::async, [&] {
      return rank > 0 ? Status() : scheduler.Attend({1}, After(milliseconds(70)), [](Team&) { return Status(); });
    });
    // Rank 0 spends all of its time inside steps.
    for (int step = 0; step < kSteps; ++step) {
      if (rank > 0) std::this_thread::sleep_for(milliseconds(50));
      if (step == kSteps - 1) {
        EXPECT_EQ(job.wait_for(milliseconds(0)), std::future_status::ready);
      }
      Must(scheduler.Step());
    }
  });
}

TEST_P(GpuTeam, RanksWithDifferentProfilesEncodeNothing) {
  if (width == 1) GTEST_SKIP() << "a lone rank has one profile";
  Form();
  const auto other =
      ScalarCodec(CodecId::kPredictive, Quality::kHigh, Must(Profile::Make({{77}, "toy", model.tensors()})));
  OnEachRank(width, [&](uint32_t rank) {
    const EncodeJob job = Encode(rank, 1, 0, rank == width - 1 ? other.get() : nullptr).front();
    EXPECT_TRUE(Fails(job.status, Code::kIncompatible, "different profiles"));
  });
}

INSTANTIATE_TEST_SUITE_P(Width, GpuTeam, testing::Values(1, 2, 4, 8), testing::PrintToStringParamName());

}  // namespace
}  // namespace kvtrie::test
