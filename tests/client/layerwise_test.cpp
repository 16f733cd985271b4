// Gets that an engine uses layer by layer.
#include <latch>

#include "tests/support/rig.h"
#include "tests/support/share_of.h"

namespace kvtrie::test {
namespace {

class Layerwise : public Rig {
 protected:
  // Each stage of a pipeline stores frames of its own layers.
  void PutByStages(const std::vector<std::vector<uint32_t>>& stages, uint32_t length) {
    const std::vector<Token> prefix(tokens.begin(), tokens.begin() + length);
    const OwnedKv whole = model.Prefill(prefix);
    for (const std::vector<uint32_t>& layers : stages) {
      ClientOptions options = Options();
      options.rank.layers = layers;
      const OwnedKv own = ShareOf(whole, options.rank);
      Must(Must(Client::Connect(options))
               ->Put({{.prompt = {prefix}, .kv = own.view(), .write_id = length}}, Soon())
               .get()[0]);
    }
  }

  static Bytes LayerOf(const OwnedKv& kv, uint32_t layer, uint32_t length) {
    return ShareOf(kv, {.layers = {layer}}).Bits({0, length});
  }

  std::vector<Token> tokens = ToyModel::Text(1, 300);
  OwnedKv source = model.Prefill(tokens);
  OwnedKv kv{model.geometry(), 300, Layout::kPaged};
};

TEST_F(Layerwise, AnEarlyLayerIsUsableWhileALateOneIsStillAway) {
  PutByStages({{0}, {1}, {2}, {3}}, 300);
  std::latch may_go_on(1);
  std::atomic<int> fetches = 0;
  const auto client = Connect(Options(), {.before_transfer = [&] {
                                if (++fetches == 3) may_go_on.wait();
                              }});
  const auto get = client->BeginLayerwiseGet({{tokens}, kv.view()}, Soon());
  EXPECT_EQ(Must(get->AwaitLayer(1)), 300);
  EXPECT_EQ(LayerOf(kv, 1, 300), LayerOf(source, 1, 300));
  EXPECT_NE(LayerOf(kv, 2, 300), LayerOf(source, 2, 300));
  EXPECT_FALSE(get->done());
  may_go_on.count_down();
  EXPECT_EQ(Must(get->Wait()).tokens, 300);
  EXPECT_EQ(kv.Bits({0, 300}), source.Bits({0, 300}));
  EXPECT_TRUE(Fails(get->AwaitLayer(4).status(), Code::kInvalidArgument, "no layer 4"));
}

TEST_F(Layerwise, ALateLayerThatFallsShortShortensTheHit) {
  PutByStages({{0, 1}, {2, 3}}, 300);
  int fetches = 0;
  const auto client = Connect(Options(), {.fetched = [&](std::vector<CaughtFrame>& frames) {
                                if (++fetches > 1)
                                  std::erase_if(frames, [](const CaughtFrame& one) { return one.matched_end > 256; });
                              }});
  const auto get = client->BeginLayerwiseGet({{tokens}, kv.view()}, Soon());
  const Outcome hit = Must(get->Wait());
  EXPECT_EQ(hit.tokens, 256);
  EXPECT_EQ(hit.reason.code(), Code::kNotFound);
  EXPECT_EQ(Must(get->AwaitLayer(1)), 300);
  EXPECT_EQ(Must(get->AwaitLayer(2)), 256);
  EXPECT_EQ(kv.Bits({0, 256}), source.Bits({0, 256}));
}

// The first block has a frame for each layer, and the second has one for all.
TEST_F(Layerwise, AReleasedLayerIsNotWrittenAgain) {
  PutByStages({{0}, {1}, {2}, {3}}, 256);
  Put(*Connect(), tokens);
  for (const Layout layout : {Layout::kPaged, Layout::kHeadsFirst}) {
    OwnedKv own(model.geometry(), 300, layout);
    const auto first_byte = [&]() -> uint8_t& { return *own.view().At(own.view().layers[0].keys, 299, 0); };
    int fetches = 0;
    const auto client = Connect(Options(), {.before_transfer = [&] {
                                  if (++fetches == 2) first_byte() ^= 1U;
                                }});
    EXPECT_EQ(Must(client->BeginLayerwiseGet({{tokens}, own.view()}, Soon())->Wait()).tokens, 300);
    EXPECT_EQ(fetches, 4);
    first_byte() ^= 1U;
    EXPECT_EQ(own.Bits({0, 300}), source.Bits({0, 300}));
  }
}

TEST_F(Layerwise, EachSpanOfPredictiveIsFetchedOnce) {
  Put(*Connect(Quality::kHigh), tokens);
  const auto client = ConnectReader(Quality::kHigh);
  const Loaded at_once = Get(*client, tokens);
  const Outcome hit = Must(client->BeginLayerwiseGet({{tokens}, kv.view()}, Soon())->Wait());
  EXPECT_EQ(hit.tokens, 300);
  EXPECT_EQ(hit.bytes, at_once.bytes);
  EXPECT_EQ(hit.provenance.decoded_tokens, 300);
  EXPECT_EQ(kv.Bits({0, 300}), at_once.kv.Bits({0, 300}));
}

TEST_F(Layerwise, ARankCountsItsOwnLayers) {
  PutByStages({{0}, {1}, {2}, {3}}, 300);
  ClientOptions options = Options();
  options.rank = {.layers = {2, 3}};
  const OwnedKv expected = ShareOf(source, options.rank);
  const OwnedKv own(expected.geometry(), 300, Layout::kPaged);
  const auto client = Must(Client::Connect(options));
  const auto get = client->BeginLayerwiseGet({{tokens}, own.view()}, Soon());
  EXPECT_EQ(Must(get->AwaitLayer(1)), 300);
  EXPECT_EQ(own.Bits({0, 300}), expected.Bits({0, 300}));
}

TEST_F(Layerwise, AMissOrAWrongRequestKeepsNoLayerWaiting) {
  const auto client = Connect();
  const auto miss = client->BeginLayerwiseGet({{tokens}, kv.view()}, Soon());
  EXPECT_EQ(Must(miss->AwaitLayer(3)), 0);
  EXPECT_EQ(Must(miss->Wait()).reason.code(), Code::kNotFound);
  const auto wrong = client->BeginLayerwiseGet({{ToyModel::Text(1, 301)}, kv.view()}, Soon());
  EXPECT_EQ(Must(wrong->AwaitLayer(0)), 0);
  EXPECT_TRUE(Fails(wrong->Wait().status(), Code::kInvalidArgument, "holds 300 tokens"));
}

}  // namespace
}  // namespace kvtrie::test
