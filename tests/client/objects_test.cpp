#include "common/frame/object_frame.h"
#include "tests/support/counters.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

using Objects = Rig;

Bytes Patterned(size_t size) {
  Bytes bytes(size);
  for (size_t index = 0; index < size; ++index) bytes[index] = static_cast<uint8_t>(index % 251);
  return bytes;
}

TEST_F(Objects, AnySizeComesBackAfterARestart) {
  const std::array<size_t, 3> sizes = {1, kObjectPieceBytes, 2 * kObjectPieceBytes + 5};
  for (const size_t size : sizes) Must(Connect()->PutObject({Concat(size)}, Patterned(size), Soon()).get());
  StartNode();
  for (const size_t size : sizes)
    EXPECT_TRUE(Must(Connect()->GetObject({Concat(size)}, Soon()).get()) == Patterned(size));
}

TEST_F(Objects, TheFirstWriteStandsAndOnlyItsNameSaltAndModelFindIt) {
  const auto client = Connect();
  Must(client->PutObject({"name", "salt"}, Patterned(10), Soon()).get());
  Must(client->PutObject({"name", "salt"}, Patterned(20), Soon()).get());
  EXPECT_EQ(Must(client->GetObject({"name", "salt"}, Soon()).get()), Patterned(10));
  for (const ObjectName& other : {ObjectName{"name"}, {"other", "salt"}, {"nam", "esalt"}})
    EXPECT_EQ(client->GetObject(other, Soon()).get().status().code(), Code::kNotFound);
  EXPECT_EQ(Connect(Quality::kHigh)->GetObject({"name", "salt"}, Soon()).get().status().code(), Code::kNotFound);
}

TEST_F(Objects, ACallersMistakeIsRefusedAndIsNoFailureOfTheCache) {
  const auto client = Connect();
  EXPECT_TRUE(Fails(client->PutObject({"empty"}, {}, Soon()).get(), Code::kInvalidArgument, "from 1 to"));
  EXPECT_TRUE(Fails(client->PutObject({"past"}, Patterned(1), Soon(), std::chrono::seconds(-1)).get(),
                    Code::kInvalidArgument, "negative"));
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_failures_total", "invalid_argument"), 0);
  EXPECT_THAT(Log(), testing::Not(testing::HasSubstr("put_object")));
}

TEST_F(Objects, AWriterThatIsOvertakenSucceedsOnceItHasSeenTheOthersWrite) {
  const auto first = Connect();
  std::once_flag once;
  const auto overtake = [&] {
    std::call_once(once, [&] { Must(first->PutObject({"name"}, Patterned(10), Soon()).get()); });
  };
  const auto second = ConnectReader(Quality::kExact, {.before_transfer = overtake});
  Must(second->PutObject({"name"}, Patterned(20), Soon()).get());
  EXPECT_EQ(Must(first->GetObject({"name"}, Soon()).get()), Patterned(10));
}

TEST_F(Objects, TheirCallsAreCountedAndTheirTroubleIsLogged) {
  const auto client = Connect();
  Must(client->PutObject({"name"}, Patterned(1000), Soon()).get());
  Must(client->GetObject({"name"}, Soon()).get());
  for (const char* operation : {"put_object", "get_object"}) {
    EXPECT_EQ(CounterValue(*client, "kvtrie_client_requests_total", operation), 1);
    EXPECT_GT(CounterValue(*client, "kvtrie_client_frame_bytes_total", operation), 1000);
  }
  StopNode();
  EXPECT_EQ(client->GetObject({"name"}, Soon()).get().status().code(), Code::kUnavailable);
  EXPECT_THAT(Log(), testing::HasSubstr("get_object failed (unavailable)"));
}

TEST_F(Objects, MoreAtOnceThanTheNodesMemoryHoldsAllReachItsDisk) {
  settings.memory_bytes = 32 * kMiB;
  StartNode();
  const auto client = ConnectReader(Quality::kExact, {.transport = TransportChoice::kTcp});
  const Bytes bytes = Patterned(kObjectPieceBytes);
  std::vector<std::future<Status>> puts(40);
  for (size_t index = 0; index < puts.size(); ++index) puts[index] = client->PutObject({Concat(index)}, bytes, Soon());
  for (std::future<Status>& put : puts) Must(put.get());
}

TEST_F(Objects, ADamagedOneIsNotGivenAndCanBeWrittenAnew) {
  const auto spoiler = ConnectReader(Quality::kExact, {.sent = [](Bytes& frame) { frame[500] ^= 1U; }});
  Must(spoiler->PutObject({"name"}, Patterned(1000), Soon()).get());
  const auto client = Connect();
  EXPECT_EQ(client->GetObject({"name"}, Soon()).get().status().code(), Code::kDamaged);
  Must(client->PutObject({"name"}, Patterned(1000), Soon()).get());
  EXPECT_EQ(Must(client->GetObject({"name"}, Soon()).get()), Patterned(1000));
}

TEST_F(Objects, OneEndsWithItsTimeToLiveByTheNodesClock) {
  settings.time = &node_time;
  StartNode();
  const auto client = Connect();
  Must(client->PutObject({"name"}, Patterned(10), Soon(), std::chrono::hours(24)).get());
  node_time.Advance(std::chrono::hours(23));
  Must(client->GetObject({"name"}, Soon()).get());
  node_time.Advance(std::chrono::hours(2));
  EXPECT_TRUE(Eventually([&] { return client->GetObject({"name"}, Soon()).get().status().code() == Code::kNotFound; }));
}

}  // namespace
}  // namespace kvtrie::test
