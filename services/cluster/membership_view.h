// A node's view of its cluster, kept up by probing.
#pragma once

#include <condition_variable>
#include <thread>

#include "common/base/mutex.h"
#include "services/cluster/peer_table.h"
#include "services/cluster/registration.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// Any thread may call.
class MembershipView {
 public:
  struct ClusterState {
    std::shared_ptr<const View> view;
    std::optional<uint32_t> self;   // Among the members. Empty for a node that is alone, or is not one of them.
    uint64_t epoch = 0;             // Changes whenever some member may lack what it should have.
    std::vector<uint64_t> joiners;  // The instances of the other members that are joining.
  };

  MembershipView(const NodeSettings& settings, std::shared_ptr<Keyring> keyring, CacheStore& store,
                 NodeMetrics& metrics);
  MembershipView(const MembershipView&) = delete;
  MembershipView& operator=(const MembershipView&) = delete;
  ~MembershipView();

  // Once the node listens. A node that is alone does not call it.
  void Start(Registration registration);

  [[nodiscard]] const std::string& cluster() const { return cluster_; }
  [[nodiscard]] Clock::duration probe_interval() const { return member_timeout_ / 5; }
  ClusterState cluster_state();

  // A node that was away must hear of the drops that it missed before it serves anything.
  Status AwaitFirstRound(Deadline deadline);

  // A caller that has no view yet also gives the nodes that have only just started a moment to answer. One that has
  // a view gets null until this node has met its peers, since this node's may lack most of them.
  Result<std::shared_ptr<const View>> ViewFor(uint64_t callers_view, Deadline deadline);

  // Whether those two may wait.
  [[nodiscard]] bool starting() const { return !first_round_over_; }
  bool ViewMayWait(uint64_t callers_view);

  Result<v1::Presence> Answer(const v1::Presence& theirs);
  Status SetDraining(bool draining);
  bool draining();

  // Until a node that is draining holds nothing that its owners lack, or no node is left to take it.
  Status AwaitHandedOver(Deadline deadline);

  // From its start until all members have copied its share to it, or until it finds that none has joined before it.
  bool joining();
  void AwaitJoined(const std::stop_token& stop, Deadline deadline);

  // Until this node has copied their share to the members that are joining. False if the deadline came first.
  bool AwaitJoinersFilled(Deadline deadline);
  void SetFilled(const std::vector<uint64_t>& joiners);

  // Zero while the node holds what belongs elsewhere.
  void SetSettledFor(uint64_t placement);

  std::shared_ptr<Channel> ChannelTo(const Member& member);
  void Describe(v1::ReportResponse& report);

 private:
  void KeepListing(const std::stop_token& stop);
  void KeepProbing(const std::stop_token& stop);
  void Probe(const std::string& address, Channel& channel, const v1::ProbeRequest& request);
  Status Hear(const v1::Presence& theirs);

  // These need the lock.
  void Note(const std::string& address, const Result<v1::ProbeResponse>& reply, Clock::time_point began, uint64_t drops)
      KVTRIE_REQUIRES(mutex_);
  void SetAddress(const std::string& address) KVTRIE_REQUIRES(mutex_);
  void AdvanceJoining() KVTRIE_REQUIRES(mutex_);
  [[nodiscard]] bool HasFilled(const std::vector<uint64_t>& joiners) const KVTRIE_REQUIRES(mutex_);
  void OwnChanged() KVTRIE_REQUIRES(mutex_);
  void Hurry(Peer& peer) KVTRIE_REQUIRES(mutex_);
  void Rebuild() KVTRIE_REQUIRES(mutex_);
  bool AbsentProbedSince(Clock::time_point time) KVTRIE_REQUIRES(mutex_);

  CacheStore* store_;
  NodeMetrics* metrics_;
  const std::string cluster_;
  const Clock::duration member_timeout_;
  RpcLoop loop_;
  std::unique_ptr<Membership> membership_;

  Mutex mutex_;
  std::condition_variable_any changed_;
  PeerTable table_ KVTRIE_GUARDED_BY(mutex_);
  v1::Presence own_ KVTRIE_GUARDED_BY(mutex_);
  ClusterState cluster_state_ KVTRIE_GUARDED_BY(mutex_);
  std::optional<Status> listing_ KVTRIE_GUARDED_BY(mutex_);  // Empty until the membership has been asked.
  Deadline first_round_ends_ KVTRIE_GUARDED_BY(mutex_) = Deadline::max();
  std::atomic<bool> first_round_over_;
  Deadline settled_by_ KVTRIE_GUARDED_BY(mutex_) = Deadline::max();
  bool met_peers_ KVTRIE_GUARDED_BY(mutex_);
  bool hurried_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::jthread lister_;
  std::jthread prober_;
};

}  // namespace kvtrie
