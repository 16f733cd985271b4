// A node's one port, which gRPC and direct connections share. A connection's first byte says whose it is.
#pragma once

#include <map>

#include "common/async/event_loop.h"
#include "common/rpc/address.h"

namespace kvtrie {

class Acceptor {
 public:
  // It is called on the loop, with a socket from which nothing has been read.
  using Route = std::function<void(Descriptor socket, bool is_direct)>;

  // It sets the address's port to the one that it really got.
  static Result<std::unique_ptr<Acceptor>> Bind(Address& address, EventLoop& loop);

  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

  // Until then, callers wait in the kernel's queue.
  Status Start(Route route);

 private:
  struct Unrouted {
    Descriptor socket;
    EventLoop::Timer timeout;
  };

  explicit Acceptor(EventLoop& loop) : loop_(&loop) {}

  void AcceptAll();
  void Peek(int socket);
  Descriptor Take(int socket);

  // The loop's own.
  EventLoop* loop_;
  std::vector<Descriptor> listeners_;
  Route route_;
  std::map<int, Unrouted> unrouted_;
  EventLoop::Timer retry_;
  Deadline quiet_until_;
};

}  // namespace kvtrie
