#include "common/transport/dialer.h"

#include "common/async/spawn.h"
#include "common/cluster/greeting.h"
#include "common/transport/shm/shared_ring.h"
#include "common/transport/tcp/socket_stream.h"
#include "common/transport/tcp/tls_stream.h"
#include "common/transport/ucx/ucx_ring.h"

namespace kvtrie {
namespace {

using OwnedStream = std::unique_ptr<ByteStream>;

Status Closing() { return Error(Code::kUnavailable, "the client is closing"); }

template <typename T>
Task<Result<T>> AwaitUnlessStopped(Mailbox<T>& box, const std::stop_token& stop) {
  const std::stop_callback give_up(stop, [&box] { box.Fill(Closing()); });
  co_return co_await box.Await();
}

class Dialer {
 public:
  Dialer(const DialOptions& options, const v1::TicketResponse& ticket, Dialed& dialed)
      : options_(&options), ticket_(&ticket), dialed_(&dialed), shape_(RingShape::For(options.traffic)) {}

  Task<Status> Run() {
    if (ticket_->id().size() != sizeof(Secret) || ticket_->secret().size() != sizeof(Secret))
      co_return Error(Code::kIncompatible, "the node is of an earlier release");
    KVTRIE_CO_RETURN_IF_ERROR(co_await Connect());
    const std::stop_callback give_up(options_->stop, [loop = EventLoop::Current(), weak = std::weak_ptr(connection_)] {
      loop->Post([weak] {
        if (const auto held = weak.lock()) held->Fail(Closing());
      });
    });
    Status status = co_await Greet();
    if (status.ok()) dialed_->connection = std::move(connection_);
    co_return status;
  }

 private:
  // getaddrinfo cannot be cancelled, so a name gets a thread that nothing joins.
  Task<Result<std::vector<Ip>>> Resolve() {
    const auto box = std::make_shared<Mailbox<std::vector<Ip>>>();
    if (const Result<Ip> ip = Ip::Parse(options_->node.host); ip.ok()) {
      box->Fill(std::vector(1, *ip));
    } else {
      std::thread([box, host = options_->node.host] { box->Fill(Ip::Resolve(host)); }).detach();
    }
    co_return co_await AwaitUnlessStopped(*box, options_->stop);
  }

  Task<Status> Connect() {
    const Result<std::vector<Ip>> ips = co_await Resolve();
    Status status = ips.status();
    for (size_t index = 0; ips.ok() && index < ips->size() && !connection_; ++index) {
      Result<OwnedStream> stream = ConnectSocket((*ips)[index], options_->node.port);
      status = stream.status();
      if (status.ok()) status = co_await SendPreface(**stream);
      if (!status.ok()) continue;
      if (options_->encrypts)
        stream =
            MakeTlsStream(*std::move(stream), FieldReader(AsBytes(ticket_->secret())).Read<Secret>(), Side::kClient);
      KVTRIE_CO_RETURN_IF_ERROR(stream.status());
      connection_ = std::make_shared<Connection>(*std::move(stream));
    }
    co_return status;
  }

  Task<Status> SendPreface(ByteStream& stream) {
    const auto ready = std::make_shared<Signal>();
    stream.OnReady([ready] { ready->Notify(); });
    const std::stop_callback wake(options_->stop, [&ready] { ready->Notify(); });
    const std::string preface = Concat(kPreface, ticket_->id());
    std::array<ByteSpan, 1> rest;
    for (rest[0] = AsBytes(preface); !rest[0].empty();) {
      if (options_->stop.stop_requested() || Passed(deadline_))
        co_return Error(Code::kUnavailable, "it cannot be reached");
      const Result<size_t> sent = stream.Write(rest);
      KVTRIE_CO_RETURN_IF_ERROR(sent.status());
      rest[0] = rest[0].subspan(*sent);
      if (*sent == 0) co_await ready->Wait(deadline_);
    }
    co_return Status();
  }

  Task<Status> Greet() {
    v1::Hello hello;
    hello.set_traffic(options_->traffic);
    if (options_->choice == TransportChoice::kAuto) hello.set_memory_domain(MemoryDomain());
    if (options_->choice == TransportChoice::kUcx) co_await OpenEndpoint();
    if (endpoint_) hello.set_ucx_address(endpoint_->address());
    v1::Welcome welcome;
    KVTRIE_CO_RETURN_IF_ERROR(co_await Exchange(hello, welcome));
    if (welcome.ring_case() == v1::Welcome::RING_NOT_SET) {
      if (dialed_->no_ring.empty()) dialed_->no_ring = welcome.refusal();
      co_return Status();
    }
    Status status = JoinRing(welcome);
    hello.Clear();
    deadline_ = After(kTicketLife);
    if (status.ok()) status = co_await Exchange(hello, welcome);
    dialed_->ring_failed = !status.ok();
    dialed_->no_ring = status.message();
    co_return status;
  }

  // The device is this machine's own affair, so only the transports are the node's.
  Task<> OpenEndpoint() {
    dialed_->no_ring = "the node has no RDMA in its --ucx-transports";
    if (ticket_->ucx_transports().empty()) co_return;
    const Result<std::shared_ptr<UcxEndpoint>> opened =
        co_await Offload([this] { return UcxEndpoint::Open({ticket_->ucx_transports(), ""}, shape_); });
    dialed_->no_ring = opened.status().message();
    if (opened.ok()) endpoint_ = *opened;
    deadline_ = After(kTicketLife);
  }

  Status JoinRing(const v1::Welcome& welcome) {
    if (welcome.has_segment() && options_->choice == TransportChoice::kAuto) {
      Result<SharedSegment> segment = JoinSegment(welcome.segment(), AsBytes(ticket_->secret()), shape_);
      KVTRIE_RETURN_IF_ERROR(segment.status());
      connection_->Attach(MakeSharedRing(connection_->Detach(), *std::move(segment), Side::kClient));
      return {};
    }
    if (!endpoint_ || welcome.ucx_address().empty()) return Damaged("the node offers no ring that was asked for");
    KVTRIE_RETURN_IF_ERROR(endpoint_->Connect(welcome.ucx_address()));
    Result<OwnedStream> ring = MakeUcxRing(connection_->Detach(), std::move(endpoint_), Side::kClient);
    KVTRIE_RETURN_IF_ERROR(ring.status());
    connection_->Attach(*std::move(ring));
    return {};
  }

  Task<Status> Exchange(const v1::Hello& hello, v1::Welcome& welcome) {
    connection_->Send(std::make_shared<Outbox>(), LabelOf(v1::Label::KIND_HELLO), BodyOf(hello));
    const Result<Packet> answer = co_await connection_->Receive(deadline_);
    KVTRIE_CO_RETURN_IF_ERROR(answer.status());
    const Result<Bytes> body = co_await connection_->ReadBody(*answer, deadline_);
    KVTRIE_CO_RETURN_IF_ERROR(body.status());
    KVTRIE_CO_RETURN_IF_ERROR(EndingOf(answer->label, *body));
    co_return ParseBody(*body, welcome);
  }

  const DialOptions* options_;
  const v1::TicketResponse* ticket_;
  Dialed* dialed_;
  const RingShape shape_;
  Deadline deadline_ = After(kTicketLife);
  std::shared_ptr<UcxEndpoint> endpoint_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace

std::shared_ptr<TicketBox> AskForTicket(Channel& node) {
  v1::TicketRequest request;
  *request.mutable_greeting() = GreetingFor("");
  request.set_multiplexed(true);
  auto box = std::make_shared<TicketBox>();
  node.Start<v1::TicketResponse>(request, After(kTicketLife),
                                 [box](Result<v1::TicketResponse> answer) { box->Fill(std::move(answer)); });
  return box;
}

Task<Dialed> Dial(const DialOptions& options, const std::shared_ptr<TicketBox>& ticket) {
  Dialed dialed;
  const Result<v1::TicketResponse> answer = co_await AwaitUnlessStopped(*ticket, options.stop);
  dialed.failure = answer.status();
  if (!answer.ok()) co_return dialed;
  Dialer dialer(options, *answer, dialed);
  const Status status = co_await dialer.Run();
  if (!status.ok()) dialed.failure = Error(Code::kNotFound, options.node.ToString(), ": ", status.message());
  co_return dialed;
}

}  // namespace kvtrie
