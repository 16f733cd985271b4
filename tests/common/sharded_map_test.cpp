#include "common/base/sharded_map.h"

#include <absl/container/node_hash_map.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace kvtrie::test {
namespace {

using Sharded = ShardedMap<absl::node_hash_map<uint64_t, uint64_t>>;

TEST(ShardedMaps, AgreeWithAPlainMapAndKeepTheirShardsSmallAndTheirValuesInPlace) {
  Sharded sharded;
  std::map<uint64_t, const uint64_t*> plain;
  std::mt19937_64 engine(1);
  for (int step = 0; step < 100'000; ++step) {
    const uint64_t key = engine() % 50'000 * 64;
    const auto known = plain.find(key);
    ASSERT_EQ(sharded.Find(key), known == plain.end() ? nullptr : known->second);
    if (engine() % 4 == 0) {
      sharded.Erase(key);
      plain.erase(key);
    } else {
      plain[key] = &sharded[key];
    }
    ASSERT_EQ(sharded.size(), plain.size());
  }
  for (const auto& shard : sharded.shards()) EXPECT_LT(shard.size(), 3 * Sharded::kMeanShardSize);
}

TEST(ShardedMaps, AScanMissesNothingThoughShardsSplitMeanwhile) {
  Sharded sharded;
  std::set<uint64_t> unseen;
  uint64_t next = 0;
  for (; next < 5000; ++next) sharded[*unseen.insert(next).first] = next;
  for (size_t index = 0; index < sharded.shards().size(); ++index) {
    for (const auto& [key, value] : sharded.shards()[index]) unseen.erase(key);
    for (int added = 0; added < 3000 && next < 40'000; ++added, ++next) sharded[next] = next;
  }
  EXPECT_TRUE(unseen.empty());
}

}  // namespace
}  // namespace kvtrie::test
