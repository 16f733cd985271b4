#include "services/rpc/node.h"

#include <grpcpp/grpcpp.h>
#include <spdlog/spdlog.h>

#include <cmath>

#include "common/base/sleep.h"
#include "common/rpc/keyring.h"
#include "common/rpc/wire.h"
#include "services/cluster/model_merger.h"
#include "services/metrics_endpoint.h"
#include "services/rpc/acceptor.h"
#include "services/rpc/cache_service.h"
#include "services/rpc/cluster_service.h"
#include "services/rpc/direct_service.h"
#include "services/rpc/event_service.h"
#include "services/rpc/listener.h"
#include "services/rpc/profile_fetcher.h"
#include "services/storage/disk/disk_tier.h"

namespace kvtrie {
namespace {

// For the calls under way. An idle client takes all of it too, since it is slow to acknowledge the goodbye.
constexpr auto kShutdownGrace = std::chrono::seconds(1);

// For reads from disk, connections to peers, the side ports, and files of settings.
constexpr uint64_t kOtherDescriptors = 256;

}  // namespace

Node::Node(NodeSettings settings)
    : settings_(std::move(settings)), registry_(std::make_shared<prometheus::Registry>()), metrics_(*registry_) {}

Node::~Node() {
  keeper_ = {};
  stopping_ = true;
  acceptor_.reset();
  if (server_) {
    ShowReadiness();
    const Deadline grace = After(kShutdownGrace);
    direct_service_->Close();
    server_->Shutdown(ToWire(grace));
    direct_service_->Abort(grace);
    calls_->Stop();
  }
  exposer_.reset();
  server_.reset();
  calls_.reset();
  workers_.reset();
  direct_service_.reset();
  data_.reset();
  profile_fetcher_.reset();
  model_merger_.reset();
  rebalancer_.reset();
  membership_view_.reset();
  store_.reset();
  // By itself it would wait for a caller that watches it.
  if (health_server_) health_server_->Shutdown(ToWire(Clock::now()));
}

Result<std::unique_ptr<Node>> Node::Start(const NodeSettings& settings) {
  const Result<Address> address = ParseAddress(settings.listen);
  KVTRIE_RETURN_IF_ERROR(address.status());
  KVTRIE_RETURN_IF_ERROR(CheckClusterSettings(settings));
  std::unique_ptr<Node> node(new Node(settings));
  node->address_ = *address;
  Result<std::unique_ptr<Authenticator>> authenticator = Authenticator::Open(settings, node->metrics_);
  KVTRIE_RETURN_IF_ERROR(authenticator.status());
  node->authenticator_ = *std::move(authenticator);
  const Result<std::shared_ptr<Keyring>> keyring = Keyring::Open(settings.tls);
  if (!keyring.ok()) return Invalid("--tls-cert, --tls-key or --tls-ca: ", keyring.status().message());
  node->keyring_ = *keyring;
  KVTRIE_RETURN_IF_ERROR(node->OpenSidePorts());
  Result<std::unique_ptr<CacheStore>> store =
      CacheStore::Open(settings, node->metrics_, node->authenticator_->shares());
  KVTRIE_RETURN_IF_ERROR(store.status());
  node->store_ = *std::move(store);
  KVTRIE_RETURN_IF_ERROR(node->Serve());
  return node;
}

Status Node::OpenSidePorts() {
  metrics_.certificate_expiry.Set(HUGE_VAL);
  if (!settings_.metrics_listen.empty()) {
    Result<std::unique_ptr<prometheus::Exposer>> exposer = ExposeMetrics(settings_.metrics_listen, registry_);
    KVTRIE_RETURN_IF_ERROR(exposer.status());
    exposer_ = *std::move(exposer);
  }
  if (settings_.health_listen.empty()) return {};
  const Result<Address> address = ParseAddress(settings_.health_listen);
  if (!address.ok()) return Invalid("--health-listen: ", address.status().message());
  Listener listener = {*address};
  Result<std::unique_ptr<grpc::Server>> server = Listen(listener);
  KVTRIE_RETURN_IF_ERROR(server.status());
  health_server_ = *std::move(server);
  return {};
}

Status Node::Serve() {
  membership_view_ = std::make_unique<MembershipView>(settings_, keyring_, *store_, metrics_);
  rebalancer_ = std::make_unique<Rebalancer>(settings_, *store_, *membership_view_, metrics_);
  data_ = std::make_unique<DataPlane>(*store_, *membership_view_, metrics_);
  cache_service_ = std::make_unique<CacheService>(*authenticator_, *store_, *data_, *rebalancer_);
  cluster_service_ = std::make_unique<ClusterService>(*authenticator_, *store_, *membership_view_, metrics_,
                                                      !settings_.data_dirs.empty());
  event_service_ = std::make_unique<EventService>(*authenticator_, *store_, *membership_view_);
  workers_ = std::make_unique<Workers>();
  Result<std::unique_ptr<DirectService>> direct =
      DirectService::Make(settings_, *authenticator_, *data_, *workers_, metrics_);
  KVTRIE_RETURN_IF_ERROR(direct.status());
  direct_service_ = *std::move(direct);

  const std::array<grpc::Service*, 4> services = {cache_service_.get(), cluster_service_.get(), direct_service_.get(),
                                                  event_service_.get()};
  if (keyring_) tls_ = ServeTlsWith(*keyring_);
  Result<std::unique_ptr<Acceptor>> acceptor =
      Acceptor::Bind(address_, workers_->Next(), DescriptorsOfDisk(settings_.data_dirs.size()) + kOtherDescriptors,
                     metrics_.refused_connections);
  KVTRIE_RETURN_IF_ERROR(acceptor.status());
  acceptor_ = *std::move(acceptor);
  authenticator_->SetPort(address_.port);
  Result<AdoptingServer> started = StartAdopting({address_, tls_, !authenticator_->authenticates(), services});
  KVTRIE_RETURN_IF_ERROR(started.status());
  server_ = std::move(started->server);
  calls_ = std::make_unique<AsyncCalls>(std::move(started->queue), *authenticator_);
  cache_service_->Serve(*calls_, *workers_);
  direct_service_->Serve(*calls_);
  KVTRIE_RETURN_IF_ERROR(acceptor_->Start([this, adopt = started->adopt](Descriptor socket, bool is_direct) {
    is_direct ? direct_service_->Accept(std::move(socket)) : adopt(std::move(socket));
  }));
  if (!settings_.alone()) {
    membership_view_->Start(Register(settings_, address_.port));
    profile_fetcher_ = std::make_unique<ProfileFetcher>(*store_, *membership_view_);
    model_merger_ = std::make_unique<ModelMerger>(*store_, *membership_view_);
  }
  ShowReadiness();
  keeper_ = std::jthread([this](const std::stop_token& stop) { KeepUp(stop); });
  return {};
}

void Node::Drain() {
  stopping_ = true;
  ShowReadiness();
  const bool hands_over = settings_.stop_hand_over.count() > 0;
  const Deadline copied_by = After(hands_over ? settings_.stop_hand_over : settings_.stop_refill);
  if (hands_over) {
    HandOver(copied_by);
  } else if (!membership_view_->AwaitJoinersFilled(copied_by)) {
    spdlog::warn("a node that is joining still lacks blocks of this one after --stop-refill");
  }
  const Deadline ended_by = After(settings_.stop_grace);
  const bool leaves = membership_view_->draining();
  // A reader that holds a lease may know of no other replica.
  for (const Deadline until = After(settings_.stop_grace / 2);
       leaves && metrics_.leased_bytes.Value() > 0 && !Passed(until);) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (!data_->admission().Close(ended_by)) spdlog::warn("some transfers have outlasted --stop-grace");
  // For what they have written.
  if (!hands_over) rebalancer_->CopyOnceMore(copied_by);
  if (hands_over && leaves) std::ignore = membership_view_->AwaitHandedOver(copied_by);
}

void Node::HandOver(Deadline deadline) {
  Status status = membership_view_->SetDraining(true);
  if (status.ok()) status = membership_view_->AwaitHandedOver(deadline);
  if (status.ok()) {
    spdlog::info("the other nodes have this one's blocks");
  } else {
    spdlog::warn("not all blocks were handed over: {}", status.message());
  }
}

void Node::KeepUp(const std::stop_token& stop) {
  std::string complaint;
  while (!stop.stop_requested()) {
    if (authenticator_->Reload()) store_->SetShares(authenticator_->shares());
    if (keyring_) ShowKeys(complaint);
    const bool joining = membership_view_->joining();
    ShowReadiness();
    const Deadline next = After(std::chrono::seconds(1));
    joining ? membership_view_->AwaitJoined(stop, next) : SleepUntil(stop, next);
  }
}

void Node::ShowKeys(std::string& last_complaint) {
  metrics_.certificate_expiry.Set(
      std::chrono::duration<double>(keyring_->Current().expires.time_since_epoch()).count());
  const Status files = keyring_->error();
  if (std::exchange(last_complaint, files.message()) != last_complaint && !files.ok()) {
    spdlog::error("keeping the previous certificates, since the files are invalid: {}", last_complaint);
  }
}

void Node::ShowReadiness() {
  const MutexLock lock(readiness_mutex_);
  const bool ready =
      !stopping_ && !membership_view_->draining() && !membership_view_->joining() && acceptor_->HasRoom();
  if (ready == (metrics_.ready.Value() != 0)) return;
  SetReady(*server_, ready);
  if (health_server_) SetReady(*health_server_, ready);
  metrics_.ready.Set(ready ? 1 : 0);
}

}  // namespace kvtrie
