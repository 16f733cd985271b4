// What serving engines need of a view: a page table for each group of layers, rows without a page, and no RoPE.
#include "tests/support/page_tables.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class PageTables : public Rig {
 protected:
  std::vector<Token> tokens = ToyModel::Text(1, 600);
};

TEST_F(PageTables, AGetLeavesRowsWithoutPagesAloneAndDoesNotFetchTheirBlocks) {
  for (const Quality quality : {Quality::kExact, Quality::kHigh}) {
    const auto client = Must(Client::Connect(Options(quality)));
    Put(*client, tokens);
    const Loaded whole = Get(*client, tokens);
    const OwnedKv back(model.geometry(), 600, Layout::kPaged);
    const uint32_t held = 300 / back.view().page_tokens * back.view().page_tokens;
    const Outcome hit =
        Must(client->Get({{{tokens}, WithoutFirst(held, WithTwoTables(back.view()))}}, Soon()).get()[0]);
    EXPECT_EQ(hit.tokens, 600);
    EXPECT_TRUE(back.Untouched({0, held}));
    EXPECT_EQ(back.Bits({held, 600}), whole.kv.Bits({held, 600}));
    EXPECT_LT(hit.bytes, whole.bytes * 2 / 3);
  }
}

TEST_F(PageTables, APutNeedsOnlyTheRowsThatTheClusterLacks) {
  const auto client = Must(Client::Connect(Options(Quality::kExact)));
  const OwnedKv kv = model.Prefill(tokens, Layout::kPaged);
  const KvView tail = WithoutFirst(256, WithTwoTables(kv.view()));
  const Outcome refused = Must(client->Put({{{tokens}, tail}}, Soon()).get()[0]);
  EXPECT_EQ(refused.tokens, 0);
  EXPECT_EQ(refused.reason.code(), Code::kNotFound);

  Put(*client, Branch(tokens, 256, 256));
  EXPECT_EQ(Must(client->Put({{{tokens}, tail}}, Soon()).get()[0]).tokens, 600);
  EXPECT_EQ(Get(*client, tokens).kv.Bits({0, 600}), kv.Bits({0, 600}));
}

TEST_F(PageTables, TablesMayHavePagesOfDifferentSizes) {
  const auto client = Must(Client::Connect(Options(Quality::kExact)));
  const OwnedKv kv = model.Prefill(tokens, Layout::kPagedFused);
  EXPECT_EQ(Must(client->Put({{{tokens}, WithPagesOfTwoSizes(kv.view())}}, Soon()).get()[0]).tokens, 600);
  EXPECT_EQ(Get(*client, tokens).kv.Bits({0, 600}), kv.Bits({0, 600}));

  const OwnedKv back(model.geometry(), 600, Layout::kPagedFused);
  KvView view = WithPagesOfTwoSizes(back.view());
  EXPECT_EQ(Must(client->Get({{{tokens}, view}}, Soon()).get()[0]).tokens, 600);
  EXPECT_EQ(back.Bits({0, 600}), kv.Bits({0, 600}));
  ++view.page_sizes[1];
  EXPECT_EQ(client->Get({{{tokens}, view}}, Soon()).get()[0].status().code(), Code::kInvalidArgument);
}

TEST_F(PageTables, AnEngineThatStatesNoRopeGetsTheProfiles) {
  ClientOptions options = Options(Quality::kHigh);
  const uint64_t usual = Put(*Must(Client::Connect(options)), tokens).bytes;
  for (LayerGeometry& layer : options.model.geometry.layers) layer.rope = {};
  const auto client = Must(Client::Connect(options));
  EXPECT_EQ(Put(*client, tokens).bytes, usual);
  EXPECT_LE(LargestError(Get(*client, tokens).kv, model.Prefill(tokens), {0, 600}),
            ToyModel::Tolerance(Quality::kHigh));
}

TEST_F(PageTables, APromptsAdapterCountsAsTheModels) {
  const auto base = Must(Client::Connect(Options(Quality::kExact)));
  const OwnedKv kv = model.Prefill(tokens);
  EXPECT_EQ(Must(base->Put({{{.tokens = tokens, .adapter = "a"}, kv.view()}}, Soon()).get()[0]).tokens, 600);
  EXPECT_EQ(Get(*base, tokens).tokens, 0);
  ClientOptions options = Options(Quality::kExact);
  options.model.adapter = "a";
  EXPECT_EQ(Get(*Must(Client::Connect(options)), tokens).tokens, 600);
}

}  // namespace
}  // namespace kvtrie::test
