#pragma once

#include "common/async/spawn.h"
#include "common/transport/client_connection.h"
#include "common/transport/dialer.h"
#include "common/transport/direct_transport.h"

namespace kvtrie {

// The few direct connections to one node. They are opened beside the calls, so a way that leads nowhere costs no call
// its deadline. It must be owned by a shared_ptr. Any thread may call.
class ConnectionPool : public std::enable_shared_from_this<ConnectionPool> {
 public:
  ConnectionPool(std::shared_ptr<Channel> node, DirectOptions options);

  // Opens one unless there is one.
  void Prepare(v1::Traffic traffic);

  // The least busy. Null if there is none in time, and the call then goes by gRPC.
  Task<std::shared_ptr<ClientConnection>> Take(v1::Traffic traffic, Deadline give_up, const std::stop_token& stop);

  // Each connection ends with its last call. Off the event loops, it waits a moment for that.
  void Close();

 private:
  static constexpr Clock::duration kFirstPause = std::chrono::milliseconds(50);
  static constexpr Clock::duration kLongestPause = std::chrono::seconds(30);

  struct Connections {
    std::vector<std::shared_ptr<ClientConnection>> open;
    std::optional<Deadline> dialing_since;
    std::vector<std::weak_ptr<Signal>> waiters;
  };

  // Without a connection, it leaves in `until` how long one is worth waiting for.
  std::shared_ptr<ClientConnection> Pick(v1::Traffic traffic, const std::shared_ptr<Signal>& waiter, Deadline& until);
  void StartDialing(v1::Traffic traffic) KVTRIE_REQUIRES(mutex_);
  static Task<> Open(std::shared_ptr<ConnectionPool> self, DialOptions options, std::shared_ptr<TicketBox> ticket);
  std::shared_ptr<ClientConnection> Note(v1::Traffic traffic, Dialed dialed);
  void Complain(bool has_connection);

  const std::shared_ptr<Channel> node_;
  const DirectOptions options_;
  const size_t first_loop_;
  std::stop_source closing_;
  TaskGroup tasks_;

  Mutex mutex_;
  std::array<Connections, v1::Traffic_ARRAYSIZE> by_traffic_ KVTRIE_GUARDED_BY(mutex_);
  Deadline retry_at_ KVTRIE_GUARDED_BY(mutex_);
  Clock::duration pause_ KVTRIE_GUARDED_BY(mutex_) = kFirstPause;
  Deadline rings_off_until_ KVTRIE_GUARDED_BY(mutex_);
  std::string obstacle_ KVTRIE_GUARDED_BY(mutex_);  // Why the node cannot be reached directly.
  bool told_obstacle_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::string no_ring_ KVTRIE_GUARDED_BY(mutex_);  // Why the latest connection is a plain socket.
  Deadline quiet_until_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
