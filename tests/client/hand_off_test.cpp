// Puts that run beside their prefill, and readers that wait for them.
#include "client/read/fetcher.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Streaming : public Rig {
 protected:
  // The toy profile cuts a segment into layers 0 and 1, and layers 2 and 3.
  std::unique_ptr<HandOff> BeginWithFirstGroup(Deadline deadline = Soon()) {
    auto hand_off = writer->BeginHandOff({{tokens}, kv.view()}, deadline);
    EXPECT_TRUE(Must(hand_off->AwaitAnnouncement()));
    Must(hand_off->LayerReady(0));
    Must(hand_off->LayerReady(1));
    return hand_off;
  }

  // Returns once frames are flowing.
  Client::Batch BeginRead(Deadline deadline = Soon()) {
    Client::Batch read = reader->Get({{{tokens}, loaded.view()}}, deadline, HandOffs::kAwait);
    EXPECT_TRUE(Eventually([this] { return node->metrics().sent_bytes.Value() > 0; }));
    return read;
  }

  std::vector<Token> tokens = ToyModel::Text(1, 700);
  OwnedKv kv = model.Prefill(tokens);
  OwnedKv loaded{model.geometry(), 700};
  std::unique_ptr<Client> writer = Connect(Quality::kHigh);
  std::unique_ptr<Client> reader = Connect(Quality::kHigh);
};

TEST_F(Streaming, EarlyLayersReachTheReaderBeforeTheLateOnesExist) {
  Put(*writer, Branch(tokens, 100, 100));
  const OwnedKv truth = model.Prefill(tokens);
  const Plane& late = kv.view().layers[2].keys;
  uint16_t& not_yet = *reinterpret_cast<uint16_t*>(kv.view().At(late, 699, 0));
  const uint16_t computed = std::exchange(not_yet, 0x4700);

  const auto hand_off = BeginWithFirstGroup();
  Client::Batch read = BeginRead();
  EXPECT_EQ(Stored(*reader, tokens), 100);
  not_yet = computed;
  hand_off->AllReady();
  EXPECT_EQ(Must(read.get()[0]).tokens, 700);
  EXPECT_LT(LargestError(loaded, truth, {0, 700}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_EQ(Must(hand_off->Wait()).tokens, 700);
  ExpectHit(*reader, tokens, 700);
}

TEST_F(Streaming, OneThatIsGivenUpEndsTheWaitAndLeavesNothing) {
  auto hand_off = BeginWithFirstGroup();
  Client::Batch read = BeginRead();
  hand_off.reset();
  const Outcome hit = Must(read.get()[0]);
  EXPECT_EQ(hit.tokens, 0);
  EXPECT_TRUE(Fails(hit.reason, Code::kNotFound, "given up"));
  EXPECT_TRUE(Eventually([this] { return node->metrics().arriving_entries.Value() == 0; }));
  EXPECT_EQ(node->metrics().segments.Value(), 0);
}

TEST_F(Streaming, ReadersThatWaitForAPrefillKeepNoOtherWaiting) {
  Put(*writer, tokens);
  const std::vector<Token> slow = ToyModel::Text(2, 8000);
  const OwnedKv unfilled(model.geometry(), 8000);
  auto hand_off = writer->BeginHandOff({{slow}, unfilled.view()}, After(std::chrono::minutes(10)));
  EXPECT_TRUE(Must(hand_off->AwaitAnnouncement()));
  const uint64_t bytes_of_each =
      std::min<uint64_t>(model.geometry().BytesOf(model.geometry().whole(), 8000), FetchWindowBytes(true));
  std::vector<Client::Batch> reads(Client::kMaxBytesInFlight / bytes_of_each + 1);
  const double lookups = node->metrics().lookups.Value() + static_cast<double>(reads.size());
  for (Client::Batch& read : reads)
    read = reader->Get({{{slow}, unfilled.view()}}, After(std::chrono::minutes(10)), HandOffs::kAwait);
  EXPECT_TRUE(Eventually([&] { return node->metrics().lookups.Value() >= lookups; }));
  ExpectHit(*reader, tokens, 700);
  hand_off.reset();
  for (Client::Batch& read : reads) EXPECT_EQ(Must(read.get()[0]).tokens, 0);
}

TEST_F(Streaming, AtItsDeadlineAReaderKeepsTheBlocksThatHaveEveryLayer) {
  Put(*writer, Branch(tokens, 256, 256));
  const auto hand_off = BeginWithFirstGroup();
  Outcome hit;
  // A busy machine may need a second try.
  Eventually([&] {
    hit = Must(reader->Get({{{tokens}, loaded.view()}}, After(std::chrono::seconds(1)), HandOffs::kAwait).get()[0]);
    return hit.tokens > 0;
  });
  EXPECT_EQ(hit.tokens, 256);
  EXPECT_EQ(hit.reason.code(), Code::kDeadlineExceeded);
  EXPECT_LT(LargestError(loaded, kv, {0, 256}), ToyModel::Tolerance(Quality::kHigh));
}

TEST_F(Streaming, AReaderMayAskForAllButTheLastTokensAndGetsWholeLinks) {
  const auto hand_off = BeginWithFirstGroup();
  const Findings found = Must(reader->Lookup({{tokens}}, Soon(), HandOffs::kAwait).get()[0]).found;
  tokens.pop_back();
  Client::Batch read = reader->Get({{{tokens}, loaded.view(), found}}, Soon());
  EXPECT_TRUE(Eventually([this] { return node->metrics().sent_bytes.Value() > 0; }));
  hand_off->AllReady();
  EXPECT_EQ(Must(read.get()[0]).tokens, 688);
}

TEST_F(Streaming, TwoOfOnePrefixBothArrive) {
  Put(*writer, Branch(tokens, 280, 280));
  const std::vector<Token> other = Branch(tokens, 330, 600);
  const OwnedKv other_kv = model.Prefill(other);
  const auto first = BeginWithFirstGroup();
  const auto second = writer->BeginHandOff({{other}, other_kv.view()}, Soon());
  EXPECT_TRUE(Must(second->AwaitAnnouncement()));
  for (HandOff* hand_off : {second.get(), first.get()}) {
    hand_off->AllReady();
    Must(Must(hand_off->Wait()).reason);
  }
  ExpectHit(*reader, tokens, 700);
  ExpectHit(*reader, other, 600);
}

TEST_F(Streaming, AReaderOutlastsAnotherHandOffOfItsPrefixThatIsGivenUpOrStalls) {
  for (const bool given_up : {true, false}) {
    const std::string salt = Concat(given_up);
    const auto begin = [&] {
      auto hand_off = writer->BeginHandOff({{tokens, salt}, kv.view()}, Soon());
      EXPECT_TRUE(Must(hand_off->AwaitAnnouncement()));
      for (const uint32_t layer : {0U, 1U}) Must(hand_off->LayerReady(layer));
      return hand_off;
    };
    auto other = begin();
    const double sent_before = node->metrics().sent_bytes.Value();
    Client::Batch read = reader->Get({{{tokens, salt}, loaded.view()}}, Soon(), HandOffs::kAwait);
    EXPECT_TRUE(Eventually([&] { return node->metrics().sent_bytes.Value() > sent_before; }));
    const auto own = begin();
    if (given_up) other.reset();
    own->AllReady();
    EXPECT_EQ(Must(read.get()[0]).tokens, 700);
  }
}

TEST_F(Streaming, AWrongRequestIsAnErrorAndAnAbsentNodeIsNot) {
  EXPECT_TRUE(Fails(writer->BeginHandOff({{tokens}, kv.First(9)}, Soon())->AwaitAnnouncement(), Code::kInvalidArgument,
                    "holds 9 tokens"));
  StopNode();
  const auto hand_off = writer->BeginHandOff({{tokens}, kv.view()}, Soon());
  EXPECT_FALSE(Must(hand_off->AwaitAnnouncement()));
  EXPECT_TRUE(Fails(hand_off->LayerReady(4), Code::kInvalidArgument, "no layer 4"));
  EXPECT_EQ(Must(hand_off->Wait()).reason.code(), Code::kUnavailable);
}

}  // namespace
}  // namespace kvtrie::test
