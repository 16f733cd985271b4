#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "common/transport/connection.h"
#include "common/transport/direct_transport.h"

namespace kvtrie {

// The direct connections to one node. New ones are opened on a thread of their own, so a way that leads nowhere, such
// as a port behind a firewall, costs no call its deadline. Any thread may call.
class ConnectionPool {
 public:
  ConnectionPool(std::shared_ptr<Channel> node, DirectOptions options)
      : node_(std::move(node)), options_(std::move(options)) {}

  // Null if there is none in time. The call then goes by gRPC.
  std::unique_ptr<Connection> Take(const Wait& wait);

  // For one whose call has ended in order.
  void Give(std::unique_ptr<Connection> connection);

  // For when one has broken. If the node's machine has restarted, the others are dead too, and do not show it.
  void DropIdle();

  // Names the node in a call's failure. A node that hangs up at the deadline is not unavailable.
  [[nodiscard]] Status Blame(const Status& failure, Deadline deadline) const;

 private:
  struct Idle {
    std::unique_ptr<Connection> connection;
    Deadline stale_at;
  };

  static constexpr Clock::duration kFirstPause = std::chrono::milliseconds(50);
  static constexpr Clock::duration kLongestPause = std::chrono::seconds(30);

  void Open(const std::stop_token& stop);

  std::shared_ptr<Channel> node_;
  DirectOptions options_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable_any changed_;
  std::deque<Idle> idle_;  // The latest last.
  bool dialing_ = false;
  Deadline dialed_at_;
  Deadline retry_at_;
  Clock::duration pause_ = kFirstPause;
  std::string obstacle_;  // Why the node cannot be reached directly.
  bool said_ = false;
  std::jthread dialer_;  // Last, since it uses the rest.
};

}  // namespace kvtrie
