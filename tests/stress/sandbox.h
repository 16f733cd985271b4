// Real nodes, each with an address and a small file system of its own, in namespaces that reach nothing else.
#pragma once

#include <map>
#include <mutex>

#include "common/base/limits.h"
#include "common/rpc/channel.h"
#include "common/transport/transport_choice.h"
#include "tests/support/node_process.h"

namespace kvtrie::test {

// The process must be root in network and mount namespaces of its own. One thread calls, but for LastLogs.
class Sandbox {
 public:
  static constexpr size_t kHosts = 4;

  // Of each node.
  struct Sizes {
    uint64_t memory_bytes = 6 * kMiB;
    uint64_t disk_bytes = 16 * kMiB;
  };

  // What a host can be cut off from.
  enum class Side : uint8_t { kPeers, kClients };

  // Starts no node.
  explicit Sandbox(Sizes sizes);

  static std::string AddressOf(size_t host) { return Concat(IpOf(host), ":7420"); }
  static std::filesystem::path VolumeOf(size_t host) { return Concat("/run/volume-", host); }
  static std::filesystem::path DataDirOf(size_t host) { return VolumeOf(host) / "data"; }

  void Launch(size_t host, const std::vector<std::string>& flags = {});

  // It throws if the node had ended by itself, or if SIGTERM does not end it cleanly.
  void Stop(size_t host, int signal);

  // Null for a host whose node is stopped.
  [[nodiscard]] const NodeProcess* node(size_t host) const { return nodes_.at(host).get(); }

  // Packets vanish, with no error at either end.
  static void SetCut(size_t host, Side side, bool cut);

  // Empty if the node does not answer.
  std::map<std::string, double> SeriesOf(size_t host);

  // What would carry a client's frames.
  std::string LaneTo(size_t host, TransportChoice choice);

  std::string LastLogs();

 private:
  static std::string IpOf(size_t host) { return Concat("10.42.0.", host + 1); }

  const Sizes sizes_;
  RpcLoop loop_;
  std::mutex mutex_;  // Guards changes to nodes_.
  std::array<std::unique_ptr<NodeProcess>, kHosts> nodes_;
};

}  // namespace kvtrie::test
