// Near-duplicate prompts and the trie metric, against real nodes.
#include <numeric>

#include "client/extensions/near_duplicates/alignment.h"
#include "client/extensions/near_duplicates/base_frame.h"
#include "client/extensions/near_duplicates/base_manifest.h"
#include "client/extensions/near_duplicates/min_hash.h"
#include "tests/support/cluster.h"
#include "tests/support/edited.h"
#include "tests/support/share_of.h"

namespace kvtrie::test {
namespace {

using testing::ElementsAre;

constexpr const char* kResidualFrames = "kvtrie_client_residual_frames_total";

template <typename Nodes>
class WithNearDuplicates : public Nodes {
 protected:
  WithNearDuplicates() { this->model.Forget(); }

  static std::unique_ptr<Client> Near(ClientOptions options, Meddling meddling = {}) {
    options.near_duplicates = true;
    return Rig::Connect(std::move(options), std::move(meddling));
  }

  // A residual leaves the odd value further off than a frame alone does.
  Loaded ExpectNearHit(Client& client, const std::vector<Token>& prompt, size_t length) {
    Loaded hit = this->Get(client, prompt, Layout::kPaged);
    EXPECT_EQ(hit.tokens, length) << hit.reason.message();
    EXPECT_LT(LargestError(hit.kv, this->model.Prefill(prompt), {0, hit.tokens}), tolerance);
    return hit;
  }

  const float tolerance = 2 * ToyModel::Tolerance(Quality::kHigh);
  const std::vector<Token> original = ToyModel::Text(1, 700);
  const std::vector<Token> edited = Edited(original, 2, 6, 11);
};

class NearDuplicates : public WithNearDuplicates<Rig> {
 protected:
  std::vector<CaughtFrame> FramesOf(const std::vector<Token>& prompt) {
    std::vector<CaughtFrame> caught;
    const auto first_fetch = [&caught](const std::vector<CaughtFrame>& frames) {
      if (caught.empty()) caught = frames;
    };
    Get(*ConnectReader(Quality::kHigh, {.fetched = first_fetch}), prompt);
    return caught;
  }

  uint64_t BytesAlone(const std::vector<Token>& prompt) {
    const OwnedKv kv = model.Prefill(prompt);
    return Must(Connect(Quality::kHigh)->Put({{{prompt, "alone"}, kv.view()}}, Soon()).get()[0]).bytes;
  }

  void PutBoth() {
    Put(*writer, original);
    Put(*writer, edited);
    ASSERT_EQ(CounterValue(*writer, kResidualFrames), 6);
  }

  std::unique_ptr<Client> writer = Near(Options(Quality::kHigh));
  std::unique_ptr<Client> reader = ConnectReader(Quality::kHigh);
};

TEST(NearAlignment, FollowsReplacedInsertedAndDeletedTokens) {
  std::vector<Token> stored(200);
  std::iota(stored.begin(), stored.end(), 1000);
  const std::vector<Token> own = Edited(Edited(Edited(stored, 150, 20, 0), 100, 0, 7), 1, 4, 4);
  EXPECT_THAT(near::Align({0, own}, {0, stored}),
              ElementsAre(SharedRun{0, 0, 1}, SharedRun{5, 5, 95}, SharedRun{107, 100, 50}, SharedRun{157, 170, 30}));
  std::vector<Token> swapped = stored;
  std::ranges::rotate(swapped, swapped.begin() + 60);
  EXPECT_THAT(near::Align({512, swapped}, {256, stored}), ElementsAre(SharedRun{512, 316, 140}));
  const std::vector<Token> same(100, 7);
  EXPECT_THAT(near::Align({0, same}, {0, std::span(same).first(80)}), ElementsAre(SharedRun{0, 0, 80}));
}

TEST(NearAnchors, AreFoundAtAnyShiftAndOnlyUnderTheSameRoot) {
  const std::vector<Token> text = ToyModel::Text(1, 600);
  const std::vector<near::MinHashKey> posted = near::MinHashesToPost(Must(KeyChain::Make({1}, text)), {256, 512});
  ASSERT_EQ(posted.size(), 4);
  const auto found = [&](const Digest& root, size_t shift) {
    const KeyChain keys = Must(KeyChain::Make(root, Edited(text, 0, 0, shift)));
    const std::vector<near::MinHashKey> sought = near::MinHashesToSeek(keys, {0, keys.size()});
    EXPECT_LT(sought.size(), keys.size() / 20);
    return std::ranges::count_if(posted, [&](const near::MinHashKey& anchor) {
      return std::ranges::find(sought, anchor.key, &near::MinHashKey::key) != sought.end();
    });
  };
  for (const size_t shift : {0U, 1U, 37U, 300U}) EXPECT_EQ(found({1}, shift), 4);
  EXPECT_EQ(found({2}, 0), 0);
}

TEST_F(NearDuplicates, EditsOfAnyKindTakeFewerBytesAndAnyReaderGetsThem) {
  const uint64_t base_bytes = Put(*writer, original).bytes;
  for (const std::vector<Token>& prompt :
       {edited, Edited(original, 0, 9, 9, 5), Edited(original, 0, 300, 1), Edited(original, 0, 0, 64, 6),
        Edited(Edited(Edited(original, 500, 30, 0), 300, 0, 9), 40, 3, 3)}) {
    const double received = node->metrics().received_bytes.Value();
    const Outcome sent = Put(*writer, prompt);
    EXPECT_EQ(sent.bytes, node->metrics().received_bytes.Value() - received);
    EXPECT_LT(sent.bytes, BytesAlone(prompt) / 2);
    const double served = node->metrics().sent_bytes.Value();
    const Loaded hit = ExpectNearHit(*reader, prompt, prompt.size());
    EXPECT_EQ(hit.bytes, node->metrics().sent_bytes.Value() - served);
    EXPECT_GT(hit.bytes, sent.bytes + base_bytes / 2);
    ExpectNearHit(*reader, Branch(prompt, 290, 400), 288);
    EXPECT_EQ(Put(*writer, prompt).bytes, 0);
  }
  EXPECT_EQ(node->metrics().integrity_failures.Value(), 0);
}

TEST_F(NearDuplicates, NoResidualIsMadeAcrossSaltsWithoutTheOptionOrWhereItDoesNotPay) {
  Put(*writer, original);
  const OwnedKv kv = model.Prefill(edited);
  const uint64_t alone = BytesAlone(edited);
  const uint64_t salted = Must(writer->Put({{{edited, "other"}, kv.view()}}, Soon()).get()[0]).bytes;
  EXPECT_GT(salted, alone);
  EXPECT_LT(salted, alone + 3000);
  EXPECT_EQ(Put(*Connect(Quality::kHigh), edited).bytes, alone);

  // The same text, to which another model would give quite other KV.
  const std::vector<Token> unlike = Edited(original, 0, 3, 3, 8);
  const OwnedKv other_kv = ToyModel().Prefill(unlike);
  Put(*writer, unlike, other_kv);
  EXPECT_GT(CounterValue(*writer, "kvtrie_client_base_bytes_total"), alone / 2);
  EXPECT_EQ(CounterValue(*writer, kResidualFrames), 0);
  EXPECT_LT(LargestError(Get(*reader, unlike).kv, other_kv, {0, 700}), ToyModel::Tolerance(Quality::kHigh));
}

TEST_F(NearDuplicates, AResidualIsNeverABaseAndTheBaseWithMoreInCommonIsChosen) {
  const std::vector<Token> text = Branch(original, 256, 256);
  const std::vector<Token> half = Edited(Branch(text, 130, 256), 0, 2, 2);
  Put(*writer, text);
  const OwnedKv unlike = ToyModel().Prefill(half);
  Put(*writer, half, unlike);
  const std::vector<Token> first = Edited(text, 0, 4, 4, 5);
  const std::vector<Token> second = Edited(first, 0, 1, 1, 6);
  Put(*writer, first);
  Put(*writer, second);
  EXPECT_EQ(CounterValue(*writer, kResidualFrames), 4);
  Lose(FramesOf(half).at(0).segment_id);
  Lose(FramesOf(first).at(0).segment_id);
  ExpectNearHit(*reader, second, 256);
}

TEST_F(NearDuplicates, ALostBaseIsAMissAndTheNextPutOfAnyWriterHealsIt) {
  PutBoth();
  for (const CaughtFrame& frame : FramesOf(original)) {
    if (frame.path > 0) Lose(frame.segment_id);
  }
  const double failures = node->metrics().integrity_failures.Value();
  EXPECT_EQ(ExpectNearHit(*reader, edited, 256).reason.code(), Code::kNotFound);
  EXPECT_EQ(Stored(*reader, edited), 256);
  EXPECT_EQ(node->metrics().integrity_failures.Value(), failures);
  EXPECT_EQ(Put(*Connect(Quality::kHigh), edited).tokens, edited.size());
  ExpectNearHit(*reader, edited, edited.size());
}

TEST_F(NearDuplicates, AHitThatEndsBeforeALostBaseDropsNoSoundResidual) {
  PutBoth();
  Lose(FramesOf(original).back().segment_id);
  const uint64_t second = FramesOf(Branch(edited, 512, 512)).back().segment_id;
  const auto withhold = [second](std::vector<CaughtFrame>& frames) {
    std::erase_if(frames, [second](const CaughtFrame& frame) { return frame.segment_id == second; });
  };
  ExpectNearHit(*ConnectReader(Quality::kHigh, {.fetched = withhold}), edited, 256);
  ExpectNearHit(*reader, edited, 512);
}

TEST_F(NearDuplicates, APutNoticesALostBaseWithNoReadInBetween) {
  PutBoth();
  Lose(FramesOf(original).at(0).segment_id);
  EXPECT_GT(Put(*writer, edited).bytes, 0);
  EXPECT_EQ(CounterValue(*writer, "kvtrie_client_orphans_total"), 2);
  ExpectNearHit(*reader, edited, edited.size());
}

TEST_F(NearDuplicates, ABaseThatIsLostDuringThePutIsDoneWithout) {
  Put(*writer, original);
  const uint64_t base = FramesOf(original).at(0).segment_id;
  std::unique_ptr<Client> unlucky;
  unlucky = Near(Options(Quality::kHigh), {.before_transfer = [&] {
                   if (CounterValue(*unlucky, kResidualFrames) > 0) Lose(base);
                 }});
  EXPECT_EQ(Put(*unlucky, edited).tokens, edited.size());
  ExpectNearHit(*reader, edited, edited.size());
}

TEST_F(NearDuplicates, ABaseThatArrivesDamagedIsAMiss) {
  PutBoth();
  const auto damage_bases = [](std::vector<CaughtFrame>& frames) {
    for (CaughtFrame& frame : frames) {
      if (Must(near::OpenBase(frame.bytes))) frame.bytes[frame.bytes.size() / 2] ^= 1;
    }
  };
  ExpectNearHit(*ConnectReader(Quality::kHigh, {.fetched = damage_bases}), edited, 0);
  EXPECT_EQ(Stored(*reader, original), original.size());
  Put(*writer, edited);
  ExpectNearHit(*reader, edited, edited.size());
}

TEST_F(NearDuplicates, ABaseThatWasStoredAnewWithOtherBytesIsAMiss) {
  PutBoth();
  Lose(FramesOf(original).at(0).segment_id);
  Put(*writer, original, ToyModel().Prefill(original));
  ExpectNearHit(*reader, edited, 0);
  Put(*writer, edited);
  ExpectNearHit(*reader, edited, edited.size());
}

TEST_F(NearDuplicates, DamagedSimilarityRecordsAndBaseManifestsCostNoHit) {
  PutBoth();
  const auto damage_all = [](std::vector<CaughtFrame>& frames) {
    for (CaughtFrame& frame : frames) frame.bytes.back() ^= 1;
  };
  const auto unlucky = Near(Options(Quality::kHigh), {.fetched = damage_all});
  for (const std::vector<Token>& prompt : {edited, Edited(original, 0, 1, 3)}) {
    EXPECT_EQ(Put(*unlucky, prompt).tokens, prompt.size());
    ExpectNearHit(*reader, prompt, prompt.size());
  }
  EXPECT_EQ(CounterValue(*unlucky, kResidualFrames), 0);
}

TEST_F(NearDuplicates, ReadsAndPinsOfAResidualKeepItsBaseFromEviction) {
  settings.memory_bytes = 4 * kMiB;
  settings.disk_bytes = 12 * kMiB;
  StartNode();
  PutBoth();
  const auto raw = ConnectRaw();
  const OwnedKv filler(model.geometry(), 1024);
  uint32_t seed = 100;
  const auto write = [&](double share) {
    for (double sent = 0; sent < share * node->metrics().capacity_bytes.Value();)
      sent += static_cast<double>(Put(*raw, ToyModel::Text(++seed, 1024), filler).bytes);
  };
  for (int round = 0; round < 6; ++round) {
    write(0.25);
    ExpectNearHit(*reader, edited, edited.size());
  }
  EXPECT_GT(node->metrics().evictions.Value(), 0);

  Must(Must(reader->Pin({{edited}}, Soon()).get()[0]).reason);
  EXPECT_GT(node->metrics().pinned_bytes.Value(), Get(*reader, edited).bytes);
  write(1.5);
  ExpectNearHit(*reader, edited, edited.size());
  Must(Must(reader->Unpin({{edited}}, Soon()).get()[0]).reason);
  EXPECT_EQ(node->metrics().pinned_bytes.Value(), 0);
}

TEST_F(NearDuplicates, ABaseLivesAsLongAsItsResiduals) {
  settings.time = &node_time;
  StartNode();
  const std::vector<Token> base = Branch(original, 200, 200);
  const std::vector<Token> sibling = Branch(edited, 200, 200);
  const std::vector<Token> passing = ToyModel::Text(9, 40);
  const OwnedKv sibling_kv = model.Prefill(sibling);
  for (const std::vector<Token>& prompt : {base, passing}) {
    const OwnedKv kv = model.Prefill(prompt);
    Must(writer->Put({{.prompt = {prompt}, .kv = kv.view(), .ttl = std::chrono::hours(1)}}, Soon()).get()[0]);
  }
  Put(*writer, sibling, sibling_kv);
  EXPECT_EQ(CounterValue(*writer, kResidualFrames), 2);
  node_time.Advance(std::chrono::hours(2));
  EXPECT_TRUE(Eventually([&] { return Stored(*reader, passing) == 0; }));
  ExpectNearHit(*reader, sibling, 200);
}

TEST_F(NearDuplicates, ConversationsHandOffsAndWindowedLayersTakePart) {
  ClientOptions options = Options(Quality::kHigh);
  for (const size_t layer : {2U, 3U}) options.model.geometry.layers[layer].window = 1000;
  writer = Near(options);
  for (const uint32_t length : {100U, 300U, 700U}) {
    const OwnedKv kv = model.Prefill(std::span(original).first(length));
    const auto hand_off = writer->BeginHandOff({{Branch(original, length, length)}, kv.view()}, Soon());
    hand_off->AllReady();
    EXPECT_EQ(Must(hand_off->Wait()).tokens, length);
  }
  for (const uint32_t length : {170U, 420U, 705U}) {
    Put(*writer, Branch(edited, length, length));
    ExpectNearHit(*writer, edited, length);
  }
  EXPECT_EQ(CounterValue(*writer, kResidualFrames), 10);
}

TEST_F(NearDuplicates, RanksReadTheirShares) {
  UseModel(ToyModel(EightHeads()));
  model.Forget();
  writer = Near(Options(Quality::kHigh));
  PutBoth();
  const Loaded whole = ExpectNearHit(*writer, edited, edited.size());
  for (const Rank& rank : {Rank{1, 2}, Rank{0, 4, {2, 3}}}) {
    ClientOptions options = Options(Quality::kHigh);
    options.rank = rank;
    const OwnedKv expected = ShareOf(whole.kv, rank);
    const OwnedKv loaded(expected.geometry(), whole.tokens, Layout::kPaged);
    const Outcome hit = Must(Must(Client::Connect(options))->Get({{{edited}, loaded.view()}}, Soon()).get()[0]);
    EXPECT_EQ(hit.tokens, whole.tokens);
    EXPECT_TRUE(loaded.Bits({0, hit.tokens}) == expected.Bits({0, hit.tokens}));
    EXPECT_LT(hit.bytes, whole.bytes);
  }
}

TEST_F(NearDuplicates, TheNearestPromptsComeWithTheInformationThatTheyShare) {
  const auto exact = Near(Options());
  for (const size_t shared : {40U, 300U, 500U}) Put(*Connect(), Branch(edited, shared, shared + 40));
  Put(*exact, original);
  Put(*exact, Edited(Branch(original, 200, 256), 0, 1, 1));
  NearestRequest request = {{edited}, std::vector<float>(edited.size(), 2)};
  request.surprisals[0] = 10;
  const Nearness nearness = Must(exact->Nearest(request, Soon()));
  EXPECT_EQ(nearness.bits, 2 * 705 + 8);
  const auto sharing = [](uint32_t tokens, double bits) { return testing::FieldsAre(tokens, bits, testing::_); };
  EXPECT_THAT(nearness.prefixes, ElementsAre(sharing(496, 1000), sharing(288, 584), sharing(32, 72)));
  ASSERT_THAT(nearness.near_duplicates, ElementsAre(sharing(694, 1396), sharing(192, 384)));
  EXPECT_THAT(nearness.near_duplicates[0].runs, ElementsAre(SharedRun{0, 0, 2}, SharedRun{13, 8, 692}));

  request.count = 1;
  EXPECT_EQ(Must(exact->Nearest(request, Soon())).prefixes.size(), 1);
  EXPECT_THAT(Must(exact->Nearest({{edited, "other"}}, Soon())).near_duplicates, testing::IsEmpty());
  request.surprisals[3] = -1;
  EXPECT_TRUE(Fails(exact->Nearest(request, Soon()), Code::kInvalidArgument, "at most 1"));
  request.surprisals.pop_back();
  EXPECT_TRUE(Fails(exact->Nearest(request, Soon()), Code::kInvalidArgument, "704 probabilities"));
  StopNode();
  EXPECT_EQ(Must(exact->Nearest({{edited}}, Soon())).trouble.code(), Code::kUnavailable);
}

TEST_F(NearDuplicates, ALongRepeatSharesLessInformationThanAShortText) {
  const auto exact = Near(Options());
  const std::vector<Token> text = ToyModel::Text(3, 140);
  const std::vector<Token> repeat(250, 5);
  Put(*exact, text);
  Put(*exact, repeat);
  std::vector<Token> prompt = Edited(text, 0, 0, 20);
  prompt.insert(prompt.end(), repeat.begin(), repeat.end());
  const Nearness nearness = Must(exact->Nearest({{prompt}}, Soon()));
  ASSERT_EQ(nearness.near_duplicates.size(), 2);
  EXPECT_EQ(nearness.near_duplicates[0].tokens, 140);
  EXPECT_EQ(nearness.near_duplicates[1].tokens, 250);
  EXPECT_LT(nearness.near_duplicates[1].bits, nearness.near_duplicates[0].bits / 10);
}

using ShardedNearDuplicates = WithNearDuplicates<Cluster>;

TEST_F(ShardedNearDuplicates, ALongPromptFindsBasesOnAllNodesFetchesEachOnceAndOutlastsANode) {
  Start(3);
  const auto writer = Near(OptionsVia(0, Quality::kHigh));
  const std::vector<Token> base = ToyModel::Text(2, 4600);
  const std::vector<Token> sibling = Edited(base, 0, 7, 30);
  const uint64_t base_bytes = Put(*writer, base).bytes;
  const uint64_t sent = Put(*writer, sibling).bytes;
  EXPECT_LT(sent, base_bytes / 3);
  EXPECT_GE(CounterValue(*writer, kResidualFrames), 36);
  const auto reader = Must(Client::Connect(OptionsVia(1, Quality::kHigh)));
  EXPECT_LT(ExpectNearHit(*reader, sibling, sibling.size()).bytes, (base_bytes + sent) * 2 / 3);
  Stop(2, SIGKILL);
  ExpectNearHit(*reader, sibling, sibling.size());
  EXPECT_EQ(CounterValue(*reader, "kvtrie_client_orphans_total"), 0);
}

}  // namespace
}  // namespace kvtrie::test
