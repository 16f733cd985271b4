// A node's one port, which gRPC and direct connections share. A connection's first byte says whose it is.
#pragma once

#include <prometheus/counter.h>

#include <map>

#include "common/async/event_loop.h"
#include "common/rpc/address.h"

namespace kvtrie {

class Acceptor {
 public:
  // It is called on the loop, with a socket from which nothing has been read.
  using Route = std::function<void(Descriptor socket, bool is_direct)>;

  // It sets the address's port to the one that it really got. It turns callers away before they would take the last
  // `reserved` of the descriptors that the process may have, or more than the last half.
  static Result<std::unique_ptr<Acceptor>> Bind(Address& address, EventLoop& loop, uint64_t reserved,
                                                prometheus::Counter& refusals);

  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

  // Until then, callers wait in the kernel's queue.
  Status Start(Route route);

  // Whether it would take a caller now. Any thread may call.
  [[nodiscard]] bool HasRoom() const;

 private:
  struct Unrouted {
    Descriptor socket;
    EventLoop::Timer timeout;
  };

  Acceptor(EventLoop& loop, uint64_t reserved, prometheus::Counter& refusals)
      : reserved_(reserved), refusals_(&refusals), loop_(&loop) {}

  [[nodiscard]] bool IsReserved(int descriptor) const;
  void Complain(const std::string& line);
  void AcceptAll();
  void Peek(int socket);
  Descriptor Take(int socket);

  const uint64_t reserved_;
  prometheus::Counter* const refusals_;

  // The loop's own.
  EventLoop* loop_;
  std::vector<Descriptor> listeners_;
  Route route_;
  std::map<int, Unrouted> unrouted_;
  EventLoop::Timer retry_;
  Deadline quiet_until_;
};

}  // namespace kvtrie
