#include <map>
#include <numeric>
#include <utility>

#include "common/keys/model_label.h"
#include "services/eviction/lru.h"
#include "services/shard/route.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

using Overlap = PrefixTrie::Overlap;
using testing::ElementsAre;

KeyChain ChainOf(std::vector<Token> tokens) { return Must(KeyChain::Make({}, std::move(tokens))); }

KeyChain Counting(Token first, uint32_t length) {
  std::vector<Token> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return ChainOf(tokens);
}

SegmentKey SegmentOn(const BlockPath& path, const KeyChain& keys, uint32_t begin) {
  return {path, begin, keys.At(begin), {0, 1, 0, 1}};
}

SegmentKey SegmentOf(const KeyChain& keys, TokenRange range) {
  return SegmentOn(BlockPath::To(keys, range.end), keys, range.begin);
}

// One tenant's trie, which owns its nodes and calls them by number.
class NumberedTrie {
 public:
  struct Step {
    EntryId segment = kNoEntry;
    uint32_t end = 0;
  };

  Result<bool> Insert(EntryId id, const SegmentKey& key, Overlap overlap) {
    auto node = std::make_unique<Node>();
    node->id = id;
    Result<bool> inserted = trie_.Insert(*node, kTenant, key, overlap);
    if (inserted.ok() && *inserted) links_.Add(*(nodes_[id] = std::move(node)));
    return inserted;
  }

  // Of all that the trie keeps of a key.
  void ExpectKey(EntryId id, const SegmentKey& key) const {
    const Node& node = *nodes_.at(id);
    EXPECT_EQ(std::tie(node.placement_key, node.range.begin, node.range.end),
              std::tie(key.path.placement_key, key.begin, key.path.range.end));
    EXPECT_EQ(node.placement_link, key.path.range.begin % kBlockTokens / kLinkTokens);
    EXPECT_EQ(node.before, TagOfLink(key.path.FullLinkAt(key.begin)));
    EXPECT_TRUE(
        std::ranges::equal(std::span(node.links).first(node.range.links()), key.own_links(), {}, {}, TagOfLink));
  }

  [[nodiscard]] uint32_t BranchesAfter(const Link& link) const { return links_.BranchesAfter(kTenant, link); }

  uint32_t Walk(const BlockPath& path, std::vector<Step>& steps) const {
    std::vector<PrefixTrie::Step> found;
    const uint32_t end = trie_.Walk(kTenant, path, found);
    for (const PrefixTrie::Step& step : found) steps.push_back({IdOf(step.segment), step.end});
    return end;
  }

  [[nodiscard]] BlockMatch Match(const BlockPath& path, TenantNumber tenant = kTenant) const {
    std::vector<PrefixTrie::Step> steps;
    return trie_.MatchAt(tenant, path, trie_.Walk(tenant, path, steps));
  }

  // With those that continue it. Returns them all.
  std::vector<EntryId> Remove(EntryId top) {
    std::vector<EntryId> ids;
    for (auto nodes = PrefixTrie::Subtree(*nodes_.at(top)); !nodes.empty(); nodes.pop_back()) {
      EXPECT_EQ(nodes.back()->first_child(), nullptr);
      links_.Remove(*nodes.back());
      trie_.Remove(*nodes.back());
      nodes_.erase(ids.emplace_back(IdOf(nodes.back())));
    }
    return ids;
  }

 private:
  static constexpr TenantNumber kTenant = 7;

  struct Node : TrieNode {
    EntryId id = kNoEntry;
  };

  static EntryId IdOf(const TrieNode* node) { return static_cast<const Node*>(node)->id; }

  PrefixTrie trie_;
  LinkTable links_;
  std::map<EntryId, std::unique_ptr<Node>> nodes_;
};

// What a client makes of a match.
uint32_t EndOf(const BlockMatch& match, const KeyChain& keys) {
  uint32_t end = match.end;
  for (const ShortLink& link : match.short_links) {
    if (link.end > end && link.end <= keys.size() && keys.At(link.end) == link.link) end = link.end;
  }
  return end;
}

// A trie beside a list of the tokens that lead to each of its segments, which needs no hashing.
class TrieAndList : public testing::Test {
 protected:
  static constexpr Token kSplitMarker = 99;

  // The first two have the same links, and the third has their later ones.
  struct PlacementRange {
    uint32_t begin;
    Link placement_key;
  };
  static constexpr std::array<PlacementRange, 3> kPlacementRanges = {{{0, {1}}, {0, {2}}, {32, {3}}}};

  struct Listed {
    size_t placement = 0;
    std::vector<Token> tokens;
    SegmentKey key;
  };

  static BlockPath PathOf(size_t placement, const KeyChain& keys, uint32_t end) {
    return BlockPath::Along(keys, {kPlacementRanges.at(placement).begin, end},
                            kPlacementRanges.at(placement).placement_key);
  }

  auto Any() { return std::next(list.begin(), random.Between<int>(0, static_cast<int>(list.size()) - 1)); }

  // It goes on from a stored prompt of any placement range, or parts from it. Those of the third placement range share
  // their first tokens.
  std::vector<Token> NextPrompt(size_t placement) {
    std::vector<Token> prompt = list.empty() ? std::vector<Token>() : Any()->second.tokens;
    std::erase(prompt, kSplitMarker);
    if (random.Between(0, 1) == 0) prompt.resize(random.Between<size_t>(0, prompt.size()));
    prompt.resize(std::max<size_t>(prompt.size(), kPlacementRanges.at(placement).begin));
    std::fill_n(prompt.begin(), kPlacementRanges.at(placement).begin, 0);
    for (const Token token : random.Many<Token>(random.Between<size_t>(1, 60), 0, 1)) prompt.push_back(token);
    prompt.resize(std::min<size_t>(prompt.size(), kBlockTokens));
    return prompt;
  }

  [[nodiscard]] uint32_t ListedEnd(size_t placement, const std::vector<Token>& prompt) const {
    size_t best = kPlacementRanges.at(placement).begin;
    for (const auto& [id, one] : list) {
      if (one.placement != placement) continue;
      const auto shared = static_cast<size_t>(std::ranges::mismatch(one.tokens, prompt).in1 - one.tokens.begin());
      best = std::max(best, shared == one.tokens.size() ? shared : shared / kLinkTokens * kLinkTokens);
    }
    return static_cast<uint32_t>(best);
  }

  [[nodiscard]] bool ListsSplitMarker(size_t placement, std::vector<Token> prompt, uint32_t end) const {
    prompt.resize(end);
    prompt.push_back(kSplitMarker);
    return ListedEnd(placement, prompt) == prompt.size();
  }

  // The segments of a fetch hold this prompt's tokens, each from where the one before it stops.
  void CheckWalk(size_t placement, const KeyChain& keys, uint32_t end) {
    std::vector<NumberedTrie::Step> steps;
    ASSERT_EQ(trie.Walk(PathOf(placement, keys, end), steps), end);
    uint32_t read = kPlacementRanges.at(placement).begin;
    for (const NumberedTrie::Step& step : steps) {
      const Listed& listed = list.at(step.segment);
      ASSERT_EQ(listed.placement, placement);
      overlapped += step.end == 0 ? 1 : 0;
      if (step.end == 0) continue;
      ASSERT_EQ(listed.key.begin, std::exchange(read, step.end));
      ASSERT_TRUE(std::ranges::equal(keys.tokens().first(read), std::span(listed.tokens).first(read)));
    }
    ASSERT_EQ(read, end);
  }

  void Insert(size_t placement, std::vector<Token> tokens, const SegmentKey& key, Overlap overlap) {
    ASSERT_TRUE(Must(trie.Insert(++last_id, key, overlap)));
    ASSERT_FALSE(Must(trie.Insert(last_id + 1, key, Overlap::kAllowed)));
    list[last_id] = {placement, std::move(tokens), key};
  }

  void Write(size_t placement, std::vector<Token> prompt) {
    const KeyChain keys = ChainOf(prompt);
    const BlockPath path = PathOf(placement, keys, keys.size());
    const BlockMatch match = trie.Match(path);
    const uint32_t end = EndOf(match, keys);
    ASSERT_EQ(end, ListedEnd(placement, prompt));
    CheckWalk(placement, keys, end);
    if (end == keys.size()) return;
    ASSERT_EQ(match.split, ListsSplitMarker(placement, prompt, match.end));
    splits += match.split ? 1 : 0;

    const uint32_t links = (match.end - path.range.begin) / kLinkTokens;
    const int choice = links == 0 ? 0 : random.Between(0, 3);
    if (choice == 1) {
      const SegmentKey early = SegmentOn(path, keys, match.end - random.Between(1U, links) * kLinkTokens);
      ASSERT_FALSE(Must(trie.Insert(last_id + 1, early, Overlap::kRefused)));
      Insert(placement, prompt, early, Overlap::kAllowed);
    } else if (choice == 2 && !match.split) {
      prompt.resize(match.end);
      prompt.push_back(kSplitMarker);
      Insert(placement, prompt, SplitMarkerAt(path, match.end), Overlap::kRefused);
    } else {
      Insert(placement, prompt, SegmentOn(path, keys, end), Overlap::kRefused);
    }
  }

  void RemoveSubtree(EntryId top) {
    for (const EntryId id : trie.Remove(top)) ASSERT_EQ(list.erase(id), 1);
  }

  // A segment that is stored alone along an earlier one's path shows any count that the trie has kept there.
  void ExpectNoBranchAlong(const Listed& gone) {
    const KeyChain keys = ChainOf(gone.tokens);
    const uint32_t begin = gone.key.path.range.begin;
    for (uint32_t end = begin; end < keys.size(); end += kLinkTokens) {
      EXPECT_EQ(trie.BranchesAfter(keys.At(end)), 0);
      if (end == begin) continue;
      Must(trie.Insert(last_id + 1, SegmentOn(PathOf(gone.placement, keys, end), keys, begin), Overlap::kRefused));
      const BlockMatch match = trie.Match(PathOf(gone.placement, keys, keys.size()));
      EXPECT_EQ(std::tuple(match.end, match.branches, match.short_links.size()), std::tuple(end, 0, 0));
      trie.Remove(last_id + 1);
    }
  }

  // Empties the trie, and fills it as a restart does, and a node that is handed the segments.
  void Rebuild() {
    const std::map<EntryId, Listed> kept = list;
    for (const auto& [id, listed] : kept) trie.ExpectKey(id, listed.key);
    EXPECT_GT(trie.BranchesAfter(ChainOf({}).At(0)), 0);
    while (!list.empty()) RemoveSubtree(list.begin()->first);
    for (const auto& [id, listed] : kept) ExpectNoBranchAlong(listed);
    list = kept;
    for (const auto& [id, listed] : list) ASSERT_TRUE(Must(trie.Insert(id, listed.key, Overlap::kAllowed)));
  }

  Random random{1};
  NumberedTrie trie;
  std::map<EntryId, Listed> list;
  EntryId last_id = kNoEntry;
  int overlapped = 0;
  int splits = 0;
};

TEST_F(TrieAndList, AgreeUnderRandomInsertsOverlapsSplitMarkersAndRemovals) {
  size_t most = 0;
  for (int step = 1; step <= 1500; ++step) {
    const auto placement = random.Between<size_t>(0, kPlacementRanges.size() - 1);
    Write(placement, NextPrompt(placement));
    most = std::max(most, list.size());
    if (step % 4 == 0) RemoveSubtree(Any()->first);
    if (step % 100 == 0) Rebuild();
    ASSERT_FALSE(HasFatalFailure()) << "step " << step;
  }
  EXPECT_GT(most, 100);
  EXPECT_GT(overlapped, 50);
  EXPECT_GT(splits, 50);
}

TEST(PrefixTrie, FindsAnyOfVeryManyShortEndingsWhenAskedForExactlyIt) {
  NumberedTrie trie;
  const auto keys = [](Token last) {
    std::vector<Token> tokens(18, 5);
    tokens.back() = last;
    return ChainOf(tokens);
  };
  Must(trie.Insert(1, SegmentOf(keys(0), {0, 16}), Overlap::kRefused));
  for (Token last = 0; last < 500; ++last) Must(trie.Insert(last + 2, SegmentOf(keys(last), {16, 18}), {}));
  EXPECT_EQ(trie.Match(BlockPath::To(keys(0), 18)).end, 18);

  std::vector<Token> tokens(19, 5);
  tokens[17] = 499;
  const BlockMatch match = trie.Match(BlockPath::To(ChainOf(tokens), 19));
  EXPECT_EQ(EndOf(match, ChainOf(tokens)), 18);
  EXPECT_EQ(match.short_links.size(), PrefixTrie::kMaxShortLinks);
  EXPECT_EQ(match.branches, 500);
}

TEST(PrefixTrie, CountsASegmentThatThePathLeavesMidwayAsABranch) {
  NumberedTrie trie;
  std::vector<Token> tokens(100, 5);
  Must(trie.Insert(1, SegmentOf(ChainOf(tokens), {0, 64}), {}));
  EXPECT_EQ(trie.Match(BlockPath::To(ChainOf(tokens), 100)).branches, 0);
  tokens[40] = 6;
  EXPECT_EQ(trie.Match(BlockPath::To(ChainOf(tokens), 100)).branches, 1);
}

TEST(PrefixTrie, ListsThePromptsThatEndJustAfterABlock) {
  NumberedTrie trie;
  const KeyChain keys = Counting(0, 300);
  Must(trie.Insert(1, SegmentOf(keys, {256, 260}), Overlap::kRefused));
  EXPECT_EQ(trie.Match(BlockPath::To(keys, 300)).end, 256);
  EXPECT_EQ(EndOf(trie.Match(BlockPath::ShortLinksAt(keys, 256)), keys), 260);
  EXPECT_THAT(trie.Match(BlockPath::ShortLinksAt(keys, 256), /*tenant=*/8).short_links, testing::IsEmpty());
}

TEST(PrefixTrie, ASegmentNeedsTheOneBeforeItOnlyInsideItsPlacementRange) {
  NumberedTrie trie;
  const KeyChain keys = Counting(0, 300);
  EXPECT_TRUE(Fails(trie.Insert(1, SegmentOf(keys, {32, 50}), {}), Code::kNotFound, "before token 32"));
  EXPECT_TRUE(Must(trie.Insert(1, SegmentOn(BlockPath::PastSplit(keys, {32, 50}), keys, 32), {})));
  EXPECT_TRUE(Must(trie.Insert(2, SegmentOf(keys, {256, 300}), {})));
  EXPECT_TRUE(Must(trie.Insert(3, SegmentOf(keys, {0, 256}), {})));
  EXPECT_THAT(trie.Remove(3), ElementsAre(3));
  EXPECT_EQ(trie.Match(BlockPath::To(keys, 300)).end, 300);
}

TEST(PrefixTrie, ASegmentThatGoesOnFromAShortLinkMayOverlapOneThatItOutlives) {
  NumberedTrie trie;
  const KeyChain keys = Counting(0, 100);
  Must(trie.Insert(1, SegmentOf(keys, {0, 20}), {}));
  Must(trie.Insert(2, SegmentOf(keys, {16, 48}), {}));
  EXPECT_TRUE(Must(trie.Insert(3, SegmentOf(keys, {20, 100}), Overlap::kAllowed)));
  trie.Remove(2);
  std::vector<NumberedTrie::Step> steps;
  EXPECT_EQ(trie.Walk(BlockPath::To(keys, 100), steps), 100);
  EXPECT_THAT(steps, ElementsAre(testing::FieldsAre(1, 20), testing::FieldsAre(3, 100)));
}

TEST(PrefixTrie, PlacementRangesThatBeginElsewhereStayApartUnderOnePlacementKey) {
  NumberedTrie trie;
  const KeyChain keys = Counting(0, 64);
  const Link placement_key = keys.At(16);
  Must(trie.Insert(1, SegmentOf(keys, {0, 32}), {}));
  Must(trie.Insert(2, SegmentOn(BlockPath::Along(keys, {32, 48}, placement_key), keys, 32), {}));
  EXPECT_EQ(trie.Match(BlockPath::To(keys, 64)).end, 32);

  BlockPath far = BlockPath::Along(keys, {0, 4}, placement_key);
  far.range = {4096, 4100};
  Must(trie.Insert(3, {far, 4096, far.anchor}, {}));
  EXPECT_THAT(trie.Match(BlockPath::Along(keys, {0, 0}, placement_key)).short_links, testing::IsEmpty());
}

class Catalogs : public testing::Test {
 protected:
  static Record Profile(const std::string& tenant) { return {tenant, Digest{1}, {{0, 700}, {1, 9}}}; }

  static Record Segment(const std::string& tenant, SegmentKey key, const std::string& model = "m") {
    key.whole = {0, 4, 0, 2};
    return {tenant,
            key,
            {StoredBlob::Frame({0, 3, 0, 2}, 300), StoredBlob::Frame({3, 4, 0, 2}, 100)},
            ModelLabel::Of(LabelOf(model, {{"weights", model}}))};
  }

  bool Add(EntryId id, const Record& record) {
    return Must(catalog.Add(record, {.id = id, .overlap = Overlap::kRefused})) != nullptr;
  }

  void Remove(EntryId id) { catalog.Remove(*catalog.Find(id), Catalog::Leased::kRemove); }
  EntryId VictimOf(const std::string& tenant) {
    return catalog.TenantNamed(tenant).policy.Lock()->Victim(kNoEntry)->id;
  }

  uint32_t EndFor(const std::string& tenant, const BlockPath& path) {
    uint32_t end = 0;
    FindRoutes(catalog.shards(), {&catalog.TenantNamed(tenant), {&path, 1}},
               [&end](size_t /*index*/, const Route& route) { end = route.end; });
    return end;
  }

  const KeyChain keys = Counting(0, 300);
  Catalog catalog{kMiB, [](const std::string& /*tenant*/, const EvictableFinder& find) {
                    return std::make_unique<LruPolicy>(find);
                  }};
};

TEST_F(Catalogs, AProfileIsNoVictimWhileASegmentNamesIt) {
  SegmentKey key = SegmentOf(keys, {0, 20});
  key.profile = Digest{1};
  ASSERT_TRUE(Add(1, Profile("a")));
  ASSERT_FALSE(Add(2, Profile("a")));
  ASSERT_TRUE(Add(2, Segment("a", key)));
  EXPECT_EQ(VictimOf("a"), 2);
  Remove(2);
  EXPECT_EQ(VictimOf("a"), 1);
}

TEST_F(Catalogs, TenantsShareNothingEvenWithTheSameKeys) {
  ASSERT_TRUE(Add(1, Profile("a")));
  ASSERT_TRUE(Add(2, Segment("a", SegmentOf(keys, {0, 256}))));
  EXPECT_EQ(EndFor("a", BlockPath::To(keys, 256)), 256);
  // Some of them have the same shard.
  for (int other = 0; other < 500; ++other) {
    const Tenant& tenant = catalog.TenantNamed(std::to_string(other));
    ASSERT_EQ(EndFor(tenant.name, BlockPath::To(keys, 256)), 0);
    ASSERT_EQ(catalog.BranchesAfter(tenant, keys.At(0)), 0);
    ASSERT_EQ(catalog.ParentOf(tenant, SegmentOf(keys, {256, 300})), kNoEntry);
  }
  EXPECT_EQ(catalog.Find("b", 2), nullptr);
  EXPECT_EQ(catalog.FindProfile("b", {1}), nullptr);
  EXPECT_TRUE(Add(3, Segment("b", SegmentOf(keys, {0, 256}))));
}

TEST_F(Catalogs, KnowWhatMeetsAtALinkAcrossPlacementRanges) {
  const Tenant& tenant = catalog.TenantNamed("a");
  Add(1, Segment("a", SegmentOf(keys, {0, 256})));
  Add(2, Segment("a", SegmentOf(Counting(1, 20), {0, 20})));
  EXPECT_EQ(catalog.ParentOf(tenant, SegmentOf(keys, {256, 300})), 1);
  EXPECT_EQ(catalog.BranchesAfter(tenant, keys.At(0)), 2);
  Remove(1);
  EXPECT_EQ(catalog.ParentOf(tenant, SegmentOf(keys, {256, 300})), kNoEntry);
  Remove(2);
  EXPECT_EQ(catalog.BranchesAfter(tenant, keys.At(0)), 0);
}

TEST_F(Catalogs, RecordsComeBackAsTheyWereWrittenAndARetentionRecordOverridesThem) {
  SegmentKey lossy = SegmentOf(keys, {20, 100});
  lossy.profile = Digest{1};
  std::vector records = {Profile("a"), Segment("a", SegmentOf(keys, {0, 20})), Segment("a", lossy)};
  records[2].expires = WallNow();
  records[2].pins = {5};
  for (EntryId id = 1; id <= records.size(); ++id) {
    const std::string written = records[id - 1].Serialise();
    Record parsed = Must(Record::Parse(AsBytes(written)));
    ASSERT_TRUE(Add(id, parsed));
    parsed.blobs = Catalog::BlobsOf(*catalog.Find(id));
    EXPECT_EQ(parsed.Serialise(), written);
  }
  EXPECT_TRUE(Fails(Record::Parse(AsBytes("\xff")), Code::kDamaged, "does not parse"));
  records[2].ApplyRetention(AsBytes("\xff"));
  EXPECT_THAT(records[2].pins, ElementsAre(5));
  records[2].ApplyRetention(AsBytes(Record::SerialiseRetention("a", kNever, {})));
  EXPECT_TRUE(records[2].pins.empty() && records[2].expires == kNever);
}

TEST_F(Catalogs, NeverSeeARecordWhosePartsDoNotTileItsSegment) {
  for (const Part& last : {Part{3, 4, 0, 1}, Part{2, 4, 0, 2}, Part{3, 600, 0, 2}, Part{3, 3, 0, 2}}) {
    Record record = Segment("a", SegmentOf(keys, {0, 20}));
    record.blobs.back().part = last;
    EXPECT_TRUE(Fails(Record::Parse(AsBytes(record.Serialise())), Code::kDamaged, "do not tile"));
  }
}

TEST_F(Catalogs, CountEachModelUntilItsLastSegmentGoes) {
  Add(1, Segment("a", SegmentOf(keys, {0, 256})));
  Add(2, Segment("a", SegmentOf(keys, {256, 300})));
  Add(3, Segment("a", SegmentOf(Counting(1, 20), {0, 20}), "other"));
  Catalog::Cursor cursor;
  EXPECT_THAT(
      catalog.Select(cursor, 100, [](const Entry& entry) { return entry.kind->model->label->model.name() == "other"; }),
      ElementsAre(3));
  Remove(3);
  ASSERT_EQ(catalog.Models().size(), 1);
  const ModelUse use = catalog.Models()[0];
  EXPECT_EQ(std::tie(use.segments, use.tokens, use.bytes), std::tuple(2, 300, 800));
  Remove(2);
  Remove(1);
  EXPECT_TRUE(catalog.Models().empty());
  EXPECT_EQ(catalog.bytes(), 0);
}

TEST_F(Catalogs, NameEachExpiredEntryOnce) {
  for (EntryId id = 1; id <= 3; ++id) {
    Add(id, Segment("a", SegmentOf(Counting(static_cast<Token>(id), 20), {0, 20})));
    catalog.SetExpiry(*catalog.Find(id), WallNow() - std::chrono::hours(id));
  }
  catalog.SetExpiry(*catalog.Find(2), WallNow() + std::chrono::hours(1));
  EXPECT_EQ(catalog.NextExpired(WallNow())->id, 3);
  EXPECT_EQ(catalog.NextExpired(WallNow())->id, 1);
  EXPECT_EQ(catalog.NextExpired(WallNow()), nullptr);
}

TEST_F(Catalogs, AScanSeesEveryPlacementRangeThoughOthersAreAddedMeanwhile) {
  std::map<EntryId, Link> unseen;
  EntryId last = kNoEntry;
  const auto add_placement = [&] {
    const KeyChain own = Counting(static_cast<Token>(last), 40);
    Add(++last, Segment("a", SegmentOf(own, {0, 20})));
    Add(++last, Segment("a", SegmentOf(own, {20, 40})));
    return std::pair(last - 1, own.At(kLinkTokens));
  };
  while (unseen.size() < 100) unseen.insert(add_placement());
  for (Catalog::Cursor cursor; !cursor.done;) {
    for (const auto& [top, placement_key] : catalog.Scan(cursor, 10)) {
      ASSERT_EQ(top % 2, 1);
      if (const auto placement = unseen.extract(top)) {
        ASSERT_EQ(placement.mapped(), placement_key);
      }
    }
    for (int added = 0; added < 10 && last < 1000; ++added) add_placement();
  }
  EXPECT_TRUE(unseen.empty());
}

}  // namespace
}  // namespace kvtrie::test
