// One suite for every transport, and the choice between them.
#include <dlfcn.h>
#include <grpcpp/server.h>
#include <netdb.h>

#include <atomic>
#include <fstream>
#include <future>
#include <iterator>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "common/transport/choice.h"
#include "common/transport/connection.h"
#include "common/transport/dialer.h"
#include "common/transport/direct_transport.h"
#include "common/transport/grpc/grpc_transport.h"
#include "common/transport/shm/shared_pipe.h"
#include "common/transport/ucx/ucx_pipe.h"
#include "kvtrie/v1/direct.grpc.pb.h"
#include "services/rpc/listener.h"
#include "services/rpc/node.h"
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
  std::shared_ptr<Channel> ChannelTo(const std::string& address) {
    return std::make_shared<Channel>(Must(ParseAddress(address)), loop);
  }

  void StartNode() {
    node = Must(Node::Start(settings));
    settings.listen = node->address().ToString();
  }

  [[nodiscard]] Status Put(const Value& value, Clock::duration timeout = kAmple) const {
    const std::unique_ptr<PutStream> stream = transport->BeginPut(After(kAmple), timeout);
    for (uint32_t layer = 0; layer < value.frames.size(); ++layer) {
      if (!stream->Send(value.Header(layer), AsBytes(value.frames[layer]))) break;
    }
    return stream->Finish().status();
  }

  // How many frames came. Each must be the value's. `meanwhile` runs while the first is still in the transport's
  // memory.
  Result<size_t> Get(const Value& value, const std::function<void()>& meanwhile = {}, Deadline deadline = After(kAmple),
                     const std::stop_token& stop = {}) const {
    size_t count = 0;
    const auto check = [&](const FetchedFrame& frame) {
      if (frame.bytes.empty()) return Status();
      if (count == 0 && meanwhile) meanwhile();
      EXPECT_TRUE(AsText(frame.bytes) == value.frames.at(count)) << "frame " << count;
      EXPECT_EQ(frame.matched_end, 16);
      ++count;
      return Status();
    };
    KVTRIE_RETURN_IF_ERROR(transport->Fetch(value.fetch, check, deadline, stop));
    return count;
  }

  void ExpectRoundTrip(const Value& value) const {
    Must(Put(value));
    EXPECT_EQ(Must(Get(value)), value.frames.size());
  }

  TemporaryFolder folder;
  NodeSettings settings = {.listen = "127.0.0.1:0", .memory_bytes = 64 * kMiB, .ucx_transports = "tcp"};
  std::unique_ptr<Node> node;
  RpcLoop loop;
  std::vector<std::string> said;
  std::function<void(const std::string&)> say = [this](const std::string& line) { said.push_back(line); };
  std::unique_ptr<Transport> transport;
};

// Rendezvous is the protocol that RDMA takes. Here UCX runs it through its own shared memory.
class EachTransport : public Transports, public testing::WithParamInterface<std::string> {
 protected:
  EachTransport() { settings.ucx_transports = GetParam() == "ucx_rendezvous" ? "sysv,tcp" : "tcp"; }
  void TearDown() override { EXPECT_THAT(said, ElementsAre()); }

  void Connect(const std::string& address) {
    transport = GetParam() == "grpc" ? MakeGrpcTransport(ChannelTo(address))
                                     : MakeDirectTransport(ChannelTo(address), {GetParam() == "shm", kAmple, say});
  }

  void Start() {
    StartNode();
    Connect(settings.listen);
  }

  NodeProcess StartProcess() {
    return NodeProcess({"--listen", settings.listen, "--ucx-transports", settings.ucx_transports});
  }
};

INSTANTIATE_TEST_SUITE_P(, EachTransport, testing::Values("grpc", "shm", "ucx_tcp", "ucx_rendezvous"),
                         [](const auto& instance) { return instance.param; });

TEST_P(EachTransport, FramesOfAnySizeComeBack) {
  Start();
  ExpectRoundTrip(Value(1, {1, 4096, 4097, kMaxUploadBytes, kMaxUploadBytes + 1, 7, kPieceBytes, kMaxBodyBytes,
                            kMaxBodyBytes + 1, 5 * kMiB + 3, 100}));
  ExpectRoundTrip(Value(2, std::vector<size_t>(500, 300)));
  EXPECT_EQ(Must(Get(Value(3, {1}))), 0);
  for (const auto& [name, lane] : {std::pair{"shm", "shared_memory"}, {"ucx_tcp", "tcp"}, {"ucx_rendezvous", "sysv"}}) {
    EXPECT_EQ(node->metrics().direct_transfers.Add({{"lane", lane}}).Value(), GetParam() == name ? 5 : 0) << lane;
  }
  EXPECT_EQ(node->metrics().direct_connections.Value(), GetParam() == "grpc" ? 0 : 1);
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

TEST_P(EachTransport, AFailedCallNamesItsCauseAndTheNextOneWorks) {
  Start();
  const Value value(1, std::vector<size_t>(20, kMiB));
  const std::unique_ptr<PutStream> refused = transport->BeginPut(After(kAmple), kAmple);
  EXPECT_TRUE(Eventually([&] { return !refused->Send(value.Header(1), AsBytes(value.frames[1])); }));
  EXPECT_TRUE(Fails(refused->Finish(), Code::kInvalidArgument, "outside a segment"));

  EXPECT_TRUE(transport->BeginPut(After(kAmple), kAmple)->Send(value.Header(0), AsBytes(value.frames[0])));
  ExpectRoundTrip(value);
  const auto refuse = [](const FetchedFrame&) { return Damaged("the sink's own"); };
  EXPECT_TRUE(Fails(transport->Fetch(value.fetch, refuse, After(kAmple), {}), Code::kDamaged, "the sink's own"));
  v1::FetchRequest malformed = value.fetch;
  malformed.mutable_paths()->set_links("short");
  EXPECT_EQ(transport->Fetch(malformed, refuse, After(kAmple), {}).code(), Code::kInvalidArgument);
  EXPECT_EQ(Must(Get(value)), 20);
  EXPECT_TRUE(Eventually([&] { return node->metrics().arriving_entries.Value() == 0; }));
}

TEST_P(EachTransport, AHandOffsFramesPassWhileItsStreamIsOpen) {
  Start();
  Value value(1, {kMiB, 10});
  v1::PutRequest first = value.Header(0);
  first.mutable_terms()->set_write_id(1);
  first.mutable_terms()->set_hand_off(true);
  const std::unique_ptr<PutStream> stream = transport->BeginPut(After(kAmple), kAmple);
  ASSERT_TRUE(stream->Send(first, AsBytes(value.frames[0])));
  ASSERT_TRUE(Eventually([&] { return node->metrics().received_bytes.Value() == kMiB; }));
  value.fetch.set_arriving(true);
  EXPECT_EQ(Must(Get(value, [&] { stream->Send(value.Header(1), AsBytes(value.frames[1])); })), 2);
  Must(stream->Finish());
}

TEST_P(EachTransport, AStalledReadGetsTheOriginalBytesOrAMiss) {
  settings.memory_bytes = 16 * kMiB;
  settings.disk_bytes = 48 * kMiB;
  for (const bool from_disk : {false, true}) {
    if (from_disk) settings.data_dir = folder.path();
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
      destination = AsText(frame.bytes);
      if (std::exchange(frozen, true)) return Status();
      process.Freeze();
      if (stopped) stopper = std::jthread([&stop] { std::this_thread::sleep_for(100ms), stop.request_stop(); });
      return Status();
    };
    const Deadline deadline = After(stopped ? kAmple : 500ms);
    const Status status = transport->Fetch(value.fetch, load, deadline, stop.get_token());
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
      // This one costs its connection.
      const auto refuse = [id](const FetchedFrame&) { return id % 10 == 0 ? Damaged("unwanted") : Status(); };
      ASSERT_EQ(transport->Fetch(value.fetch, refuse, After(kAmple), {}).ok(), id % 10 != 0);
    }
  };
  transfer(0, 9);
  const std::array before = count();
  transfer(9, 1009);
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
  for (int restart = 0; restart <= (GetParam().starts_with("ucx") ? 100 : 10); ++restart) {
    NodeProcess process = StartProcess();
    if (restart == 0) {
      settings.listen = process.address();
      transport = GetParam() == "grpc" ? MakeGrpcTransport(ChannelTo(settings.listen))
                                       : MakeDirectTransport(ChannelTo(settings.listen), {GetParam() == "shm", kAmple});
      for (uint32_t thread = 0; thread < load.size(); ++thread) load[thread] = std::jthread(keep_busy, thread);
    }
    // gRPC fills in until a direct connection is open again.
    ASSERT_TRUE(Eventually([&] { return GetParam() == "grpc" || process.Threads("kvtrie-direct") >= 2; }));
    const int before = round_trips;
    ASSERT_TRUE(Eventually([&] { return round_trips > before + 8; })) << "restart " << restart << '\n' << process.Log();
    const int signal = restart % 20 == 5 ? SIGTERM : SIGKILL;
    ASSERT_EQ(process.End(signal), signal == SIGTERM ? 0 : SIGKILL) << process.Log();
  }
}

class EachDirectTransport : public EachTransport {
 protected:
  std::unique_ptr<Connection> Open() { return Must(Dial(*ChannelTo(settings.listen), GetParam() == "shm", {})); }

  bool AllConnectionsEnd() {
    return Eventually([this] { return node->metrics().direct_connections.Value() == 0; });
  }
};

INSTANTIATE_TEST_SUITE_P(, EachDirectTransport, testing::Values("shm", "ucx_tcp", "ucx_rendezvous"),
                         [](const auto& instance) { return instance.param; });

TEST_P(EachDirectTransport, AMalformedMessageCostsOnlyItsConnection) {
  Start();
  const auto head = [](uint64_t size) {
    v1::Label label = LabelOf(v1::Label::KIND_FETCH, After(1h));
    label.set_size(size);
    return label.SerializeAsString();
  };
  // Each has a body of ten bytes.
  const std::vector<std::vector<std::string>> cases = {
      {""}, {"\xFF\xFF"}, {head(9)}, {head(20), head(10)}, {head(15), ""}, {head(uint64_t{1} << 40)}};
  for (const std::vector<std::string>& heads : cases) {
    const std::unique_ptr<Connection> connection = Open();
    for (const std::string& each : heads) Must(connection->pipe().Send(AsBytes(each), Bytes(10), {Soon()}));
    EXPECT_EQ(connection->Receive([](const v1::Label&, ByteSpan) { return false; }, {Soon()}).code(),
              Code::kUnavailable);
  }
  EXPECT_TRUE(AllConnectionsEnd());
  ExpectRoundTrip(Value(1, {1000}));
}

TEST_P(EachDirectTransport, AWriterThatStallsInsideAFrameLosesItsRoomBeforeItsDeadline) {
  settings.writer_timeout = 100ms;
  Start();
  const Value value(1, {1000, 1000});
  const std::unique_ptr<Connection> connection = Open();
  v1::Label label = LabelOf(v1::Label::KIND_DATA, After(1h));
  *label.mutable_put() = value.Header(0);
  Must(connection->Send(label, Bytes(500), {Soon()}));
  EXPECT_TRUE(AllConnectionsEnd());
  EXPECT_EQ(node->metrics().abandoned_writes.Value(), 1);

  const std::unique_ptr<PutStream> stream = transport->BeginPut(Soon(), kAmple);
  EXPECT_TRUE(stream->Send(value.Header(0), AsBytes(value.frames[0])));
  std::this_thread::sleep_for(3 * settings.writer_timeout);
  EXPECT_TRUE(stream->Send(value.Header(1), AsBytes(value.frames[1])));
  Must(stream->Finish());
}

TEST_P(EachDirectTransport, ASinkThatThrowsCostsOnlyItsCall) {
  Start();
  const Value value(1, {1000, 1000});
  Must(Put(value));
  EXPECT_THROW(static_cast<void>(Get(value, [] { throw std::bad_alloc(); })), std::bad_alloc);
  EXPECT_EQ(Must(Get(value)), 2);
}

TEST(SharedPipe, AReceiveEndsAtAStopThoughMessagesAreWaiting) {
  const SharedOffer offer = Must(OfferSharedPipe({}));
  const std::unique_ptr<Pipe> client = Must(JoinSharedPipe(offer.segment, Secret()));
  for (int message = 0; message < 3; ++message) Must(client->Send({}, Bytes(1), {Soon()}));
  std::stop_source stop;
  const auto stop_at_once = [&stop](ByteSpan /*head*/, ByteSpan /*body*/) { return stop.request_stop(); };
  EXPECT_TRUE(Fails(offer.pipe->Receive(stop_at_once, {Soon(), stop.get_token()}), Code::kUnavailable, "stopped"));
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

TEST_F(Transports, ItFallsBackToGrpcAndSaysSoOnce) {
  const std::vector<std::pair<NodeSettings, std::string>> obstacles = {
      {{.listen = "127.0.0.1:0"}, "no --ucx-transports"},
      {{.listen = "127.0.0.1:0", .direct_connections = 0, .ucx_transports = "tcp"}, "limit of 0 direct connections"}};
  for (const auto& [own, cause] : obstacles) {
    settings = own;
    StartNode();
    said.clear();
    transport = MakeDirectTransport(ChannelTo(settings.listen), {false, kAmple, say});
    for (uint32_t id = 0; id < 4; ++id, std::this_thread::sleep_for(40ms)) ExpectRoundTrip(Value(id, {1000}));
    EXPECT_THAT(said, ElementsAre(testing::AllOf(HasSubstr("gRPC for " + settings.listen), HasSubstr(cause))));
  }
}

TEST_F(Transports, ANodeRefusesUcxSettingsThatCannotWork) {
  // UCX would listen on the device's first address too, which the operator did not give.
  EXPECT_TRUE(Fails(Node::Start({.listen = "127.0.0.2:0", .ucx_transports = "tcp"}), Code::kInvalidArgument,
                    "not the first address"));
  EXPECT_TRUE(Fails(Node::Start({.listen = "127.0.0.1:0", .ucx_devices = "mlx5_0:1"}), Code::kInvalidArgument,
                    "needs --ucx-transports"));
  settings.ucx_transports = "no_such";
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "transports no_such"));
}

TEST_F(Transports, ANodeOffersUcxOnlyToACallerThatAsksForIt) {
  StartNode();
  v1::TicketRequest request;
  *request.mutable_greeting() = GreetingFor("");
  request.set_memory_domain(MemoryDomain() + 2);
  const v1::TicketResponse ticket = Must(ChannelTo(settings.listen)->Ask<v1::TicketResponse>(request, Soon()).get());
  EXPECT_EQ(ticket.way_case(), v1::TicketResponse::WAY_NOT_SET);
  EXPECT_EQ(node->metrics().direct_connections.Value(), 0);
}

TEST_F(Transports, AutoTakesNoTicketForUcx) {
  struct : v1::DirectService::Service {
    grpc::Status Ticket(grpc::ServerContext* /*context*/, const v1::TicketRequest* /*request*/,
                        v1::TicketResponse* response) override {
      response->mutable_ucx()->set_port(1);
      return grpc::Status::OK;
    }
  } service;
  const std::array<grpc::Service*, 1> services = {&service};
  Listener listener = {.address = Must(ParseAddress("127.0.0.1:0")), .services = services};
  const std::unique_ptr<grpc::Server> server = Must(Listen(listener));
  EXPECT_TRUE(Fails(Dial(*ChannelTo(listener.address.ToString()), true, {}), Code::kNotFound, "that was asked for"));
  server->Shutdown(ToWire(Clock::now()));
}

TEST_F(Transports, AConnectionNeedsItsTicket) {
  StartNode();
  v1::TicketRequest request;
  *request.mutable_greeting() = GreetingFor("");
  const auto ask = [&] { return ChannelTo(settings.listen)->Ask<v1::TicketResponse>(request, After(kAmple)).get(); };
  request.set_ip("127.0.0.2");
  EXPECT_TRUE(Fails(ask(), Code::kNotFound, "does not listen on 127.0.0.2"));

  request.set_ip("127.0.0.1");
  const auto port = static_cast<uint16_t>(Must(ask()).ucx().port());
  Connection stranger(Must(JoinUcxPipe(Must(Ip::Parse("127.0.0.1")), port, {})), Connection::Side::kClient);
  Must(stranger.Send(LabelOf(v1::Label::KIND_HELLO), Secret(), {After(kAmple)}));
  EXPECT_EQ(stranger.Receive([](const v1::Label&, ByteSpan) { return false; }, {After(kAmple)}).code(),
            Code::kUnavailable);

  request.set_memory_domain(MemoryDomain());
  const v1::TicketResponse ticket = Must(ask());
  EXPECT_FALSE(JoinSharedPipe(ticket.segment(), Secret()).ok());
  const std::unique_ptr<Pipe> replica = Must(JoinSharedPipe(ticket.segment(), AsBytes(ticket.secret())));
  EXPECT_FALSE(JoinSharedPipe(ticket.segment(), AsBytes(ticket.secret())).ok());
}

TEST_F(Transports, UcxListensOnlyWhereTheNodeDoesAndLeavesTheProcessAsItWas) {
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
  settings.metrics_listen = settings.health_listen = "127.0.0.1:0";
  StartNode();
  transport = Must(MakeTransport(TransportChoice::kUcx, ChannelTo(settings.listen)));
  ASSERT_TRUE(Eventually([&] { return Get(Value(1, {1})).ok() && node->metrics().tcp_transfers.Value() > 0; }));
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
  EXPECT_GT(listeners, 3);
}

// Memory so marked stays resident when it is freed, so a process would grow with each new connection.
TEST_F(Transports, UcxMarksNoMemoryForHugePages) {
  const auto marked = [] {
    std::ifstream mappings("/proc/self/smaps");
    return std::count(std::istream_iterator<std::string>(mappings), {}, "hg");
  };
  StartNode();
  const auto before = marked();
  transport = Must(MakeTransport(TransportChoice::kUcx, ChannelTo(settings.listen)));
  ASSERT_TRUE(Eventually([&] { return Get(Value(1, {1})).ok() && node->metrics().tcp_transfers.Value() > 0; }));
  EXPECT_EQ(marked(), before);
}

}  // namespace
}  // namespace kvtrie::test
