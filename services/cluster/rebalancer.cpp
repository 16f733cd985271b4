#include "services/cluster/rebalancer.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

constexpr size_t kEntriesAtOnce = 512;
constexpr size_t kMaxRepairs = 16384;
constexpr int kPassesBeforeGivingUp = 3;
constexpr auto kTick = std::chrono::milliseconds(25);

bool IsStray(const MembershipView::ClusterState& cluster_state, const Link& placement_key) {
  return cluster_state.self && std::ranges::count(cluster_state.view->Owners(placement_key), *cluster_state.self) == 0;
}

}  // namespace

Rebalancer::Rebalancer(const NodeSettings& settings, CacheStore& store, MembershipView& membership_view,
                       NodeMetrics& metrics)
    : store_(&store), membership_view_(&membership_view), metrics_(&metrics) {
  if (settings.alone()) return;
  store.OnSegmentStored([this](const Link& placement_key) { NoteStored(placement_key); });
  thread_ =
      std::jthread([this, rate = settings.move_bytes_per_second](const std::stop_token& stop) { Run(stop, rate); });
}

void Rebalancer::Repair(std::span<const Catalog::PlacementRange> placements) {
  const MutexLock lock(mutex_);
  for (const auto& [top, placement_key] : placements) {
    if (repairs_.size() < kMaxRepairs) repairs_.emplace(top, placement_key);
  }
}

void Rebalancer::NoteStored(const Link& placement_key) {
  const MembershipView::ClusterState cluster_state = membership_view_->cluster_state();
  if (!IsStray(cluster_state, placement_key)) return;
  // A client that knows no zones leaves these all the time, and must not keep the cluster from ever settling.
  if (std::ranges::count(cluster_state.view->OwnersByCost(placement_key), cluster_state.self) > 0) {
    spare_strays_ = true;
    return;
  }
  new_strays_ = true;
  membership_view_->SetSettledFor(0);
}

void Rebalancer::CopyOnceMore(Deadline deadline) {
  once_more_ = thread_.joinable() && !Passed(deadline);
  while (once_more_ && !Passed(deadline)) std::this_thread::sleep_for(kTick / 5);
}

void Rebalancer::Run(const std::stop_token& stop, uint64_t bytes_per_second) {
  Copier copier(*store_, *membership_view_, *metrics_, bytes_per_second, stop);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) {
    const bool once_more = once_more_;
    const bool started = !membership_view_->starting();
    if (const MembershipView::ClusterState cluster_state = membership_view_->cluster_state(); cluster_state.self) {
      Step(cluster_state, copier);
      const bool changed_of_late = !Passed(waited_for_others_at_);
      if (once_more && changed_of_late && !store_->loading()) std::ignore = Pass(cluster_state, copier, false);
    } else if (started) {
      membership_view_->SetFilled(cluster_state.joiners);  // It is no member, so it has nothing to give them.
    }
    if (once_more) once_more_ = false;
  }
}

void Rebalancer::Step(const MembershipView::ClusterState& cluster_state, Copier& copier) {
  if (std::exchange(epoch_, cluster_state.epoch) != cluster_state.epoch) {
    hand_over_ = replicate_ = {.due = true};
    handed_over_.clear();
    // One node that cannot hand over must not keep all others short of replicas.
    waited_for_others_at_ = After(30 * membership_view_->probe_interval());
  }
  if (Passed(next_sweep_) && spare_strays_.exchange(false)) {
    hand_over_.due = true;
    next_sweep_ = After(30 * membership_view_->probe_interval());
  }
  hand_over_.due = new_strays_ || hand_over_.due;
  const bool copying = hand_over_.due || replicate_.due;
  if (!copying) membership_view_->SetFilled(cluster_state.joiners);
  metrics_->rebalancing.Set(copying || !handed_over_.empty() || membership_view_->joining() ? 1 : 0);
  ServeRepairs(cluster_state, copier);
  if (store_->loading()) return;  // A pass would miss entries.

  const bool all_settled = !cluster_state.view->unsettled();
  if (hand_over_.due && Passed(hand_over_.not_before)) {
    HandOver(cluster_state, copier);
  } else if (!handed_over_.empty() && all_settled && Passed(remove_at_)) {
    if (!store_->RemoveMoved(std::exchange(handed_over_, {}))) hand_over_.due = true;
  } else if (replicate_.due && Passed(replicate_.not_before) && (all_settled || Passed(waited_for_others_at_))) {
    Conclude(replicate_, Pass(cluster_state, copier, false).status());
    // Now, since a peer that has flapped during the pass makes both due again.
    if (!hand_over_.due && !replicate_.due) membership_view_->SetFilled(cluster_state.joiners);
  }
}

void Rebalancer::HandOver(const MembershipView::ClusterState& cluster_state, Copier& copier) {
  new_strays_ = false;
  Result<std::vector<EntryId>> copied = Pass(cluster_state, copier, true);
  Conclude(hand_over_, copied.status());
  if (!copied.ok()) return;
  handed_over_ = *std::move(copied);
  // Long enough for a reader to fetch what it has just looked up, and for a stale view to be put right.
  remove_at_ = After(2 * membership_view_->probe_interval());
  if (new_strays_) return;
  membership_view_->SetSettledFor(cluster_state.view->placement());
  if (new_strays_) membership_view_->SetSettledFor(0);  // One was stored in between.
}

Result<std::vector<EntryId>> Rebalancer::Pass(const MembershipView::ClusterState& cluster_state, Copier& copier,
                                              bool strays) {
  std::vector<EntryId> handed_over;
  Status error;
  if (!strays && cluster_state.view->replicas() == 1) return handed_over;
  const bool last_try = (strays ? hand_over_ : replicate_).failures >= kPassesBeforeGivingUp;
  const Copier::Refusals refusals = last_try ? Copier::Refusals::kAreFinal : Copier::Refusals::kFail;
  for (Catalog::Cursor cursor; !cursor.done;) {
    if (copier.Outdated(cluster_state)) {
      return Error(Code::kUnavailable, "the cluster has changed");
    }
    std::vector<Catalog::PlacementRange> placements = store_->Scan(cursor, kEntriesAtOnce);
    std::erase_if(placements, [&](const Catalog::PlacementRange& placement) {
      return IsStray(cluster_state, placement.placement_key) != strays;
    });
    const Result<std::vector<EntryId>> copied = copier.Copy(
        cluster_state, placements, strays ? Copier::Duty::kAlways : Copier::Duty::kUnlessAnotherWill, refusals);
    if (!copied.ok()) error = copied.status();
    if (copied.ok() && strays) handed_over.insert(handed_over.end(), copied->begin(), copied->end());
    ServeRepairs(cluster_state, copier);
  }
  KVTRIE_RETURN_IF_ERROR(error);
  return handed_over;
}

void Rebalancer::ServeRepairs(const MembershipView::ClusterState& cluster_state, Copier& copier) {
  std::vector<Catalog::PlacementRange> placements;
  {
    const MutexLock lock(mutex_);
    while (!repairs_.empty() && placements.size() < kEntriesAtOnce) {
      const auto repair = repairs_.extract(repairs_.begin());
      placements.push_back({repair.key(), repair.mapped()});
    }
  }
  // If it fails, the next reader asks again.
  if (!placements.empty()) static_cast<void>(copier.Copy(cluster_state, placements, Copier::Duty::kAlways));
}

void Rebalancer::Conclude(Chore& chore, const Status& status) {
  chore = {.due = !status.ok(),
           .not_before = After(membership_view_->probe_interval()),
           .failures = status.ok() ? 0 : chore.failures + 1};
  if (status.ok() || !Passed(quiet_until_)) return;
  spdlog::info("moving blocks will be tried again: {}", Printable(status.message()));
  quiet_until_ = After(std::chrono::minutes(1));
}

}  // namespace kvtrie
