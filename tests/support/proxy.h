#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <thread>

#include "common/base/deadline.h"
#include "common/rpc/address.h"

namespace kvtrie::test {

// A bad network in front of one loopback port.
class Proxy {
 public:
  struct Link {
    Clock::duration delay{};  // Each way.
    double bytes_per_second = 0;

    // Sees what the server sends, with how much came before on any connection. False cuts the connection.
    std::function<bool(std::span<uint8_t> bytes, uint64_t offset)> meddle;

    [[nodiscard]] Clock::duration TimeToSend(size_t bytes) const {
      const double seconds = bytes_per_second > 0 ? static_cast<double>(bytes) / bytes_per_second : 0;
      return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    }
  };

  Proxy(const Address& server, Link link);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  [[nodiscard]] std::string address() const { return Concat("127.0.0.1:", port_); }
  [[nodiscard]] uint64_t bytes_to_clients() const { return to_clients_; }

  // The longest chain so far of messages that can each be an answer to the one before, in pairs.
  [[nodiscard]] uint32_t round_trips() const { return heard_by_client_ / 2; }

 private:
  void Accept(const std::stop_token& stop);
  void Relay(int from, int to, bool to_client, const std::stop_token& stop);

  const uint16_t server_port_;
  const Link link_;
  int listener_;
  uint16_t port_ = 0;
  std::atomic<uint64_t> to_clients_ = 0;
  std::atomic<uint32_t> heard_by_client_ = 0;
  std::atomic<uint32_t> heard_by_server_ = 0;
  std::list<int> sockets_;
  std::list<std::jthread> relays_;
  std::jthread acceptor_;
};

}  // namespace kvtrie::test
