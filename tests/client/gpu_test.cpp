// A client whose KV lies on the GPU, against a real node.
#include "client/parallel/device.h"
#include "common/async/event_loop.h"
#include "kernels/codecs/raw/raw.h"
#include "tests/support/edited.h"
#include "tests/support/gpu_rig.h"
#include "tests/support/page_tables.h"

namespace kvtrie::test {
namespace {

using std::chrono::milliseconds;

class GpuClient : public GpuRig {
 protected:
  // An optional in the body of a long test would cost clang-tidy many seconds.
  ClientOptions OptionsFor(CodecId codec) {
    const bool lossless = codec == CodecId::kRaw || codec == CodecId::kExact;
    ClientOptions options = GpuOptions(lossless ? Quality::kExact : Quality::kHigh);
    options.codec = codec;
    return options;
  }

  static Outcome PutFrom(Client& client, const std::vector<Token>& prompt, const GpuKv& kv,
                         Provenance provenance = {}) {
    return Must(client.Put({{{prompt}, kv.view(), provenance}}, Soon()).get()[0]);
  }

  // Checks the hit against the model's KV.
  Outcome GetOntoGpu(Client& client, const std::vector<Token>& prompt, float tolerance = 0) {
    GpuKv kv(OwnedKv(model.geometry(), static_cast<uint32_t>(prompt.size()), Layout::kPagedFusedTokensFirst));
    Outcome hit = Must(client.Get({{{prompt}, kv.view()}}, Soon()).get()[0]);
    EXPECT_LE(LargestError(kv.Read(), model.Prefill(prompt), {0, hit.tokens}), tolerance);
    return hit;
  }

  std::unique_ptr<Accelerator> OpenAccelerator() {
    const Geometry& geometry = model.geometry();
    return Must(Must(LoadGpuLibrary())->open({TestGpu(), kMiB, geometry, {geometry.whole()}, {geometry.whole()}}));
  }

  // A ring's first frames are copied, while it is being registered.
  void RegisterRing(Client& client) {
    const std::vector<Token> other = ToyModel::Text(9, 16);
    Put(client, other);
    EXPECT_EQ(GetOntoGpu(client, other, ToyModel::Tolerance(Quality::kHigh)).tokens, 16);
    std::this_thread::sleep_for(milliseconds(200));
  }

  std::vector<Token> tokens = ToyModel::Text(1, 290);
};

TEST_F(GpuClient, FramesCrossBetweenGpuAndCpuClientsInEveryCodec) {
  tokens.resize(270);
  uint32_t seed = 0;
  for (const auto& [codec, tolerance] : {std::pair{CodecId::kRaw, 0.0F},
                                         {CodecId::kExact, 0},
                                         {CodecId::kTurbo, 1},
                                         {CodecId::kPredictive, ToyModel::Tolerance(Quality::kHigh)}}) {
    ClientOptions options = OptionsFor(codec);
    const auto writer = Must(Client::Connect(options));
    options.profile.clear();
    const auto reader = Must(Client::Connect(options));

    const std::vector<Token> from_gpu = ToyModel::Text(++seed, codec == CodecId::kTurbo ? 40 : 270);
    EXPECT_EQ(PutFrom(*writer, from_gpu, GpuKv(model.Prefill(from_gpu, Layout::kPagedFused))).tokens, from_gpu.size());
    const Loaded on_cpu = Get(*reader, from_gpu);
    EXPECT_EQ(on_cpu.tokens, from_gpu.size());
    EXPECT_LE(LargestError(on_cpu.kv, model.Prefill(from_gpu), {0, on_cpu.tokens}), tolerance);

    const std::vector<Token> from_cpu = ToyModel::Text(++seed, from_gpu.size());
    Put(*writer, from_cpu);
    EXPECT_EQ(GetOntoGpu(*reader, from_cpu, tolerance).tokens, from_cpu.size());
    EXPECT_EQ(GetOntoGpu(*reader, Branch(from_cpu, 35, 60), tolerance).tokens, 32);
    for (const char* series : {"kvtrie_client_host_frames_total", "kvtrie_client_fallback_frames_total"})
      EXPECT_EQ(CounterValue(*writer, series) + CounterValue(*reader, series), 0);
  }
}

TEST_F(GpuClient, TablesMayHavePagesOfDifferentSizes) {
  const auto client = Must(Client::Connect(OptionsFor(CodecId::kExact)));
  tokens = ToyModel::Text(1, 300);
  GpuKv source(model.Prefill(tokens, Layout::kPagedFused));
  GpuKv target(OwnedKv(model.geometry(), 300, Layout::kPagedFused));
  EXPECT_EQ(Must(client->Put({{{tokens}, WithPagesOfTwoSizes(source.view())}}, Soon()).get()[0]).tokens, 300);
  EXPECT_EQ(Get(*client, tokens).kv.Bits({0, 300}), source.Read().Bits({0, 300}));
  EXPECT_EQ(Must(client->Get({{{tokens}, WithPagesOfTwoSizes(target.view())}}, Soon()).get()[0]).tokens, 300);
  EXPECT_EQ(target.Read().Bits({0, 300}), source.Read().Bits({0, 300}));
}

TEST_F(GpuClient, EveryCodecFollowsTwoPageTablesAndLeavesRowsWithoutPagesAlone) {
  uint32_t seed = 0;
  for (const CodecId codec : {CodecId::kRaw, CodecId::kExact, CodecId::kTurbo, CodecId::kPredictive}) {
    SCOPED_TRACE(++seed);
    const bool lossless = codec == CodecId::kRaw || codec == CodecId::kExact;
    const auto client = Must(Client::Connect(OptionsFor(codec)));
    tokens = ToyModel::Text(seed, 300);

    // The put needs only the second block. Pages are of 12 tokens.
    GpuKv source(model.Prefill(tokens, Layout::kPagedFused));
    const KvView tail = WithoutFirst(252, WithTwoTables(source.view()));
    EXPECT_EQ(Must(client->Put({{{tokens}, tail}}, Soon()).get()[0]).reason.code(), Code::kNotFound);
    Put(*client, Branch(tokens, 256, 256));
    EXPECT_EQ(Must(client->Put({{{tokens}, tail}}, Soon()).get()[0]).tokens, 300);
    const Loaded whole = Get(*client, tokens);
    const float tolerance = codec == CodecId::kTurbo ? 1 : ToyModel::Tolerance(Quality::kHigh);
    EXPECT_LE(LargestError(whole.kv, source.Read(), {0, 300}), lossless ? 0 : tolerance);

    // Only the second table lacks a page in the middle, so the even layers get those rows.
    GpuKv target(OwnedKv(model.geometry(), 300, Layout::kPagedFused));
    KvView view = WithoutFirst(264, WithTwoTables(target.view()));
    view.pages[2 * (276 / 12) + 1] = kNoPage;
    const Outcome hit = Must(client->Get({{{tokens}, view}}, Soon()).get()[0]);
    EXPECT_EQ(hit.tokens, 300);
    EXPECT_LT(hit.bytes, whole.bytes / 2);
    const OwnedKv& read = target.Read();
    EXPECT_TRUE(read.Untouched({0, 264}));
    for (const TokenRange range : {TokenRange{264, 276}, {288, 300}})
      EXPECT_LE(LargestError(read, whole.kv, range), lossless ? 0 : 0.04);
    const Bytes row = read.Bits({280, 281});
    EXPECT_NEAR(read.Row(280)[0], whole.kv.Row(280)[0], 0.04);
    const ByteSpan odd = ByteSpan(row).subspan(2 * model.geometry().Width(0, 1), 2 * model.geometry().Width(1, 2));
    EXPECT_EQ(std::ranges::count(odd, OwnedKv::kUntouched), odd.size());
    for (const char* series : {"kvtrie_client_host_frames_total", "kvtrie_client_fallback_frames_total"})
      EXPECT_EQ(CounterValue(*client, series), 0);
  }
}

TEST_F(GpuClient, AnEngineThatStatesNoRopeGetsTheProfilesOnTheGpu) {
  tokens.resize(100);
  ClientOptions options = GpuOptions(Quality::kHigh);
  const GpuKv source(model.Prefill(tokens));
  const uint64_t usual = PutFrom(*Must(Client::Connect(options)), tokens, source).bytes;
  for (LayerGeometry& layer : options.model.geometry.layers) layer.rope = {};
  const auto client = Must(Client::Connect(options));
  EXPECT_EQ(PutFrom(*client, tokens, source).bytes, usual);
  EXPECT_EQ(GetOntoGpu(*client, tokens, ToyModel::Tolerance(Quality::kHigh)).tokens, 100);
  EXPECT_LE(LargestError(Get(*client, tokens).kv, model.Prefill(tokens), {0, 100}),
            ToyModel::Tolerance(Quality::kHigh));
  for (const char* series : {"kvtrie_client_host_frames_total", "kvtrie_client_fallback_frames_total"})
    EXPECT_EQ(CounterValue(*client, series), 0);
}

TEST_F(GpuClient, WhatTheCodecCannotHoldOrHasDecodedGoesExactly) {
  const auto client = Must(Client::Connect(GpuOptions(Quality::kHigh)));
  OwnedKv kv = model.Prefill(tokens);
  kv.SetRow(280, {INFINITY});
  GpuKv source(std::move(kv));
  EXPECT_EQ(PutFrom(*client, tokens, source, {Quality::kHigh, 20}).tokens, 290);
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_fallback_frames_total"), 1);
  GpuKv target(OwnedKv(model.geometry(), 290));
  EXPECT_EQ(Must(client->Get({{{tokens}, target.view()}}, Soon()).get()[0]).tokens, 290);
  EXPECT_EQ(target.Read().Bits({0, 20}), source.Read().Bits({0, 20}));
  EXPECT_NE(target.Read().Bits({20, 256}), source.Read().Bits({20, 256}));
  EXPECT_EQ(target.Read().Row(280)[0], INFINITY);
}

TEST_F(GpuClient, ACodecWithoutKernelsOrWithoutRoomRunsOnTheHost) {
  Geometry wide = model.geometry();
  wide.layers[0].heads = 12;
  UseModel(ToyModel(wide));
  tokens.resize(40);
  ClientOptions with_profile = GpuOptions(Quality::kHigh);
  with_profile.quality = Quality::kExact;
  ClientOptions cramped = GpuOptions(Quality::kHigh);
  cramped.gpu_memory = 3 * kMiB;
  for (const ClientOptions& options : {with_profile, cramped}) {
    const auto client = Must(Client::Connect(options));
    EXPECT_EQ(PutFrom(*client, tokens, GpuKv(model.Prefill(tokens))).tokens, 40);
    const double encoded = CounterValue(*client, "kvtrie_client_host_frames_total");
    EXPECT_GT(encoded, 0);
    const float tolerance = options.quality == Quality::kExact ? 0 : ToyModel::Tolerance(options.quality);
    EXPECT_EQ(GetOntoGpu(*client, Branch(tokens, 35, 40), tolerance).tokens, 32);
    EXPECT_GT(CounterValue(*client, "kvtrie_client_host_frames_total"), encoded);
  }
}

TEST_F(GpuClient, ItsFramesAreBasesAndItReadsResidualsThroughTheHost) {
  model.Forget();
  ClientOptions options = GpuOptions(Quality::kHigh);
  options.near_duplicates = true;
  const auto client = Must(Client::Connect(options));
  tokens.resize(100);
  PutFrom(*client, tokens, GpuKv(model.Prefill(tokens)));
  const std::vector<Token> edited = Edited(tokens, 0, 2, 3);
  Put(*client, edited);
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_residual_frames_total"), 2);
  EXPECT_EQ(GetOntoGpu(*client, edited, 2 * ToyModel::Tolerance(Quality::kHigh)).tokens, 101);
}

TEST_F(GpuClient, ItWritesResidualsThroughTheHostOnceItsStreamHasWrittenTheKv) {
  model.Forget();
  ClientOptions options = GpuOptions(Quality::kHigh);
  options.near_duplicates = true;
  const auto client = Must(Client::Connect(options));
  tokens.resize(100);
  const uint64_t in_full = PutFrom(*client, tokens, GpuKv(model.Prefill(tokens))).bytes;
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_host_frames_total"), 0);

  const std::vector<Token> edited = Edited(tokens, 0, 2, 3);
  GpuKv final_bytes(model.Prefill(edited));
  const std::shared_ptr<void> stream = NewStream();
  GpuKv kv(OwnedKv(model.geometry(), 101), stream.get());
  QueueDelay(stream.get(), milliseconds(300));
  kv.QueueFill(stream.get(), final_bytes);
  EXPECT_LT(PutFrom(*client, edited, kv).bytes, in_full * 3 / 4);
  for (const char* series : {"kvtrie_client_residual_frames_total", "kvtrie_client_host_frames_total"})
    EXPECT_EQ(CounterValue(*client, series), 2);
  const Loaded hit = Get(*client, edited);
  EXPECT_EQ(hit.tokens, 101);
  EXPECT_LE(LargestError(hit.kv, model.Prefill(edited), {0, 101}), ToyModel::Tolerance(Quality::kHigh));
}

TEST_F(GpuClient, OnlyALossyOneTakesTheProfilesMemoryWhenItOpens) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation counts its memory";
  for (const Quality quality : {Quality::kExact, Quality::kHigh}) {
    const ClientOptions options = GpuOptions(quality);
    const auto client = Must(Client::Connect(options));
    TakePeakGpuBytes();
    Must(client->OpenGpu(TestGpu()));
    const size_t taken = TakePeakGpuBytes();
    EXPECT_EQ(taken > options.gpu_memory / 2, quality == Quality::kHigh) << taken;
  }
}

TEST_F(GpuClient, APutTakesTheBytesThatItsStreamIsStillToWrite) {
  const auto client = Must(Client::Connect(GpuOptions()));
  Must(client->OpenGpu(TestGpu()));
  GpuKv final_bytes(model.Prefill(tokens));
  const std::shared_ptr<void> stream = NewStream();
  GpuKv kv(OwnedKv(model.geometry(), 290), stream.get());
  QueueDelay(stream.get(), milliseconds(400));
  kv.QueueFill(stream.get(), final_bytes);
  EXPECT_EQ(PutFrom(*client, tokens, kv).tokens, 290);
  ExpectHit(*Connect(), tokens, 290);
}

TEST_F(GpuClient, AGetWritesOnlyAfterItsStreamsEarlierWorkAndNeverAfterItsDeadline) {
  const auto client = Must(Client::Connect(GpuOptions()));
  Put(*client, tokens);
  GpuKv stale(GaussianKv(model.geometry(), 290));
  const std::shared_ptr<void> stream = NewStream();
  GpuKv kv(OwnedKv(model.geometry(), 290), stream.get());
  Must(client->OpenGpu(TestGpu()));
  const Deadline deadline = After(milliseconds(100));
  QueueDelay(stream.get(), milliseconds(1000));
  kv.QueueFill(stream.get(), stale);
  const Outcome late = Must(client->Get({{{tokens}, kv.view()}}, deadline).get()[0]);
  EXPECT_EQ(late.tokens, 0);
  EXPECT_EQ(late.reason.code(), Code::kDeadlineExceeded);
  GpuKv other(OwnedKv(model.geometry(), 290), stream.get());
  other.QueueFill(stream.get(), stale);
  EXPECT_EQ(Must(client->Get({{{tokens}, other.view()}}, Soon()).get()[0]).tokens, 290);
  CopyFromGpu(nullptr, 0, stream.get());
  EXPECT_TRUE(other.Read().SameMemory(model.Prefill(tokens)));
  EXPECT_TRUE(kv.Read().SameMemory(stale.Read()));
}

TEST_F(GpuClient, AHandOffTakesEachLayerOnceItsStreamHasWrittenIt) {
  const auto client = Must(Client::Connect(GpuOptions(Quality::kHigh)));
  GpuKv final_bytes(model.Prefill(tokens));
  const std::shared_ptr<void> stream = NewStream();
  GpuKv kv(OwnedKv(model.geometry(), 290), stream.get());
  const auto hand_off = client->BeginHandOff({{tokens}, kv.view()}, Soon());
  EXPECT_TRUE(Must(hand_off->AwaitAnnouncement()));
  Must(hand_off->LayerReady(3));  // Its span also needs the layer before, which is marked later.
  QueueDelay(stream.get(), milliseconds(300));
  kv.QueueFill(stream.get(), final_bytes);
  for (uint32_t layer = 0; layer < 3; ++layer) Must(hand_off->LayerReady(layer));
  EXPECT_EQ(Must(hand_off->Wait()).tokens, 290);
  ExpectHit(*client, tokens, 290);
}

TEST_F(GpuClient, ATransferMayStartOnANewThreadAndEndOnAnother) {
  const auto client = Must(Client::Connect(GpuOptions()));
  GpuKv source(model.Prefill(tokens));
  GpuKv target(OwnedKv(model.geometry(), 290));
  const auto on_new_thread = [](const auto& work) { return std::async(std::launch::async, work).get(); };
  Client::Batch put = on_new_thread([&] { return client->Put({{{tokens}, source.view()}}, Soon()); });
  EXPECT_EQ(Must(on_new_thread([&] { return put.get(); })[0]).tokens, 290);
  Client::Batch get = on_new_thread([&] { return client->Get({{{tokens}, target.view()}}, Soon()); });
  EXPECT_EQ(Must(on_new_thread([&] { return get.get(); })[0]).tokens, 290);
  EXPECT_TRUE(target.Read().SameMemory(source.Read()));
}

TEST_F(GpuClient, AFlippedByteOrSwappedFramesAreNotLoaded) {
  const std::array<std::function<void(std::vector<CaughtFrame>&)>, 2> faults = {
      [](auto& frames) { frames.back().bytes[frames.back().bytes.size() / 2] ^= 1; },
      [](auto& frames) { std::swap(frames.front().bytes, frames.back().bytes); }};
  for (size_t index = 0; index < faults.size(); ++index) {
    Put(*Connect(), tokens);
    const Outcome hit = GetOntoGpu(*Connect(GpuOptions(), {.fetched = faults.at(index)}), tokens);
    EXPECT_EQ(hit.tokens, index == 0 ? 256 : 0);
    EXPECT_EQ(hit.reason.code(), Code::kDamaged);
  }
}

TEST_F(GpuClient, ADamagedFrameThatARingHasUploadedTouchesNoPage) {
  const auto flip = [](Bytes& frame) { frame[frame.size() / 2] ^= 1; };
  Put(*Connect(GpuOptions(), {.sent = flip}), tokens);
  GpuKv target(OwnedKv(model.geometry(), 290));
  const auto client = Connect(GpuOptions(), {.transport = TransportChoice::kAuto});
  RegisterRing(*client);
  EXPECT_EQ(Must(client->Get({{{tokens}, target.view()}}, Soon()).get()[0]).reason.code(), Code::kDamaged);
  EXPECT_TRUE(target.Read().Untouched({0, 290}));
}

TEST_F(GpuClient, FramesTooLargeForThePoolsCrossByEveryTransport) {
  ClientOptions options = GpuOptions();
  options.gpu_memory = 100 * model.geometry().BytesOf(model.geometry().whole(), kBlockTokens);
  uint32_t seed = 0;
  for (const TransportChoice transport : {TransportChoice::kAuto, TransportChoice::kTcp, TransportChoice::kGrpc}) {
    const auto client = Connect(options, {.transport = transport});
    tokens = ToyModel::Text(++seed, 290);
    EXPECT_EQ(PutFrom(*client, tokens, GpuKv(model.Prefill(tokens))).tokens, 290);
    EXPECT_EQ(GetOntoGpu(*client, tokens).tokens, 290);
  }
}

TEST_F(GpuClient, AnUploadComesBackToTheHostIfItsProfileDoesNotFit) {
  Geometry wide = model.geometry();
  wide.layers[0].heads = 12;
  UseModel(ToyModel(wide));
  ClientOptions cramped = GpuOptions(Quality::kHigh);
  cramped.gpu_memory = 3 * kMiB;
  const auto client = Connect(cramped, {.transport = TransportChoice::kAuto});
  RegisterRing(*client);
  tokens.resize(272);
  Put(*client, tokens);
  GpuKv target(OwnedKv(wide, 272, Layout::kPagedFused));
  const KvView last_block = WithoutFirst(264, target.view());
  EXPECT_EQ(Must(client->Get({{{tokens}, last_block}}, Soon()).get()[0]).tokens, 272);
  EXPECT_LE(LargestError(target.Read(), model.Prefill(tokens), {264, 272}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_GT(CounterValue(*client, "kvtrie_client_host_frames_total"), 0);
}

TEST_F(GpuClient, ARingStaysMappedUntilItIsUnregistered) {
  auto first = OpenAccelerator();
  const auto second = OpenAccelerator();
  Bytes memory(8192);
  const ByteSpan frame = ByteSpan(memory).first(1000);
  std::atomic<size_t> unmapped = 0;
  const auto map = [&] { return SharedBytes{memory, {memory.data(), [&](const uint8_t* /*ring*/) { ++unmapped; }}}; };
  const auto uploads = [&](Accelerator& gpu, const SharedBytes& ring) {
    return Eventually([&] { return gpu.fetch_memory()->BeginUpload(frame, ring) != nullptr; });
  };

  SharedBytes ring = map();
  EXPECT_FALSE(first->fetch_memory()->BeginUpload(frame, ring));  // It does not wait for the driver.
  EXPECT_TRUE(uploads(*first, ring));
  ring = {};
  const std::shared_ptr<FrameMemory> late = first->fetch_memory();
  first.reset();
  EXPECT_EQ(unmapped, 1);
  EXPECT_FALSE(late->BeginUpload(frame, map()));

  // No memory can be registered twice, so each of these shows that the one before was unregistered.
  for (const size_t so_far : {size_t{3}, size_t{4}}) {
    EXPECT_TRUE(uploads(*second, map()));
    EXPECT_TRUE(Eventually([&] { return unmapped == so_far; }));
  }
}

TEST_F(GpuClient, PutsThatHoldAllOfTheirPinnedMemoryGoOnWithCopiesAndLeaveGetsTheirs) {
  auto gpu = OpenAccelerator();
  const GpuKv source(model.Prefill(tokens));
  const KvSlice slice = source.Slice({0, 8}, model.geometry().Layers(0, 1));
  std::vector<EncodeJob> jobs(kMiB / 16 / model.geometry().BytesOf(slice.part, 8),
                              {.slice = slice, .out = {1, 2, 3}, .seal_bytes = 5});
  gpu->Encode(RawCodec().spec(), jobs, Soon());
  EXPECT_TRUE(gpu->fetch_memory()->Take(jobs.back().out.size()).owner);
  gpu.reset();
  Must(jobs.back().status);
  EXPECT_FALSE(jobs.back().pinned.owner);
  const ByteSpan pinned = jobs.front().pinned.span;
  ASSERT_EQ(pinned.size(), jobs.back().out.size() + 5);
  EXPECT_TRUE(std::ranges::equal(pinned.first(pinned.size() - 5), jobs.back().out));
}

TEST_F(GpuClient, ALargeGetComesInSeveralStreamsAndEndsAtTheFirstBlockThatOneLoses) {
  tokens = ToyModel::Text(1, size_t{4} * kBlockTokens);
  Put(*Connect(), tokens);
  ClientOptions options = GpuOptions();
  options.gpu_memory = 128 * model.geometry().BytesOf(model.geometry().whole(), 4 * kBlockTokens);  // Two batches.
  std::atomic<size_t> fetches = 0;
  const Meddling counting = {.before_transfer = [&] { ++fetches; }, .transport = TransportChoice::kAuto};
  EXPECT_EQ(GetOntoGpu(*Connect(options, counting), tokens).tokens, tokens.size());
  EXPECT_EQ(fetches, std::min<size_t>(2, EventLoop::SharedCount()));

  const auto spoil_third_block = [](std::vector<CaughtFrame>& frames) {
    for (CaughtFrame& frame : frames) frame.bytes.back() ^= frame.matched_end == 3 * kBlockTokens ? 1 : 0;
  };
  const Outcome hit = GetOntoGpu(*Connect(options, {.fetched = spoil_third_block}), tokens);
  EXPECT_EQ(hit.tokens, 2 * kBlockTokens);
  EXPECT_EQ(hit.reason.code(), Code::kDamaged);
}

TEST_F(GpuClient, WhatTheDiskCannotGiveIsNotLoaded) {
  Put(*Connect(), tokens);
  StopNode();
  for (const auto& file : std::filesystem::recursive_directory_iterator(settings.data_dirs[0])) {
    if (file.path().extension() != ".region") continue;
    std::fstream(file.path(), std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(file.file_size() / 2))
        << "spoilt";
  }
  StartNode();
  EXPECT_EQ(GetOntoGpu(*Must(Client::Connect(GpuOptions())), tokens).tokens, 0);
}

TEST_F(GpuClient, AFailedDeviceCopyIsNotLoadedOrStoredAndIsNotTheNodesFault) {
  if (!IsEmulated()) GTEST_SKIP() << "only the emulation can fail a copy";
  const auto client = Must(Client::Connect(GpuOptions()));
  Put(*client, tokens);
  const std::vector<Token> others = ToyModel::Text(2, 40);
  const GpuKv source(model.Prefill(others));
  FailPinnedCopies(true);
  const Outcome hit = GetOntoGpu(*client, tokens);
  EXPECT_EQ(hit.tokens, 0);
  EXPECT_TRUE(Fails(hit.reason, Code::kUnavailable, "the GPU failed to copy"));
  EXPECT_TRUE(Fails(PutFrom(*client, others, source).reason, Code::kUnavailable, "the GPU failed to copy"));
  FailPinnedCopies(false);
  EXPECT_EQ(Stored(*client, others), 0);
  EXPECT_EQ(GetOntoGpu(*client, tokens).tokens, 290);
}

TEST_F(GpuClient, AViewThatIsNotWhereItSaysIsRefused) {
  const auto client = Must(Client::Connect(GpuOptions()));
  const OwnedKv host = model.Prefill(tokens);
  KvView view = host.view();
  view.gpu = {TestGpu()};
  EXPECT_TRUE(Fails(client->Put({{{tokens}, view}}, Soon()).get()[0], Code::kInvalidArgument, "does not lie on GPU"));
  view.gpu = {TestGpu() + 1};
  EXPECT_TRUE(Fails(client->Get({{{tokens}, view}}, Soon()).get()[0], Code::kInvalidArgument, "needs another"));
}

}  // namespace
}  // namespace kvtrie::test
