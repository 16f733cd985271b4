#include "common/base/split_table.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace kvtrie::test {
namespace {

TEST(SplitTables, AgreeWithAPlainMapAndKeepTheirBucketsSmall) {
  SplitTable<absl::flat_hash_map<uint64_t, int>> table;
  std::map<uint64_t, int> plain;
  std::mt19937_64 engine(1);
  for (int step = 0; step < 100'000; ++step) {
    const uint64_t key = engine() % 50'000 * 64;
    ASSERT_EQ(table.Find(key) != nullptr, plain.contains(key));
    if (engine() % 4 == 0) {
      table.Erase(key);
      plain.erase(key);
    } else {
      ASSERT_EQ(table.Insert({key, step}), *plain.emplace(key, step).first);
    }
    ASSERT_EQ(table.size(), plain.size());
  }
  for (const auto& bucket : table.buckets()) EXPECT_LT(bucket.size(), 3 * decltype(table)::kMeanBucketSize);
}

TEST(SplitTables, AScanMissesNothingThoughBucketsSplitMeanwhile) {
  SplitTable<absl::flat_hash_set<uint64_t>> table;
  std::set<uint64_t> unseen;
  uint64_t next = 0;
  for (; next < 5000; ++next) unseen.insert(table.Insert(next));
  for (size_t index = 0; index < table.buckets().size(); ++index) {
    for (const uint64_t key : table.buckets()[index]) unseen.erase(key);
    for (int added = 0; added < 3000 && next < 40'000; ++added, ++next) table.Insert(next);
  }
  EXPECT_TRUE(unseen.empty());
}

}  // namespace
}  // namespace kvtrie::test
