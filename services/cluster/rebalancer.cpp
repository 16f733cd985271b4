#include "services/cluster/rebalancer.h"

#include <spdlog/spdlog.h>

namespace kvtrie {
namespace {

constexpr size_t kEntriesAtOnce = 512;
constexpr size_t kMaxRepairs = 16384;
constexpr int kPassesBeforeGivingUp = 3;
constexpr auto kTick = std::chrono::milliseconds(25);

bool IsStray(const Roster::Standing& standing, const Link& home) {
  return standing.self && std::ranges::count(standing.view->Owners(home), *standing.self) == 0;
}

}  // namespace

Rebalancer::Rebalancer(const NodeSettings& settings, CacheStore& store, Roster& roster, NodeMetrics& metrics)
    : store_(&store), roster_(&roster), metrics_(&metrics) {
  if (settings.alone()) return;
  store.OnSegmentStored([this](const Link& home) { NoteStored(home); });
  thread_ =
      std::jthread([this, rate = settings.move_bytes_per_second](const std::stop_token& stop) { Run(stop, rate); });
}

void Rebalancer::Repair(std::span<const Catalog::Leg> legs) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [top, home] : legs) {
    if (repairs_.size() < kMaxRepairs) repairs_.emplace(top, home);
  }
}

void Rebalancer::NoteStored(const Link& home) {
  if (!IsStray(roster_->standing(), home)) return;
  new_strays_ = true;
  roster_->SetSettledFor(0);
}

void Rebalancer::Run(const std::stop_token& stop, uint64_t bytes_per_second) {
  Copier copier(*store_, *roster_, *metrics_, bytes_per_second, stop);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) {
    if (const Roster::Standing standing = roster_->standing(); standing.self) Step(standing, copier);
  }
}

void Rebalancer::Step(const Roster::Standing& standing, Copier& copier) {
  if (std::exchange(epoch_, standing.epoch) != standing.epoch) {
    hand_over_ = replicate_ = {.due = true};
    handed_over_.clear();
    // One node that cannot hand over must not keep all others short of replicas.
    waited_for_others_at_ = After(30 * roster_->probe_interval());
  }
  hand_over_.due = new_strays_ || hand_over_.due;
  metrics_->rebalancing.Set(hand_over_.due || replicate_.due || !handed_over_.empty() ? 1 : 0);
  ServeRepairs(standing, copier);

  const bool all_settled = !standing.view->unsettled();
  if (hand_over_.due && Passed(hand_over_.not_before)) {
    HandOver(standing, copier);
  } else if (!handed_over_.empty() && all_settled && Passed(remove_at_)) {
    if (!store_->RemoveMoved(std::exchange(handed_over_, {}))) hand_over_.due = true;
  } else if (replicate_.due && Passed(replicate_.not_before) && (all_settled || Passed(waited_for_others_at_))) {
    Conclude(replicate_, Pass(standing, copier, false).status());
  }
}

void Rebalancer::HandOver(const Roster::Standing& standing, Copier& copier) {
  new_strays_ = false;
  Result<std::vector<EntryId>> copied = Pass(standing, copier, true);
  Conclude(hand_over_, copied.status());
  if (!copied.ok()) return;
  handed_over_ = *std::move(copied);
  // Long enough for a reader to fetch what it has just looked up, and for a stale view to be put right.
  remove_at_ = After(2 * roster_->probe_interval());
  if (!new_strays_) roster_->SetSettledFor(standing.view->placement());
}

Result<std::vector<EntryId>> Rebalancer::Pass(const Roster::Standing& standing, Copier& copier, bool strays) {
  std::vector<EntryId> handed_over;
  Status trouble;
  if (!strays && standing.view->replicas() == 1) return handed_over;
  const bool last_try = (strays ? hand_over_ : replicate_).failures >= kPassesBeforeGivingUp;
  const Copier::Refusals refusals = last_try ? Copier::Refusals::kAreFinal : Copier::Refusals::kFail;
  for (Catalog::Cursor cursor; !cursor.done;) {
    if (copier.Outdated(standing)) {
      return Error(Code::kUnavailable, "the cluster has changed");
    }
    std::vector<Catalog::Leg> legs = store_->Scan(cursor, kEntriesAtOnce);
    std::erase_if(legs, [&](const Catalog::Leg& leg) { return IsStray(standing, leg.home) != strays; });
    const Result<std::vector<EntryId>> copied =
        copier.Copy(standing, legs, strays ? Copier::Duty::kAlways : Copier::Duty::kUnlessAnotherWill, refusals);
    if (!copied.ok()) trouble = copied.status();
    if (copied.ok() && strays) handed_over.insert(handed_over.end(), copied->begin(), copied->end());
    ServeRepairs(standing, copier);
  }
  KVTRIE_RETURN_IF_ERROR(trouble);
  return handed_over;
}

void Rebalancer::ServeRepairs(const Roster::Standing& standing, Copier& copier) {
  std::vector<Catalog::Leg> legs;
  {
    const std::scoped_lock lock(mutex_);
    while (!repairs_.empty() && legs.size() < kEntriesAtOnce) {
      const auto repair = repairs_.extract(repairs_.begin());
      legs.push_back({repair.key(), repair.mapped()});
    }
  }
  // If it fails, the next reader asks again.
  if (!legs.empty()) static_cast<void>(copier.Copy(standing, legs, Copier::Duty::kAlways));
}

void Rebalancer::Conclude(Chore& chore, const Status& status) {
  chore = {.due = !status.ok(),
           .not_before = After(roster_->probe_interval()),
           .failures = status.ok() ? 0 : chore.failures + 1};
  if (status.ok() || !Passed(quiet_until_)) return;
  spdlog::info("moving blocks will be tried again: {}", Printable(status.message()));
  quiet_until_ = After(std::chrono::minutes(1));
}

}  // namespace kvtrie
