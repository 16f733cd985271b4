#include "services/rpc/acceptor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <future>

#include "common/transport/packet.h"
#include "common/transport/tcp/socket_stream.h"

namespace kvtrie {
namespace {

constexpr auto kFirstByteTimeout = std::chrono::seconds(20);

// kNotFound for an address that this machine does not have.
Result<Descriptor> ListenOn(const Ip& ip, uint16_t& port) {
  sockaddr_storage storage = ip.WithPort(port);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = ip.socket_bytes();
  Descriptor listener(socket(storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  const int off = 0;
  if (listener.get() >= 0) {
    setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (ip.is_v6()) setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  }
  if (listener.get() < 0 || bind(listener.get(), address, size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), address, &size) != 0) {
    return errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? Error(Code::kNotFound, "the machine has no such address")
                                                           : SystemError("listen");
  }
  port = PortOf(storage);
  return listener;
}

template <typename Work>
void RunOn(EventLoop& loop, const Work& work) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> ended = done->get_future();
  loop.Post([&work, done] {
    work();
    done->set_value();
  });
  ended.wait();
}

}  // namespace

Result<std::unique_ptr<Acceptor>> Acceptor::Bind(Address& address, EventLoop& loop, uint64_t reserved,
                                                 prometheus::Counter& refusals) {
  const Status refusal =
      Invalid("cannot listen on ", address.ToString(), ": it is in use, or is not an address of this machine");
  Result<std::vector<Ip>> ips = Ip::Resolve(address.host);
  if (!ips.ok()) return refusal;
  // A wildcard stands for both families where the machine has IPv6.
  const bool wildcard = ips->front().is_wildcard();
  if (wildcard) *ips = {*Ip::Parse("::"), *Ip::Parse("0.0.0.0")};
  std::unique_ptr<Acceptor> acceptor(new Acceptor(loop, reserved, refusals));
  for (auto ip = ips->begin(); ip != ips->end() && (!wildcard || acceptor->listeners_.empty()); ++ip) {
    if (std::find(ips->begin(), ip, *ip) != ip) continue;
    Result<Descriptor> listener = ListenOn(*ip, address.port);
    if (listener.ok()) {
      acceptor->listeners_.push_back(*std::move(listener));
    } else if (listener.status().code() != Code::kNotFound) {
      return refusal;
    }
  }
  if (acceptor->listeners_.empty()) return refusal;
  return acceptor;
}

Acceptor::~Acceptor() {
  RunOn(*loop_, [this] {
    loop_->Cancel(retry_);
    for (const Descriptor& listener : listeners_) loop_->Unwatch(listener.get());
    while (!unrouted_.empty()) Take(unrouted_.begin()->first);
  });
}

Status Acceptor::Start(Route route) {
  Status status;
  RunOn(*loop_, [&] {
    route_ = std::move(route);
    for (const Descriptor& listener : listeners_) {
      if (status.ok()) status = loop_->Watch(listener.get(), [this] { AcceptAll(); });
    }
  });
  return status;
}

// A new descriptor is the lowest that is free, so its number says how many are in use.
bool Acceptor::IsReserved(int descriptor) const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return descriptor < 0 ||
         std::cmp_greater_equal(descriptor, limit.rlim_cur - std::min<uint64_t>(reserved_, limit.rlim_cur / 2));
}

bool Acceptor::HasRoom() const {
  return !IsReserved(Descriptor(fcntl(listeners_.front().get(), F_DUPFD_CLOEXEC, 0)).get());
}

void Acceptor::Complain(const std::string& line) {
  if (!Passed(quiet_until_)) return;
  spdlog::warn("{}", line);
  quiet_until_ = After(std::chrono::seconds(10));
}

void Acceptor::AcceptAll() {
  for (const Descriptor& listener : listeners_) {
    for (int number = 0; (number = accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
      Descriptor socket(number);
      if (IsReserved(number)) {
        refusals_->Increment();
        Complain(
            "turning callers away, since the descriptors that are left are for the disk and the peers: raise ulimit "
            "-Hn");
        continue;
      }
      if (!loop_->Watch(number, [this, number] { Peek(number); }).ok()) continue;
      unrouted_[number] = {std::move(socket), loop_->At(After(kFirstByteTimeout), [this, number] { Take(number); })};
    }
    if (errno == EAGAIN) continue;
    // As for want of descriptors. No new event would tell of the callers that are waiting.
    Complain(SystemError("accept a connection").message());
    loop_->Cancel(retry_);
    retry_ = loop_->At(After(std::chrono::milliseconds(50)), [this] { AcceptAll(); });
  }
}

void Acceptor::Peek(int socket) {
  char first = 0;
  const ssize_t got = recv(socket, &first, 1, MSG_PEEK);
  if (got < 0 && errno == EAGAIN) return;
  Descriptor taken = Take(socket);
  if (got <= 0) return;
  TuneSocket(taken);
  route_(std::move(taken), first == kPreface.front());
}

Descriptor Acceptor::Take(int socket) {
  Unrouted unrouted = std::move(unrouted_.extract(socket).mapped());
  loop_->Cancel(unrouted.timeout);
  loop_->Unwatch(socket);
  return std::move(unrouted.socket);
}

}  // namespace kvtrie
