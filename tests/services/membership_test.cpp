// The sources of a cluster's addresses: a real etcd, and getaddrinfo over a hosts file (through nss_wrapper).
#include "services/cluster/membership.h"

#include <sys/stat.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "common/rpc/channel.h"
#include "etcd/kv.pb.h"
#include "tests/support/checks.h"
#include "tests/support/etcd.h"
#include "tests/support/ports.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;
using Names = std::multiset<std::string>;

// nss_wrapper reads its setting once, at the first lookup.
const TemporaryFolder kHostsFolder;
const std::filesystem::path kHosts = kHostsFolder.path() / "hosts";

// It notices a change by the file's time, in seconds.
void WriteHosts(const std::string& text) {
  static auto time = std::filesystem::file_time_type::clock::now();
  std::ofstream(kHosts) << text;
  std::filesystem::last_write_time(kHosts, time += 2s);
}

// NOLINTNEXTLINE(concurrency-mt-unsafe): before main.
const int kHostsAreSet = (WriteHosts(""), setenv("NSS_WRAPPER_HOSTS", kHosts.c_str(), 1));

Names NamesOf(const std::vector<Address>& addresses) {
  Names names;
  for (const Address& address : addresses) names.insert(address.ToString());
  return names;
}

Names Listed(Membership& membership) { return NamesOf(Must(membership.Refresh(After(30s)))); }

testing::AssertionResult ComesToList(Membership& membership, const Names& wanted) {
  std::string last;
  for (const Deadline deadline = After(30s); !Passed(deadline); std::this_thread::sleep_for(20ms)) {
    const Result<std::vector<Address>> listed = membership.Refresh(After(500ms));
    if (listed.ok() && NamesOf(*listed) == wanted) return testing::AssertionSuccess();
    last = listed.ok() ? testing::PrintToString(NamesOf(*listed)) : listed.status().message();
  }
  return testing::AssertionFailure() << "the last answer was " << last;
}

std::unique_ptr<Membership> Register(const Etcd& etcd, const std::string& self, Clock::duration lease = 600s,
                                     const std::string& cluster = "main") {
  return MakeEtcdMembership({etcd.endpoints(), cluster, Must(ParseAddress(self)), lease});
}

TEST(StaticMembership, ListsEachAddressOnce) {
  EXPECT_EQ(Listed(*MakeStaticMembership(Must(ParseAddresses("a:1,[::1]:2,a:1,a:2")))),
            (Names{"a:1", "a:2", "[::1]:2"}));
}

TEST(DnsMembership, FollowsTheAddressesOfTheName) {
  WriteHosts("127.0.0.2 nodes.test\n127.0.0.3 nodes.test\n127.0.0.3 nodes.test\n127.0.0.9 other.test\n");
  const auto dns = MakeDnsMembership({"nodes.test", 7420});
  EXPECT_EQ(Listed(*dns), (Names{"127.0.0.2:7420", "127.0.0.3:7420"}));
  WriteHosts("127.0.0.3 nodes.test\n::1 nodes.test\n");
  EXPECT_EQ(Listed(*dns), (Names{"127.0.0.3:7420", "[::1]:7420"}));
  EXPECT_EQ(Listed(*MakeDnsMembership({"[::1]", 1})), Names{"[::1]:1"});
}

TEST(DnsMembership, ANameThatDoesNotResolveIsNamed) {
  // No DNS query can hold so long a label, so none is sent.
  const std::string name(70, 'x');
  EXPECT_TRUE(Fails(MakeDnsMembership({name, 1})->Refresh(After(30s)), Code::kUnavailable, "cannot resolve " + name));
}

// Opening a pipe waits for its other end, which holds up getaddrinfo.
TEST(DnsMembership, AStuckResolverCostsOnlyTheDeadline) {
  std::filesystem::remove(kHosts);
  ASSERT_EQ(mkfifo(kHosts.c_str(), 0600), 0);
  const auto dns = MakeDnsMembership({"127.0.0.2", 1});
  ASSERT_TRUE(Fails(dns->Refresh(After(50ms)), Code::kDeadlineExceeded, "has not answered for 127.0.0.2"));
  EXPECT_TRUE(Fails(dns->Refresh(After(50ms)), Code::kDeadlineExceeded, "has not answered"));
  std::ofstream(kHosts).close();
  EXPECT_EQ(Listed(*dns), Names{"127.0.0.2:1"});
  std::filesystem::remove(kHosts);
  WriteHosts("");
}

TEST(EtcdMembership, NodesFindEachOtherAndLeaveAtOnceWhenTheyStop) {
  const Etcd etcd;
  const auto first = Register(etcd, "a:1");
  auto second = MakeEtcdMembership({etcd.endpoints(), "main", Must(ParseAddress("[::1]:2")), 600s, 30s});
  EXPECT_EQ(Listed(*first), Names{"a:1"});
  EXPECT_EQ(Listed(*second), (Names{"a:1", "[::1]:2"}));
  EXPECT_EQ(Listed(*first), (Names{"a:1", "[::1]:2"}));
  second.reset();
  EXPECT_TRUE(ComesToList(*first, {"a:1"}));
}

TEST(EtcdMembership, ASilentNodeExpiresAndComesBackUnderANewLease) {
  const Etcd etcd;
  const auto watcher = Register(etcd, "a:1");
  const auto sleeper = Register(etcd, "b:1", 1s);
  ASSERT_TRUE(ComesToList(*sleeper, {"b:1"}));
  ASSERT_TRUE(ComesToList(*watcher, {"a:1"}));
  for (const Deadline deadline = After(30s); Listed(*watcher).size() < 2;) {
    ASSERT_FALSE(Passed(deadline));
    ASSERT_TRUE(ComesToList(*sleeper, {"a:1", "b:1"}));
  }
}

TEST(EtcdMembership, ANodeKeepsOneKeyAndLeaseAndIgnoresKeysThatAreNoAddress) {
  const Etcd etcd;
  RpcLoop loop;
  const auto channel = std::make_shared<Channel>(etcd.endpoints()[0], loop);
  etcdserverpb::PutRequest stray;
  stray.set_key("/kvtrie/main/nodes/a note");
  Must(channel->Ask<etcdserverpb::PutResponse>(stray, After(30s)).get());
  etcdserverpb::RangeRequest own;
  own.set_key("/kvtrie/main/nodes/a:1");
  const auto node = Register(etcd, "a:1");
  std::set<int64_t> leases;
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(Listed(*node), Names{"a:1"});
    const auto found = Must(channel->Ask<etcdserverpb::RangeResponse>(own, After(30s)).get());
    ASSERT_EQ(found.kvs_size(), 1);
    leases.insert(found.kvs(0).lease());
  }
  EXPECT_THAT(leases, testing::ElementsAre(testing::Ne(0)));
}

TEST(EtcdMembership, ARestartedNodeIsNotRemovedWithItsEarlierLease) {
  const Etcd etcd;
  auto earlier = Register(etcd, "b:1");
  const auto later = Register(etcd, "b:1");
  Listed(*earlier);
  EXPECT_EQ(Listed(*later), Names{"b:1"});
  earlier.reset();
  EXPECT_EQ(Listed(*Register(etcd, "a:1")), (Names{"a:1", "b:1"}));
}

TEST(EtcdMembership, ClustersStayApartWhateverTheirNames) {
  const Etcd etcd;
  std::vector<std::unique_ptr<Membership>> nodes;
  for (const char* cluster : {"a", "ab", "a/", "a%2f", "a/nodes/x:1", "", "\xff \n*"}) {
    const std::string self = Concat("node:", nodes.size());
    EXPECT_EQ(Listed(*nodes.emplace_back(Register(etcd, self, 600s, cluster))), Names{self});
  }
  for (const auto& node : nodes) EXPECT_EQ(Listed(*node).size(), 1);
}

TEST(EtcdMembership, AFrozenEtcdCostsOnlyTheDeadline) {
  Etcd etcd;
  const auto node = Register(etcd, "a:1");
  Listed(*node);
  etcd.Freeze();
  EXPECT_TRUE(Fails(node->Refresh(After(100ms)), Code::kDeadlineExceeded, "etcd: " + etcd.endpoints()[0].ToString()));
  etcd.Thaw();
  EXPECT_TRUE(ComesToList(*node, {"a:1"}));
}

TEST(EtcdMembership, FailsOverFromAMemberThatIsFrozenOrDead) {
  Etcd etcd(3);
  const auto first = Register(etcd, "a:1");
  ASSERT_TRUE(ComesToList(*first, {"a:1"}));
  etcd.Freeze(0);
  const auto second = Register(etcd, "b:1");
  EXPECT_TRUE(ComesToList(*second, {"a:1", "b:1"}));
  EXPECT_TRUE(ComesToList(*first, {"a:1", "b:1"}));
  etcd.Thaw(0);
  etcd.Kill(1);
  const auto third = Register(etcd, "c:1");
  EXPECT_TRUE(ComesToList(*third, {"a:1", "b:1", "c:1"}));
  EXPECT_TRUE(ComesToList(*first, {"a:1", "b:1", "c:1"}));
}

TEST(EtcdMembership, ReachesEtcdOverIpv6) {
  ASSERT_NE(ReservePort("[::1]"), 0) << "this machine has no IPv6 loopback";
  const Etcd etcd(1, "[::1]");
  EXPECT_EQ(Listed(*Register(etcd, "a:1")), Names{"a:1"});
}

}  // namespace
}  // namespace kvtrie::test
