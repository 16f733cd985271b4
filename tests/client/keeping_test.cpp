// Leases, pins and times to live.
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

using std::chrono_literals::operator""ms;

class Keeping : public Rig {
 protected:
  Keeping() {
    settings.memory_bytes = 4 * kMiB;
    settings.disk_bytes = 12 * kMiB;
    StartNode();
    Put(*client, tokens);
  }

  std::unique_ptr<Client> Leasing(std::chrono::milliseconds lease) {
    ClientOptions options = Options();
    options.lease = lease;
    return Must(Client::Connect(options));
  }

  void WriteTwiceTheCapacity() {
    const OwnedKv kv(model.geometry(), 1024);
    for (double written = 0; written < 2 * node->metrics().capacity_bytes.Value();) {
      const Outcome sent = Put(*client, ToyModel::Text(++seed_, 1024), kv);
      Must(sent.reason);
      written += static_cast<double>(sent.bytes);
    }
  }

  void PutFor(std::chrono::milliseconds ttl, const std::vector<Token>& prompt) {
    const OwnedKv kv = model.Prefill(prompt);
    Must(Must(client->Put({{.prompt = {prompt}, .kv = kv.view(), .ttl = ttl}}, Soon()).get()[0]).reason);
  }

  std::vector<Token> tokens = ToyModel::Text(1, 300);
  std::vector<Token> longer = Branch(tokens, 300, 400);
  std::unique_ptr<Client> client = ConnectRaw();

 private:
  uint32_t seed_ = 100;
};

TEST_F(Keeping, WhatALookupFoundStaysUntilItsFindingsGo) {
  const auto reader = Leasing(60'000ms);
  {
    const Findings found = Must(reader->Lookup({{longer}}, Soon()).get()[0]).found;
    WriteTwiceTheCapacity();
    const OwnedKv kv(model.geometry(), 400);
    EXPECT_EQ(Must(reader->Get({{{longer}, kv.view(), found}}, Soon()).get()[0]).tokens, 300);
  }
  EXPECT_TRUE(Eventually([this] { return node->metrics().leased_bytes.Value() == 0; }));
  WriteTwiceTheCapacity();
  EXPECT_EQ(Stored(*client, tokens), 0);
}

// Findings that are never let go are all that a node sees of a client's death.
TEST_F(Keeping, TenThousandLookupsThatAreNeverFetchedOrReleasedLeaveNothingLeased) {
  const auto reader = Leasing(500ms);
  std::vector<Findings> kept(10'000);
  double most_leased = 0;
  for (Findings& found : kept) {
    found = Must(reader->Lookup({{tokens}}, Soon()).get()[0]).found;
    most_leased = std::max(most_leased, node->metrics().leased_bytes.Value());
  }
  EXPECT_GT(most_leased, 0);
  EXPECT_TRUE(Eventually([this] { return node->metrics().leased_bytes.Value() == 0; }));
  WriteTwiceTheCapacity();
  EXPECT_EQ(Stored(*client, tokens), 0);
}

TEST_F(Keeping, APinOutlastsEvictionAndARestartAndAnyClientTakesItAway) {
  EXPECT_EQ(Must(client->Pin({{longer}}, Soon()).get()[0]).tokens, 300);
  StartNode();
  WriteTwiceTheCapacity();
  ExpectHit(*client, tokens, 300);
  Must(Must(Connect()->Unpin({{longer}}, Soon()).get()[0]).reason);
  EXPECT_EQ(node->metrics().pinned_bytes.Value(), 0);
  WriteTwiceTheCapacity();
  EXPECT_EQ(Stored(*client, tokens), 0);
}

TEST_F(Keeping, PinsCannotTakeOverANode) {
  const std::vector<Token> large = ToyModel::Text(2, 6000);
  Put(*client, large, OwnedKv(model.geometry(), 6000));
  EXPECT_TRUE(Fails(Must(client->Pin({{large}}, Soon()).get()[0]).reason, Code::kExhausted, "pin"));
  EXPECT_EQ(node->metrics().pinned_bytes.Value(), 0);
}

TEST_F(Keeping, APromptExpiresButNotWhatAPersistentOrPinnedOneNeedsOfIt) {
  settings.time = &node_time;
  StartNode();
  const std::vector<Token> passing = ToyModel::Text(2, 600);
  const std::vector<Token> persistent = Branch(passing, 256, 300);
  const std::vector<Token> pinned = ToyModel::Text(3, 40);
  PutFor(std::chrono::hours(1), pinned);
  EXPECT_EQ(Must(client->Pin({{pinned}}, Soon()).get()[0]).tokens, 40);
  PutFor(std::chrono::hours(1), passing);
  Put(*client, persistent);
  node_time.Advance(std::chrono::hours(2));
  EXPECT_TRUE(Eventually([&] { return Stored(*client, passing) == 256; }));
  ExpectHit(*client, persistent, 300);
  ExpectHit(*client, pinned, 40);
  Must(Must(client->Unpin({{pinned}}, Soon()).get()[0]).reason);
  EXPECT_EQ(Stored(*client, pinned), 0);
}

TEST_F(Keeping, ANodesOwnTimeToLiveHoldsForWritersThatNameNone) {
  settings.ttl = 50ms;
  StartNode();
  const std::vector<Token> named = ToyModel::Text(2, 40);
  const std::vector<Token> unnamed = ToyModel::Text(3, 40);
  PutFor(600'000ms, named);
  Put(*client, unnamed);
  EXPECT_TRUE(Eventually([&] { return Stored(*client, unnamed) == 0; }));
  ExpectHit(*client, named, 40);
}

}  // namespace
}  // namespace kvtrie::test
