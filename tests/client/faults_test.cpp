// Whatever happens between a client and a node, a read gives the right KV or less of it.
#include <thread>

#include "client/core/frame_encoder.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/registry.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

constexpr const char* kFailures = "kvtrie_client_failures_total";

using Frames = std::vector<CaughtFrame>;

class Faults : public Rig {
 protected:
  Frames FetchAll(Quality quality, const std::vector<Token>& prompt) {
    Frames all;
    Get(*ConnectReader(quality, {.fetched = [&all](Frames& frames) { all = frames; }}), prompt);
    return all;
  }

  // With three blocks of two frames stored, a reader that gets `meddle`d frames must keep just the first block.
  void ExpectOnlyFirstBlock(const std::function<void(Frames&)>& meddle, const std::string& cause,
                            bool is_evicted = false) {
    const auto writer = Connect(Quality::kHigh);
    Put(*writer, tokens);
    const auto reader = ConnectReader(Quality::kHigh, {.fetched = meddle});
    const Loaded hit = Get(*reader, tokens);
    EXPECT_TRUE(Fails(hit.reason, Code::kDamaged, cause));
    EXPECT_EQ(hit.tokens, 256);
    EXPECT_LT(LargestError(hit.kv, model.Prefill(tokens), {0, 256}), ToyModel::Tolerance(Quality::kHigh));
    EXPECT_EQ(CounterValue(*reader, kFailures, "damaged"), 1);
    EXPECT_THAT(Log(), testing::HasSubstr("get stopped at token 256 of 700 (damaged)"));

    // The node's own frames are sound, whatever the reader has reported.
    EXPECT_EQ(node->metrics().integrity_failures.Value(), 0);
    EXPECT_EQ(Put(*writer, tokens).bytes > 0, is_evicted);
    ExpectHit(*writer, tokens, 700);
  }

  std::vector<Token> tokens = ToyModel::Text(1, 700);
};

TEST_F(Faults, AByteFlippedOnTheWayEndsTheHit) {
  ExpectOnlyFirstBlock([](Frames& frames) { frames[3].bytes[500] ^= 4; }, "checksum");
}

TEST_F(Faults, ASoundFrameInAnothersPlaceIsCaught) {
  ExpectOnlyFirstBlock([](Frames& frames) { frames[2].bytes = frames[0].bytes; }, "other tokens");
}

TEST_F(Faults, ASoundFrameOfAnotherPromptIsCaught) {
  const std::vector<Token> other = Branch(tokens, 500, 700);
  Put(*Connect(Quality::kLow), other);
  const Frames foreign = FetchAll(Quality::kLow, other);
  ExpectOnlyFirstBlock([&foreign](Frames& frames) { frames[2].bytes = foreign[2].bytes; }, "another prompt");
}

TEST_F(Faults, AStoredFrameThatNoReaderCanUseIsDroppedAndHealed) {
  const auto reseal = [](Bytes& frame) {
    frame.resize(frame.size() - sizeof(Checksum));
    SealFrame(frame);
  };
  const size_t payload = PayloadOffset({0, 100});
  // The last is whole and in its place, so the node evicts it on a writer's word.
  const std::vector<std::pair<std::function<void(Bytes&)>, int>> faults = {
      {[](Bytes& frame) { frame[500] ^= 4; }, 1},
      {[&](Bytes& frame) { frame[payload - 1] ^= 1, reseal(frame); }, 2},
      {[&](Bytes& frame) { frame[payload + 1] ^= 1, reseal(frame); }, 2}};
  const auto client = Connect();
  uint32_t seed = 0;
  for (const auto& [fault, failures] : faults) {
    const std::vector<Token> prompt = ToyModel::Text(++seed, 100);
    Put(*Connect(Options(), {.sent = fault}), prompt);
    EXPECT_EQ(Get(*client, prompt).reason.code(), Code::kDamaged);
    EXPECT_EQ(node->metrics().integrity_failures.Value(), failures);
    EXPECT_GT(Put(*client, prompt).bytes, 0);
    ExpectHit(*client, prompt, 100);
  }
}

TEST_F(Faults, AMissingLayerGroupEndsTheHitBeforeItsBlock) {
  ExpectOnlyFirstBlock([](Frames& frames) { frames.erase(frames.begin() + 3); }, "lacks some of its layers");
}

TEST_F(Faults, ALayerGroupSentTwiceDoesNotStandInForAnother) {
  ExpectOnlyFirstBlock([](Frames& frames) { frames[3] = frames[2]; }, "layers and heads");
}

TEST_F(Faults, ASkippedBlockEndsTheHit) {
  Put(*Connect(), tokens);
  ExpectHit(*ConnectReader(Quality::kExact, {.fetched = [](Frames& frames) { frames.erase(frames.begin() + 1); }}),
            tokens, 256);
}

TEST_F(Faults, FramesMayComeInAnyOrder) {
  Put(*Connect(Quality::kHigh), Branch(tokens, 100, 100));
  Put(*Connect(Quality::kHigh), tokens);
  ExpectHit(*ConnectReader(Quality::kHigh, {.fetched = [](Frames& frames) { std::ranges::reverse(frames); }}), tokens,
            700);
}

TEST_F(Faults, APayloadThatIsBadUnderASoundChecksumIsCaught) {
  const auto truncate = [](Frames& frames) {
    frames[3].bytes.resize(frames[3].bytes.size() - 100);
    SealFrame(frames[3].bytes);
  };
  // A node cannot decode, so on the word of a caller who may write, it makes room for a new copy.
  ExpectOnlyFirstBlock(truncate, "cut short", /*is_evicted=*/true);
}

TEST_F(Faults, AnExactReaderRefusesALossyFrameEvenUnderItsOwnKeys) {
  Put(*Connect(Quality::kHigh), tokens);
  const auto client = Connect();
  Put(*client, tokens);
  const ProfileFile file = Must(ReadProfile(Options(Quality::kHigh).profile));
  const FrameEncoder lossy = {
      Must(MakeCodec(CodecId::kPredictive, Quality::kHigh, file.profile, *AvailableBackends().front())), file};
  const KeyChain keys = Must(KeyChain::Make(RootOf(Options().model, Quality::kExact, ""), tokens));
  const OwnedKv kv = model.Prefill(tokens);
  const SharedBytes sealed =
      Must(lossy.Encode(keys, {&model.geometry(), &kv.view(), model.geometry().Layers(0, 2), {0, 256}, tokens})).bytes;
  const Bytes frame(sealed.span.begin(), sealed.span.end());

  const Loaded hit =
      Get(*ConnectReader(Quality::kExact, {.fetched = [&frame](Frames& frames) { frames[0].bytes = frame; }}), tokens);
  EXPECT_TRUE(Fails(hit.reason, Code::kDamaged, "lossy"));
  EXPECT_TRUE(hit.kv.Untouched({0, 700}));
}

TEST_F(Faults, ABlockLostBetweenLookupAndFetchShortensTheHitAndAPutRepairsJustIt) {
  const auto client = Connect();
  const uint64_t all_bytes = Put(*client, tokens).bytes;
  const Frames frames = FetchAll(Quality::kExact, tokens);
  ExpectHit(*ConnectReader(Quality::kExact, {.before_transfer = [&] { Lose(frames[1].segment_id); }}), tokens, 256);

  EXPECT_EQ(Put(*client, tokens).bytes, frames[1].bytes.size());
  ExpectHit(*client, tokens, 700);
  EXPECT_EQ(Get(*client, tokens).bytes, all_bytes);
}

TEST_F(Faults, APutWhosePrefixGoesAfterItsLookupStartsOver) {
  Put(*Connect(), Branch(tokens, 100, 100));
  const uint64_t prefix = FetchAll(Quality::kExact, tokens)[0].segment_id;
  const auto writer = ConnectReader(Quality::kExact, {.before_transfer = [&] { Lose(prefix); }});
  EXPECT_EQ(Put(*writer, tokens).tokens, 700);
  ExpectHit(*writer, tokens, 700);
}

TEST_F(Faults, AnUnreachableNodeIsAMissUntilItAppears) {
  StopNode();
  const auto client = Connect(Quality::kHigh);
  EXPECT_EQ(Put(*client, tokens).reason.code(), Code::kUnavailable);
  ExpectHit(*client, tokens, 0);
  EXPECT_EQ(CounterValue(*client, kFailures, "unavailable"), 2);
  EXPECT_THAT(Log(), testing::HasSubstr("put stopped at token 0 of 700 (unavailable)"));

  StartNode();
  EXPECT_EQ(Put(*client, tokens).tokens, 700);
  ExpectHit(*client, tokens, 700);
}

TEST_F(Faults, PastItsDeadlineACallTouchesNothing) {
  const auto client = Connect();
  Put(*client, tokens);
  const Deadline deadline = After(std::chrono::milliseconds(300));
  const auto slow = ConnectReader(
      Quality::kExact, {.fetched = [deadline](Frames& /*frames*/) { std::this_thread::sleep_until(deadline); }});
  const OwnedKv kv(model.geometry(), 700);
  const Outcome outcome = Must(slow->Get({{{tokens}, kv.view()}}, deadline).get()[0]);
  EXPECT_EQ(outcome.reason.code(), Code::kDeadlineExceeded);
  EXPECT_EQ(outcome.tokens, 0);
  EXPECT_TRUE(kv.Untouched({0, 700}));
  EXPECT_EQ(Must(client->Put({{{Branch(tokens, 0, 700)}, kv.view()}}, deadline).get()[0]).reason.code(),
            Code::kDeadlineExceeded);
}

// Hand-offs past the bound are dropped and counted. Those that are open take no threads, and hold up no other call.
TEST_F(Faults, CallsReturnAtOnceAndThoseBeyondTheBoundAreDropped) {
  settings.memory_bytes = 512 * kMiB;
  StartNode();
  const auto client = ConnectReader(Quality::kExact, {.transport = TransportChoice::kTcp});
  const std::vector<Token> few = ToyModel::Text(2, 4);
  const OwnedKv kv = model.Prefill(few);
  std::vector<std::unique_ptr<HandOff>> open(Client::kMaxCalls + 10);
  for (size_t index = 0; index < open.size(); ++index) {
    open[index] = client->BeginHandOff({{few, std::to_string(index)}, kv.view()}, After(std::chrono::minutes(10)));
    ASSERT_EQ(Must(open[index]->AwaitAnnouncement()), index < Client::kMaxCalls) << index;
  }
  EXPECT_LT(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}),
            64 + 4 * std::thread::hardware_concurrency());
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_dropped_writes_total"), 10);
  EXPECT_TRUE(Fails(Must(open.back()->Wait()).reason, Code::kExhausted, "4096 calls"));
  EXPECT_EQ(Put(*client, tokens).tokens, 700);
  ExpectHit(*client, tokens, 700);

  for (const auto& hand_off : open) hand_off->AllReady();
  for (const auto& hand_off : std::span(open).first(Client::kMaxCalls)) EXPECT_EQ(Must(hand_off->Wait()).tokens, 4);
}

}  // namespace
}  // namespace kvtrie::test
