#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "common/base/deadline.h"
#include "common/base/mutex.h"
#include "common/rpc/address.h"
#include "services/metrics.h"
#include "services/settings.h"

namespace grpc {
class Server;
class ServerCredentials;
}  // namespace grpc

namespace prometheus {
class Exposer;
}

namespace kvtrie {

class Acceptor;
class AsyncCalls;
class CacheService;
class CacheStore;
class ClusterService;
class DataPlane;
class DirectService;
class EventService;
class Authenticator;
class Keyring;
class ModelMerger;
class ProfileFetcher;
class Rebalancer;
class Workers;
class MembershipView;

// A running cache node. Destroying it gives the calls under way a moment to end, and writes everything to disk.
class Node {
 public:
  // Returns once the data folder has been read and the node is listening. It does not wait for its peers.
  static Result<std::unique_ptr<Node>> Start(const NodeSettings& settings);

  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  // Ahead of a stop: turns readiness off, gives other nodes the blocks that they need, and lets the transfers end.
  void Drain();

  // With the port that it really got.
  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] const NodeMetrics& metrics() const { return metrics_; }
  [[nodiscard]] CacheStore& store() { return *store_; }

 private:
  explicit Node(NodeSettings settings);

  Status OpenSidePorts();
  Status Serve();
  void HandOver(Deadline deadline);

  // Follows what changes under the node: the tenants, the certificate, its descriptors, and its state in the cluster.
  void KeepUp(const std::stop_token& stop);
  void ShowKeys(std::string& last_complaint);
  void ShowReadiness();

  const NodeSettings settings_;
  Address address_;
  std::shared_ptr<prometheus::Registry> registry_;
  NodeMetrics metrics_;
  std::unique_ptr<grpc::Server> health_server_;  // It outlasts the store, whose last writes may take long.
  std::shared_ptr<Keyring> keyring_;
  std::shared_ptr<grpc::ServerCredentials> tls_;
  std::unique_ptr<Authenticator> authenticator_;
  std::unique_ptr<CacheStore> store_;
  std::unique_ptr<MembershipView> membership_view_;
  std::unique_ptr<Rebalancer> rebalancer_;
  std::unique_ptr<ProfileFetcher> profile_fetcher_;
  std::unique_ptr<ModelMerger> model_merger_;
  std::unique_ptr<DataPlane> data_;
  std::unique_ptr<Workers> workers_;
  std::unique_ptr<CacheService> cache_service_;
  std::unique_ptr<ClusterService> cluster_service_;
  std::unique_ptr<EventService> event_service_;
  std::unique_ptr<DirectService> direct_service_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  std::unique_ptr<AsyncCalls> calls_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> acceptor_;
  std::atomic<bool> stopping_ = false;
  Mutex readiness_mutex_;
  std::jthread keeper_;
};

}  // namespace kvtrie
