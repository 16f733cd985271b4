#include <map>
#include <utility>

#include "services/eviction/lru.h"
#include "services/index/catalog.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

SegmentKey KeyOf(const KeyChain& keys, TokenRange range, std::optional<Digest> profile = std::nullopt) {
  return {BlockPath::To(keys, range.end), range.begin, keys.At(range.begin), {0, 1, 0, 1}, profile};
}

// What a client makes of a lookup.
uint32_t StoredEnd(const PrefixTrie& trie, const KeyChain& keys) {
  const BlockPath path = BlockPath::To(keys, keys.size());
  const std::vector<PrefixTrie::Step> steps = trie.Walk(path);
  uint32_t end = steps.empty() ? 0 : steps.back().end;
  for (const ShortLink& link : trie.ShortLinksAfter(path, end)) {
    if (link.end > end && keys.At(link.end) == link.link) end = link.end;
  }
  return end;
}

// The same answer from the tokens of every stored segment, with no trie and no hashing.
uint32_t StoredEnd(const std::map<EntryId, std::vector<Token>>& stored, const std::vector<Token>& prompt) {
  size_t best = 0;
  for (const auto& [id, tokens] : stored) {
    const auto shared = static_cast<size_t>(std::ranges::mismatch(tokens, prompt).in1 - tokens.begin());
    best = std::max(best, shared == tokens.size() ? shared : shared / kLinkTokens * kLinkTokens);
  }
  return static_cast<uint32_t>(best);
}

// Whether more prompts end in a short link here than a lookup lists.
bool Crowded(const std::map<EntryId, std::vector<Token>>& stored, const std::vector<Token>& prompt, uint32_t end) {
  const auto ends_here = [&prompt, full = end / kLinkTokens * kLinkTokens](const auto& entry) {
    const std::vector<Token>& tokens = entry.second;
    return tokens.size() > full && tokens.size() < full + kLinkTokens &&
           std::equal(prompt.begin(), prompt.begin() + full, tokens.begin());
  };
  return std::cmp_greater(std::ranges::count_if(stored, ends_here), PrefixTrie::kMaxShortLinks);
}

TEST(PrefixTrie, AgreesWithAListOfPromptsUnderRandomInsertsAndRemovals) {
  Random random(1);
  PrefixTrie trie;
  std::map<EntryId, std::vector<Token>> stored;
  size_t most = 0;
  for (EntryId id = 1; id < 3000; ++id) {
    const auto any = [&] {
      return std::next(stored.begin(), random.Between<int>(0, static_cast<int>(stored.size()) - 1));
    };
    std::vector<Token> prompt = stored.empty() ? std::vector<Token>() : any()->second;
    if (random.Between(0, 1) == 0) prompt.resize(random.Between<size_t>(0, prompt.size()));
    for (const Token token : random.Many<Token>(random.Between<size_t>(1, 40), 0, 1)) prompt.push_back(token);
    prompt.resize(std::min<size_t>(prompt.size(), kBlockTokens));

    const KeyChain keys = Must(KeyChain::Make({}, prompt));
    const uint32_t end = StoredEnd(trie, keys);
    const uint32_t expected = StoredEnd(stored, prompt);
    ASSERT_TRUE(end == expected || (end / kLinkTokens == expected / kLinkTokens && Crowded(stored, prompt, end))) << id;
    if (end > 0) {
      // The segments of a fetch hold this prompt's tokens, each up to where the next takes over.
      const std::vector<PrefixTrie::Step> steps = trie.Walk(BlockPath::To(keys, end));
      ASSERT_EQ(steps.back().end, end);
      for (const PrefixTrie::Step& step : steps)
        ASSERT_TRUE(std::equal(prompt.begin(), prompt.begin() + step.end, stored.at(step.segment).begin()));
    }
    if (end < keys.size()) {
      const SegmentKey key = KeyOf(keys, {end, keys.size()});
      ASSERT_FALSE(trie.Conflicts(key));
      trie.Insert(id, key);
      ASSERT_TRUE(trie.Conflicts(key));
      stored[id] = prompt;
    }
    most = std::max(most, stored.size());
    if (id % 9 == 0) {
      for (const EntryId removed : trie.Remove(any()->first)) ASSERT_EQ(stored.erase(removed), 1);
    }
  }
  EXPECT_GT(most, 100);
}

TEST(PrefixTrie, FindsAnyOfVeryManyShortEndingsWhenAskedForExactlyIt) {
  PrefixTrie trie;
  const auto keys = [](Token last) { return Must(KeyChain::Make({}, {5, last})); };
  for (Token last = 0; last < 500; ++last) trie.Insert(last + 1, KeyOf(keys(last), {0, 2}));
  EXPECT_EQ(StoredEnd(trie, keys(0)), 2);
  const KeyChain longer = Must(KeyChain::Make({}, {5, 499, 1}));
  EXPECT_EQ(StoredEnd(trie, longer), 2);
  EXPECT_EQ(trie.ShortLinksAfter(BlockPath::To(longer, 3), 0).size(), PrefixTrie::kMaxShortLinks);
}

std::vector<EntryId> Drain(EvictionPolicy& policy) {
  std::vector<EntryId> order;
  for (EntryId victim = policy.Victim(); victim != kNoEntry; victim = policy.Victim()) {
    order.push_back(victim);
    policy.Remove(victim);
  }
  return order;
}

TEST(LruPolicy, EvictsTheOldestPromptTailFirst) {
  LruPolicy policy;
  for (const EntryId entry : {1, 11, 21}) {
    policy.Add(entry, kNoEntry);
    policy.Add(entry + 1, entry);
    policy.Add(entry + 2, entry + 1);
  }
  policy.Touch(std::vector<EntryId>{1, 2});
  EXPECT_THAT(Drain(policy), testing::ElementsAre(3, 13, 12, 11, 23, 22, 21, 2, 1));
}

TEST(Catalog, AProfileIsNoVictimWhileASegmentNamesIt) {
  Catalog catalog(std::make_unique<LruPolicy>());
  const KeyChain keys = Must(KeyChain::Make({}, ToyModel::Text(1, 20)));
  ASSERT_TRUE(catalog.AddProfile("a", {1}, {.id = 1}));
  ASSERT_TRUE(Must(catalog.AddSegment("a", KeyOf(keys, {0, 20}, Digest{1}), {.id = 2})));
  EXPECT_EQ(catalog.Victim(), 2);
  catalog.Remove(2);
  EXPECT_EQ(catalog.Victim(), 1);
}

TEST(Catalog, TenantsShareNothingEvenWithTheSameKeys) {
  Catalog catalog(std::make_unique<LruPolicy>());
  const KeyChain keys = Must(KeyChain::Make({}, ToyModel::Text(1, 20)));
  const std::vector paths = {BlockPath::To(keys, 20)};
  ASSERT_TRUE(catalog.AddProfile("a", {1}, {.id = 1}));
  ASSERT_TRUE(Must(catalog.AddSegment("a", KeyOf(keys, {0, 20}), {.id = 2})));
  EXPECT_EQ(catalog.Match("a", paths)[0].end, 20);
  EXPECT_EQ(catalog.Match("b", paths)[0].end, 0);
  EXPECT_TRUE(catalog.Resolve("b", paths).empty());
  EXPECT_EQ(catalog.Find("b", 2), nullptr);
  EXPECT_EQ(catalog.FindProfile("b", {1}), nullptr);
}

TEST(Catalog, ASegmentInsideABlockNeedsTheOneBeforeIt) {
  Catalog catalog(std::make_unique<LruPolicy>());
  const KeyChain keys = Must(KeyChain::Make({}, ToyModel::Text(1, 300)));
  EXPECT_TRUE(Fails(catalog.AddSegment("a", KeyOf(keys, {32, 50}), {.id = 1}), Code::kNotFound, "before token 32"));
  EXPECT_TRUE(Must(catalog.AddSegment("a", KeyOf(keys, {256, 300}), {.id = 2})));
}

}  // namespace
}  // namespace kvtrie::test
