// The eviction policies as plain objects, and their replay.
#include <gmock/gmock.h>
#include <malloc.h>

#include <map>
#include <set>
#include <sstream>

#include "services/eviction/cluster_clock.h"
#include "services/eviction/lru_shadow.h"
#include "services/eviction/policy.h"
#include "services/replay/simulation.h"
#include "services/shard/learned_wire.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"
#include "tests/support/workloads.h"

namespace kvtrie::test {
namespace {

// Plays a node: a prompt's blocks are named by its number and their depth.
class Policies : public testing::Test {
 protected:
  Policies() { Use(PolicyChoice::kReuse); }

  static TokenRange BlockAt(uint32_t depth) { return {depth * kBlockTokens, (depth + 1) * kBlockTokens}; }
  static SegmentName NameAt(uint64_t prompt, uint32_t depth) { return prompt * 1000 + depth + 1; }

  std::optional<ProposedStamp> LookUp(uint64_t prompt, uint32_t blocks, bool writes, std::optional<float> prior = {},
                                      SegmentName state = 0) {
    std::vector<Visit::Stop> stops;
    for (uint32_t depth = 0; depth < blocks; ++depth) {
      const SegmentName name = NameAt(prompt, depth);
      stops.push_back({entries.contains(name) ? &entries.at(name) : nullptr, name, BlockAt(depth), prior});
    }
    return policy->Observe({writes, blocks * kBlockTokens, stops, state});
  }

  void Store(uint64_t prompt, uint32_t depth, uint64_t bytes = 1000, bool hand_off = false) {
    const SegmentName name = NameAt(prompt, depth);
    if (entries.contains(name)) return;
    const EntryId parent = depth == 0 ? kNoEntry : entries.at(name - 1).id;
    while (entries.size() >= room) Evict(parent);
    policy->Add(Make(name), {parent, name, BlockAt(depth), bytes, hand_off});
  }

  Evictable& Make(SegmentName name) {
    names[++last_id] = name;
    return entries[name] = {last_id};
  }

  void Use(PolicyChoice choice, uint64_t learning_bytes = kMiB) {
    policy = MakePolicy(choice, learning_bytes,
                        [this](EntryId id) { return names.contains(id) ? &entries.at(names.at(id)) : nullptr; });
  }

  SegmentName Evict(EntryId spared = kNoEntry) {
    Evictable& victim = *policy->Victim(spared);
    const SegmentName name = names.at(victim.id);
    EXPECT_FALSE(entries.contains(name + 1)) << "a parent went before its child";
    policy->Remove(victim);
    names.erase(victim.id);
    entries.erase(name);
    return name;
  }

  void Serve(uint64_t prompt, uint32_t blocks, uint64_t bytes = 1000, std::optional<float> prior = {}) {
    LookUp(prompt, blocks, false);
    LookUp(prompt, blocks, true, prior);
    for (uint32_t depth = 0; depth < blocks; ++depth) Store(prompt, depth, bytes);
  }

  // Prompts of two blocks come again after a hundred others, and those of four never do. LRU would hit nothing.
  void TeachThatLongPromptsNeverReturn(uint64_t rounds = 600) {
    room = 140;
    for (const uint64_t end = round + rounds; round < end; ++round) {
      Serve(10'000 + round, 2);
      Serve(20'000 + round, 4);
      Serve(10'000 + round - 33, 2);
    }
  }

  [[nodiscard]] bool Has(uint64_t prompt, uint32_t depth) const { return entries.contains(NameAt(prompt, depth)); }

  std::unique_ptr<EvictionPolicy> policy;
  std::map<SegmentName, Evictable> entries;
  std::map<EntryId, SegmentName> names;
  size_t room = 1000;
  EntryId last_id = kNoEntry;
  uint64_t round = 0;
};

TEST_F(Policies, WithNoEvidenceEachEvictsTheOldestPromptTailFirst) {
  for (const PolicyChoice choice : {PolicyChoice::kLru, PolicyChoice::kReuse}) {
    Use(choice);
    for (const uint64_t prompt : {0, 1, 2}) Serve(prompt, 3);
    LookUp(0, 2, false);
    std::vector<SegmentName> order;
    while (!entries.empty()) order.push_back(Evict());
    if (choice == PolicyChoice::kLru) {
      EXPECT_THAT(order, testing::ElementsAre(3, 1003, 1002, 1001, 2003, 2002, 2001, 2, 1));
    } else {  // It expects less of a prompt's last block.
      EXPECT_THAT(order, testing::ElementsAre(3, 1003, 2003, 1002, 1001, 2002, 2001, 2, 1));
    }
    EXPECT_EQ(policy->Victim(kNoEntry), nullptr);
  }
}

TEST_F(Policies, WhatIsReloadedLateGoesBeforeWhatWasUsedSinceTheStart) {
  for (const PolicyChoice choice : {PolicyChoice::kLru, PolicyChoice::kReuse}) {
    Use(choice);
    for (uint64_t other = 10; other < 30; ++other) LookUp(other, 1, false);
    Serve(1, 2);
    for (const uint64_t prompt : {2, 3, 4}) {
      const SegmentName name = NameAt(prompt, 0);
      policy->Add(Make(name), {.name = name, .range = BlockAt(0), .bytes = 1000, .reloaded = true});
    }
    LookUp(2, 2, false);
    std::vector order = {Evict(), Evict(), Evict(), Evict(), Evict()};
    std::erase(order, 1002);  // The policies differ on a prompt's last block.
    EXPECT_THAT(order, testing::ElementsAre(3001, 4001, 1001, 2001));
  }
}

TEST_F(Policies, ItLearnsFromWhatItHasEvictedAndDoubtsWhatWillNotReturn) {
  TeachThatLongPromptsNeverReturn();
  for (uint64_t age = 1; age <= 33; ++age) EXPECT_TRUE(Has(10'000 + round - age, 0)) << age;
  EXPECT_GT(policy->standing().gain, 10);
  LookUp(1, 4, true);
  EXPECT_TRUE(policy->Doubts(NameAt(1, 0)));
  LookUp(2, 2, true);
  EXPECT_FALSE(policy->Doubts(NameAt(2, 0)));
}

TEST_F(Policies, AWriteUnderWayAndAnUnreadHandOffOutlastOtherWrites) {
  TeachThatLongPromptsNeverReturn();
  for (const uint64_t prompt : {1, 2, 3}) {
    LookUp(prompt, 4, true);
    for (uint32_t depth = 0; depth < (prompt == 1 ? 2 : 4); ++depth) Store(prompt, depth, 1000, prompt == 2);
  }
  TeachThatLongPromptsNeverReturn(15);
  while (entries.size() > 80) Evict();
  EXPECT_TRUE(Has(1, 1));
  EXPECT_TRUE(Has(2, 3));
  EXPECT_FALSE(Has(3, 2));
}

TEST_F(Policies, WhatOthersDependOnStaysThoughItsOwnKindNeverReturns) {
  TeachThatLongPromptsNeverReturn();
  Serve(1, 4);
  const std::array sheltered = {&entries.at(NameAt(1, 3))};
  policy->Shelter(sheltered);
  Serve(2, 4);
  const std::array touched = {&entries.at(NameAt(2, 3))};
  for (int read = 0; read < 10; ++read) {
    ASSERT_TRUE(Has(1, 3));
    policy->Shelter(sheltered);
    if (Has(2, 3)) policy->Touch(touched);
    TeachThatLongPromptsNeverReturn(10);
  }
  EXPECT_TRUE(Has(1, 3));
  EXPECT_FALSE(Has(2, 3));
}

TEST_F(Policies, AStateIsJudgedByItsRows) {
  TeachThatLongPromptsNeverReturn();
  LookUp(1, 4, true, {}, NameAt(3, 0));
  LookUp(2, 2, true, {}, NameAt(4, 0));
  EXPECT_TRUE(policy->Doubts(NameAt(3, 0)));
  EXPECT_FALSE(policy->Doubts(NameAt(4, 0)));
}

TEST_F(Policies, OfTwoAlikeTheLargerGoesFirstAndSoDoesTheLessLikely) {
  Serve(1, 1);
  Serve(2, 1, 1000, -10);
  Serve(3, 1, 50'000);
  Serve(4, 1, 1000, -1e6F);
  for (uint64_t prompt = 5; prompt < 15; ++prompt) Serve(prompt, 1);
  EXPECT_THAT((std::vector{Evict(), Evict()}), testing::ElementsAre(3001, 4001));
}

TEST_F(Policies, ABlockThatComesLateBecomesTheParentOfTheNextOnItsNode) {
  LookUp(1, 2, true);
  Evictable* const later = &Make(NameAt(1, 1));
  Evictable* const earlier = &Make(NameAt(1, 0));
  policy->Add(*later, {kNoEntry, NameAt(1, 1), BlockAt(5)});
  policy->Add(*earlier, {kNoEntry, NameAt(1, 0), BlockAt(2)});
  // The other order must not make a cycle.
  for (const auto& [first, second] : {std::pair{earlier, later}, {later, earlier}}) {
    const std::vector<Visit::Stop> stops = {{first, 0, BlockAt(2)}, {second, 0, BlockAt(5)}};
    policy->Observe({false, 9 * kBlockTokens, stops});
  }
  policy->PassOver(*later);
  EXPECT_EQ(policy->Victim(kNoEntry), later);
  policy->Remove(*later);
  EXPECT_EQ(policy->Victim(kNoEntry), earlier);
}

TEST_F(Policies, APromptThatIsWrittenInChunksAndThenWithItsReplyIsOneRequest) {
  std::vector<uint64_t> classes;
  for (const std::vector<uint32_t>& writes : {std::vector<uint32_t>{7}, {2, 4, 6, 7}}) {
    Use(PolicyChoice::kReuse);
    LookUp(1, 6, false);
    for (const uint32_t blocks : writes) LookUp(1, blocks, true);
    classes.push_back(LookUp(1, 9, false).value_or(ProposedStamp()).stamp.prompt_class);
  }
  EXPECT_EQ(classes[0], classes[1]);
  EXPECT_NE(classes[0], LookUp(2, 2, false).value_or(ProposedStamp()).stamp.prompt_class)
      << "a second turn is no first";
}

TEST_F(Policies, WhatWasLearnedServesANewPolicyAtOnce) {
  TeachThatLongPromptsNeverReturn();
  v1::EvictionModel wire;
  ToWire(policy->learned().value_or(Learned()), wire);
  const Learned learned = FromWire(wire).value_or(Learned());
  enum class From : uint8_t { kNothing, kDisk, kCluster };
  for (const From from : {From::kNothing, From::kDisk, From::kCluster}) {
    Use(PolicyChoice::kReuse);
    entries.clear();
    names.clear();
    if (from == From::kDisk) policy->Restore(learned);
    if (from == From::kCluster) {
      policy->Follow(&learned);
      policy->Follow(nullptr);
    }
    TeachThatLongPromptsNeverReturn(50);
    EXPECT_EQ(Has(10'000 + round - 30, 0), from != From::kNothing) << static_cast<int>(from);
  }
  wire.mutable_curves(0)->set_weights(0, NAN);
  EXPECT_FALSE(FromWire(wire));
}

// The node holds the third and the sixth block of each prompt.
TEST_F(Policies, AMergedStampReplacesTheNodesOwnOnceEvenIfItsBlocksHaveArrivedSince) {
  const auto ask = [this](uint64_t prompt, bool writes) {
    std::vector<Visit::Stop> stops;
    for (const uint32_t depth : {2U, 5U}) {
      const SegmentName name = NameAt(prompt, depth);
      stops.push_back({entries.contains(name) ? &entries.at(name) : nullptr, name, BlockAt(depth)});
    }
    return policy->Observe({writes, 8 * kBlockTokens, stops}).value_or(ProposedStamp());
  };
  LookUp(9, 1, false);
  Stamp merged = LookUp(9, 2, false).value_or(ProposedStamp()).stamp;
  merged.hit_tokens = 0;
  merged.lru_tokens = 2 * kBlockTokens;

  const ProposedStamp own = ask(1, false);
  ASSERT_TRUE(own.IsChangedBy(merged));
  EXPECT_EQ(ask(1, true).visit, 0);
  Evictable& entry = Make(NameAt(1, 5));
  policy->Add(entry, {kNoEntry, NameAt(1, 5), BlockAt(5)});
  EXPECT_EQ(std::get<ReuseState>(entry.state).usage.turns, 0);
  for (const uint64_t visit : {own.visit, own.visit, own.visit + 1, uint64_t{0}}) policy->Restamp(visit, merged);
  EXPECT_EQ(std::get<ReuseState>(entry.state).usage.turns, 1);
  EXPECT_DOUBLE_EQ(policy->learned().value_or(Learned()).score.lead.tokens, -2.0 * kBlockTokens / 4);
}

TEST(ClusterClock, ANodeThatSeesAThirdOfTheRequestsKeepsTimeWithOneThatSeesAll) {
  ClusterClock busy;
  ClusterClock quiet;
  for (int request = 1; request <= 3000; ++request) {
    busy.Advance(request % 3 == 0 ? 0.5 : 1);
    if (request % 3 == 0) quiet.Advance(0.5);
    if (request % 30 != 0) continue;
    const double requests = busy.last_requests() + quiet.last_requests();
    busy.Merge(requests);
    quiet.Merge(requests);
  }
  EXPECT_EQ(busy.now(), 3000);
  EXPECT_NEAR(static_cast<double>(quiet.now()), 3000, 60);
}

TEST_F(Policies, MemoryStaysBoundedWhileKeysComeAndGo) {
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  policy.reset();
  const size_t before = heap();
  Use(PolicyChoice::kReuse, kMiB / 4);
  room = 100;
  for (uint64_t prompt = 0; prompt < 10'000; ++prompt) Serve(prompt, 4);
  EXPECT_LT(heap(), before + kMiB / 4 + room * 1024);
}

TEST(LruShadow, HoldsWhatLruWould) {
  constexpr size_t kRoom = 3000;
  LruShadow shadow;
  shadow.SetCapacity(kRoom);
  std::vector<Usage> usages(2 * kRoom, {.bytes = 1});
  Random random(1);
  for (Tick now = 1; now < 50'000; ++now) shadow.Use(usages[random.Between<size_t>(0, usages.size() - 1)], now);
  std::ranges::sort(usages, std::greater(), &Usage::last);
  EXPECT_EQ(shadow.ChanceOf(usages[kRoom - kRoom / 100]), 1);
  EXPECT_EQ(shadow.ChanceOf(usages[kRoom + kRoom / 100]), 0);
  double held = 0;
  for (const Usage& usage : usages) held += shadow.ChanceOf(usage);
  EXPECT_NEAR(held, kRoom, 0.01);
}

TEST(LruScore, TrustIsEarnedByALeadAndLostByADeficitThatIsNoLuck) {
  const auto trust_after = [](double requests, double lead) {
    return LruScore{.lru_hits = 1000 * requests, .lead = {lead * requests, lead * lead * requests}}.trust();
  };
  EXPECT_EQ(trust_after(0, 0), 0.125);
  EXPECT_GT(trust_after(1, -20), 0.05);
  EXPECT_EQ(trust_after(20, -20), 0);
  EXPECT_LT(trust_after(1, 20), 0.2);
  EXPECT_EQ(trust_after(30, 20), 1);
  EXPECT_EQ((LruScore{.lru_hits = 1000, .age = 1}.trust()), 1) << "it has had no effect so far";

  LruScore shifted;
  for (int request = 0; request < 2000; ++request) {
    shifted.Fade(1, 50, /*is_full=*/true);
    shifted.AddLead(request < 1600 ? 20 : -20, 1);
  }
  EXPECT_GT(shifted.gain(), 1);
  EXPECT_EQ(shifted.trust(), 0);
}

class Shapes : public testing::TestWithParam<std::string> {};

TEST_P(Shapes, ReuseIsNeverAPercentUnderLruNorAboveBelady) {
  const Trace trace = MakeWorkload(GetParam(), 3000, 7);
  for (const uint32_t share : {30, 8, 2}) {
    const uint64_t capacity = trace.distinct_blocks / share;
    const double reuse = Replay(trace, {capacity});
    EXPECT_GE(reuse, 0.99 * Replay(trace, {capacity, PolicyChoice::kLru})) << capacity;
    EXPECT_LE(reuse, ReplayBelady(trace, capacity)) << capacity;
    EXPECT_GE(Replay(trace, {capacity, PolicyChoice::kReuse, 8}),
              0.99 * Replay(trace, {capacity, PolicyChoice::kLru, 8}))
        << capacity << " on 8 nodes";
  }
}

INSTANTIATE_TEST_SUITE_P(Workloads, Shapes, testing::ValuesIn(WorkloadShapes()));

TEST(Replay, ReuseBeatsLruWhereThereIsSomethingToLearnEvenWhenSharded) {
  for (const auto& [shape, nodes] : {std::pair{"chat", 1U}, {"loop", 1U}, {"prior", 1U}, {"chat", 3U}}) {
    const Trace trace = MakeWorkload(shape, 3000, 7);
    EXPECT_GT(Replay(trace, {700, PolicyChoice::kReuse, nodes}), 0.03 + Replay(trace, {700, PolicyChoice::kLru, nodes}))
        << shape << " on " << nodes;
  }
}

TEST(Replay, ManyNodesKeepMostOfWhatOneGainsOverLru) {
  const Trace trace = MakeWorkload("chat", 4000, 7);
  const auto gain = [&trace](uint32_t nodes) {
    return Replay(trace, {1200, PolicyChoice::kReuse, nodes}) - Replay(trace, {1200, PolicyChoice::kLru, nodes});
  };
  EXPECT_GT(gain(1), 0.05);
  EXPECT_GT(gain(8), 0.75 * gain(1));
}

Result<Trace> TraceOf(const std::string& text) {
  std::istringstream lines(text);
  return ReadTrace(lines);
}

TEST(Replay, SortsByTimeAndCountsTheLongestStoredPrefix) {
  const Trace trace = Must(TraceOf(R"({"timestamp": 1800000000003, "hash_ids": [9007199254740991, 2, 3]}
      {"timestamp": 1800000000001, "hash_ids": [9007199254740991, 2]}
      {"timestamp": 1800000000002, "hash_ids": [9007199254740990, 2]})"));
  EXPECT_EQ(trace.distinct_blocks, 5);
  EXPECT_DOUBLE_EQ(HitRatioLimit(trace), 2.0 / 7);
  EXPECT_DOUBLE_EQ(Replay(trace, {2, PolicyChoice::kLru}), 0);
  EXPECT_DOUBLE_EQ(Replay(trace, {3, PolicyChoice::kLru}), 1.0 / 7);
  EXPECT_DOUBLE_EQ(ReplayBelady(trace, 1), 1.0 / 7);
  EXPECT_DOUBLE_EQ(ReplayBelady(trace, 2), 2.0 / 7);
}

TEST(Replay, ABadLineIsReportedByItsNumber) {
  const std::string good = "\xEF\xBB\xBF{\"hash_ids\": [1]}\r\n\r\n";
  EXPECT_EQ(Must(TraceOf(good)).requests.size(), 1);
  for (const char* bad : {R"({"hash_ids": [1)", "[1]", "{}", R"({"hash_ids": [1.5]})", R"({"hash_ids": ["1"]})",
                          R"({"timestamp": "now", "hash_ids": [1]})", R"({"hash_ids": [1], "log_probs": [0.5]})"}) {
    EXPECT_TRUE(Fails(TraceOf(good + bad), Code::kInvalidArgument, "line 3: ")) << bad;
  }
  EXPECT_TRUE(
      Fails(TraceOf(good + std::string(17 * kMiB, ' ')), Code::kInvalidArgument, "line 3: it is past the limit"));
  EXPECT_TRUE(Fails(TraceOf("\n"), Code::kInvalidArgument, "no request"));
}

}  // namespace
}  // namespace kvtrie::test
