#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/limits.h"
#include "common/base/time_source.h"
#include "common/rpc/credentials.h"
#include "services/eviction/choice.h"

namespace kvtrie {

class Tier;

inline constexpr uint64_t kMinMemoryBytes = 4 * kMiB;
inline constexpr uint64_t kMinDiskBytes = 8 * kMiB;
inline constexpr uint32_t kDefaultReplicas = 2;

// Everything that an operator decides about a node.
struct NodeSettings {
  std::string listen = "127.0.0.1:7420";         // Port 0 takes any free one.
  std::string metrics_listen;                    // Empty for no metrics endpoint.
  std::string health_listen;                     // Empty for no port of its own.
  std::vector<std::filesystem::path> data_dirs;  // One for each drive. None for a node that keeps all in memory.
  uint64_t memory_bytes = kGiB;
  uint64_t disk_bytes = 10 * kGiB;  // Of all drives together.
  std::filesystem::path disk_key;   // Empty for no encryption.
  bool allow_missing_drives = false;
  std::chrono::milliseconds ttl{};  // For writers that name none. Zero for none.
  PolicyChoice policy = PolicyChoice::kReuse;

  Credentials tls;                // With which it both serves and calls its peers. Empty for plain text.
  std::filesystem::path tenants;  // Empty if every caller is of the default tenant.
  bool allow_anonymous = false;
  bool allow_plaintext_ucx = false;

  // How long Node::Drain hands blocks to other nodes, or else copies to those that are joining, and then waits for the
  // transfers under way.
  std::chrono::milliseconds stop_hand_over{};
  std::chrono::milliseconds stop_refill = std::chrono::seconds(30);
  std::chrono::milliseconds stop_grace = std::chrono::seconds(5);

  uint32_t direct_connections = 128;  // Through shared memory and RDMA together. Zero leaves only gRPC.
  std::string ucx_transports;         // As in UCX_TLS, of which tcp counts for nothing. Empty for no RDMA.
  std::string ucx_devices;            // As in UCX_NET_DEVICES.

  // How long a writer on a direct connection may stall inside a frame. Between frames it may be waiting for a prefill.
  std::chrono::milliseconds writer_timeout = std::chrono::seconds(20);

  // At most one of these three is set. With none, the node is alone and the rest do not matter.
  std::string peers;
  std::string peers_dns;
  std::string etcd;

  std::string cluster = "kvtrie";
  std::string advertise;  // Where others reach it. Empty to find that out from the list of peers.
  std::string name;       // What placement hashes. Empty for its address.
  std::string zone;       // As in Member.
  std::string host;
  std::optional<uint32_t> replicas;
  std::optional<double> weight;  // Empty for its capacity in GiB.
  std::chrono::milliseconds member_timeout = std::chrono::seconds(10);
  uint64_t move_bytes_per_second = 100 * kMiB;

  // How long a read must keep failing before its place on the disk counts as damaged.
  std::chrono::milliseconds bad_sector_timeout = std::chrono::seconds(20);

  // How often the bytes of what was evicted or has expired are wiped from the disk.
  std::chrono::milliseconds wipe_interval = std::chrono::minutes(1);

  // How many entries a start loads before it serves. The others are loaded meanwhile, or when they are asked for.
  uint64_t entries_before_serving = 20'000;

  // For a program that embeds a node, and wants to stand between it and its disk.
  std::function<std::unique_ptr<Tier>(std::unique_ptr<Tier>)> wrap_disk;

  const TimeSource* time = &TimeSource::Real();

  [[nodiscard]] bool alone() const { return peers.empty() && peers_dns.empty() && etcd.empty(); }
};

}  // namespace kvtrie
