// The real placement code, on clusters too large to start.
#include <numeric>
#include <set>

#include "common/cluster/view.h"
#include "common/keys/segment_key.h"
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

std::vector<Member> Members(size_t count) {
  std::vector<Member> members(count);
  for (size_t index = 0; index < count; ++index) members[index] = {Concat("kvtrie-", 10'000 + index)};
  return members;
}

// Each full link of a real chain stands for one block's placement key.
std::vector<Link> PlacementKeys(uint32_t count) {
  std::vector<Link> placement_keys;
  for (uint8_t root = 0; placement_keys.size() < count; ++root) {
    const uint32_t tokens = std::min(count, 100'000U) * kLinkTokens;
    const std::vector<Link> links = Must(KeyChain::Make({root}, std::vector<Token>(tokens))).Links({0, tokens});
    placement_keys.insert(placement_keys.end(), links.begin(), links.end());
  }
  return placement_keys;
}

std::vector<double> Loads(const View& view, const std::vector<Link>& placement_keys) {
  std::vector<double> loads(view.members().size());
  for (const Link& placement_key : placement_keys) {
    for (const uint32_t owner : view.Owners(placement_key)) ++loads[owner];
  }
  return loads;
}

// With 2,000 copies a node, chance alone makes for a deviation of 2.2%, and for about 7% at the extremes.
TEST(Placement, KeepsAThousandNodesWithinATenthOfTheMean) {
  const std::vector<double> loads = Loads(View("", Members(1000), 2), PlacementKeys(1'000'000));
  RecordProperty("least_and_most", Concat(std::ranges::min(loads), ' ', std::ranges::max(loads)));
  EXPECT_THAT(loads, testing::Each(testing::DoubleNear(2000, 200)));
}

TEST(Placement, FollowsTheWeights) {
  std::vector<Member> members = Members(3);
  members[2].weight = 6;
  EXPECT_THAT(Loads(View("", members, 1), PlacementKeys(40'000)),
              testing::Pointwise(testing::DoubleNear(300), std::vector{5000.0, 5000.0, 30'000.0}));
}

// A draining member owns nothing, but its weight has the others ranked by their logarithms.
TEST(Placement, EqualWeightsRankAsAnyOthersDo) {
  std::vector<Member> members = Members(11);
  members[10].draining = true;
  const View equal("", members, 3);
  members[10].weight = 2;
  const View unequal("", members, 3);
  for (const Link& placement_key : PlacementKeys(20'000))
    ASSERT_EQ(equal.Owners(placement_key), unequal.Owners(placement_key));
}

TEST(Placement, MovesBlocksOnlyToANewcomerAndOnlyFromADrainingNode) {
  std::vector<Member> members = Members(11);
  const View before("", Members(10), 3);
  const View grown("", members, 3);
  members[10].draining = true;
  const View draining("", members, 3);
  for (const Link& placement_key : PlacementKeys(5000)) {
    View::Ranking stayed = grown.Owners(placement_key);
    std::erase(stayed, 10);
    ASSERT_THAT(stayed, testing::IsSubsetOf(before.Owners(placement_key)));
    ASSERT_EQ(draining.Owners(placement_key), before.Owners(placement_key));
  }
}

// Two on each host.
std::vector<Member> MembersInZones(size_t count, size_t zones) {
  std::vector<Member> members = Members(count);
  for (size_t index = 0; index < count; ++index) {
    members[index].host = Concat("host-", index / 2);
    if (zones > 0) members[index].zone = Concat("zone-", index / 2 % zones);
  }
  return members;
}

TEST(Placement, SpreadsReplicasOverZonesAndThenHostsAndKeepsTheBestNode) {
  for (const size_t zones : {0U, 1U, 2U, 3U}) {
    const View view("", MembersInZones(12, zones), 3);
    for (const Link& placement_key : PlacementKeys(2000)) {
      const View::Ranking owners = view.Owners(placement_key);
      std::set<std::string> zones_used;
      std::set<std::string> hosts_used;
      for (const uint32_t owner : owners) {
        zones_used.insert(view.members()[owner].zone);
        hosts_used.insert(view.members()[owner].host);
      }
      ASSERT_EQ(zones_used.size(), std::max<size_t>(zones, 1));
      ASSERT_EQ(hosts_used.size(), 3);
      ASSERT_EQ(owners.front(), view.OwnersByCost(placement_key).front());
    }
    EXPECT_THAT(Loads(view, PlacementKeys(8000)), testing::Each(testing::DoubleNear(2000, 200)));
  }
}

TEST(Placement, ZonesAndHostsThatSetNobodyApartChangeNothing) {
  std::vector<Member> members = Members(6);
  const View plain("", members, 2);
  for (Member& member : members) {
    member.zone = "the-only-zone";
    member.host = member.name;
  }
  EXPECT_EQ(View("", members, 2).fingerprint(), plain.fingerprint());
  members[0].host = members[1].host;
  EXPECT_NE(View("", members, 2).placement(), plain.placement());
}

TEST(Placement, WithZonesBlocksMoveOnlyToANewcomerAndOnlyFromADrainingNode) {
  const auto names = [](const View& view, const Link& placement_key) {
    std::set<std::string> owners;
    for (const uint32_t owner : view.Owners(placement_key)) owners.insert(view.members()[owner].name);
    return owners;
  };
  const std::vector<Link> placement_keys = PlacementKeys(300);
  for (const uint32_t replicas : {2U, 3U, 5U}) {
    for (uint32_t newcomer = 0; newcomer < 9; ++newcomer) {
      std::vector<Member> members = MembersInZones(9, replicas == 2 ? 5 : 2);
      const View grown("", members, replicas);
      members[newcomer].draining = true;
      const View draining("", members, replicas);
      members.erase(members.begin() + newcomer);
      const View before("", members, replicas);
      EXPECT_EQ(draining.placement(), before.placement());
      for (const Link& placement_key : placement_keys) {
        std::set<std::string> stayed = names(grown, placement_key);
        stayed.erase(grown.members()[newcomer].name);
        ASSERT_THAT(stayed, testing::IsSubsetOf(names(before, placement_key)));
        ASSERT_EQ(names(draining, placement_key), names(before, placement_key));
      }
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
