// The node's gRPC surface, through raw stubs.
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <future>
#include <latch>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "common/transport/grpc/profile_transfer.h"
#include "kvtrie/v1/cache.grpc.pb.h"
#include "services/storage/tier.h"
#include "tests/support/hooked_disk.h"
#include "tests/support/ports.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

// Passes lookups on to a real node, as if their client were of another release.
class OtherRelease final : public v1::CacheService::Service {
 public:
  OtherRelease(v1::CacheService::Stub& node, uint32_t oldest_protocol, uint32_t newest_protocol = 9)
      : node_(&node), oldest_(oldest_protocol), newest_(newest_protocol) {
    grpc::ServerBuilder builder;
    server_ = builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
                  .RegisterService(this)
                  .BuildAndStart();
  }

  grpc::Status Lookup(grpc::ServerContext* /*context*/, const v1::LookupRequest* request,
                      v1::LookupResponse* response) override {
    v1::LookupRequest disguised = *request;
    disguised.mutable_greeting()->set_release("9.0.0");
    disguised.mutable_greeting()->set_oldest_protocol(oldest_);
    disguised.mutable_greeting()->set_newest_protocol(newest_);
    grpc::ClientContext context;
    return node_->Lookup(&context, disguised, response);
  }

  [[nodiscard]] std::string address() const { return Concat("127.0.0.1:", port_); }

 private:
  v1::CacheService::Stub* node_;
  uint32_t oldest_;
  uint32_t newest_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

class Rpc : public Rig {
 protected:
  Rpc()
      : channel(grpc::CreateChannel(settings.listen, grpc::InsecureChannelCredentials())),
        stub(v1::CacheService::NewStub(channel)) {}

  // One request and one reply, as bytes, for services whose messages we do not compile.
  std::string Call(const std::string& method, const std::string& request) {
    const grpc::Slice slice(request);
    const grpc::ByteBuffer bytes(&slice, 1);
    grpc::ByteBuffer reply;
    grpc::ClientContext context;
    std::promise<grpc::Status> done;
    grpc::GenericStub(channel).UnaryCall(&context, method, {}, &bytes, &reply,
                                         [&done](const grpc::Status& status) { done.set_value(status); });
    Must(FromWire(done.get_future().get()));
    grpc::Slice whole;
    Must(FromWire(reply.DumpToSingleSlice(&whole)));
    return {whole.begin(), whole.end()};
  }

  Status Send(const std::vector<v1::PutRequest>& messages) {
    grpc::ClientContext context;
    v1::PutResponse response;
    const auto writer = stub->Put(&context, &response);
    for (const v1::PutRequest& message : messages) writer->Write(message);
    writer->WritesDone();
    return FromWire(writer->Finish());
  }

  // The first of the two frames of a segment, and the second.
  static v1::PutRequest First() {
    const KeyChain keys = Must(KeyChain::Make({}, ToyModel::Text(1, 20)));
    v1::PutRequest message = Second();
    ToWire(SegmentKey{BlockPath::To(keys, 20), 0, keys.At(0), {0, 2, 0, 1}, std::nullopt}, *message.add_opens());
    ToWire(Part{0, 1, 0, 1}, *message.mutable_frame()->mutable_part());
    return message;
  }

  static v1::PutRequest Second() {
    v1::PutRequest message;
    ToWire(Part{1, 2, 0, 1}, *message.mutable_frame()->mutable_part());
    message.mutable_frame()->set_size(5);
    message.set_data("frame");
    return message;
  }

  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::CacheService::Stub> stub;
};

TEST_F(Rpc, HealthAndReflectionAnswer) {
  const std::string serving = "\x08\x01";
  EXPECT_EQ(Call("/grpc.health.v1.Health/Check", ""), serving);
  EXPECT_EQ(Call("/grpc.health.v1.Health/Check", "\x0A\x16kvtrie.v1.CacheService"), serving);
  const std::string list_services = "\x3A\x01*";
  EXPECT_THAT(Call("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", list_services),
              testing::HasSubstr("kvtrie.v1.CacheService"));
}

TEST_F(Rpc, ReleasesThatShareAProtocolWorkTogetherAndOthersFailAtConnectWithBothNamed) {
  const std::vector<Token> tokens = ToyModel::Text(1, 40);
  Put(*Connect(), tokens);
  ClientOptions options = Options();
  options.greeting_timeout = std::chrono::seconds(60);
  const OtherRelease tolerant(*stub, kNewestProtocol);
  options.address = tolerant.address();
  EXPECT_EQ(Stored(*Must(Client::Connect(options)), tokens), 40);

  for (const uint32_t protocol : {kOldestProtocol - 1, kNewestProtocol + 1}) {
    const OtherRelease distant(*stub, protocol, protocol);
    options.address = distant.address();
    const Status refusal = Client::Connect(options).status();
    EXPECT_TRUE(Fails(refusal, Code::kIncompatible, "its caller kvtrie 9.0.0"));
    EXPECT_TRUE(Fails(refusal, Code::kIncompatible, "the node runs kvtrie " + GreetingFor("").release()));
  }
}

TEST_F(Rpc, ANodeWhoseDiskHangsStaysAMemberAndAnswersHealthChecks) {
  const std::vector<Token> tokens = ToyModel::Text(1, 300);
  Put(*Connect(), tokens);
  std::atomic<int> stalled = 0;
  std::latch release(1);
  const std::string other = Concat("127.0.0.1:", ReservePort());
  settings.peers = settings.listen + ',' + other;
  settings.member_timeout = std::chrono::seconds(4);
  settings.wrap_disk = [&](std::unique_ptr<Tier> disk) {
    return std::make_unique<HookedDisk>(std::move(disk), [&] {
      ++stalled;
      release.wait();
      return Status();
    });
  };
  StartNode();
  const auto peer =
      Must(Node::Start({.listen = other, .peers = settings.peers, .member_timeout = settings.member_timeout}));
  EXPECT_TRUE(Eventually([&peer] { return peer->metrics().members.Value() == 2; }));

  std::vector<std::future<void>> reads(8);
  for (auto& read : reads) read = std::async(std::launch::async, [&] { ExpectHit(*Connect(), tokens, 300); });
  EXPECT_TRUE(Eventually([&stalled] { return stalled >= 8; }));
  for (const Deadline end = After(2 * settings.member_timeout); !Passed(end);) {
    EXPECT_EQ(Call("/grpc.health.v1.Health/Check", ""), "\x08\x01");
    EXPECT_EQ(peer->metrics().members.Value(), 2);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  release.count_down();
  reads.clear();
  StopNode();
}

TEST_F(Rpc, AReadErrorOfTheDiskIsAMissAndLosesNothing) {
  const std::vector<Token> tokens = ToyModel::Text(1, 200);
  const auto client = Connect();
  Put(*client, tokens);
  settings.wrap_disk = [](std::unique_ptr<Tier> disk) {
    return std::make_unique<HookedDisk>(std::move(disk),
                                        [] { return Error(Code::kUnavailable, "Input/output error"); });
  };
  StartNode();
  EXPECT_EQ(Stored(*client, tokens), 200);
  const Loaded miss = Get(*client, tokens);
  EXPECT_EQ(miss.tokens, 0);
  EXPECT_TRUE(miss.kv.Untouched({0, 200}));
  EXPECT_EQ(node->metrics().integrity_failures.Value(), 0);
  settings.wrap_disk = nullptr;
  StartNode();
  ExpectHit(*client, tokens, 200);
}

TEST_F(Rpc, AMalformedPutGetsItsCauseAndLeavesNothing) {
  const auto first_with = [](const std::function<void(v1::PutRequest&)>& change) {
    v1::PutRequest message = First();
    change(message);
    return std::vector{message, Second()};
  };
  using Request = v1::PutRequest;
  const std::vector<std::pair<std::vector<Request>, std::string>> cases = {
      {{First()}, "do not cover"},
      {{First(), First()}, "overlaps another"},
      {{Second()}, "outside a segment"},
      {first_with([](Request& request) { request.set_data("fra"); }), "inside another frame"},
      {first_with([](Request& request) { request.set_data("frames"); }), "more bytes"},
      {first_with([](Request& request) { request.mutable_frame()->set_size(kMaxFrameBytes + 1); }),
       "limit of 1073741824"},
      {first_with([](Request& request) { request.mutable_frame()->mutable_part()->set_layer_end(3); }),
       "outside its segment"},
      {first_with([](Request& request) { request.mutable_opens(0)->set_layers(kMaxLayers + 1); }), "1 to 512 layers"},
      {first_with([](Request& request) { request.mutable_opens(0)->set_begin(20); }), "outside its path"},
      {first_with([](Request& request) { request.mutable_opens(0)->set_parent("short"); }), "5 bytes"},
      {first_with([](Request& request) { request.mutable_opens(0)->mutable_path()->set_bounds(1, 40); }), "3 links"},
      {first_with([](Request& request) { request.mutable_opens(0)->mutable_path()->set_bounds(1, 300); }),
       "stay in one block"},
  };
  for (const auto& [messages, cause] : cases) EXPECT_TRUE(Fails(Send(messages), Code::kInvalidArgument, cause));
  EXPECT_TRUE(
      Fails(Send(first_with([](Request& request) { request.mutable_opens(0)->set_profile(std::string(32, 'p')); })),
            Code::kNotFound, "profile"));
  EXPECT_EQ(node->metrics().stored_bytes.Value(), 0);

  EXPECT_TRUE(Send({First(), Second()}).ok());
  EXPECT_EQ(node->metrics().entries.Value(), 1);
}

TEST_F(Rpc, ASegmentIsInvisibleUntilItsLastPartArrives) {
  v1::LookupRequest lookup;
  *lookup.mutable_greeting() = GreetingFor("");
  *lookup.mutable_paths() = First().opens(0).path();
  const auto stored = [&] {
    grpc::ClientContext context;
    v1::LookupResponse response;
    Must(FromWire(stub->Lookup(&context, lookup, &response)));
    return response.ends(0);
  };
  grpc::ClientContext context;
  v1::PutResponse response;
  const auto slow = stub->Put(&context, &response);
  slow->Write(First());
  for (const Deadline deadline = Soon(); node->metrics().stored_bytes.Value() == 0;) ASSERT_FALSE(Passed(deadline));
  EXPECT_EQ(stored(), 0);

  // A second writer overtakes the first, whose segment is then discarded.
  Must(Send({First(), Second()}));
  EXPECT_EQ(stored(), 20);
  const double bytes_of_both = node->metrics().stored_bytes.Value();
  slow->Write(Second());
  slow->WritesDone();
  Must(FromWire(slow->Finish()));
  EXPECT_EQ(response.conflicts(), 1);
  EXPECT_LT(node->metrics().stored_bytes.Value(), bytes_of_both);
}

TEST_F(Rpc, AProfileMustHaveTheHashThatItIsStoredUnder) {
  const auto contents = [](uint64_t /*offset*/) { return Result<ByteSpan>(AsBytes("contents")); };
  EXPECT_TRUE(Fails(OfferProfile(*Wire(), {1}, 8, contents, Soon()), Code::kDamaged, "hash"));
  Bytes bytes;
  EXPECT_TRUE(Fails(FetchProfile(*Wire(), {1}, bytes, Soon(), {}), Code::kNotFound, "profile 0100"));
  EXPECT_EQ(node->metrics().stored_bytes.Value(), 0);
}

}  // namespace
}  // namespace kvtrie::test
