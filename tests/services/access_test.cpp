// Who may call what, by raw calls to a node with TLS and tenants.
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <fstream>
#include <set>

#include "common/cluster/greeting.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "common/rpc/keyring.h"
#include "common/transport/dialer.h"
#include "common/transport/direct_transport.h"
#include "common/transport/grpc/grpc_transport.h"
#include "kvtrie/v1/cluster.pb.h"
#include "kvtrie/v1/direct.pb.h"
#include "kvtrie/v1/events.pb.h"
#include "services/rpc/admission.h"
#include "services/rpc/node.h"
#include "services/shard/tombstones.h"
#include "tests/support/blocking.h"
#include "tests/support/certificates.h"
#include "tests/support/folder.h"
#include "tests/support/waiting.h"
#include "tests/support/wire_value.h"

namespace kvtrie::test {
namespace {

constexpr const char* kTenantsFile = R"(
[tenants.a]
callers = [
  { certificate = "A.example", rights = ["read", "write"] },
  { token_file = "read", rights = ["read"] },
  { token_file = "write", rights = ["write"] },
  { token_file = "admin", rights = ["admin"] },
  { token_file = "operator", rights = ["operator"] },
]
[tenants.b]
callers = [{ certificate = "spiffe://example/b", rights = ["read", "write"] }]
)";

std::vector<std::string> EveryMethod() {
  std::vector<std::string> methods;
  for (const auto* request : {v1::LookupRequest::descriptor(), v1::ProbeRequest::descriptor(), v1::Label::descriptor(),
                              v1::PollRequest::descriptor()}) {
    const google::protobuf::ServiceDescriptor& service = *request->file()->service(0);
    for (int index = 0; index < service.method_count(); ++index) {
      methods.push_back(Concat('/', service.full_name(), '/', service.method(index)->name()));
    }
  }
  return methods;
}

// An address takes 64 bits, or bytes. Whoever adds such a field must show that a peer cannot aim memory with it.
TEST(Protocol, NoMessageOfADirectConnectionHasRoomForAMemoryAddress) {
  std::vector<std::string> wide;
  const std::function<void(const google::protobuf::Descriptor&)> visit = [&](const auto& message) {
    using Field = google::protobuf::FieldDescriptor;
    for (int index = 0; index < message.field_count(); ++index) {
      const Field& field = *message.field(index);
      if (field.message_type() != nullptr) visit(*field.message_type());
      if (field.cpp_type() == Field::CPPTYPE_UINT64 || field.cpp_type() == Field::CPPTYPE_INT64 ||
          field.type() == Field::TYPE_BYTES) {
        wide.push_back(field.name());
      }
    }
  };
  for (const auto* message : {v1::TicketRequest::descriptor(), v1::TicketResponse::descriptor(),
                              v1::Label::descriptor(), v1::FetchRequest::descriptor()}) {
    visit(*message);
  }
  EXPECT_THAT(
      wide, testing::Each(testing::AnyOf("memory_domain", "secret", "size", "microseconds", "segment_id", "name",
                                         "value", "ttl_milliseconds", "write_id", "drops", "links", "parent", "profile",
                                         "data", "id", "expected_bytes", "salt_tag", "block_hashes")));
  EXPECT_THAT(wide, testing::Contains("segment_id"));
}

// One message, and no more, suits a stream too.
grpc::StatusCode CallWithBytes(Channel& node, const std::string& method, const std::string& request = "") {
  const Channel::Line line = node.Open();
  grpc::ClientContext context;
  line.Prepare(context, Soon());
  const grpc::Slice slice(request);
  const grpc::ByteBuffer bytes(&slice, 1);
  grpc::CompletionQueue events;
  const auto call = grpc::GenericStub(line.channel).PrepareCall(&context, method, &events);
  const auto await = [&events] {
    void* tag = nullptr;
    bool ok = false;
    return events.Next(&tag, &ok) && ok;
  };
  call->StartCall(&events);
  if (await()) {
    call->WriteLast(bytes, {}, &events);
    await();
  }
  grpc::ByteBuffer reply;
  do {
    call->Read(&reply, &events);
  } while (await());
  grpc::Status status;
  call->Finish(&status, &events);
  await();
  return status.error_code();
}

class Access : public testing::Test, public Certificates {
 protected:
  Access() {
    for (const char* right : {"read", "write", "admin", "operator", "unknown"}) {
      std::ofstream(folder.path() / right) << "the-token-that-may-" << right;
    }
    std::ofstream(settings.tenants) << kTenantsFile;
    settings.tls = Certified("node");
    node = Must(Node::Start(settings));
  }

  [[nodiscard]] Credentials WithToken(const std::string& name) const {
    Credentials credentials = Anonymous();
    credentials.token_file = folder.path() / name;
    return credentials;
  }

  std::shared_ptr<Channel> As(const Credentials& credentials) {
    return std::make_shared<Channel>(node->address(), loop, Must(Keyring::Open(credentials)));
  }

  std::unique_ptr<Transport> Direct(const Credentials& credentials, TransportChoice choice = TransportChoice::kAuto) {
    return MakeDirectTransport(As(credentials), {choice, std::chrono::seconds(60)});
  }

  std::string MethodsOpenTo(const Credentials& credentials) {
    const std::shared_ptr<Channel> caller = As(credentials);
    std::string open;
    for (const std::string& method : EveryMethod()) {
      if (CallWithBytes(*caller, method) != grpc::StatusCode::PERMISSION_DENIED)
        open += method.substr(method.rfind('/'));
    }
    return open;
  }

  void AllowUcx() {
    settings.allow_plaintext_ucx = true;
    settings.ucx_transports = UcxTransport();
    node = Must(Node::Start(settings));
  }

  // With a ticket that `change` may spoil.
  Status Dials(const std::function<void(v1::TicketResponse&)>& change, bool encrypts = true) {
    v1::TicketResponse ticket = Must(SyncWait(AskForTicket(*As(Certified("a")))->Await()));
    change(ticket);
    return Dials(ticket, encrypts);
  }

  [[nodiscard]] Status Dials(const v1::TicketResponse& ticket, bool encrypts = true) const {
    const auto box = std::make_shared<TicketBox>();
    box->Fill(ticket);
    const DialOptions options = {node->address(), encrypts};
    Status failure;
    const auto dial = [&]() -> Task<> {
      const Dialed dialed = co_await Dial(options, box);
      failure = dialed.failure;
    };
    RunOnLoop(dial());
    return failure;
  }

  static Status Send(Transport& transport, const v1::PutRequest& header, const std::string& frame) {
    BlockingPut stream(transport, Soon(), std::chrono::seconds(60));
    stream.Send(header, CopyOf(frame));
    return stream.Finish().status();
  }

  Status Store(Transport& transport) const { return Send(transport, value.Header(0), value.frames[0]); }

  static Result<int> CountFrames(Transport& transport, const v1::FetchRequest& request) {
    int frames = 0;
    const auto count = [&frames](const FetchedFrame& /*frame*/) {
      ++frames;
      return Status();
    };
    KVTRIE_RETURN_IF_ERROR(FetchBlocking(transport, request, count));
    return frames;
  }

  NodeSettings settings = {
      .listen = "127.0.0.1:0", .memory_bytes = 64 * kMiB, .tenants = folder.path() / "tenants.toml"};
  std::unique_ptr<Node> node;
  RpcLoop loop;
  const Value value{1, {1000}};
};

TEST_F(Access, EveryMethodRefusesAStranger) {
  Certify("ca", "unlisted", "DNS:unlisted.example");
  Certify("other-ca", "impostor", "DNS:nodes.example");
  ASSERT_EQ(EveryMethod().size(), 20);
  for (const std::string& method : EveryMethod()) {
    SCOPED_TRACE(method);
    for (const Credentials& stranger : {Anonymous(), WithToken("unknown"), Certified("unlisted")}) {
      EXPECT_EQ(CallWithBytes(*As(stranger), method), grpc::StatusCode::UNAUTHENTICATED);
    }
    EXPECT_EQ(CallWithBytes(*As({}), method), grpc::StatusCode::UNAVAILABLE);
    EXPECT_EQ(CallWithBytes(*As(Certified("impostor")), method), grpc::StatusCode::UNAVAILABLE);
  }
  EXPECT_EQ(node->metrics().unauthenticated_callers.Value(), 3 * 20);
  for (const char* method :
       {"/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"}) {
    EXPECT_EQ(CallWithBytes(*As(Anonymous()), method), grpc::StatusCode::UNIMPLEMENTED);
  }
}

TEST_F(Access, ACallerRefusesANodeOfAnotherNameOrAuthority) {
  Certify("other-ca", "unused", "DNS:unused.example");
  Credentials other_name = Certified("a");
  other_name.tls_server_name = "others.example";
  Credentials other_ca = Certified("a");
  other_ca.tls_ca = folder.path() / "other-ca.pem";
  for (const Credentials& wary : {other_name, other_ca}) {
    EXPECT_EQ(Store(*MakeGrpcTransport(As(wary))).code(), Code::kUnavailable);
  }
}

TEST_F(Access, EachRightOpensItsOwnMethods) {
  EXPECT_EQ(MethodsOpenTo(WithToken("read")),
            "/Lookup/Release/Restamp/Fetch/ReportDamage/Repair/Explain/ReportUsage/FetchProfile/Report/ListProfiles/"
            "Ticket/Poll");
  EXPECT_EQ(MethodsOpenTo(WithToken("write")),
            "/Release/Restamp/Put/Repair/ReportUsage/PutProfile/FetchProfile/Report/ListProfiles/Ticket");
  EXPECT_EQ(MethodsOpenTo(WithToken("admin")), "/PutProfile/Report/Drop/Publish/ListProfiles");
  EXPECT_EQ(MethodsOpenTo(WithToken("operator")), "/Report/Drop/Drain/ListProfiles");
  EXPECT_THAT(MethodsOpenTo(Certified("node")), testing::HasSubstr("/Probe/Learned/Report/Drop/Drain"));

  v1::LookupRequest pin;
  pin.add_pins(1);
  v1::LookupRequest prolong;
  prolong.set_purpose(v1::LookupRequest::PURPOSE_WRITE);
  for (const v1::LookupRequest& request : {pin, prolong}) {
    EXPECT_TRUE(Fails(As(WithToken("read"))->Ask<v1::LookupResponse>(request, Soon()).get(), Code::kDenied, "write"));
  }
}

TEST_F(Access, OnlyANodeActsForATenant) {
  Must(Store(*MakeGrpcTransport(As(Certified("a")))));
  EXPECT_EQ(Must(CountFrames(*MakeGrpcTransport(As(Certified("b"))->ActingFor("a")), value.fetch)), 0);
  EXPECT_EQ(Must(CountFrames(*MakeGrpcTransport(As(Certified("node"))->ActingFor("a")), value.fetch)), 1);

  v1::PutRequest move = value.Header(0);
  move.mutable_terms()->mutable_move();
  EXPECT_TRUE(Fails(Send(*MakeGrpcTransport(As(Certified("b"))), move, value.frames[0]), Code::kDenied, "only a node"));
}

TEST_F(Access, ADirectConnectionHasTheTenantAndTheRightsOfItsTicket) {
  Must(Store(*Direct(Certified("a"))));
  EXPECT_EQ(Must(CountFrames(*Direct(Certified("b")), value.fetch)), 0);
  EXPECT_TRUE(Fails(CountFrames(*Direct(WithToken("write")), value.fetch), Code::kDenied, "read"));
  const std::unique_ptr<Transport> reader = Direct(WithToken("read"));
  EXPECT_TRUE(Fails(Store(*reader), Code::kDenied, "write"));
  EXPECT_EQ(Must(CountFrames(*reader, value.fetch)), 1);
  EXPECT_EQ(node->metrics().shared_memory_transfers.Value(), 5);

  std::ofstream(settings.tenants) << "[tenants.a]\ncallers = []";
  EXPECT_TRUE(Eventually([&] { return CountFrames(*reader, value.fetch).status().code() == Code::kUnauthenticated; }));
}

TEST_F(Access, RdmaNeedsAFlagBesideTls) {
  settings.ucx_transports = UcxTransport();
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "needs --allow-plaintext-ucx"));
}

TEST_F(Access, WithoutTenantsAnOrdinaryCertificateOnlyReadsAndWrites) {
  settings.tenants.clear();
  node = Must(Node::Start(settings));
  EXPECT_EQ(MethodsOpenTo(Certified("a")),
            "/Lookup/Release/Restamp/Put/Fetch/ReportDamage/Repair/Explain/ReportUsage/PutProfile/FetchProfile/Report/"
            "ListProfiles/Ticket/Poll");
  EXPECT_THAT(MethodsOpenTo(Certified("node")), testing::HasSubstr("/Probe/Learned/Report/Drop/Drain"));
  Must(Store(*MakeGrpcTransport(As(Certified("node"))->ActingFor("other"))));
  EXPECT_EQ(Must(CountFrames(*MakeGrpcTransport(As(Certified("a"))->ActingFor("other")), value.fetch)), 0);

  settings.peers = settings.listen = "127.0.0.1:7420";
  settings.tls.tls_server_name.clear();
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "needs --tls-server-name"));
}

TEST_F(Access, AReaderCannotHaveASegmentEvictedOnItsWord) {
  Bytes frame(1000 - sizeof(Checksum));
  SealFrame(frame);
  Must(Send(*MakeGrpcTransport(As(Certified("a"))), value.Header(0), std::string(AsText(frame))));
  v1::ReportDamageRequest report;
  const auto note_id = [&report](const FetchedFrame& fetched) {
    report.set_segment_id(fetched.segment_id);
    return Status();
  };
  Must(FetchBlocking(*MakeGrpcTransport(As(Certified("a"))), value.fetch, note_id));
  const auto segments_after_report = [&](const Credentials& caller) {
    Must(As(caller)->Ask<v1::ReportDamageResponse>(report, Soon()).get().status());
    return node->metrics().segments.Value();
  };
  EXPECT_EQ(segments_after_report(Certified("a")), 1);
  report.set_undecodable(true);
  EXPECT_EQ(segments_after_report(WithToken("read")), 1);
  report.set_orphaned(true);
  EXPECT_EQ(segments_after_report(WithToken("read")), 1);
  EXPECT_EQ(segments_after_report(Certified("b")), 1);
  EXPECT_EQ(segments_after_report(Certified("a")), 0);
  EXPECT_EQ(node->metrics().integrity_failures.Value(), 0);
}

TEST_F(Access, AConnectionNeedsAFreshTicketItsSecretAndTls) {
  v1::TicketResponse kept;
  Must(Dials([&kept](const v1::TicketResponse& ticket) { kept = ticket; }));
  EXPECT_FALSE(Dials(kept).ok());
  EXPECT_FALSE(Dials([](v1::TicketResponse& ticket) { ++ticket.mutable_id()->at(0); }).ok());
  EXPECT_EQ(node->metrics().unauthenticated_callers.Value(), 2);
  EXPECT_FALSE(Dials([](v1::TicketResponse& ticket) { ++ticket.mutable_secret()->at(0); }).ok());
  EXPECT_FALSE(Dials([](const v1::TicketResponse& /*ticket*/) {}, /*encrypts=*/false).ok());
  EXPECT_FALSE(Dials([](const v1::TicketResponse& /*ticket*/) { std::this_thread::sleep_for(kTicketLife); }).ok());
}

TEST_F(Access, ARangeThatIsOutOfBoundsOrOverflowsIsRefusedOnEveryTransport) {
  AllowUcx();
  using Change = std::function<void(v1::PutRequest&)>;
  const std::vector<Change> changes = {
      [](v1::PutRequest& put) { put.mutable_frame()->set_size(UINT64_MAX); },
      [](v1::PutRequest& put) { put.mutable_frame()->set_size(999); },
      [](v1::PutRequest& put) { put.mutable_frame()->set_segment(UINT32_MAX); },
      [](v1::PutRequest& put) { ToWire(Part{UINT32_MAX - 1, UINT32_MAX, 0, 1}, *put.mutable_frame()->mutable_part()); },
      [](v1::PutRequest& put) { ToWire(Part{1, 0, UINT32_MAX, 0}, *put.mutable_frame()->mutable_part()); },
      [](v1::PutRequest& put) { put.mutable_opens(0)->set_begin(UINT32_MAX); },
  };
  const std::array transports = {MakeGrpcTransport(As(Certified("a"))), Direct(Certified("a")),
                                 Direct(Certified("a"), TransportChoice::kTcp),
                                 Direct(Certified("a"), TransportChoice::kUcx)};
  for (const std::unique_ptr<Transport>& transport : transports) {
    for (const Change& change : changes) {
      v1::PutRequest header = value.Header(0);
      change(header);
      EXPECT_EQ(Send(*transport, header, value.frames[0]).code(), Code::kInvalidArgument);
    }
    for (const auto& [begin, end] :
         {std::pair{16U, 0U}, {0U, UINT32_MAX}, {UINT32_MAX - 15, 0U}, {UINT32_MAX - 15, UINT32_MAX}}) {
      v1::FetchRequest fetch = value.fetch;
      fetch.mutable_paths()->set_bounds(0, begin);
      fetch.mutable_paths()->set_bounds(1, end);
      EXPECT_EQ(CountFrames(*transport, fetch).status().code(), Code::kInvalidArgument);
    }
  }
  EXPECT_EQ(node->metrics().stored_bytes.Value(), 0);
}

TEST_F(Access, AMalformedOrOversizedMessageGetsAnErrorFromEveryMethod) {
  const std::shared_ptr<Channel> caller = As(Certified("node"));
  for (const std::string& method : EveryMethod()) {
    EXPECT_NE(CallWithBytes(*caller, method, "\xFF\xFF\xFF"), grpc::StatusCode::OK) << method;
    EXPECT_EQ(CallWithBytes(*caller, method, std::string(kMaxMessageBytes + 1, '\0')),
              grpc::StatusCode::RESOURCE_EXHAUSTED)
        << method;
  }
  Must(Store(*MakeGrpcTransport(caller)));
}

TEST_F(Access, AnUnfinishedWriteGivesBackTheRoomThatItBorrowed) {
  const auto borrower = MakeGrpcTransport(As(Certified("a")));
  const auto owner = MakeGrpcTransport(As(Certified("b")));
  const Value large(2, {44 * kMiB});
  BlockingPut stalled(*borrower, Soon(), std::chrono::seconds(60));
  ASSERT_TRUE(stalled.Send(large.Header(0), CopyOf("the first bytes")));
  ASSERT_TRUE(Eventually([this] { return node->metrics().stored_bytes.Value() > 44 * kMiB; }));

  BlockingPut own(*owner, Soon(), std::chrono::seconds(60));
  const Value within_quota(3, {20 * kMiB});
  own.Send(within_quota.Header(0), {});
  EXPECT_TRUE(Eventually([this] { return node->metrics().abandoned_writes.Value() == 1; }));
  EXPECT_TRUE(Eventually([this] { return std::abs(node->metrics().stored_bytes.Value() - 20 * kMiB) < kMiB; }));
}

TEST(Drops, OneTenantsDoNotPushOutAnothers) {
  const auto drop = [](const char* tenant, uint64_t time) {
    v1::Tombstones one;
    one.add_tombstones()->set_tenant(tenant);
    one.mutable_tombstones(0)->set_model(std::to_string(time));
    one.mutable_tombstones(0)->set_unix_microseconds(time);
    return one;
  };
  v1::Tombstones many;
  for (uint64_t time = 2; time < Tombstones::kMost + 2; ++time) many.MergeFrom(drop("loud", time));
  Tombstones known;
  known.Merge(drop("quiet", 1));
  known.Merge(many);
  EXPECT_EQ(known.All().tombstones_size(), Tombstones::kMost);
  EXPECT_EQ(known.All().tombstones().rbegin()->tenant(), "quiet");
}

TEST(Admissions, ATenantThatFloodsLeavesRoomForAnother) {
  prometheus::Registry registry;
  NodeMetrics metrics(registry);
  MemoryBudget budget(64 * kMiB, metrics.memory_bytes);
  Admission admission(budget, metrics);
  std::vector<Admission::Slot> slots;
  const auto fill = [&](const Caller& caller) {
    for (size_t count = 0;; ++count) {
      Result<Admission::Slot> slot = admission.Enter(caller, Admission::Kind::kWrite, 4 * kMiB / 128);
      if (!slot.ok()) return count;
      slots.push_back(*std::move(slot));
    }
  };
  EXPECT_EQ(fill({.tenant = "a", .share = 0.5}), 96);
  EXPECT_EQ(fill({.tenant = "b", .share = 0.5}), 32);
  EXPECT_FALSE(admission.Close(Clock::now()));
  slots.clear();
  EXPECT_TRUE(admission.Close(Clock::now()));
  EXPECT_EQ(fill({.tenant = "a"}), 0);
}

}  // namespace
}  // namespace kvtrie::test
