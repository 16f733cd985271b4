#include "common/transport/dialer.h"

#include <condition_variable>
#include <optional>
#include <thread>

#include "common/cluster/greeting.h"
#include "common/transport/shm/shared_pipe.h"
#include "common/transport/ucx/ucx_pipe.h"

namespace kvtrie {
namespace {

// For an answer that may come after its reader has gone.
template <typename T>
class Mailbox {
 public:
  void Fill(Result<T> answer) {
    const std::scoped_lock lock(mutex_);
    answer_ = std::move(answer);
    filled_.notify_one();
  }

  Result<T> Await(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, stop, [this] { return answer_.has_value(); });
    return answer_.value_or(Error(Code::kUnavailable, "the client is closing"));
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any filled_;
  std::optional<Result<T>> answer_;
};

// getaddrinfo cannot be cancelled, so a name gets a thread that nothing joins.
Result<std::vector<Ip>> ResolveUnlessStopped(const std::string& host, const std::stop_token& stop) {
  if (const Result<Ip> ip = Ip::Parse(host); ip.ok()) return std::vector{*ip};
  const auto box = std::make_shared<Mailbox<std::vector<Ip>>>();
  std::thread([box, host] { box->Fill(Ip::Resolve(host)); }).detach();
  return box->Await(stop);
}

Result<v1::TicketResponse> AskForTicket(Channel& node, const v1::TicketRequest& request, const std::stop_token& stop) {
  const auto box = std::make_shared<Mailbox<v1::TicketResponse>>();
  node.Start<v1::TicketResponse>(request, After(kTicketLife),
                                 [box](Result<v1::TicketResponse> answer) { box->Fill(std::move(answer)); });
  return box->Await(stop);
}

// Joining by UCX opens a port in this process too, so no node may bring that about unasked.
Result<std::unique_ptr<Pipe>> JoinPipe(const v1::TicketResponse& ticket, const std::optional<Ip>& by_ucx) {
  if (!by_ucx && ticket.has_segment()) return JoinSharedPipe(ticket.segment(), AsBytes(ticket.secret()));
  const v1::TicketResponse::Ucx& ucx = ticket.ucx();
  if (!by_ucx || ucx.port() == 0 || ucx.port() > UINT16_MAX)
    return Damaged("the ticket names no way that was asked for");
  return JoinUcxPipe(*by_ucx, static_cast<uint16_t>(ucx.port()), {ucx.transports(), ucx.devices()});
}

Result<std::unique_ptr<Connection>> Redeem(const v1::TicketResponse& ticket, const std::optional<Ip>& by_ucx,
                                           const std::stop_token& stop) {
  Result<std::unique_ptr<Pipe>> pipe = JoinPipe(ticket, by_ucx);
  KVTRIE_RETURN_IF_ERROR(pipe.status());
  auto connection = std::make_unique<Connection>(*std::move(pipe), Connection::Side::kClient);
  const Wait wait = {After(kTicketLife), stop};
  KVTRIE_RETURN_IF_ERROR(connection->Send(LabelOf(v1::Label::KIND_HELLO), AsBytes(ticket.secret()), wait));
  Status welcome;
  const auto read = [&welcome](const v1::Label& label, ByteSpan body) {
    welcome = EndingOf(label, body);
    return false;
  };
  KVTRIE_RETURN_IF_ERROR(connection->Receive(read, wait));
  KVTRIE_RETURN_IF_ERROR(welcome);
  return connection;
}

}  // namespace

Result<std::unique_ptr<Connection>> Dial(Channel& node, bool shared_memory, const std::stop_token& stop) {
  v1::TicketRequest request;
  *request.mutable_greeting() = GreetingFor("");
  std::optional<Ip> by_ucx;
  if (shared_memory) {
    request.set_memory_domain(MemoryDomain());
  } else {
    const Result<std::vector<Ip>> ips = ResolveUnlessStopped(node.node().host, stop);
    KVTRIE_RETURN_IF_ERROR(ips.status());
    request.set_ip(by_ucx.emplace(ips->front()).text());
  }
  const Result<v1::TicketResponse> ticket = AskForTicket(node, request, stop);
  KVTRIE_RETURN_IF_ERROR(ticket.status());
  if (ticket->way_case() == v1::TicketResponse::WAY_NOT_SET)
    return Error(Code::kIncompatible, "the node shares no memory with this process");
  Result<std::unique_ptr<Connection>> connection = Redeem(*ticket, by_ucx, stop);
  if (connection.ok()) return connection;
  return Error(Code::kNotFound, node.node().ToString(), ": ", by_ucx ? "no UCX connection: " : "",
               connection.status().message());
}

}  // namespace kvtrie
