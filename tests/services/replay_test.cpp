// The baselines and the engines' caches of `kvtrie replay`.
#include <gmock/gmock.h>

#include "services/replay/arc.h"
#include "services/replay/baselines.h"
#include "services/replay/engine_caches.h"
#include "services/replay/s3_fifo.h"
#include "services/replay/simulation.h"
#include "tests/support/workloads.h"

namespace kvtrie::test {
namespace {

// Each letter is a block.
template <typename Cache>
std::string ResidentAfter(uint64_t capacity, std::string_view accesses) {
  Cache cache(capacity);
  for (const char block : accesses) cache.Access(static_cast<uint32_t>(block));
  std::string resident;
  for (char block = 'a'; block <= 'z'; ++block) {
    if (cache.Contains(static_cast<uint32_t>(block))) resident += block;
  }
  return resident;
}

TEST(Baselines, ArcOutlastsAScanAndMovesItsTargetByItsGhosts) {
  EXPECT_EQ(ResidentAfter<Arc>(3, "abcd"), "bcd");
  EXPECT_EQ(ResidentAfter<Arc>(3, "aabbcdef"), "abf");
  EXPECT_EQ(ResidentAfter<Arc>(3, "aabbcdc"), "bcd");
  EXPECT_EQ(ResidentAfter<Arc>(3, "aabbcdca"), "abc");
}

TEST(Baselines, S3FifoKeepsWhatIsHitTwiceOrReturnsAsAGhost) {
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "aabcdef"), "def");
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "aaabcdef"), "aef");
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "abcdaefg"), "afg");
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "aaabbbcccd"), "bcd");
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "aaabbbcccddde"), "cde");
  EXPECT_EQ(ResidentAfter<S3Fifo>(3, "aaabbbcccdddbe"), "bde");
}

TEST(Baselines, TheyLieUnderBeladyAndReachTheLimitOnAnyNumberOfNodes) {
  const Trace trace = MakeWorkload("agents", 500, 7);
  for (const auto hits_of : {HitsOfS3Fifo, HitsOfArc}) {
    for (const uint32_t nodes : {1U, 8U}) {
      for (const uint64_t capacity : {1U, 5U, 50U, 500U}) {
        EXPECT_LE(HitRatio(trace, hits_of(trace, capacity, nodes)), ReplayBelady(trace, capacity));
      }
      EXPECT_EQ(hits_of(trace, uint64_t{trace.distinct_blocks} * nodes, nodes), MostHits(trace));
    }
  }
}

TEST(EngineCaches, RoutingByPrefixSpreadsOneSystemPromptAndKeepsConversationsTogether) {
  Trace trace = {.distinct_blocks = 1, .block_tokens = 1};
  for (uint32_t group = 0; group < 40; ++group, trace.distinct_blocks += 7) {
    for (uint32_t turn = 0; turn < 4 * 7; ++turn) trace.requests.push_back({{0, trace.distinct_blocks + turn % 7}});
  }
  const double limit = HitRatioLimit(trace);
  EXPECT_LT(HitRatio(trace, HitsOfEngines(trace, {1, 5})), 0.5);
  EXPECT_LT(HitRatio(trace, HitsOfEngines(trace, {4, 5, Routing::kRoundRobin})), 0.5);
  EXPECT_GT(HitRatio(trace, HitsOfEngines(trace, {4, 5, Routing::kPrefix})), 0.9 * limit);
}

}  // namespace
}  // namespace kvtrie::test
