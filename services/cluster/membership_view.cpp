#include "services/cluster/membership_view.h"

#include <spdlog/spdlog.h>

#include "common/base/random_id.h"
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// The most that lookups wait for peers that are silent: when the node starts, and when a client does.
constexpr auto kLongestFirstRound = std::chrono::seconds(1);
constexpr auto kLongestWelcome = std::chrono::milliseconds(100);

// How many member timeouts a node that has its share waits for the others to hand over.
constexpr int kSettlingTimeouts = 6;

}  // namespace

MembershipView::MembershipView(const NodeSettings& settings, std::shared_ptr<Keyring> keyring, CacheStore& store,
                               NodeMetrics& metrics)
    : store_(&store),
      metrics_(&metrics),
      cluster_(settings.alone() ? "" : settings.cluster),
      member_timeout_(settings.member_timeout),
      table_(loop_, std::move(keyring), member_timeout_),
      first_round_over_(settings.alone()),
      met_peers_(settings.alone()) {
  *own_.mutable_greeting() = GreetingFor(cluster_);
  own_.mutable_member()->set_weight(settings.weight.value_or(static_cast<double>(store.capacity()) / kGiB));
  own_.set_replicas(settings.alone() ? 1 : settings.replicas.value_or(kDefaultReplicas));
  own_.set_instance(RandomId());
  if (!settings.alone()) {
    own_.mutable_member()->set_name(settings.name);
    own_.mutable_member()->set_zone(settings.zone);
    own_.mutable_member()->set_host(settings.host);
    own_.mutable_member()->set_joining(true);
  }
  Rebuild();
}

MembershipView::~MembershipView() {
  lister_ = {};
  prober_ = {};
  loop_.Stop();
}

void MembershipView::Start(Registration registration) {
  const MutexLock lock(mutex_);
  membership_ = std::move(registration.membership);
  if (!registration.address.empty()) SetAddress(registration.address);
  first_round_ends_ = After(kLongestFirstRound);
  lister_ = std::jthread([this](const std::stop_token& stop) { KeepListing(stop); });
  prober_ = std::jthread([this](const std::stop_token& stop) { KeepProbing(stop); });
}

MembershipView::ClusterState MembershipView::cluster_state() {
  const MutexLock lock(mutex_);
  return cluster_state_;
}

Status MembershipView::AwaitFirstRound(Deadline deadline) {
  if (first_round_over_) return {};
  const MutexLock lock(mutex_);
  if (changed_.wait_until(mutex_, deadline, [this]() KVTRIE_REQUIRES(mutex_) { return first_round_over_.load(); }))
    return {};
  return Error(Code::kDeadlineExceeded, "the node is still meeting its peers");
}

bool MembershipView::ViewMayWait(uint64_t callers_view) {
  if (starting() || callers_view != 0) return starting();
  const MutexLock lock(mutex_);
  return !AbsentProbedSince(Clock::now());
}

Result<std::shared_ptr<const View>> MembershipView::ViewFor(uint64_t callers_view, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(AwaitFirstRound(deadline));
  const MutexLock lock(mutex_);
  if (const Clock::time_point now = Clock::now(); callers_view == 0 && !AbsentProbedSince(now)) {
    for (auto& [address, peer] : table_.peers()) {
      if (!peer.presence) Hurry(peer);
    }
    changed_.wait_until(mutex_, std::min(now + (deadline - now) / 2, now + kLongestWelcome),
                        [&]() KVTRIE_REQUIRES(mutex_) { return AbsentProbedSince(now); });
    if (table_.TakeChange()) Rebuild();
  }
  return met_peers_ || callers_view == 0 ? cluster_state_.view : nullptr;
}

Status MembershipView::Hear(const v1::Presence& theirs) {
  KVTRIE_RETURN_IF_ERROR(CheckGreeting(theirs.greeting(), cluster_));
  if (theirs.greeting().cluster().empty()) return Error(Code::kIncompatible, "a probe must name its cluster");
  KVTRIE_RETURN_IF_ERROR(FromWire(theirs.member()).status());
  store_->Drop(theirs.tombstones());
  store_->Publish(theirs.publications());
  return {};
}

Result<v1::Presence> MembershipView::Answer(const v1::Presence& theirs) {
  KVTRIE_RETURN_IF_ERROR(Hear(theirs));
  MutexLock lock(mutex_);
  if (theirs.instance() != own_.instance()) {
    Peer* peer = table_.Meet(theirs.member().address());
    if (peer != nullptr && (!peer->presence || peer->failures > 0 || !SamePresence(*peer->presence, theirs)))
      Hurry(*peer);
  }
  v1::Presence ours = own_;
  if (theirs.placement() != 0 && theirs.placement() != own_.placement()) {
    for (const auto& [address, peer] : table_.peers()) {
      if (peer.presence && peer.failures == 0) ours.add_addresses(peer.presence->member().address());
    }
  }
  lock.unlock();
  ours.set_drops(store_->drops());
  if (ours.drops() != theirs.drops()) *ours.mutable_tombstones() = store_->tombstones();
  if (store_->published() != theirs.published()) *ours.mutable_publications() = store_->publications();
  return ours;
}

Status MembershipView::SetDraining(bool draining) {
  const MutexLock lock(mutex_);
  const auto stays = [this](const Member& member)
                         KVTRIE_REQUIRES(mutex_) { return !member.draining && member.name != own_.member().name(); };
  if (draining && std::ranges::none_of(cluster_state_.view->members(), stays)) {
    return Invalid("no other node could take this one's blocks");
  }
  own_.mutable_member()->set_draining(draining);
  OwnChanged();
  return {};
}

bool MembershipView::draining() {
  const MutexLock lock(mutex_);
  return own_.member().draining();
}

Status MembershipView::AwaitHandedOver(Deadline deadline) {
  const auto nobody_stays = [this]() KVTRIE_REQUIRES(mutex_) {
    return std::ranges::all_of(cluster_state_.view->members(), &Member::draining);
  };
  const MutexLock lock(mutex_);
  const bool ended = changed_.wait_until(mutex_, deadline, [&]() KVTRIE_REQUIRES(mutex_) {
    return nobody_stays() || own_.settled_for() == cluster_state_.view->placement();
  });
  if (nobody_stays()) return Error(Code::kUnavailable, "no other node is left to take them");
  return ended ? Status() : Error(Code::kDeadlineExceeded, "the time for it has passed");
}

bool MembershipView::joining() {
  const MutexLock lock(mutex_);
  return own_.member().joining();
}

void MembershipView::AwaitJoined(const std::stop_token& stop, Deadline deadline) {
  const MutexLock lock(mutex_);
  changed_.wait_until(mutex_, stop, deadline, [this]() KVTRIE_REQUIRES(mutex_) { return !own_.member().joining(); });
}

bool MembershipView::AwaitJoinersFilled(Deadline deadline) {
  const MutexLock lock(mutex_);
  // A peer may have started a moment ago.
  const Clock::time_point began = Clock::now();
  for (auto& [address, peer] : table_.peers()) Hurry(peer);
  const auto heard = [began](const auto& entry) { return entry.second.answered_from >= began; };
  const Deadline heard_by = std::min(deadline, began + probe_interval());
  // A steady member's answer wakes nobody.
  while (!std::ranges::all_of(table_.peers(), heard) && !Passed(heard_by))
    changed_.wait_until(mutex_, After(std::chrono::milliseconds(5)));
  return changed_.wait_until(mutex_, deadline, [this]() KVTRIE_REQUIRES(mutex_) {
    return (first_round_over_ && !cluster_state_.self) || HasFilled(table_.Joiners());
  });
}

void MembershipView::SetFilled(const std::vector<uint64_t>& joiners) {
  const MutexLock lock(mutex_);
  if (HasFilled(joiners)) return;
  own_.mutable_filled()->Assign(joiners.begin(), joiners.end());
  OwnChanged();
}

bool MembershipView::HasFilled(const std::vector<uint64_t>& joiners) const {
  const auto& filled = own_.filled();
  return std::ranges::all_of(joiners, [&filled](uint64_t joiner) { return std::ranges::count(filled, joiner) > 0; });
}

void MembershipView::SetSettledFor(uint64_t placement) {
  const MutexLock lock(mutex_);
  if (own_.settled_for() == placement) return;
  own_.set_settled_for(placement);
  OwnChanged();
}

std::shared_ptr<Channel> MembershipView::ChannelTo(const Member& member) {
  const MutexLock lock(mutex_);
  const auto peer = table_.peers().find(member.address);
  return peer != table_.peers().end() ? peer->second.channel : table_.NewChannel(*ParseAddress(member.address));
}

void MembershipView::Describe(v1::ReportResponse& report) {
  const MutexLock lock(mutex_);
  *report.mutable_greeting() = own_.greeting();
  *report.mutable_member() = own_.member();
  ToWire(*cluster_state_.view, *report.mutable_view());
  report.set_membership_error(listing_.value_or(Status()).message());
  for (const auto& [address, peer] : table_.peers()) {
    if (peer.presence || peer.error.empty()) continue;
    v1::ReportResponse::Absentee& absentee = *report.add_absentees();
    absentee.set_address(address);
    absentee.set_reason(peer.error);
  }
}

void MembershipView::KeepListing(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const Deadline next = After(probe_interval());
    const Result<std::vector<Address>> listed = membership_->Refresh(next);
    const MutexLock lock(mutex_);
    if (!listed.ok() && listing_.value_or(Status()).ok()) {
      spdlog::warn("the list of nodes cannot be read, so the last one stands: {}", listed.status().message());
    }
    listing_ = listed.status();
    if (listed.ok()) table_.SetListed(*listed);
    hurried_ = true;
    changed_.notify_all();
    changed_.wait_until(mutex_, stop, next, [] { return false; });
  }
}

void MembershipView::KeepProbing(const std::stop_token& stop) {
  MutexLock lock(mutex_);
  while (!stop.stop_requested()) {
    if (table_.TakeChange()) Rebuild();
    if (!first_round_over_ &&
        (Passed(first_round_ends_) || (listing_ && AbsentProbedSince(first_round_ends_ - kLongestFirstRound)))) {
      first_round_over_ = true;
      Rebuild();
    }
    AdvanceJoining();
    hurried_ = false;
    std::vector<std::pair<std::string, Peer>> due;
    for (auto& [address, peer] : table_.peers()) {
      if (peer.probing || !Passed(peer.next_probe)) continue;
      peer.probing = true;
      peer.next_probe = After(probe_interval());
      due.emplace_back(address, peer);
    }
    v1::ProbeRequest plain;
    *plain.mutable_presence() = own_;
    lock.unlock();
    plain.mutable_presence()->set_drops(store_->drops());
    plain.mutable_presence()->set_published(store_->published());
    v1::ProbeRequest with_drops = plain;
    for (const auto& [address, peer] : due) {
      const bool differs = peer.drops != plain.presence().drops();
      if (differs && !with_drops.presence().has_tombstones())
        *with_drops.mutable_presence()->mutable_tombstones() = store_->tombstones();
      Probe(address, *peer.channel, differs ? with_drops : plain);
    }
    lock.lock();
    changed_.wait_for(mutex_, stop, std::min<Clock::duration>(probe_interval(), kLongestFirstRound) / 4,
                      [this]() KVTRIE_REQUIRES(mutex_) { return hurried_; });
  }
}

void MembershipView::Probe(const std::string& address, Channel& channel, const v1::ProbeRequest& request) {
  const Clock::time_point began = Clock::now();
  channel.Start<v1::ProbeResponse>(request, began + member_timeout_ / 2, [=, this](Result<v1::ProbeResponse> reply) {
    if (reply.ok()) {
      if (const Status heard = Hear(reply->presence()); !heard.ok())
        reply = Error(heard.code(), address, ": ", heard.message());
    }
    const uint64_t drops = store_->drops();
    const MutexLock lock(mutex_);
    Note(address, reply, began, drops);
  });
}

void MembershipView::Note(const std::string& address, const Result<v1::ProbeResponse>& reply, Clock::time_point began,
                          uint64_t drops) {
  Peer& peer = table_.peers().at(address);
  peer.probing = false;
  peer.answered_from = began;
  // A steady member's answer need not wake anyone.
  if (!reply.ok() || !peer.presence || Passed(peer.next_probe) || !SamePresence(*peer.presence, reply->presence())) {
    hurried_ = true;
    changed_.notify_all();
  }
  if (!reply.ok()) {
    table_.Failed(address, reply.status(), std::min(Clock::now() - began, member_timeout_ / 2));
    return;
  }
  const v1::Presence& theirs = reply->presence();
  peer.drops = theirs.drops();
  // Nodes that start together may be missing from each other's lists.
  for (const std::string& other : theirs.addresses()) {
    if (other == own_.member().address() || table_.peers().contains(other)) continue;
    if (Peer* met = table_.Meet(other)) Hurry(*met);
  }
  if (theirs.instance() == own_.instance()) {
    if (own_.member().address().empty()) SetAddress(address);
    peer.error.clear();
  } else if (theirs.member().address().empty()) {
    peer.error = "it is not in its own list of nodes";
  } else if (theirs.drops() != drops && !peer.presence) {
    peer.error = "it has not heard of every drop yet";
  } else {
    table_.Answered(address, theirs);
  }
}

void MembershipView::SetAddress(const std::string& address) {
  own_.mutable_member()->set_address(address);
  if (own_.member().name().empty()) own_.mutable_member()->set_name(address);
  OwnChanged();
}

void MembershipView::AdvanceJoining() {
  if (!first_round_over_ || !own_.member().joining()) return;
  met_peers_ = met_peers_ || (listing_ && listing_->ok() && table_.AllTried()) ||
               Passed(first_round_ends_ - kLongestFirstRound + member_timeout_);
  if (!met_peers_) return;
  // When a whole cluster starts, some node must be ready for clients while the others load their folders.
  if (table_.AnyJoined()) {
    if (!table_.AllHaveFilled(own_.instance())) return;
    // Members that cannot reach each other never settle.
    settled_by_ = std::min(settled_by_, After(kSettlingTimeouts * member_timeout_));
    if (cluster_state_.view->unsettled() && !Passed(settled_by_)) return;
  }
  spdlog::info("this node has joined its cluster");
  own_.mutable_member()->set_joining(false);
  OwnChanged();
}

void MembershipView::OwnChanged() {
  Rebuild();
  for (auto& [address, peer] : table_.peers()) Hurry(peer);
}

void MembershipView::Hurry(Peer& peer) {
  peer.next_probe = {};
  hurried_ = true;
  changed_.notify_all();
}

void MembershipView::Rebuild() {
  const size_t members_before = cluster_state_.view ? cluster_state_.view->members().size() : 0;
  const bool was_acting = cluster_state_.self.has_value();
  cluster_state_.view = std::make_shared<const View>(table_.ViewWith(own_));
  const std::vector<Member>& members = cluster_state_.view->members();
  const auto self = std::ranges::find(members, own_.member().address(), &Member::address);
  const bool acts = first_round_over_ && self != members.end() && !self->address.empty();
  cluster_state_.self = acts ? std::optional(static_cast<uint32_t>(self - members.begin())) : std::nullopt;
  cluster_state_.epoch = cluster_state_.view->placement() + table_.returns();
  cluster_state_.joiners = table_.Joiners();
  own_.set_placement(cluster_state_.view->placement());
  // An earlier placement may come back, as when a node that drained starts again.
  if (own_.settled_for() != own_.placement()) own_.set_settled_for(0);
  metrics_->members.Set(static_cast<double>(members.size()));
  if (acts && (members.size() != members_before || !was_acting) && members.size() < cluster_state_.view->replicas()) {
    spdlog::warn("there are more replicas ({}) than nodes ({}), so blocks have fewer copies until others join",
                 cluster_state_.view->replicas(), members.size());
  }
  changed_.notify_all();
}

bool MembershipView::AbsentProbedSince(Clock::time_point time) {
  return std::ranges::all_of(table_.peers(), [time](const auto& entry) {
    const Peer& peer = entry.second;
    return peer.presence || peer.error.empty() || peer.answered_from >= time;
  });
}

}  // namespace kvtrie
