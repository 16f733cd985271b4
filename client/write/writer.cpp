#include "client/write/writer.h"

#include <set>
#include <utility>

#include "client/core/extension.h"
#include "common/async/spawn.h"
#include "common/base/random_id.h"
#include "common/keys/model_label.h"

namespace kvtrie {
namespace {

// A write starts over when another writer, an eviction or a node's death changed the cluster after its lookup.
constexpr int kAttempts = 6;

class Writer {
 public:
  Writer(const PipelineContext& context, const PromptWrite& write, Deadline deadline)
      : context_(&context),
        write_(&write),
        size_(write.keys->full.size()),
        lookup_options_{.purpose = v1::LookupRequest::PURPOSE_WRITE,
                        .ttl = write.request->ttl,
                        .profile = write.encoder->profile_hash(),
                        .log_probs = write.request->log_probs},
        deadline_(deadline) {
    for (const auto& extension : context.extensions) {
      if (auto hook = extension->BeginWrite(context, write, lookup_options_, deadline))
        hooks_.push_back(std::move(hook));
    }
  }

  Task<Outcome> Run() {
    co_await LookUp();
    co_await SplitCrowdedBlocks();
    for (int attempt = 1;; ++attempt) {
      WritePlan plan = PlanWrite(*context_, *write_, found_);
      const Status sent = co_await SendWithHooks(plan);
      outcome_.reason = sent.ok() ? plan.unreachable : sent;
      if (outcome_.reason.ok()) co_return co_await Succeed(!plan.segment_writes.empty());
      const bool cancelled = write_->supply.readiness != nullptr && write_->supply.readiness->cancelled();
      if (sent.code() == Code::kDeadlineExceeded || plan.segment_writes.empty() || cancelled) co_return outcome_;
      co_await LookUp();  // If only to count what the nodes did take.
      if (attempt == kAttempts || !WorthAnotherTry(sent)) co_return outcome_;
    }
  }

 private:
  [[nodiscard]] v1::WriteTerms Terms() const {
    const PromptKeys& keys = *write_->keys;
    v1::WriteTerms terms = TermsOf(*context_, lookup_options_.ttl, keys.salt_tag);
    if (!keys.weights_label.empty()) SetField(*terms.mutable_model(), "weights", keys.weights_label);
    return terms;
  }

  Task<> LookUp() {
    found_ = co_await ClaimWithExtensions(*context_, *write_->keys, lookup_options_, deadline_);
    outcome_.tokens = std::max(found_.longest(), found_.routes->error.ok() ? 0 : outcome_.tokens);
  }

  // The other ranks would not start over with this one.
  [[nodiscard]] bool WorthAnotherTry(const Status& failure) const {
    return context_->shard->whole() && (failure.code() == Code::kNotFound || failure.code() == Code::kUnavailable);
  }

  // If that fails, the prompt becomes one more branch.
  Task<> SplitCrowdedBlocks() {
    const std::vector<SegmentWrite> split_markers = PlanSplitMarkers(*write_->keys, *found_.routes);
    if (split_markers.empty()) co_return;
    const Outcome sent = co_await SendWithoutKv(*context_, split_markers, Terms(), deadline_);
    outcome_.bytes += sent.bytes;
    co_await LookUp();
  }

  Task<Status> SendWithHooks(WritePlan& plan) {
    for (const auto& hook : hooks_) {
      const auto before = [&] { hook->BeforeSend(plan.segment_writes); };
      co_await Offload(before);
    }
    KVTRIE_CO_RETURN_IF_ERROR(co_await Send(plan));
    for (const auto& hook : hooks_) {
      const auto after = [&] { return hook->AfterSend(); };
      KVTRIE_CO_RETURN_IF_ERROR(co_await Offload(after));
    }
    co_return Status();
  }

  Task<Status> Send(const WritePlan& plan) {
    Readiness* const readiness = write_->supply.readiness;
    v1::WriteTerms terms = Terms();
    terms.set_hand_off(readiness != nullptr);
    if (!context_->shard->whole()) {
      terms.set_write_id(write_->request->write_id);
    } else if (readiness != nullptr) {
      terms.set_write_id(RandomId());
    }
    std::span<const SegmentWrite> segment_writes = plan.segment_writes;
    ReplicaStreams streams(*context_, segment_writes, std::move(terms), deadline_, readiness);
    RepairReplicas();
    Status cut;
    if (readiness != nullptr) {
      const Result<size_t> kept = co_await streams.Announce();
      // An older node takes no announcement until it has the profile.
      if (kept.status().code() == Code::kNotFound) co_await UploadProfile(streams);
      KVTRIE_CO_RETURN_IF_ERROR(kept.status());
      if (*kept < segment_writes.size()) {
        cut = Error(Code::kExhausted, "the nodes have no room for the hand-off past token ",
                    segment_writes[*kept].key.begin);
        // Rows are of no use without the state or the windowed rows that come last.
        if (*kept == 0 || context_->geometry->has_state()) co_return cut;
      }
      segment_writes = segment_writes.first(*kept);
      readiness->Announce(plan.unreachable.ok() && cut.ok());
    }
    // Only now, since it may take longer than a reader waits for the announcement.
    co_await UploadProfile(streams);
    PutPipeline pipeline(*context_, segment_writes, streams, write_->supply, deadline_);
    Status sent = co_await pipeline.Run();
    outcome_.bytes += streams.bytes();
    co_return sent.ok() ? cut : sent;
  }

  // Gives the owners what they lack of the placement ranges that are stored.
  void RepairReplicas() const {
    Repairs repairs;
    const auto add = [&repairs](const BlockLocations& locations, const KeyChain& keys) {
      for (const PlacementRange& placement : locations.placements) {
        if (placement.needs_repair()) repairs.AddFromHolder(placement, placement.PathTo(keys, placement.range.end));
      }
    };
    add(found_.routes->full, write_->keys->full);
    if (write_->keys->windowed) add(found_.routes->windowed, *write_->keys->windowed);
    Count(*context_->counters->repairs, repairs.Send());
  }

  Task<> UploadProfile(ReplicaStreams& streams) const {
    if (!write_->encoder->profile) co_return;
    const ProfileFile& profile = *write_->encoder->profile;
    std::set<SharedNode> without_profile;
    const std::array groups = {&found_.routes->full, &found_.routes->windowed};
    for (const BlockLocations* locations : groups) {
      for (const PlacementRange& placement : locations->placements) {
        for (const Replica& replica : placement.replicas) {
          if (replica.answered && !replica.has_profile) without_profile.insert(replica.node);
        }
      }
    }
    for (const SharedNode& node : without_profile) {
      const auto upload = [&] { return context_->profiles->Upload(profile, node->channel(), deadline_); };
      const Status uploaded = co_await Offload(upload);
      if (!uploaded.ok()) streams.Fail(node, uploaded);
    }
  }

  Task<Outcome> Succeed(bool sent_any) {
    for (const auto& hook : hooks_) {
      const auto after = [&] { return hook->AfterSuccess(); };
      const uint64_t bytes = co_await Offload(after);
      outcome_.bytes += bytes;
    }
    outcome_.tokens = size_;
    if (!sent_any || !context_->geometry->has_state() || !context_->shard->whole()) co_return outcome_;
    // One cache group may have evicted another. This lookup also leaves a state nearer eviction than the rows that it
    // needs.
    outcome_.tokens = 0;
    co_await LookUp();
    if (outcome_.tokens == size_) co_return outcome_;
    outcome_.reason = found_.routes->error;
    if (outcome_.reason.ok())
      outcome_.reason = {Code::kExhausted, "the node did not keep all layers of the prompt at once"};
    co_return outcome_;
  }

  const PipelineContext* context_;
  const PromptWrite* write_;
  const uint32_t size_;
  const LookupOptions lookup_options_;
  const Deadline deadline_;
  std::vector<std::unique_ptr<WriteHook>> hooks_;
  Findings found_;
  Outcome outcome_;
};

}  // namespace

Task<Outcome> WritePrompt(const PipelineContext& context, const PromptWrite& write, Deadline deadline) {
  Writer writer(context, write, deadline);
  co_return co_await writer.Run();
}

}  // namespace kvtrie
