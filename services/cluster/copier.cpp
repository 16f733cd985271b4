#include "services/cluster/copier.h"

#include <spdlog/spdlog.h>

#include <map>
#include <set>

#include "common/base/sleep.h"
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "common/transport/grpc/grpc_transport.h"
#include "common/transport/grpc/profile_transfer.h"

namespace kvtrie {
namespace {

constexpr auto kPeerTimeout = std::chrono::seconds(5);
constexpr auto kLongestStream = std::chrono::hours(1);

Status Interrupted() { return Error(Code::kUnavailable, "the node is stopping, or the cluster has changed"); }

// Those that the node does not have whole. With pins, it pins what it has.
Result<std::set<EntryId>> Lacking(Channel& node, const View& view, std::span<const StoredEntry* const> segments,
                                  std::span<const uint64_t> pins = {}) {
  constexpr size_t kPathsAtOnce = 1024;
  std::set<EntryId> lacking;
  while (!segments.empty()) {
    const auto asked = segments.first(std::min(segments.size(), kPathsAtOnce));
    segments = segments.subspan(asked.size());
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor(view.cluster());
    request.set_view(view.fingerprint());
    request.set_purpose(pins.empty() ? v1::LookupRequest::PURPOSE_PEEK : v1::LookupRequest::PURPOSE_PIN);
    request.mutable_pins()->Assign(pins.begin(), pins.end());
    for (const StoredEntry* segment : asked) AddToWire(segment->record.segment()->path, *request.mutable_paths());
    const Result<v1::LookupResponse> response = node.Ask<v1::LookupResponse>(request, After(kPeerTimeout)).get();
    KVTRIE_RETURN_IF_ERROR(response.status());
    const Result<std::vector<BlockMatch>> matches = FromWire(*response, asked.size());
    KVTRIE_RETURN_IF_ERROR(matches.status());
    for (size_t index = 0; index < asked.size(); ++index) {
      if ((*matches)[index].end < asked[index]->record.segment()->path.range.end) lacking.insert(asked[index]->id);
    }
  }
  return lacking;
}

struct PlacementRangeToCopy {
  std::vector<StoredEntry> segments;
  View::Ranking owners;

  // Each tenant's segments travel in that tenant's name.
  [[nodiscard]] std::pair<uint32_t, std::string> TargetAt(uint32_t owner) const {
    return {owner, segments.front().record.tenant};
  }
};

struct Target {
  std::shared_ptr<Channel> channel;
  std::vector<const StoredEntry*> owned;
  Result<std::set<EntryId>> lacking = std::set<EntryId>();
  std::vector<const StoredEntry*> to_send;

  [[nodiscard]] bool HasAll(const PlacementRangeToCopy& placement) const {
    return lacking.ok() && std::ranges::none_of(placement.segments,
                                                [this](const StoredEntry& one) { return lacking->contains(one.id); });
  }
};

using Targets = std::map<std::pair<uint32_t, std::string>, Target>;

void ChooseWhatToSend(const PlacementRangeToCopy& placement, std::optional<uint32_t> self, Copier::Duty duty,
                      Targets& targets) {
  if (placement.segments.empty()) return;
  const auto has_all = [&](uint32_t owner) { return targets.at(placement.TargetAt(owner)).HasAll(placement); };
  const auto own_rank = std::ranges::find(placement.owners, self.value_or(0));
  if (duty == Copier::Duty::kUnlessAnotherWill && std::any_of(placement.owners.begin(), own_rank, has_all)) return;
  for (const uint32_t owner : placement.owners) {
    if (owner == self) continue;
    Target& target = targets.at(placement.TargetAt(owner));
    for (const StoredEntry& segment : placement.segments) {
      if (target.lacking.ok() && target.lacking->contains(segment.id)) target.to_send.push_back(&segment);
    }
  }
}

}  // namespace

Result<std::vector<EntryId>> Copier::Copy(const MembershipView::ClusterState& cluster_state,
                                          std::span<const Catalog::PlacementRange> placements, Duty duty,
                                          Refusals refusals) {
  const View& view = *cluster_state.view;
  const uint64_t drops = store_->drops();  // Before the segments are read, so that it vouches for them.
  std::vector<PlacementRangeToCopy> copies(placements.size());
  Targets targets;
  std::vector<EntryId> seen_to;
  for (size_t index = 0; index < placements.size(); ++index) {
    Result<std::vector<StoredEntry>> segments = store_->SegmentsFrom(placements[index].top);
    KVTRIE_RETURN_IF_ERROR(segments.status());
    const PlacementRangeToCopy& placement =
        copies[index] = {*std::move(segments), view.Owners(placements[index].placement_key)};
    if (placement.owners.empty()) return Error(Code::kUnavailable, "every node is draining");
    for (const StoredEntry& segment : placement.segments) {
      seen_to.push_back(segment.id);
      for (const uint32_t owner : placement.owners) targets[placement.TargetAt(owner)].owned.push_back(&segment);
    }
  }
  std::erase_if(targets, [&cluster_state](const auto& target) { return target.first.first == cluster_state.self; });
  for (auto& [name, target] : targets) {
    target.channel = membership_view_->ChannelTo(view.members()[name.first])->ActingFor(name.second);
    target.lacking = Outdated(cluster_state) ? Interrupted() : Lacking(*target.channel, view, target.owned);
  }
  for (const PlacementRangeToCopy& placement : copies) ChooseWhatToSend(placement, cluster_state.self, duty, targets);
  Status error;
  for (const auto& [name, target] : targets) {
    Status status = target.lacking.status();
    const NodeRequest node_request = {&cluster_state, target.channel, drops};
    if (status.ok()) status = Send(node_request, target.to_send, refusals);
    // Between owners that both had a segment, a pin that one lacks may have been taken off.
    if (status.ok()) status = CopyPins(node_request, duty == Duty::kAlways ? target.owned : target.to_send, refusals);
    if (!status.ok()) error = status;
  }
  KVTRIE_RETURN_IF_ERROR(error);
  return seen_to;
}

bool Copier::Outdated(const MembershipView::ClusterState& cluster_state) const {
  return stop_.stop_requested() ||
         membership_view_->cluster_state().view->placement() != cluster_state.view->placement();
}

Status Copier::UnlessFinal(const Status& status, Refusals refusals, size_t segments) {
  if (status.code() != Code::kExhausted || refusals != Refusals::kAreFinal) return status;
  Count(metrics_->refused_moves, segments);
  if (Passed(quiet_until_)) {
    spdlog::warn("giving up on what an owner keeps refusing: {}", Printable(status.message()));
    quiet_until_ = After(std::chrono::minutes(1));
  }
  return {};
}

Status Copier::Send(const NodeRequest& node_request, std::vector<const StoredEntry*> segments, Refusals refusals) {
  if (const Status offered = SendProfiles(*node_request.target, segments); !offered.ok()) {
    const size_t without_profile =
        std::erase_if(segments, [](const StoredEntry* one) { return one->record.needed_profile() != nullptr; });
    KVTRIE_RETURN_IF_ERROR(UnlessFinal(offered, refusals, without_profile));
  }
  for (Segments rest = segments; !rest.empty();) {
    // A refusal ends its stream, and does not say which segment it was for.
    const Result<size_t> done = SendStream(node_request, refusals == Refusals::kAreFinal ? rest.first(1) : rest);
    KVTRIE_RETURN_IF_ERROR(UnlessFinal(done.status(), refusals, 1));
    rest = rest.subspan(done.ok() ? *done : 1);
  }
  return {};
}

Result<size_t> Copier::SendStream(const NodeRequest& node_request, Segments segments) {
  const std::unique_ptr<Transport> transport = MakeGrpcTransport(node_request.target);
  BlockingPut stream(*transport, After(kLongestStream), kPeerTimeout);
  for (uint32_t ordinal = 0; ordinal < segments.size(); ++ordinal) {
    const Result<bool> open = Outdated(*node_request.cluster_state)
                                  ? Interrupted()
                                  : SendSegment(stream, *segments[ordinal], ordinal, node_request.drops);
    if (open.ok() && *open) continue;
    if (open.ok()) break;
    // The target keeps what is whole, and calls a stream that ends inside a segment invalid.
    const Status ending = ordinal > 0 ? stream.Finish().status() : Status();
    if (ending.code() != Code::kInvalidArgument) KVTRIE_RETURN_IF_ERROR(ending);
    const Code cause = open.status().code();
    if (cause == Code::kNotFound || cause == Code::kDamaged) return size_t{ordinal} + 1;
    return open.status();
  }
  KVTRIE_RETURN_IF_ERROR(stream.Finish().status());
  return segments.size();
}

// As they are now: the segments may have taken long to send.
Status Copier::CopyPins(const NodeRequest& node_request, Segments segments, Refusals refusals) {
  std::map<std::vector<uint64_t>, std::vector<const StoredEntry*>> by_pins;
  for (const StoredEntry* segment : segments) by_pins[store_->PinsOf(segment->id)].push_back(segment);
  by_pins.erase(std::vector<uint64_t>());
  for (const auto& [pins, pinned] : by_pins) {
    const Status status = Lacking(*node_request.target, *node_request.cluster_state->view, pinned, pins).status();
    KVTRIE_RETURN_IF_ERROR(UnlessFinal(status, refusals, pinned.size()));
  }
  return {};
}

// A segment whose profile is gone is dropped, and left out.
Status Copier::SendProfiles(Channel& target, std::vector<const StoredEntry*>& segments) {
  std::set<Digest> offered;
  for (const StoredEntry* segment : std::vector(segments)) {
    const Digest* hash = segment->record.needed_profile();
    if (hash == nullptr || offered.contains(*hash)) continue;
    const Caller caller = {segment->record.tenant, After(kLongestStream)};
    const std::optional<StoredEntry> profile = store_->FindProfile(caller, *hash);
    if (!profile) {
      store_->DropDamaged(caller, segment->id, "its profile is gone");
      std::erase(segments, segment);
      continue;
    }
    offered.insert(*hash);
    SharedBlob piece;
    const auto read = [&](uint64_t offset) -> Result<ByteSpan> {
      const Result<SharedBlob> next = ReadInTurn(*profile, profile->record.blobs.at(offset / kPieceBytes));
      KVTRIE_RETURN_IF_ERROR(next.status());
      piece = *next;
      return piece->bytes();
    };
    KVTRIE_RETURN_IF_ERROR(OfferProfile(target, *hash, profile->record.bytes(), read, caller.deadline, stop_));
  }
  return {};
}

Result<bool> Copier::SendSegment(BlockingPut& stream, const StoredEntry& segment, uint32_t ordinal, uint64_t drops) {
  const Record& record = segment.record;
  v1::PutRequest header;
  v1::WriteTerms& terms = *header.mutable_terms();
  *terms.mutable_model() = record.label->model;
  terms.set_salt_tag(record.salt_tag);
  terms.mutable_move()->set_drops(drops);
  if (record.expires != kNever) {
    // A pinned segment may be past its time, and must last until its pins have followed it.
    const auto least = record.pins.empty() ? std::chrono::milliseconds(1) : std::chrono::milliseconds(kLongestStream);
    terms.set_ttl_milliseconds(static_cast<uint64_t>(std::max(record.expires - WallNow(), least).count()));
  }
  ToWire(*record.segment(), *header.add_opens());
  for (const StoredBlob& blob : record.blobs) {
    const Result<SharedBlob> frame = ReadInTurn(segment, blob);
    KVTRIE_RETURN_IF_ERROR(frame.status());
    header.mutable_frame()->set_segment(ordinal);
    header.mutable_frame()->set_size(blob.size);
    ToWire(blob.part, *header.mutable_frame()->mutable_part());
    if (!stream.Send(header, {(*frame)->bytes(), *frame})) return false;
    header.Clear();
  }
  return true;
}

Result<SharedBlob> Copier::ReadInTurn(const StoredEntry& entry, const StoredBlob& blob) {
  // A little of the time that has passed unused may be made up for, since no wait is exact.
  constexpr auto kCredit = std::chrono::milliseconds(10);
  if (!Passed(next_turn_)) SleepUntil(stop_, next_turn_);
  if (stop_.stop_requested()) return Interrupted();
  next_turn_ = std::max(next_turn_, Clock::now() - kCredit) +
               std::chrono::nanoseconds(uint64_t{blob.size} * 1'000'000'000 / bytes_per_second_);
  Count(metrics_->moved_bytes, blob.size);
  return store_->Read({entry.record.tenant, After(kPeerTimeout)}, entry.id, blob);
}

}  // namespace kvtrie
