#include "client/write/write_plan.h"

#include <algorithm>

#include "client/read/state.h"

namespace kvtrie {
namespace {

constexpr uint32_t kBranchesBeforeSplit = 32;

uint32_t EndOfBlock(const KeyChain& keys, const Leg& leg) { return keys.Block(leg.range.begin / kBlockTokens).end; }

// The owners that hold the leg up to where the write begins.
void AddressTo(const Leg& leg, uint32_t begin, Parcel& parcel) {
  for (const Holder& holder : leg.holders) {
    if (!holder.owner || !holder.answered) continue;
    if (holder.end >= begin) {
      parcel.targets.push_back(holder.node);
    } else {
      parcel.leaves_replicas_out = true;
    }
  }
}

class Planner {
 public:
  Planner(const PipelineContext& context, const PromptWrite& write) : context_(&context), write_(&write) {}

  Status AddRows(const Strand& strand, const Trail& trail) {
    for (const Leg& leg : trail.legs) {
      const uint32_t end = EndOfBlock(*strand.keys, leg);
      if (leg.split || leg.range.end == end) continue;
      KVTRIE_RETURN_IF_ERROR(leg.trouble);
      const uint32_t begin = BeginOf(leg);
      if (const uint32_t gap = write_->request->kv.FirstLeftOut(strand.layers, {begin, end}); gap < end)
        return Error(Code::kNotFound, "neither the cluster nor the view has token ", gap);
      // Tokens that came out of a lossy read are stored as they are, so that they gain no more error.
      const uint32_t fresh = std::clamp(write_->request->provenance.decoded_tokens, begin, end);
      AddSegment(strand, leg, {begin, fresh}, context_->fallback);
      AddSegment(strand, leg, {fresh, end}, *write_->encoder);
    }
    return {};
  }

  Status AddState(const Leg& leg) {
    if (leg.range.size() > 0) return {};
    KVTRIE_RETURN_IF_ERROR(leg.trouble);
    AddressTo(leg, 0, parcels_.emplace_back(PackState(*context_, write_->keys->full, write_->request->state)));
    return {};
  }

  std::vector<Parcel> TakeParcels() { return std::move(parcels_); }

 private:
  // Ranks look at different moments, and must cut alike.
  [[nodiscard]] uint32_t BeginOf(const Leg& leg) const {
    return context_->share->whole() ? leg.range.end : leg.range.begin;
  }

  void AddSegment(const Strand& strand, const Leg& leg, TokenRange range, const FrameEncoder& encoder) {
    if (range.size() == 0) return;
    const Geometry& geometry = *context_->geometry;
    Parcel parcel = {.key = {.path = leg.PathTo(*strand.keys, range.end),
                             .begin = range.begin,
                             .parent = strand.keys->At(range.begin),
                             .whole = strand.InSegment(strand.layers),
                             .profile = encoder.profile_hash()}};
    for (const Part& usual : strand.Clip(encoder.codec->Parts(geometry))) {
      for (const Part& own : write_->parts) {
        const Part part = usual.Overlap(own);
        const uint64_t values = geometry.Width(part.layer_begin, part.layer_end) * range.size();
        if (part.area() > 0)
          parcel.pieces.push_back({strand.InSegment(part), part, values * ElementBytes(geometry.dtype)});
      }
    }
    if (parcel.pieces.empty()) return;
    parcel.rows_of = strand.keys;
    parcel.only_copies = encoder.codec->id() == CodecId::kRaw;
    if (write_->batches != nullptr) parcel.order = {&encoder, strand.keys, range};
    parcel.encode = [context = context_, write = write_, keys = strand.keys, range,
                     &encoder](const Parcel::Piece& piece) -> Result<Bytes> {
      const KvSlice slice = {context->geometry, &write->request->kv, piece.in_model, range, keys->tokens()};
      Result<EncodedFrame> frame = encoder.EncodeOr(context->fallback, *keys, slice);
      KVTRIE_RETURN_IF_ERROR(frame.status());
      CountRoute(*context->counters, *frame, encoder, *write->encoder);
      return std::move(frame->bytes);
    };
    AddressTo(leg, BeginOf(leg), parcel);
    parcels_.push_back(std::move(parcel));
  }

  const PipelineContext* context_;
  const PromptWrite* write_;
  std::vector<Parcel> parcels_;
};

void AddSignposts(const KeyChain& keys, const Trail& trail, std::vector<Parcel>& signposts) {
  for (const Leg& leg : trail.legs) {
    const uint32_t fork = leg.range.end;
    if (leg.split || leg.branches < kBranchesBeforeSplit || leg.range.size() == 0 || fork % kLinkTokens != 0 ||
        fork == EndOfBlock(keys, leg)) {
      continue;
    }
    Parcel& parcel = signposts.emplace_back(Parcel{.key = SignpostAt(leg.PathTo(keys, fork), fork)});
    parcel.pieces = {{parcel.key.whole, parcel.key.whole, 1}};
    parcel.encode = [](const Parcel::Piece& /*piece*/) { return Result<Bytes>(Bytes(1)); };
    AddressTo(leg, fork, parcel);
  }
}

}  // namespace

WritePlan PlanWrite(const PipelineContext& context, const PromptWrite& write, const Findings& found) {
  const Geometry& geometry = *context.geometry;
  const PromptKeys& keys = *write.keys;
  const Routes& routes = *found.routes;
  Planner planner(context, write);
  Status unreachable = planner.AddRows(Strand::Full(keys, geometry), routes.full);
  if (unreachable.ok() && found.windowed_rows < keys.full.size()) {
    unreachable = keys.windowed && write.request->state.empty()
                      ? planner.AddRows(Strand::Windowed(*keys.windowed, geometry), routes.windowed)
                      : planner.AddState(routes.states.at(keys.full.size()));
  }
  return {planner.TakeParcels(), std::move(unreachable)};
}

std::vector<Parcel> PlanSignposts(const PromptKeys& keys, const Routes& routes) {
  std::vector<Parcel> signposts;
  AddSignposts(keys.full, routes.full, signposts);
  if (keys.windowed) AddSignposts(*keys.windowed, routes.windowed, signposts);
  return signposts;
}

}  // namespace kvtrie
