#include "services/rpc/direct_service.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include "common/cluster/greeting.h"
#include "common/transport/tcp/socket_stream.h"
#include "common/transport/tcp/tls_stream.h"
#include "common/transport/ucx/ucx_ring.h"
#include "services/rpc/direct_session.h"

namespace kvtrie {
namespace {

// The rest are for gRPC, which a caller without a direct connection needs, and for the disk.
size_t HalfOfDescriptors() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur / 2;
}

Task<Status> ReadPreface(ByteStream& stream, std::span<uint8_t> rest, const std::stop_token& stop) {
  const auto ready = std::make_shared<Signal>();
  stream.OnReady([ready] { ready->Notify(); });
  const std::stop_callback wake(stop, [&ready] { ready->Notify(); });
  for (const Deadline deadline = After(kTicketLife); !rest.empty();) {
    const Result<size_t> got = stream.Read(rest);
    KVTRIE_CO_RETURN_IF_ERROR(got.status());
    rest = rest.subspan(*got);
    if (*got > 0) continue;
    if (stop.stop_requested() || Passed(deadline)) co_return Error(Code::kUnavailable, "no ticket came");
    co_await ready->Wait(deadline);
  }
  co_return Status();
}

Task<Result<v1::Hello>> ReadHello(Connection& connection) {
  constexpr size_t kMostBytes = size_t{64} * 1024;
  const Deadline deadline = After(2 * kTicketLife);
  const Result<Packet> packet = co_await connection.Receive(deadline);
  KVTRIE_CO_RETURN_IF_ERROR(packet.status());
  if (packet->label.kind() != v1::Label::KIND_HELLO || packet->body_bytes > kMostBytes)
    co_return Invalid("the connection does not begin with a hello");
  const Result<Bytes> body = co_await connection.ReadBody(*packet, deadline);
  KVTRIE_CO_RETURN_IF_ERROR(body.status());
  v1::Hello hello;
  KVTRIE_CO_RETURN_IF_ERROR(ParseBody(*body, hello));
  if (!v1::Traffic_IsValid(hello.traffic())) co_return Invalid("the kind of traffic is unknown");
  co_return hello;
}

Task<Status> SendWelcome(Connection& connection, const v1::Welcome& welcome) {
  const auto outbox = std::make_shared<Outbox>();
  connection.Send(outbox, LabelOf(v1::Label::KIND_END), BodyOf(welcome));
  co_return co_await connection.Flush(*outbox, After(kTicketLife));
}

}  // namespace

Result<std::unique_ptr<DirectService>> DirectService::Make(const NodeSettings& settings, Authenticator& authenticator,
                                                           DataPlane& data, Workers& workers, NodeMetrics& metrics) {
  std::unique_ptr<DirectService> service(new DirectService(settings, authenticator, data, workers, metrics));
  if (service->ucx_.transports.empty()) return service;
  const Status usable = CheckRdma(service->ucx_);
  if (!usable.ok()) return Invalid("--ucx-transports asks for RDMA, which does not work here: ", usable.message());
  return service;
}

DirectService::DirectService(const NodeSettings& settings, Authenticator& authenticator, DataPlane& data,
                             Workers& workers, NodeMetrics& metrics)
    : most_rings_(settings.direct_connections),
      most_sockets_(HalfOfDescriptors()),
      encrypts_(settings.tls != Credentials()),
      writer_timeout_(settings.writer_timeout),
      ucx_{*RdmaTransportsIn(settings.ucx_transports), settings.ucx_devices},
      authenticator_(&authenticator),
      data_(&data),
      workers_(&workers),
      metrics_(&metrics) {}

void DirectService::Serve(AsyncCalls& calls) {
  calls.ServeUnary<v1::TicketRequest, v1::TicketResponse>(
      *this, &DirectService::RequestTicket,
      {.rights = [](const auto& /*request*/) { return kMayRead | kMayWrite; },
       .handle = std::bind_front(&DirectService::Issue, this)});
}

void DirectService::Abort(Deadline grace) {
  connections_.Wait(grace);
  aborting_.request_stop();
  connections_.Wait();
}

Status DirectService::Issue(const Caller& caller, const CallerCredentials& presented, const v1::TicketRequest& request,
                            v1::TicketResponse& ticket) {
  KVTRIE_RETURN_IF_ERROR(CheckGreeting(request.greeting(), request.greeting().cluster()));
  if (!request.multiplexed()) return Error(Code::kNotFound, "this node's direct connections need a later client");
  if (most_rings_ == 0) return Error(Code::kNotFound, "the node has a limit of 0 direct connections");
  if (sockets_ >= most_sockets_)
    return Error(Code::kNotFound, "the node's limit on open files allows no more connections");
  Secret id{};
  Pass pass = {caller, presented};
  if (getentropy(id.data(), id.size()) != 0 || getentropy(pass.secret.data(), pass.secret.size()) != 0)
    return SystemError("draw random numbers");
  const MutexLock lock(mutex_);
  ForgetExpired();
  const Result<Admission::Slot> slot =
      data_->admission().Enter(caller, Admission::Kind::kSocket, Admission::kSocketBytes);
  if (!slot.ok())
    return slot.status().code() == Code::kExhausted ? Error(Code::kNotFound, slot.status().message()) : slot.status();
  pass.socket = *slot;
  ticket.set_id(std::string(AsText(id)));
  ticket.set_secret(std::string(AsText(pass.secret)));
  ticket.set_ucx_transports(ucx_.transports);
  tickets_.emplace(id, std::move(pass));
  expiries_.emplace_back(After(kTicketLife), id);
  return {};
}

void DirectService::ForgetExpired() {
  for (; !expiries_.empty() && Passed(expiries_.front().first); expiries_.pop_front())
    tickets_.erase(expiries_.front().second);
}

Result<DirectService::Pass> DirectService::Redeem(ByteSpan preface) {
  FieldReader reader(preface);
  const bool is_ours = AsText(reader.Take(kPreface.size())) == kPreface;
  const MutexLock lock(mutex_);
  ForgetExpired();
  auto ticket = tickets_.extract(reader.Read<Secret>());
  if (is_ours && ticket) return std::move(ticket.mapped());
  metrics_->unauthenticated_callers.Increment();
  return Error(Code::kUnauthenticated, "the caller has no ticket");
}

void DirectService::Accept(Descriptor socket) { connections_.Spawn(workers_->Next(), Run(std::move(socket))); }

Task<> DirectService::Run(Descriptor socket) {
  Opened opened;
  Task<Status> opening = Open(std::move(socket), opened);
  Status ending = co_await opening;
  if (!ending.ok()) {
    spdlog::debug("a direct connection was refused: {}", ending.message());
    co_return;
  }
  const DirectSession::Terms terms = {authenticator_, opened.pass.presented, writer_timeout_,
                                      metrics_,       &workers_->tasks(),    closing_.get_token()};
  const std::stop_callback abort(aborting_.get_token(),
                                 [loop = EventLoop::Current(), weak = std::weak_ptr(opened.connection)] {
                                   loop->Post([weak] {
                                     if (const auto held = weak.lock())
                                       held->Fail(Error(Code::kUnavailable, "the node is stopping"));
                                   });
                                 });
  ++sockets_;
  metrics_->direct_connections.Increment();
  try {
    ending = co_await Greet(opened);
    if (ending.ok()) {
      const auto session = std::make_shared<DirectSession>(*data_, opened.connection, terms, opened.traffic);
      ending = co_await session->Run();
    }
  } catch (const std::exception& error) {
    spdlog::error("a direct connection failed: {}", error.what());
  }
  opened.connection->Close(ending);
  --sockets_;
  metrics_->direct_connections.Decrement();
  spdlog::debug("a direct connection ended: {}", ending.message());
}

Task<Status> DirectService::Open(Descriptor socket, Opened& opened) {
  Result<std::unique_ptr<ByteStream>> stream = MakeSocketStream(std::move(socket));
  KVTRIE_CO_RETURN_IF_ERROR(stream.status());
  std::array<uint8_t, kPrefaceBytes> preface{};
  const std::stop_token closing = closing_.get_token();
  KVTRIE_CO_RETURN_IF_ERROR(co_await ReadPreface(**stream, preface, closing));
  Result<Pass> pass = Redeem(preface);
  KVTRIE_CO_RETURN_IF_ERROR(pass.status());
  opened.pass = *std::move(pass);
  if (encrypts_) stream = MakeTlsStream(*std::move(stream), opened.pass.secret, Side::kNode);
  KVTRIE_CO_RETURN_IF_ERROR(stream.status());
  opened.connection = std::make_shared<Connection>(*std::move(stream));
  co_return Status();
}

// A ring that cannot be had leaves the connection a plain socket.
Task<Status> DirectService::Greet(Opened& opened) {
  Connection& connection = *opened.connection;
  const Result<v1::Hello> hello = co_await ReadHello(connection);
  KVTRIE_CO_RETURN_IF_ERROR(hello.status());
  opened.traffic = hello->traffic();
  const RingShape shape = RingShape::For(opened.traffic);
  const bool by_memory = memory_domain_ != 0 && hello->memory_domain() == memory_domain_;
  const bool by_rdma = !by_memory && !hello->ucx_address().empty() && !ucx_.transports.empty();
  v1::Welcome welcome;
  if (!by_memory && !by_rdma) co_return co_await SendWelcome(connection, welcome);

  const Result<std::shared_ptr<void>> ring =
      AdmitRing(opened.pass.caller, shape.bytes() + (by_rdma ? kUcxWorkerBytes : 0));
  Result<SharedSegment> segment = ring.status();
  Result<std::shared_ptr<UcxEndpoint>> endpoint = ring.status();
  if (ring.ok() && by_memory) segment = CreateSegment(opened.pass.secret, shape);
  if (ring.ok() && by_rdma) endpoint = co_await Offload([&] { return UcxEndpoint::Open(ucx_, shape); }, &ucx_threads_);
  Status offered = by_memory ? segment.status() : endpoint.status();
  if (offered.ok() && by_rdma) offered = (*endpoint)->Connect(hello->ucx_address());
  if (!offered.ok()) {
    welcome.set_refusal(offered.message());
    co_return co_await SendWelcome(connection, welcome);
  }
  opened.ring = *ring;
  by_memory ? welcome.set_segment(segment->id) : welcome.set_ucx_address((*endpoint)->address());
  KVTRIE_CO_RETURN_IF_ERROR(co_await SendWelcome(connection, welcome));
  Result<std::unique_ptr<ByteStream>> stream =
      by_memory ? MakeSharedRing(connection.Detach(), *std::move(segment), Side::kNode)
                : MakeUcxRing(connection.Detach(), *std::move(endpoint), Side::kNode);
  KVTRIE_CO_RETURN_IF_ERROR(stream.status());
  connection.Attach(*std::move(stream));
  const Result<v1::Hello> again = co_await ReadHello(connection);
  KVTRIE_CO_RETURN_IF_ERROR(again.status());
  welcome.Clear();
  co_return co_await SendWelcome(connection, welcome);
}

Result<std::shared_ptr<void>> DirectService::AdmitRing(const Caller& caller, uint64_t bytes) {
  const Result<Admission::Slot> slot = data_->admission().Enter(caller, Admission::Kind::kRing, bytes);
  KVTRIE_RETURN_IF_ERROR(slot.status());
  MutexLock lock(mutex_);
  size_t& own = rings_of_[caller.tenant];
  if (!caller.MayTake(own, rings_, most_rings_)) {
    return Error(Code::kExhausted, "the node is at ", rings_ < most_rings_ ? "this tenant's part of " : "",
                 "its limit of ", most_rings_, " direct connections");
  }
  ++own;
  ++rings_;
  lock.unlock();
  return std::shared_ptr<void>(&own, [this, held = *slot](size_t* count) {
    const MutexLock leaving(mutex_);
    --*count;
    --rings_;
  });
}

}  // namespace kvtrie
