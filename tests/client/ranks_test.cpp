// Tensor- and pipeline-parallel ranks, which each hold some layers and heads.
#include "tests/support/rig.h"
#include "tests/support/share_of.h"

namespace kvtrie::test {
namespace {

class Ranks : public Rig {
 protected:
  void UseHeads(const std::vector<uint32_t>& heads) {
    options.model.geometry.layers.clear();
    for (const uint32_t count : heads) options.model.geometry.layers.push_back({count, 16, 8, {}});
  }

  std::unique_ptr<Client> As(Rank rank) {
    options.rank = std::move(rank);
    return Must(Client::Connect(options));
  }

  void Write(const OwnedKv& whole, const Rank& rank, uint64_t write_id) {
    const OwnedKv share = ShareOf(whole, rank);
    const std::vector<Token> prompt(tokens.begin(), tokens.begin() + whole.view().tokens);
    Must(Must(As(rank)->Put({{.prompt = {prompt}, .kv = share.view(), .write_id = write_id}}, Soon()).get()[0]).reason);
  }

  // Returns the bytes that it took.
  uint64_t ExpectShare(const OwnedKv& whole, const Rank& rank) {
    const OwnedKv expected = ShareOf(whole, rank);
    const OwnedKv loaded(expected.geometry(), 300, Layout::kPagedKeysTransposed);
    const Outcome hit = Must(As(rank)->Get({{{tokens}, loaded.view()}}, Soon()).get()[0]);
    EXPECT_EQ(hit.tokens, 300) << hit.reason.message();
    EXPECT_TRUE(loaded.Bits({0, 300}) == expected.Bits({0, 300})) << rank.tensor_rank << " of " << rank.tensor_width;
    return hit.bytes;
  }

  OwnedKv ReadWhole() {
    OwnedKv whole(options.model.geometry, 300);
    EXPECT_EQ(Must(As({})->Get({{{tokens}, whole.view()}}, Soon()).get()[0]).tokens, 300);
    return whole;
  }

  std::vector<Token> tokens = ToyModel::Text(1, 300);
  ClientOptions options = Options();
};

TEST_F(Ranks, WhatFourWroteIsReadAtAnyWidthAlsoWithFewerHeadsThanRanks) {
  for (const std::vector<uint32_t>& heads : {std::vector{8U, 8U}, {2, 2}, {1, 8, 4}}) {
    UseHeads(heads);
    const OwnedKv whole = GaussianKv(options.model.geometry, 300);
    for (uint32_t rank = 0; rank < 4; ++rank) Write(whole, {rank, 4}, heads[0]);
    const uint64_t all_bytes = ExpectShare(whole, {});
    for (const uint32_t width : {2U, 8U}) {
      for (uint32_t rank = 0; rank < width; ++rank) EXPECT_LT(ExpectShare(whole, {rank, width}), all_bytes * 2 / 3);
    }
  }
}

TEST_F(Ranks, BlocksCountOnlyOnceEveryStageHasWrittenItsLayers) {
  UseHeads({4, 4, 4, 4});
  const OwnedKv whole = GaussianKv(options.model.geometry, 300);
  Write(GaussianKv(options.model.geometry, 270), {}, 0);
  for (const Rank& rank : {Rank{0, 2, {0, 1}}, {1, 2, {0, 1}}, {0, 2, {2, 3}}}) Write(whole, rank, 7);
  EXPECT_EQ(Stored(*As({}), tokens), 270);
  Write(whole, {1, 2, {2, 3}}, 7);
  EXPECT_EQ(Stored(*As({}), tokens), 300);
  ExpectShare(ReadWhole(), {3, 4, {0, 3}});
}

TEST_F(Ranks, HandOffTheirSharesToRanksOfAnotherWidth) {
  UseHeads({4, 4});
  const OwnedKv whole = GaussianKv(options.model.geometry, 300);
  const std::array shares = {ShareOf(whole, {0, 2}), ShareOf(whole, {1, 2})};
  const std::array writers = {As({0, 2}), As({1, 2})};
  std::array<std::unique_ptr<HandOff>, 2> hand_offs;
  for (size_t rank = 0; rank < 2; ++rank) {
    hand_offs[rank] =
        writers[rank]->BeginHandOff({.prompt = {tokens}, .kv = shares[rank].view(), .write_id = 1}, Soon());
    EXPECT_TRUE(Must(hand_offs[rank]->AwaitAnnouncement()));
  }
  const auto reader = As({});
  const OwnedKv loaded(options.model.geometry, 300);
  Client::Batch read = reader->Get({{{tokens}, loaded.view()}}, Soon(), HandOffs::kAwait);
  for (const auto& hand_off : hand_offs) {
    hand_off->AllReady();
    Must(Must(hand_off->Wait()).reason);
  }
  EXPECT_EQ(Must(read.get()[0]).tokens, 300);
  EXPECT_TRUE(loaded.SameMemory(whole));
}

TEST_F(Ranks, LossyFramesGiveARankWhatTheyGiveTheWhole) {
  options = Options(Quality::kHigh);
  Put(*As({}), tokens);
  ExpectShare(ReadWhole(), {.layers = {1, 2}});

  options.profile.clear();
  options.codec = CodecId::kTurbo;
  UseHeads({4, 4});
  const OwnedKv whole = GaussianKv(options.model.geometry, 300);
  for (uint32_t rank = 0; rank < 2; ++rank) Write(whole, {rank, 2}, 1);
  const OwnedKv restored = ReadWhole();
  EXPECT_LT(RelativeSquaredError(restored, whole, {0, 300}), 0.02);
  ExpectShare(restored, {2, 4});
}

TEST_F(Ranks, AStageCodesItsWholeSpansByPredictiveAndTheRestExactly) {
  options = Options(Quality::kHigh);
  const OwnedKv whole = model.Prefill(tokens);
  for (const Rank& stage : {Rank{.layers = {0, 1, 2}}, {.layers = {3}}}) Write(whole, stage, 1);
  const OwnedKv restored = ReadWhole();
  EXPECT_LT(LargestError(restored, whole, {0, 300}), ToyModel::Tolerance(Quality::kHigh));
  EXPECT_FALSE(ShareOf(restored, {.layers = {0, 1}}).SameMemory(ShareOf(whole, {.layers = {0, 1}})));
  EXPECT_TRUE(ShareOf(restored, {.layers = {2, 3}}).SameMemory(ShareOf(whole, {.layers = {2, 3}})));
}

TEST_F(Ranks, WhatARankCannotDoIsRefusedWithItsCause) {
  const auto connect = [this](Rank rank) {
    options.rank = std::move(rank);
    return Client::Connect(options);
  };
  EXPECT_TRUE(Fails(connect({2, 2}), Code::kInvalidArgument, "no rank 2"));
  EXPECT_TRUE(Fails(connect({0, 2}), Code::kInvalidArgument, "3 KV heads of layer 2"));
  EXPECT_TRUE(Fails(connect({.layers = {1, 1}}), Code::kInvalidArgument, "must rise"));

  const Rank stage = {.layers = {0}};
  const OwnedKv share = ShareOf(model.Prefill(tokens), stage);
  EXPECT_TRUE(Fails(As(stage)->Put({{{tokens}, share.view()}}, Soon()).get()[0], Code::kInvalidArgument, "write_id"));
  UseModel(ToyModel(EightHeads()));
  options = Options(Quality::kHigh);
  const OwnedKv heads = ShareOf(model.Prefill(tokens), {0, 2});
  EXPECT_TRUE(Fails(As({0, 2})->Put({{.prompt = {tokens}, .kv = heads.view(), .write_id = 1}}, Soon()).get()[0],
                    Code::kInvalidArgument, "must join a team"));
}

}  // namespace
}  // namespace kvtrie::test
