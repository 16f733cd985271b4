// Teams of tensor-parallel clients, against a real node. Their collectives pass through the CPU.
#include <barrier>
#include <climits>

#include "tests/support/cpu_collective.h"
#include "tests/support/edited.h"
#include "tests/support/gpu_rig.h"
#include "tests/support/page_tables.h"
#include "tests/support/share_of.h"

namespace kvtrie::test {
namespace {

using std::chrono::milliseconds;

constexpr float kTolerance = 0.14F;

class GpuRanks : public GpuRig, public testing::WithParamInterface<uint32_t> {
 protected:
  GpuRanks() { UseModel(ToyModel(EightHeads())); }

  // Only a writer has the profile.
  void Form(Quality quality, bool writes, milliseconds timeout = std::chrono::minutes(1),
            const Meddling& last_ranks = {}) {
    collectives = CpuCollectives(width);
    clients = std::vector<std::unique_ptr<Client>>(width);
    OnEachRank(width, [&](uint32_t rank) {
      ClientOptions options = GpuOptions(quality);
      if (!writes) options.profile.clear();
      options.rank = RankOf(rank);
      options.team_timeout = timeout;
      if (adjust) adjust(options);
      clients[rank] = Connect(options, rank == width - 1 ? last_ranks : Meddling());
      Must(clients[rank]->JoinTeam(TestGpu(), collectives[rank], Soon()));
    });
  }

  [[nodiscard]] Rank RankOf(uint32_t rank) const { return {rank, width, layers}; }

  // Runs each rank's work beside an engine that steps until all are done.
  void WhileStepping(const std::function<void(uint32_t)>& work) {
    std::atomic<uint32_t> working = width;
    bool more = true;
    std::barrier step(width, [&]() noexcept { more = working > 0; });
    OnEachRank(width, [&](uint32_t rank) {
      std::future<void> own = std::async(std::launch::async, [&] {
        const std::shared_ptr<void> done(nullptr, [&](void*) { --working; });
        work(rank);
      });
      while (more) {
        if (counts_calls) FailGpuCall(INT_MAX);
        Must(clients[rank]->Step());
        if (const int calls = counts_calls ? INT_MAX - FailGpuCall(0) : 0; calls > 0 && rank == 0)
          step_calls.push_back(calls);
        std::this_thread::sleep_for(milliseconds(5));
        step.arrive_and_wait();
      }
      own.get();
    });
  }

  Outcome PutShare(uint32_t rank, const OwnedKv& whole, uint64_t id, Provenance provenance = {}) {
    const GpuKv kv(ShareOf(whole, RankOf(rank)));
    return Must(clients[rank]
                    ->Put({{.prompt = {tokens}, .kv = kv.view(), .provenance = provenance, .write_id = id}}, Soon())
                    .get()[0]);
  }

  // Checks the hit against the rank's share.
  Outcome GetShare(uint32_t rank, const OwnedKv& whole, uint64_t id, float tolerance = kTolerance) {
    const OwnedKv expected = ShareOf(whole, RankOf(rank));
    GpuKv kv(OwnedKv(expected.geometry(), whole.view().tokens, Layout::kPagedFused));
    Outcome hit =
        Must(clients[rank]->Get({{.prompt = {tokens}, .destination = kv.view(), .read_id = id}}, Soon()).get()[0]);
    EXPECT_LE(LargestError(kv.Read(), expected, {0, hit.tokens}), tolerance);
    return hit;
  }

  uint32_t width = GetParam();
  std::vector<uint32_t> layers;
  std::vector<Token> tokens = ToyModel::Text(1, 270);
  std::function<void(ClientOptions&)> adjust;
  bool counts_calls = false;
  std::vector<int> step_calls;  // The copies, products and launches that each of rank 0's steps has queued.
  std::vector<std::shared_ptr<Collective>> collectives;
  std::vector<std::unique_ptr<Client>> clients;
};

// For what is the same at every width past one.
class GpuPair : public GpuRanks {
 protected:
  // Of a model so narrow that a prompt of several waves is quick.
  OwnedKv StoreLongPrompt(uint32_t length) {
    const Geometry narrow = {DType::kBFloat16, {{1, 4, 0}}};
    adjust = [narrow](ClientOptions& options) {
      options.model.geometry = narrow;
      options.codec = CodecId::kRaw;
    };
    ClientOptions options = Options();
    adjust(options);
    tokens = ToyModel::Text(1, length);
    OwnedKv whole = GaussianKv(narrow, length);
    EXPECT_EQ(Put(*Must(Client::Connect(options)), tokens, whole).tokens, length);
    return whole;
  }

  static constexpr uint32_t kWaveTokens = 2 * 64 * kBlockTokens;
};

TEST_P(GpuRanks, WriteOnePredictiveFrameTogetherAndFetchEachOnce) {
  const OwnedKv whole = model.Prefill(tokens);
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 7).tokens, 270); });
  EXPECT_EQ(CounterValue(*clients[0], "kvtrie_client_fallback_frames_total"), 0);
  const auto alone = ConnectReader(Quality::kHigh);
  ExpectHit(*alone, tokens, 270);

  Form(Quality::kHigh, false);
  std::atomic<uint64_t> bytes = 0;
  WhileStepping([&](uint32_t rank) {
    const Outcome hit = GetShare(rank, whole, 7);
    EXPECT_EQ(hit.tokens, 270) << hit.reason.message();
    bytes += hit.bytes;
  });
  EXPECT_EQ(bytes, Get(*alone, tokens).bytes);
}

// Each takes up a published profile in its own time.
TEST_P(GpuPair, StoreExactlyUntilAllHaveTheProfile) {
  for (const uint32_t with_profile : {width, 0U, 1U}) {
    tokens = ToyModel::Text(with_profile + 1, 60);
    const OwnedKv whole = model.Prefill(tokens);
    adjust = [with_profile](ClientOptions& options) {
      if (options.rank.tensor_rank != with_profile) options.profile.clear();
    };
    Form(Quality::kHigh, true);
    WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 1).tokens, 60); });
    EXPECT_EQ(Get(*ConnectReader(Quality::kHigh), tokens).kv.Bits({0, 60}), whole.Bits({0, 60}));
  }
}

TEST_P(GpuRanks, ShareScaledFloat8WithAReaderOnTheHost) {
  UseModel(ToyModel(ScaledFloat8(EightHeads())));
  tokens.resize(60);
  const OwnedKv whole = model.Prefill(tokens);
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 1).tokens, 60); });
  EXPECT_EQ(CounterValue(*clients[0], "kvtrie_client_fallback_frames_total"), 0);
  ExpectHit(*ConnectReader(Quality::kHigh), tokens, 60);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, whole, 2, 2 * kTolerance).tokens, 60); });
}

TEST_P(GpuRanks, SendByHeadsWhatTheCodecCannotHoldOrHasDecoded) {
  tokens.resize(60);
  OwnedKv whole = model.Prefill(tokens);
  whole.SetRow(50, {NAN});
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 1, {Quality::kHigh, 16}).tokens, 60); });
  const Loaded hit = Get(*ConnectReader(Quality::kHigh), tokens);
  ASSERT_EQ(hit.tokens, 60);
  EXPECT_EQ(hit.kv.Bits({0, 16}), whole.Bits({0, 16}));
  EXPECT_TRUE(std::isnan(hit.kv.Row(50)[0]));
  tokens.resize(48);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, model.Prefill(tokens), 1).tokens, 48); });
}

TEST_P(GpuRanks, ReadResidualsEachByItself) {
  model.Forget();
  ClientOptions options = Options(Quality::kHigh);
  options.near_duplicates = true;
  const auto writer = Must(Client::Connect(options));
  tokens.resize(100);
  Put(*writer, tokens);
  tokens = Edited(tokens, 0, 2, 3);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*writer, tokens, whole);
  EXPECT_EQ(CounterValue(*writer, "kvtrie_client_residual_frames_total"), 2);
  Form(Quality::kHigh, false);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, whole, 1, 2 * kTolerance).tokens, 101); });
}

TEST_P(GpuRanks, FetchLatentsOnceAndShareThem) {
  UseModel(ToyModel(Latents()));
  tokens = ToyModel::Text(1, 520);
  const OwnedKv whole = model.Prefill(tokens);
  Form(Quality::kExact, true);
  std::atomic<uint64_t> sent = 0;
  std::atomic<uint64_t> fetched = 0;
  OnEachRank(width, [&](uint32_t rank) { sent += PutShare(rank, whole, 1).bytes; });
  WhileStepping([&](uint32_t rank) {
    const Outcome hit = GetShare(rank, whole, 1, 0);
    EXPECT_EQ(hit.tokens, 520);
    fetched += hit.bytes;
  });
  EXPECT_EQ(fetched, sent);
}

// The last rank's node gives it nothing, so the hit ends before the first block that is its turn.
TEST_P(GpuRanks, OneRanksMissEndsTheHitOnAll) {
  UseModel(ToyModel(Latents()));
  tokens = ToyModel::Text(1, size_t{256} * width + 20);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*ConnectRaw(), tokens, whole);
  Form(Quality::kExact, false, std::chrono::minutes(1), {.fetched = [](auto& frames) { frames.clear(); }});
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, whole, 1, 0).tokens, 256 * (width - 1)); });
  tokens = ToyModel::Text(2, 20);
  WhileStepping(
      [&](uint32_t rank) { EXPECT_EQ(GetShare(rank, model.Prefill(tokens), 2).reason.code(), Code::kNotFound); });
}

TEST_P(GpuRanks, OneRanksFullQueueOrWrongRequestKeepsNoneWaiting) {
  if (width == 1) GTEST_SKIP() << "a lone rank waits for none";
  tokens.resize(20);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*Connect(Quality::kHigh), tokens);
  Form(Quality::kHigh, true);

  // Requests that the other ranks never make fill the last rank's queue.
  const GpuKv own(ShareOf(whole, RankOf(width - 1)));
  std::vector<Client::Batch> stuck;
  for (uint64_t id = 100; stuck.size() < Client::kMaxBlockingCalls; ++id)
    stuck.push_back(clients.back()->Get({{.prompt = {tokens}, .destination = own.view(), .read_id = id}},
                                        After(std::chrono::seconds(3))));
  const Outcome turned_away = GetShare(width - 1, whole, 1);
  EXPECT_EQ(turned_away.reason.code(), Code::kExhausted);
  WhileStepping([&](uint32_t rank) {
    if (rank == width - 1) {
      EXPECT_FALSE(clients[rank]->Put({{.prompt = {{1, 2}}, .kv = own.view(), .write_id = 2}}, Soon()).get()[0].ok());
      for (Client::Batch& call : stuck) EXPECT_EQ(Must(call.get()[0]).reason.code(), Code::kDeadlineExceeded);
    } else {
      EXPECT_TRUE(Fails(GetShare(rank, whole, 1).reason, Code::kUnavailable, "dropped"));
      const Outcome put = PutShare(rank, whole, 2);
      EXPECT_TRUE(rank == 0 || Fails(put.reason, Code::kUnavailable, "dropped"));
    }
  });
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, whole, 3).tokens, 20); });
}

TEST_P(GpuRanks, AfterOneRanksTimeoutEachGoesOnAlone) {
  if (width == 1) GTEST_SKIP() << "a lone rank waits for none";
  tokens.resize(20);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*Connect(Quality::kHigh), tokens);
  Form(Quality::kHigh, true, milliseconds(300));
  OnEachRank(width - 1, [&](uint32_t rank) {
    auto hit = std::async(std::launch::async, [&] { return GetShare(rank, whole, 1); });
    EXPECT_TRUE(Fails(clients[rank]->Step(), Code::kUnavailable, "in time"));
    EXPECT_EQ(hit.get().tokens, 20);
  });
  while (clients.back()->Step().ok()) {
  }
  tokens = ToyModel::Text(2, 20);
  OnEachRank(width, [&](uint32_t rank) { Must(PutShare(rank, model.Prefill(tokens), 2).reason); });
  EXPECT_EQ(Get(*ConnectReader(Quality::kHigh), tokens).kv.Bits({0, 20}), model.Prefill(tokens).Bits({0, 20}));
}

TEST_P(GpuRanks, StagesHandOffTheirSpansAndAHandOffThatOneRankGivesUpEnds) {
  tokens.resize(40);
  const OwnedKv whole = model.Prefill(tokens);
  for (const std::vector<uint32_t>& stage : {std::vector{0U, 1U}, {2, 3}}) {
    layers = stage;
    Form(Quality::kHigh, true);
    for (const uint64_t id : {1U, 2U}) {
      WhileStepping([&](uint32_t rank) {
        const GpuKv kv(ShareOf(whole, RankOf(rank)));
        const auto hand_off = clients[rank]->BeginHandOff(
            {.prompt = {tokens}, .kv = kv.view(), .write_id = id == 1 ? stage[0] + 10 : id}, Soon());
        Must(hand_off->AwaitAnnouncement());
        id == 1 && rank == width - 1 ? hand_off->Cancel() : hand_off->AllReady();
        EXPECT_EQ(Must(hand_off->Wait()).reason.ok(), id == 2);
      });
    }
  }
  const auto reader = ConnectReader(Quality::kHigh);
  ExpectHit(*reader, tokens, 40);
  EXPECT_NE(Get(*reader, tokens).kv.Bits({1, 40}), whole.Bits({1, 40}));
}

TEST_P(GpuPair, AReadBeginsAtTheFirstBlockThatHasPages) {
  tokens.resize(300, 7);
  const OwnedKv whole = model.Prefill(tokens);
  const uint64_t stored = Put(*Connect(Quality::kHigh), tokens).bytes;
  Form(Quality::kHigh, true);
  std::atomic<uint64_t> bytes = 0;
  WhileStepping([&](uint32_t rank) {
    const OwnedKv expected = ShareOf(whole, RankOf(rank));
    GpuKv kv(OwnedKv(expected.geometry(), 300, Layout::kPagedFused));
    const auto get = [&](uint32_t left_out, uint64_t id) {
      const KvView view = WithoutFirst(left_out, WithTwoTables(kv.view()));
      return Must(clients[rank]->Get({{.prompt = {tokens}, .destination = view, .read_id = id}}, Soon()).get()[0]);
    };
    const Outcome hit = get(264, 1);
    EXPECT_EQ(hit.tokens, 300) << hit.reason.message();
    EXPECT_TRUE(kv.Read().Untouched({0, 264}));
    EXPECT_LE(LargestError(kv.Read(), expected, {264, 300}), kTolerance);
    bytes += hit.bytes;

    // Rank 0 would not fetch the first block, which is its turn, for the others.
    if (rank > 0) {
      EXPECT_EQ(get(0, 2).tokens, 0);
    } else {
      get(264, 2);
    }
  });
  EXPECT_LT(bytes, stored / 2);
}

TEST_P(GpuPair, RanksWithDifferentProfilesStoreLosslessly) {
  tokens.resize(40);
  const OwnedKv whole = model.Prefill(tokens);
  const std::filesystem::path other = folder.path() / "other.kvprofile";
  model.Fill("padding", 8, uint8_t{2});
  std::ofstream(other) << AsText(SafetensorsOf(model.tensors(), ToyModel::kCheckpoint));
  adjust = [&](ClientOptions& options) {
    if (options.rank.tensor_rank == 1) options.profile = other;
  };
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 1).tokens, 40); });
  EXPECT_EQ(Get(*ConnectReader(Quality::kHigh), tokens).kv.Bits({0, 40}), whole.Bits({0, 40}));
}

// So little memory also spreads the frames that go by heads over several collective ops.
TEST_P(GpuPair, WithoutRoomForTheProfileRanksStoreLosslesslyAndReadAlone) {
  Geometry wide = EightHeads();
  wide.layers[0].heads = 64;
  UseModel(ToyModel(wide));
  tokens.resize(40);
  const OwnedKv whole = model.Prefill(tokens);
  adjust = [](ClientOptions& options) { options.gpu_memory = 3 * kMiB; };
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, whole, 1).tokens, 40); });
  EXPECT_EQ(Get(*ConnectReader(Quality::kHigh), tokens).kv.Bits({0, 40}), whole.Bits({0, 40}));

  tokens = ToyModel::Text(2, 40);
  Put(*Connect(Quality::kHigh), tokens);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, model.Prefill(tokens), 1).tokens, 40); });
  EXPECT_GT(CounterValue(*clients[1], "kvtrie_client_host_frames_total"), 0);
}

TEST_P(GpuPair, ARequestThatOneRankRefusesOrHasOnItsHostLeavesTheRestOfTheBatch) {
  tokens.resize(20);
  const OwnedKv whole = model.Prefill(tokens);
  Form(Quality::kHigh, true);
  WhileStepping([&](uint32_t rank) {
    const OwnedKv on_host = ShareOf(whole, RankOf(rank));
    const GpuKv kv(ShareOf(whole, RankOf(rank)));
    std::vector<PutRequest> puts = {
        {.prompt = {Branch(tokens, 0, rank == 1 ? 19 : 20)}, .kv = kv.view(), .write_id = 1},
        {.prompt = {tokens}, .kv = kv.view(), .write_id = 2}};
    const std::vector<Result<Outcome>> put = clients[rank]->Put(std::move(puts), Soon()).get();
    EXPECT_TRUE(rank == 1 ? !put[0].ok() : Fails(Must(put[0]).reason, Code::kUnavailable, "dropped"));
    EXPECT_EQ(Must(put[1]).tokens, 20);

    std::vector<GetRequest> gets = {
        {.prompt = {Branch(tokens, 20, 20 + rank)}, .destination = kv.view(), .read_id = 1},
        {.prompt = {tokens}, .destination = rank == 1 ? on_host.view() : kv.view(), .read_id = 2},
        {.prompt = {tokens}, .destination = kv.view(), .read_id = 3}};
    const std::vector<Result<Outcome>> got = clients[rank]->Get(std::move(gets), Soon()).get();
    EXPECT_TRUE(rank == 1 ? !got[0].ok() : Fails(Must(got[0]).reason, Code::kUnavailable, "dropped"));
    EXPECT_EQ(Must(got[1]).tokens, rank == 1 ? 20 : 0);
    EXPECT_EQ(Must(got[2]).tokens, 20);
  });
}

TEST_P(GpuPair, ALongReadTakesSeveralWavesAndEndsWhereTheStoredPrefixDoes) {
  constexpr uint32_t kStored = 2 * kWaveTokens + 2 * kBlockTokens + 32;
  const OwnedKv whole = StoreLongPrompt(kStored);
  tokens = Branch(tokens, kStored, 3 * kWaveTokens + 100);
  Form(Quality::kExact, false);
  WhileStepping([&](uint32_t rank) {
    GpuKv kv(OwnedKv(whole.geometry(), static_cast<uint32_t>(tokens.size()), Layout::kPagedFused));
    const Outcome hit =
        Must(clients[rank]->Get({{.prompt = {tokens}, .destination = kv.view(), .read_id = 1}}, Soon()).get()[0]);
    EXPECT_EQ(hit.tokens, kStored);
    EXPECT_EQ(hit.reason.code(), Code::kNotFound);
    EXPECT_TRUE(kv.Read().Bits({0, kStored}) == whole.Bits({0, kStored}));
  });
}

TEST_P(GpuPair, AReadThatHasEndedStopsFetchingAhead) {
  const OwnedKv whole = StoreLongPrompt(2 * kWaveTokens);
  std::atomic<int> frames = 0;
  const auto slow_second_wave = [&](const Address& /*sender*/) {
    if (++frames > 64) std::this_thread::sleep_for(milliseconds(200));
  };
  Form(Quality::kExact, false, std::chrono::minutes(1), {.on_frame = slow_second_wave});
  WhileStepping([&](uint32_t rank) {
    const GpuKv kv(OwnedKv(whole.geometry(), rank == 0 ? 1 : whole.view().tokens));
    const Result<Outcome> hit =
        clients[rank]->Get({{.prompt = {tokens}, .destination = kv.view(), .read_id = 1}}, Soon()).get()[0];
    EXPECT_TRUE(rank == 0 ? !hit.ok() : Fails(Must(hit).reason, Code::kUnavailable, "dropped"));
  });
  EXPECT_LT(frames, 100);
}

// The last rank gathers the step's lists, and stops at the collective op's first collective.
TEST_P(GpuPair, AfterATimeoutInsideACollectiveOpAReadGoesOnAlone) {
  tokens.resize(20);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*Connect(Quality::kHigh), tokens);
  Form(Quality::kHigh, true, milliseconds(1000));
  OnEachRank(width, [&](uint32_t rank) {
    auto hit = std::async(std::launch::async, [&] { return GetShare(rank, whole, 1); });
    Status stepped;
    while (stepped.ok()) {
      if (rank == width - 1) BreakAfter(*collectives[rank], 1);
      stepped = clients[rank]->Step();
    }
    EXPECT_EQ(hit.get().tokens, 20);
  });
}

TEST_P(GpuPair, StepsLaunchNoKernelForAGetOrForFramesThatGoByHeads) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation counts calls";
  constexpr int kExchange = 2;  // A copy each way.
  const OwnedKv whole = model.Prefill(tokens);
  Put(*Connect(Quality::kHigh), tokens);
  Form(Quality::kHigh, false);
  counts_calls = true;
  WhileStepping([](uint32_t /*rank*/) {});
  const int idle = step_calls.at(0);

  // The listings, the room, and a copy for each span of rank 0's block.
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(GetShare(rank, whole, 1).tokens, 270); });
  EXPECT_EQ(std::ranges::max(std::exchange(step_calls, {})), idle + 2 * kExchange + 2);

  // The frames, in two pieces.
  tokens = ToyModel::Text(2, 270);
  WhileStepping([&](uint32_t rank) { EXPECT_EQ(PutShare(rank, model.Prefill(tokens), 2).tokens, 270); });
  EXPECT_EQ(std::ranges::max(step_calls), idle + 2 * kExchange);
}

TEST_P(GpuPair, AWaveThatDoesNotFitIsGatheredOverSeveralSteps) {
  const OwnedKv whole = StoreLongPrompt(2 * kWaveTokens);
  adjust = [narrow = adjust](ClientOptions& options) {
    narrow(options);
    options.gpu_memory = kMiB;
  };
  Form(Quality::kExact, false);
  std::atomic<uint64_t> bytes = 0;
  WhileStepping([&](uint32_t rank) {
    const Outcome hit = GetShare(rank, whole, 1, 0);
    EXPECT_EQ(hit.tokens, 2 * kWaveTokens);
    bytes += hit.bytes;
  });
  EXPECT_LT(bytes, 3 * whole.Bits({0, 2 * kWaveTokens}).size() / 2) << "the ranks have read alone";
}

// The first block is rank 0's to fetch, so the other finds out only after the step that gathers it.
TEST_P(GpuPair, AFrameThatOneRankCannotDecodeEndsTheHitOnAll) {
  tokens.resize(20);
  Put(*Connect(Quality::kHigh), tokens);
  adjust = [](ClientOptions& options) {
    if (options.rank.tensor_rank == 1) options.checkpoint = "another";
  };
  Form(Quality::kHigh, false);
  WhileStepping([&](uint32_t rank) {
    const Outcome hit = GetShare(rank, model.Prefill(tokens), 1);
    EXPECT_EQ(hit.tokens, 0);
    EXPECT_TRUE(Fails(hit.reason, Code::kUnavailable, "a rank has nothing"));
  });
}

TEST_P(GpuPair, ALayerwiseGetNeedsNoStep) {
  tokens.resize(40);
  const OwnedKv whole = model.Prefill(tokens);
  Put(*Connect(Quality::kHigh), tokens);
  Form(Quality::kHigh, false);
  for (const Layout layout : {Layout::kPagedFused, Layout::kHeadsFirst}) {
    const OwnedKv expected = ShareOf(whole, RankOf(1));
    GpuKv kv(OwnedKv(expected.geometry(), 40, layout));
    const auto get =
        clients[1]->BeginLayerwiseGet({.prompt = {tokens}, .destination = kv.view(), .read_id = 1}, Soon());
    EXPECT_EQ(Must(get->AwaitLayer(3)), 40);
    EXPECT_LE(LargestError(kv.Read(), expected, {0, 40}), kTolerance);
  }
}

TEST_P(GpuPair, AStepComesAfterEveryStreamOfTheEngine) {
  Form(Quality::kExact, false);
  const std::array streams = {NewStream(), NewStream()};
  for (const std::shared_ptr<void>& busy : streams) {
    const auto start = Clock::now();
    QueueDelay(busy.get(), milliseconds(200));
    OnEachRank(width, [&](uint32_t rank) {
      Must(clients[rank]->Step(streams[0].get()));
      EXPECT_GE(Clock::now() - start, milliseconds(200));
    });
  }
}

TEST_P(GpuPair, AnotherStreamThatOutlastsTheTimeoutBreaksUpTheTeam) {
  Form(Quality::kExact, false, milliseconds(100));
  const std::array streams = {NewStream(), NewStream()};
  QueueDelay(streams[1].get(), milliseconds(1500));
  OnEachRank(width, [&](uint32_t rank) {
    EXPECT_TRUE(Fails(clients[rank]->Step(streams[0].get()), Code::kUnavailable, "other streams"));
  });
}

TEST_P(GpuPair, AHandOffThatHasEndedMayOutliveItsClient) {
  Form(Quality::kExact, true);
  const GpuKv kv(ShareOf(model.Prefill(tokens), RankOf(0)));
  const auto hand_off = clients[0]->BeginHandOff({.prompt = {{1, 2}}, .kv = kv.view(), .write_id = 1}, Soon());
  EXPECT_FALSE(hand_off->Wait().ok());
  clients.clear();
  hand_off->AllReady();
}

INSTANTIATE_TEST_SUITE_P(Width, GpuRanks, testing::Values(1, 2, 4, 8), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Width, GpuPair, testing::Values(2), testing::PrintToStringParamName());

}  // namespace
}  // namespace kvtrie::test
