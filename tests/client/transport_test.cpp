// One suite for every transport, and the choice between them.
#include <dlfcn.h>
#include <netdb.h>

#include <atomic>
#include <fstream>
#include <future>
#include <iterator>

#include "common/cluster/greeting.h"
#include "common/rpc/keyring.h"
#include "common/rpc/wire.h"
#include "common/transport/choice.h"
#include "common/transport/connection.h"
#include "common/transport/dialer.h"
#include "common/transport/direct_transport.h"
#include "common/transport/grpc/grpc_transport.h"
#include "common/transport/shm/shared_ring.h"
#include "kvtrie/v1/cluster.pb.h"
#include "services/rpc/node.h"
#include "tests/support/blocking.h"
#include "tests/support/certificates.h"
#include "tests/support/checks.h"
#include "tests/support/node_process.h"
#include "tests/support/waiting.h"
#include "tests/support/wire_value.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr auto kAmple = 60s;

ptrdiff_t FilesIn(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

class Transports : public testing::Test {
 protected:
  std::shared_ptr<Channel> ChannelTo(const std::string& address, const std::string& tenant = "a") {
    return std::make_shared<Channel>(Must(ParseAddress(address)), loop,
                                     certificates ? Must(Keyring::Open(certificates->Certified(tenant))) : nullptr);
  }

  void StartNode() {
    node = Must(Node::Start(settings));
    settings.listen = node->address().ToString();
  }

  [[nodiscard]] Status Put(const Value& value, Clock::duration timeout = kAmple) const {
    BlockingPut stream(*transport, After(kAmple), timeout);
    for (uint32_t layer = 0; layer < value.frames.size(); ++layer) {
      if (!stream.Send(value.Header(layer), CopyOf(value.frames[layer]))) break;
    }
    return stream.Finish().status();
  }

  // How many frames came. Each must be the value's. `meanwhile` runs while the first is still in the transport's
  // memory.
  Result<size_t> Get(const Value& value, const std::function<void()>& meanwhile = {}, Deadline deadline = After(kAmple),
                     const std::stop_token& stop = {}) const {
    size_t count = 0;
    const auto check = [&](const FetchedFrame& frame) {
      if (frame.bytes.span.empty()) return Status();
      if (count == 0 && meanwhile) meanwhile();
      EXPECT_TRUE(AsText(frame.bytes.span) == value.frames.at(count)) << "frame " << count;
      EXPECT_EQ(frame.matched_end, 16);
      ++count;
      return Status();
    };
    KVTRIE_RETURN_IF_ERROR(FetchBlocking(*transport, value.fetch, check, deadline, stop));
    return count;
  }

  void ExpectRoundTrip(const Value& value) const {
    Must(Put(value));
    EXPECT_EQ(Must(Get(value)), value.frames.size());
  }

  TemporaryFolder folder;
  NodeSettings settings = {.listen = "127.0.0.1:0", .memory_bytes = 64 * kMiB};
  std::optional<Certificates> certificates;
  std::unique_ptr<Node> node;
  RpcLoop loop;
  std::vector<std::string> said;
  std::function<void(const std::string&)> say = [this](const std::string& line) { said.push_back(line); };
  std::unique_ptr<Transport> transport;
};

// With tls and ucx, the node has TLS and two tenants.
class EachTransport : public Transports, public testing::WithParamInterface<std::string> {
 protected:
  EachTransport() {
    if (GetParam() == "ucx") settings.ucx_transports = UcxTransport();
    if (GetParam() != "ucx" && GetParam() != "tls") return;
    settings.tls = certificates.emplace().Certified("node");
    settings.allow_plaintext_ucx = true;
    std::ofstream(settings.tenants = certificates->folder.path() / "tenants.toml") << R"(
      [tenants.a]
      callers = [{ certificate = "a.example", rights = ["read", "write"] }]
      [tenants.b]
      callers = [{ certificate = "spiffe://example/b", rights = ["read", "write"] }])";
  }
  void TearDown() override { EXPECT_THAT(said, ElementsAre()); }

  static TransportChoice Choice() {
    if (GetParam() == "shm") return TransportChoice::kAuto;
    return GetParam() == "tls" ? TransportChoice::kTcp : Must(ParseTransport(GetParam()));
  }

  static std::string Lane() {
    if (GetParam() == "ucx") return UcxLane();
    return GetParam() == "shm" ? "shared_memory" : "tcp";
  }

  void Connect(const std::string& address, const std::string& tenant = "a") {
    transport = GetParam() == "grpc" ? MakeGrpcTransport(ChannelTo(address))
                                     : MakeDirectTransport(ChannelTo(address, tenant), {Choice(), kAmple, say});
  }

  void Start() {
    StartNode();
    Connect(settings.listen);
  }

  NodeProcess StartProcess() {
    std::vector<std::string> words = {"--listen", settings.listen};
    if (GetParam() == "ucx")
      words.insert(words.end(), {"--ucx-transports", settings.ucx_transports, "--allow-plaintext-ucx"});
    if (certificates) {
      words.insert(words.end(), {"--tls-ca", settings.tls.tls_ca, "--tls-cert", settings.tls.tls_cert, "--tls-key",
                                 settings.tls.tls_key, "--tls-server-name", settings.tls.tls_server_name, "--tenants",
                                 settings.tenants});
    }
    return NodeProcess(words);
  }
};

INSTANTIATE_TEST_SUITE_P(, EachTransport, testing::Values("grpc", "shm", "tcp", "tls", "ucx"),
                         [](const auto& instance) { return instance.param; });

TEST_P(EachTransport, FramesOfAnySizeComeBack) {
  Start();
  ExpectRoundTrip(Value(1, {1, 4096, 4097, 16384, 16385, 7, kPieceBytes, kLargePacketBytes, kLargePacketBytes + 1,
                            5 * kMiB + 3, 100, 20 * kMiB}));
  ExpectRoundTrip(Value(2, std::vector<size_t>(500, 300)));
  EXPECT_EQ(Must(Get(Value(3, {1}))), 0);
  EXPECT_EQ(node->metrics().direct_transfers.Add({{"lane", Lane()}}).Value(), GetParam() == "grpc" ? 0 : 5);
  EXPECT_EQ(node->metrics().direct_connections.Value(), GetParam() == "grpc" ? 0 : 2);
}

TEST_P(EachTransport, ThreadsShareIt) {
  Start();
  std::array<std::future<void>, 6> threads;
  for (uint32_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::async(std::launch::async, [this, thread] {
      for (uint32_t turn = 0; turn < 20; ++turn) ExpectRoundTrip(Value(thread * 100 + turn, {300'000, 10}));
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

TEST_P(EachTransport, AReaderThatStallsHoldsUpNoOtherCall) {
  Start();
  const Value large(1, std::vector<size_t>(40, kMiB));
  const Value small(2, {1000});
  Must(Put(large));
  Must(Put(small));
  std::function<void(int)> nest = [&](int depth) {
    EXPECT_EQ(Must(Get(large, [&] { depth > 1 ? nest(depth - 1) : ExpectRoundTrip(small); })), 40);
  };
  nest(static_cast<int>(EventLoop::SharedCount()) + 1);
}

TEST_P(EachTransport, AFailedCallNamesItsCauseAndTheNextOneWorks) {
  Start();
  const Value value(1, std::vector<size_t>(20, kMiB));
  BlockingPut refused(*transport, After(kAmple), kAmple);
  EXPECT_TRUE(Eventually([&] { return !refused.Send(value.Header(1), CopyOf(value.frames[1])); }));
  EXPECT_TRUE(Fails(refused.Finish(), Code::kInvalidArgument, "outside a segment"));

  EXPECT_TRUE(BlockingPut(*transport, After(kAmple), kAmple).Send(value.Header(0), CopyOf(value.frames[0])));
  ExpectRoundTrip(value);
  const auto refuse = [](const FetchedFrame&) { return Damaged("the sink's own"); };
  EXPECT_TRUE(Fails(FetchBlocking(*transport, value.fetch, refuse), Code::kDamaged, "the sink's own"));
  v1::FetchRequest malformed = value.fetch;
  malformed.mutable_paths()->set_links("short");
  EXPECT_EQ(FetchBlocking(*transport, malformed, refuse).code(), Code::kInvalidArgument);
  EXPECT_EQ(Must(Get(value)), 20);
  EXPECT_TRUE(Eventually([&] { return node->metrics().arriving_entries.Value() == 0; }));
}

TEST_P(EachTransport, AHandOffsFramesPassWhileItsStreamIsOpen) {
  Start();
  Value value(1, {kMiB, 10});
  v1::PutRequest first = value.Header(0);
  first.mutable_terms()->set_write_id(1);
  first.mutable_terms()->set_hand_off(true);
  BlockingPut stream(*transport, After(kAmple), kAmple);
  ASSERT_TRUE(stream.Send(first, CopyOf(value.frames[0])));
  ASSERT_TRUE(Eventually([&] { return node->metrics().received_bytes.Value() == kMiB; }));
  value.fetch.set_arriving(true);
  EXPECT_EQ(Must(Get(value, [&] { stream.Send(value.Header(1), CopyOf(value.frames[1])); })), 2);
  Must(stream.Finish());
}

TEST_P(EachTransport, AStalledReadGetsTheOriginalBytesOrAMiss) {
  settings.memory_bytes = 16 * kMiB;
  settings.disk_bytes = 48 * kMiB;
  for (const bool from_disk : {false, true}) {
    if (from_disk) settings.data_dirs = {folder.path()};
    node.reset();
    Start();
    const Value value(1, std::vector<size_t>(24, kMiB / 2));
    Must(Put(value));
    if (from_disk) {
      node.reset();
      Start();
    }
    const Result<size_t> frames = Get(value, [&] {
      for (uint32_t id = 2; id < 34; ++id) Must(Put(Value(id, std::vector<size_t>(4, kMiB / 2))));
      EXPECT_EQ(Must(Get(value)), 0);
    });
    EXPECT_TRUE(frames.ok() ? *frames == 24 : frames.status().code() == Code::kNotFound) << frames.status().message();
    EXPECT_EQ(node->metrics().disk_reads.Value() > 0, from_disk);
  }
}

TEST_P(EachTransport, ATransferThatIsGivenUpTouchesNoMemoryAfterwards) {
  const NodeProcess process = StartProcess();
  Connect(process.address());
  Value value(1, std::vector<size_t>(48, kMiB));
  Must(Put(value));
  const std::string pattern(kMiB, 'p');
  for (const bool stopped : {false, true}) {
    std::string destination;
    std::stop_source stop;
    std::jthread stopper;
    bool frozen = false;
    const auto load = [&](const FetchedFrame& frame) {
      destination = AsText(frame.bytes.span);
      if (std::exchange(frozen, true)) return Status();
      process.Freeze();
      if (stopped) stopper = std::jthread([&stop] { std::this_thread::sleep_for(100ms), stop.request_stop(); });
      return Status();
    };
    const Deadline deadline = After(stopped ? kAmple : 500ms);
    const Status status = FetchBlocking(*transport, value.fetch, load, deadline, stop.get_token());
    EXPECT_EQ(status.code(), stopped ? Code::kUnavailable : Code::kDeadlineExceeded) << status.message();
    EXPECT_FALSE(Passed(stopped ? deadline : deadline + 10s));
    destination = pattern;
    process.Thaw();
    EXPECT_EQ(Must(Get(value)), 48);
    EXPECT_TRUE(destination == pattern);
  }

  // Nor may it read: the node never stores what the source holds later.
  const Value original(2, {48 * kMiB});
  Value source = original;
  process.Freeze();
  EXPECT_EQ(Put(source, 100ms).code(), Code::kDeadlineExceeded);
  source.frames[0].assign(48 * kMiB, 'p');
  process.Thaw();
  ExpectRoundTrip(original);
}

TEST_P(EachTransport, SmallTransfersLeaveNothingBehind) {
  Start();
  const auto count = [] { return std::array{FilesIn("/proc/self/fd"), FilesIn("/proc/self/task")}; };
  const auto transfer = [&](uint32_t begin, uint32_t end) {
    for (uint32_t id = begin; id < end; ++id) {
      const Value value(id, {100});
      Must(Put(value));
      for (int read = 0; read < 98; ++read) ASSERT_EQ(Must(Get(value)), 1);
      const auto refuse = [id](const FetchedFrame&) { return id % 10 == 0 ? Damaged("unwanted") : Status(); };
      ASSERT_EQ(FetchBlocking(*transport, value.fetch, refuse).ok(), id % 10 != 0);
    }
  };
  transfer(0, 19);
  const std::array before = count();
  transfer(19, 319);
  // gRPC keeps a few threads in reserve.
  EXPECT_TRUE(Eventually([&] { return count()[0] <= before[0] && count()[1] <= before[1] + 4; }))
      << testing::PrintToString(before) << " became " << testing::PrintToString(count());
}

TEST_P(EachTransport, TrafficResumesAfterEachRestart) {
  std::atomic<int> round_trips = 0;
  const auto keep_busy = [&](const std::stop_token& stop, uint32_t first_id) {
    for (uint32_t id = first_id; !stop.stop_requested(); id += 2) {
      const Value value(id, {300'000, 100});
      const Result<size_t> frames = Put(value).ok() ? Get(value) : 0;
      if (frames.ok() && *frames == 2) {
        ++round_trips;
      } else {
        std::this_thread::sleep_for(1ms);
      }
    }
  };
  std::array<std::jthread, 2> load;
  for (int restart = 0; restart <= 10; ++restart) {
    NodeProcess process = StartProcess();
    if (restart == 0) {
      settings.listen = process.address();
      transport = GetParam() == "grpc" ? MakeGrpcTransport(ChannelTo(settings.listen))
                                       : MakeDirectTransport(ChannelTo(settings.listen), {Choice(), kAmple});
      for (uint32_t thread = 0; thread < load.size(); ++thread) load[thread] = std::jthread(keep_busy, thread);
    }
    // gRPC fills in until a direct connection is open again.
    v1::ReportRequest report;
    *report.mutable_greeting() = GreetingFor("");
    const auto is_direct = [&] {
      const auto answer = ChannelTo(settings.listen, "node")->Ask<v1::ReportResponse>(report, Soon()).get();
      return Must(answer).series().at("kvtrie_direct_connections") >= 2;
    };
    ASSERT_TRUE(GetParam() == "grpc" || Eventually(is_direct));
    const int before = round_trips;
    ASSERT_TRUE(Eventually([&] { return round_trips > before + 8; })) << "restart " << restart << '\n' << process.Log();
    const int signal = restart % 20 == 5 ? SIGTERM : SIGKILL;
    ASSERT_EQ(process.End(signal), signal == SIGTERM ? 0 : SIGKILL) << process.Log();
  }
}

class EachDirectTransport : public EachTransport {
 protected:
  // Writes these bytes into a new connection, and says how the node answers.
  Status Speak(ByteSpan bytes) {
    const std::shared_ptr<Channel> channel = ChannelTo(settings.listen);
    const DialOptions options = {channel->node(), channel->encrypts(), v1::TRAFFIC_WRITE, Choice()};
    const std::shared_ptr<TicketBox> ticket = AskForTicket(*channel);
    Status answer;
    const auto speak = [&]() -> Task<> {
      const Dialed dialed = co_await Dial(options, ticket);
      Must(dialed.failure);
      for (std::array rest = {bytes}; !rest[0].empty();)
        rest[0] = rest[0].subspan(Must(dialed.connection->stream().Write(rest)));
      const Result<Packet> packet = co_await dialed.connection->Receive(Soon());
      answer = packet.ok() ? EndingOf(packet->label, {}) : packet.status();
      dialed.connection->Close(Error(Code::kUnavailable, "the test is over"));
    };
    RunOnLoop(speak());
    return answer;
  }

  static Bytes PacketOf(const std::string& label, uint32_t announced, size_t sent) {
    Bytes packet;
    AppendField(packet, PacketHeader{1, static_cast<uint32_t>(label.size()), announced});
    AppendBytes(packet, AsBytes(label));
    packet.resize(packet.size() + sent, 0xFF);
    return packet;
  }

  bool AllConnectionsEnd() {
    return Eventually([this] { return node->metrics().direct_connections.Value() == 0; });
  }
};

INSTANTIATE_TEST_SUITE_P(, EachDirectTransport, testing::Values("shm", "tcp", "tls", "ucx"),
                         [](const auto& instance) { return instance.param; });

TEST_P(EachDirectTransport, AMalformedPacketCostsOnlyItsCallOrItsConnection) {
  Start();
  const std::string fetch = LabelOf(v1::Label::KIND_FETCH, After(1h)).SerializeAsString();
  EXPECT_EQ(Speak(PacketOf("\xFF\xFF", 0, 0)).code(), Code::kUnavailable);
  EXPECT_EQ(Speak(PacketOf(std::string(kMaxLabelBytes + 1, 'x'), 0, 0)).code(), Code::kUnavailable);
  EXPECT_FALSE(Speak(PacketOf(fetch, UINT32_MAX, 10)).ok());
  EXPECT_FALSE(Speak(PacketOf(fetch, 10, 10)).ok());
  EXPECT_TRUE(AllConnectionsEnd());
  ExpectRoundTrip(Value(1, {1000}));
}

TEST_P(EachDirectTransport, AWriterThatStallsInsideAFrameLosesItsRoomBeforeItsDeadline) {
  settings.writer_timeout = 100ms;
  Start();
  const Value value(1, {1000, 1000});
  v1::Label label = LabelOf(v1::Label::KIND_DATA, After(1h));
  *label.mutable_put() = value.Header(0);
  EXPECT_EQ(Speak(PacketOf(label.SerializeAsString(), 500, 500)).code(), Code::kDeadlineExceeded);
  EXPECT_EQ(Speak(PacketOf(label.SerializeAsString(), 1000, 500)).code(), Code::kUnavailable);
  EXPECT_TRUE(AllConnectionsEnd());
  EXPECT_EQ(node->metrics().abandoned_writes.Value(), 2);

  BlockingPut stream(*transport, Soon(), kAmple);
  EXPECT_TRUE(stream.Send(value.Header(0), CopyOf(value.frames[0])));
  std::this_thread::sleep_for(3 * settings.writer_timeout);
  EXPECT_TRUE(stream.Send(value.Header(1), CopyOf(value.frames[1])));
  Must(stream.Finish());
}

TEST_P(EachDirectTransport, ASinkThatThrowsCostsOnlyItsCall) {
  Start();
  const Value value(1, {1000, 1000});
  Must(Put(value));
  EXPECT_THROW(static_cast<void>(Get(value, [] { throw std::bad_alloc(); })), std::bad_alloc);
  EXPECT_EQ(Must(Get(value)), 2);
}

using EachTransportWithTenants = EachDirectTransport;

INSTANTIATE_TEST_SUITE_P(, EachTransportWithTenants, testing::Values("tls", "ucx"),
                         [](const auto& instance) { return instance.param; });

TEST_P(EachTransportWithTenants, EachGetsItsOwnBytesUnderTheSameKeysAtOnce) {
  StartNode();
  const auto work = [this](const std::string& tenant) {
    const auto own = MakeDirectTransport(ChannelTo(settings.listen, tenant), {Choice(), kAmple});
    for (uint32_t id = 0; id < 20; ++id) {
      const Value value(id, {700'000});
      const std::string frame(700'000, tenant[0]);
      BlockingPut stream(*own, Soon(), kAmple);
      stream.Send(value.Header(0), CopyOf(frame));
      EXPECT_EQ(Must(stream.Finish()).conflicts(), 0);
      std::string fetched;
      Must(FetchBlocking(*own, value.fetch, [&fetched](const FetchedFrame& one) {
        fetched += AsText(one.bytes.span);
        return Status();
      }));
      EXPECT_TRUE(fetched == frame);
    }
  };
  std::future<void> other = std::async(std::launch::async, work, "b");
  work("a");
  other.get();
  EXPECT_EQ(node->metrics().direct_transfers.Add({{"lane", Lane()}}).Value(), 80);
}

TEST(SharedRing, OnlyTheHolderOfTheSecretJoinsItAndOnlyOnce) {
  const RingShape shape = RingShape::For(v1::TRAFFIC_READ);
  const Secret secret = {1, 2, 3};
  const SharedSegment segment = Must(CreateSegment(secret, shape));
  EXPECT_FALSE(JoinSegment(segment.id, Secret(), shape).ok());
  const SharedSegment joined = Must(JoinSegment(segment.id, secret, shape));
  EXPECT_FALSE(JoinSegment(segment.id, secret, shape).ok());
}

TEST_F(Transports, AutoTakesSharedMemoryAndStartsNothingBeforeItsFirstCall) {
  const NodeProcess idle({"--listen", settings.listen});
  const ptrdiff_t threads = FilesIn("/proc/self/task");
  const ptrdiff_t files = FilesIn("/proc/self/fd");
  transport = Must(MakeTransport(TransportChoice::kAuto, ChannelTo(idle.address())));
  EXPECT_LE(FilesIn("/proc/self/task"), threads);
  EXPECT_LE(FilesIn("/proc/self/fd"), files);

  StartNode();
  transport = Must(MakeTransport(TransportChoice::kAuto, ChannelTo(settings.listen), say));
  EXPECT_TRUE(
      Eventually([&] { return Get(Value(1, {1})).ok() && node->metrics().shared_memory_transfers.Value() > 0; }));
  EXPECT_THAT(said, ElementsAre());
}

TEST_F(Transports, ItFallsBackAndSaysSoOnce) {
  for (const auto& [rings, cause] :
       {std::pair{128U, "RDMA was asked for, but frames go by TCP"}, {0U, "falling back to gRPC"}}) {
    settings = {.listen = "127.0.0.1:0", .direct_connections = rings};
    StartNode();
    said.clear();
    transport = MakeDirectTransport(ChannelTo(settings.listen), {TransportChoice::kUcx, kAmple, say});
    for (uint32_t id = 0; id < 4; ++id, std::this_thread::sleep_for(40ms)) ExpectRoundTrip(Value(id, {1000}));
    EXPECT_THAT(said, ElementsAre(testing::AllOf(HasSubstr(settings.listen), HasSubstr(cause))));
  }
}

TEST_F(Transports, CallersPastTheLimitOfRingsGoByTcp) {
  settings.direct_connections = 1;
  StartNode();
  transport = MakeDirectTransport(ChannelTo(settings.listen), {TransportChoice::kAuto, kAmple});
  ExpectRoundTrip(Value(1, {1000}));
  EXPECT_EQ(node->metrics().shared_memory_transfers.Value(), 1);
  EXPECT_EQ(node->metrics().tcp_transfers.Value(), 1);
}

TEST_F(Transports, ANodeRefusesUcxSettingsThatCannotWork) {
  EXPECT_TRUE(Fails(Node::Start({.listen = "127.0.0.1:0", .ucx_devices = "mlx5_0:1"}), Code::kInvalidArgument,
                    "needs --ucx-transports"));
  EXPECT_TRUE(Fails(Node::Start({.listen = "127.0.0.1:0", .ucx_transports = "rc", .ucx_devices = "no_such:1"}),
                    Code::kInvalidArgument, "asks for RDMA, which does not work here"));
  for (const char* transports : {"no_such", "all", "^rc"}) {
    settings.ucx_transports = transports;
    EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "not one of UCX's transports for RDMA"));
  }
}

// It then goes by gRPC.
TEST_F(Transports, AClientOfTheFirstReleaseGetsNoTicket) {
  StartNode();
  v1::TicketRequest request;
  *request.mutable_greeting() = GreetingFor("");
  request.set_memory_domain(MemoryDomain());
  EXPECT_TRUE(Fails(ChannelTo(settings.listen)->Ask<v1::TicketResponse>(request, Soon()).get(), Code::kNotFound,
                    "later client"));
}

TEST_F(Transports, UcxOpensNoPortAndLeavesTheProcessAsItWas) {
  const auto hooks = [] {
    std::string state;
    for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGHUP, SIGINT, SIGALRM}) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      state += Concat(reinterpret_cast<void*>(action.sa_handler), ' ');
    }
    for (const char* name : {"mmap", "munmap", "madvise", "shmat", "brk"}) {
      state += Hex({static_cast<const uint8_t*>(dlsym(RTLD_DEFAULT, name)), 16});
    }
    return state;
  };
  const std::string before = hooks();
  settings.ucx_transports = UcxTransport();
  StartNode();
  transport = Must(MakeTransport(TransportChoice::kUcx, ChannelTo(settings.listen)));
  ASSERT_TRUE(Eventually([&] {
    return Get(Value(1, {1})).ok() && node->metrics().direct_transfers.Add({{"lane", UcxLane()}}).Value() > 0;
  }));
  EXPECT_EQ(hooks(), before);

  int listeners = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(file.path().filename());
    int listens = 0;
    socklen_t size = sizeof(listens);
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage address{};
    size = sizeof(address);
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(reinterpret_cast<sockaddr*>(&address), size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    EXPECT_THAT(host.data(), testing::EndsWith("127.0.0.1"));
    ++listeners;
  }
  EXPECT_EQ(listeners, 1);
}

// Memory so marked stays resident when it is freed, so a process would grow with each new connection.
TEST_F(Transports, UcxMarksNoMemoryForHugePages) {
  const auto marked = [] {
    std::ifstream mappings("/proc/self/smaps");
    return std::count(std::istream_iterator<std::string>(mappings), {}, "hg");
  };
  settings.ucx_transports = UcxTransport();
  StartNode();
  const auto before = marked();
  transport = Must(MakeTransport(TransportChoice::kUcx, ChannelTo(settings.listen)));
  ASSERT_TRUE(Eventually([&] {
    return Get(Value(1, {1})).ok() && node->metrics().direct_transfers.Add({{"lane", UcxLane()}}).Value() > 0;
  }));
  EXPECT_EQ(marked(), before);
}

}  // namespace
}  // namespace kvtrie::test
