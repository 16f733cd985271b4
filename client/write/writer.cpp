#include "client/write/writer.h"

#include <set>
#include <utility>

#include "client/extensions/near_duplicates/base_manifest.h"
#include "client/extensions/near_duplicates/near_write.h"
#include "client/write/put_pipeline.h"
#include "common/base/random_id.h"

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
    if (context.near_duplicates) near_.emplace(context, write, lookup_options_, deadline);
  }

  Outcome Run() {
    LookUp();
    SplitCrowdedBlocks();
    for (int attempt = 1;; ++attempt) {
      WritePlan plan = PlanWrite(*context_, *write_, found_);
      if (near_) near_->Shrink(plan.segment_writes);
      Status shipped = Ship(plan);
      if (near_ && shipped.ok()) shipped = near_->KeepBases();
      outcome_.reason = shipped.ok() ? plan.unreachable : shipped;
      if (outcome_.reason.ok()) return Succeed(!plan.segment_writes.empty());
      const bool cancelled = write_->readiness != nullptr && write_->readiness->cancelled();
      if (shipped.code() == Code::kDeadlineExceeded || plan.segment_writes.empty() || cancelled) return outcome_;
      LookUp();  // If only to count what the nodes did take.
      if (attempt == kAttempts || !WorthAnotherTry(shipped)) return outcome_;
    }
  }

 private:
  void LookUp() {
    found_ = (near_ ? near::ClaimWithBases : Claim)(*context_, *write_->keys, lookup_options_, deadline_);
    outcome_.tokens = std::max(found_.longest(), found_.routes->error.ok() ? 0 : outcome_.tokens);
  }

  // The other ranks would not start over with this one.
  [[nodiscard]] bool WorthAnotherTry(const Status& failure) const {
    return context_->shard->whole() && (failure.code() == Code::kNotFound || failure.code() == Code::kUnavailable);
  }

  // If that fails, the prompt becomes one more branch.
  void SplitCrowdedBlocks() {
    const std::vector<SegmentWrite> split_markers = PlanSplitMarkers(*write_->keys, *found_.routes);
    if (split_markers.empty()) return;
    PutPipeline pipeline(*context_, split_markers, PlainTerms(), deadline_);
    if (pipeline.Send(nullptr, nullptr).ok()) static_cast<void>(pipeline.Finish());
    outcome_.bytes += pipeline.bytes();
    LookUp();
  }

  [[nodiscard]] v1::WriteTerms PlainTerms() const {
    v1::WriteTerms terms;
    *terms.mutable_model() = context_->label;
    terms.set_ttl_milliseconds(static_cast<uint64_t>(lookup_options_.ttl.count()));
    return terms;
  }

  Status Ship(const WritePlan& plan) {
    Readiness* const readiness = write_->readiness;
    v1::WriteTerms terms = PlainTerms();
    terms.set_hand_off(readiness != nullptr);
    if (!context_->shard->whole()) {
      terms.set_write_id(write_->request->write_id);
    } else if (readiness != nullptr) {
      terms.set_write_id(RandomId());
    }
    PutPipeline pipeline(*context_, plan.segment_writes, std::move(terms), deadline_);
    TendReplicas(pipeline);
    if (readiness != nullptr) {
      KVTRIE_RETURN_IF_ERROR(pipeline.Announce());
      readiness->Announce(plan.unreachable.ok());
    }
    Status sent = pipeline.Send(readiness, write_->batches);
    outcome_.bytes += pipeline.bytes();
    if (sent.code() == Code::kDeadlineExceeded) return sent;
    const Status finished = pipeline.Finish();
    return sent.ok() ? finished : sent;
  }

  // Gives the owners the profile, and what they lack of the placement ranges that are stored.
  void TendReplicas(PutPipeline& pipeline) const {
    std::set<SharedNode> without_profile;
    Repairs repairs;
    const auto tend = [&](const BlockLocations& locations, const KeyChain& keys) {
      for (const PlacementRange& placement : locations.placements) {
        for (const Replica& replica : placement.replicas) {
          if (replica.answered && !replica.has_profile) without_profile.insert(replica.node);
        }
        if (!placement.needs_repair()) continue;
        const auto source = std::ranges::find_if(placement.replicas,
                                                 [&placement](const Replica& one) { return placement.HeldBy(one); });
        if (source != placement.replicas.end()) repairs.Add(source->node, placement.PathTo(keys, placement.range.end));
      }
    };
    tend(found_.routes->full, write_->keys->full);
    if (write_->keys->windowed) tend(found_.routes->windowed, *write_->keys->windowed);
    Count(*context_->counters->repairs, repairs.Send());
    if (!write_->encoder->profile) return;
    for (const SharedNode& node : without_profile) {
      const Status uploaded = context_->profiles->Upload(*write_->encoder->profile, node->channel(), deadline_);
      if (!uploaded.ok()) pipeline.Fail(node, uploaded);
    }
  }

  Outcome Succeed(bool sent_any) {
    if (near_) outcome_.bytes += near_->PostSimilarityRecords(PlainTerms());
    outcome_.tokens = size_;
    if (!sent_any || !context_->geometry->has_state() || !context_->shard->whole()) return outcome_;
    // One cache group may have evicted another. This lookup also leaves a state nearer eviction than the rows that it
    // needs.
    outcome_.tokens = 0;
    LookUp();
    if (outcome_.tokens == size_) return outcome_;
    outcome_.reason = found_.routes->error;
    if (outcome_.reason.ok())
      outcome_.reason = {Code::kExhausted, "the node did not keep all layers of the prompt at once"};
    return outcome_;
  }

  const PipelineContext* context_;
  const PromptWrite* write_;
  const uint32_t size_;
  const LookupOptions lookup_options_;
  const Deadline deadline_;
  std::optional<near::NearWrite> near_;
  Findings found_;
  Outcome outcome_;
};

}  // namespace

Outcome WritePrompt(const PipelineContext& context, const PromptWrite& write, Deadline deadline) {
  return Writer(context, write, deadline).Run();
}

}  // namespace kvtrie
