#include "client/read/reader.h"

#include <algorithm>

#include "client/extensions/near_duplicates/base_cache.h"
#include "client/extensions/near_duplicates/base_manifest.h"
#include "client/lookup/lookup.h"
#include "client/read/fetcher.h"
#include "common/base/coverage.h"

namespace kvtrie {
namespace {

// The frames of a hand-off come layer by layer, so many segments are open at once.
class RowUnpacker final : public Unpacker {
 public:
  RowUnpacker(const RowRead& read, std::span<const Part> shard, std::vector<const BlockPath*> paths,
              FrameDecoder decoder, near::BaseCache& bases)
      : read_(&read),
        shard_(shard),
        paths_(std::move(paths)),
        decoder_(std::move(decoder)),
        segments_(paths_.size()),
        loader_(read.make_loader(decoder_)) {
    // A team cannot decode residuals, so its ranks come back for those one by one.
    if (!read.jointly) loader_ = bases.Before(std::move(loader_));
  }

  Result<bool> Accept(const FetchedFrame& fetched) override {
    if (!fault_ && !near::IsBaseManifest(fetched.bytes))
      Blame({fetched.path, fetched.segment_id, StartDecoding(fetched)});
    if (fault_) return fault_->status;
    return EndOf(fetched.path, &Segment::arrived) == paths_[fetched.path]->range.end;
  }

  Unpacked Finish(bool sent_all) override {
    loader_->Finish(settle_);
    std::vector<uint32_t> ends(paths_.size());
    std::vector<uint32_t> spoiled(paths_.size(), UINT32_MAX);
    for (uint32_t path = 0; path < paths_.size(); ++path) {
      ends[path] = EndOf(path, &Segment::decoded);
      for (const Segment& segment : segments_[path]) {
        if (!segment.decoded()) spoiled[path] = std::min(spoiled[path], segment.usable.begin);
        if (sent_all && !segment.arrived())
          Blame({path, segment.id, Damaged("a segment lacks some of its layers or heads")});
      }
    }
    return {std::move(ends), std::move(fault_), std::move(spoiled)};
  }

 private:
  struct Segment {
    uint64_t id = 0;
    TokenRange usable;
    Coverage coverage;
    uint64_t missing_area = 0;  // Of the share.
    uint32_t undecoded = 0;     // Frames.

    [[nodiscard]] bool arrived() const { return missing_area == 0; }
    [[nodiscard]] bool decoded() const { return arrived() && undecoded == 0; }
  };

  Status StartDecoding(const FetchedFrame& fetched) {
    const CacheGroup& cache_group = read_->cache_group;
    const uint32_t stop = std::min(fetched.matched_end, paths_[fetched.path]->range.end);
    Result<VerifiedFrame> frame = VerifiedFrame::Verify(fetched.bytes, *cache_group.keys, stop);
    KVTRIE_RETURN_IF_ERROR(frame.status());
    const Part part = frame->header().part;
    Segment* segment = Place(fetched, {frame->header().range.begin, frame->usable_end()});
    if (segment == nullptr) return Damaged("the frame holds other tokens than its place in the prompt");
    if (!segment->coverage.Add(cache_group.InSegment(part))) {
      return Damaged("the frame's layers and heads do not fit the model's");
    }
    Result<std::shared_ptr<const Codec>> codec = decoder_.CodecFor(frame->header());
    Blame({fetched.path, fetched.segment_id, codec.status(), /*undecodable=*/true});
    KVTRIE_RETURN_IF_ERROR(codec.status());
    segment->missing_area -= AreaInShard(part);
    ++segment->undecoded;
    loader_->Load({fetched.path, segment->id, *std::move(codec), *std::move(frame)}, settle_);
    return {};
  }

  // Null unless the tokens lie in the frame's path, and are those of its segment alone.
  Segment* Place(const FetchedFrame& fetched, TokenRange usable) {
    std::vector<Segment>& segments = segments_[fetched.path];
    if (usable.end != fetched.matched_end || usable.begin < paths_[fetched.path]->range.begin) return nullptr;
    if (const auto known = std::ranges::find(segments, fetched.segment_id, &Segment::id); known != segments.end()) {
      return known->usable == usable ? &*known : nullptr;
    }
    const auto next = std::ranges::find_if(segments, [&](const Segment& one) { return one.usable.end > usable.begin; });
    if (next != segments.end() && next->usable.begin < usable.end) return nullptr;
    const Part& layers = read_->cache_group.layers;
    return &*segments.insert(
        next, {fetched.segment_id, usable, Coverage(read_->cache_group.InSegment(layers)), AreaInShard(layers)});
  }

  [[nodiscard]] uint64_t AreaInShard(const Part& part) const {
    uint64_t area = 0;
    for (const Part& held : shard_) area += held.Overlap(part).area();
    return area;
  }

  [[nodiscard]] uint32_t EndOf(uint32_t path, bool (Segment::*counts)() const) const {
    uint32_t end = paths_[path]->range.begin;
    for (const Segment& segment : segments_[path]) {
      if (segment.usable.begin == end && (segment.*counts)()) end = segment.usable.end;
    }
    return end;
  }

  void Settle(const Settled& decoded) {
    Blame({decoded.path, decoded.segment_id, decoded.status, /*undecodable=*/true});
    if (decoded.status.ok()) --std::ranges::find(segments_[decoded.path], decoded.segment_id, &Segment::id)->undecoded;
  }

  void Blame(Fault fault) {
    if (!fault.status.ok() && (!fault_ || fault.path < fault_->path)) fault_ = std::move(fault);
  }

  const RowRead* read_;
  std::span<const Part> shard_;
  const std::vector<const BlockPath*> paths_;
  const FrameDecoder decoder_;

  std::vector<std::vector<Segment>> segments_;  // For each path, in the order of their tokens.
  std::optional<Fault> fault_;
  const Loader::Settle settle_ = [this](const Settled& settled) { Settle(settled); };
  std::unique_ptr<Loader> loader_;  // Last, since its tasks use the rest.
};

}  // namespace

Outcome ReadRows(const PipelineContext& context, const RowRead& read, Deadline deadline) {
  const KeyChain& keys = *read.cache_group.keys;
  const std::vector<Part> shard = read.cache_group.Clip(read.jointly ? context.shard->stage() : context.shard->held());
  if (shard.empty() || read.range.begin >= read.range.end) return {.tokens = read.range.end};

  // A node finds tokens only by a link that it holds.
  const uint32_t next_link = (read.range.end + kLinkTokens - 1) / kLinkTokens * kLinkTokens;
  const uint32_t end = std::min({next_link, read.locations->prefix, keys.size()});
  FetchJob job = {.arriving = read.arriving, .stop = read.stop};
  for (const PlacementRange& placement : read.locations->placements) {
    if (placement.range.begin < read.range.begin || placement.range.begin >= end) continue;
    if (read.jointly &&
        placement.range.begin / kBlockTokens % context.shard->tensor_width() != context.shard->tensor_rank())
      continue;
    job.paths.push_back(placement.PathTo(keys, std::min(placement.range.end, end)));
    job.placements.push_back(&placement);
  }
  if (!context.shard->whole()) {
    for (const Part& part : shard) job.shard.push_back(read.cache_group.InSegment(part));
  }
  near::BaseCache bases(context, job.shard, deadline);
  job.make_unpacker = [&](std::vector<const BlockPath*> paths, NodeClient& node, std::stop_token stop) {
    return std::make_unique<RowUnpacker>(read, shard, std::move(paths),
                                         FrameDecoder(context, node.channel(), deadline, std::move(stop)), bases);
  };
  Outcome outcome = job.paths.empty() ? Outcome{.tokens = read.range.begin} : Fetch(context, job, deadline);
  outcome.bytes += bases.fetched_bytes();
  // Something else may have ended the hit earlier, and the residuals up to the orphan are then sound.
  if (const uint32_t sound = std::max(outcome.tokens, bases.first_orphan()); sound < end)
    near::DropResidualsPast(context, read.cache_group, *read.locations, sound, deadline);
  if (read.jointly && (job.paths.empty() || outcome.tokens == job.paths.back().range.end)) outcome.tokens = end;
  outcome.reason = outcome.tokens < read.range.end ? ReasonForPrefix(outcome.tokens, keys, outcome.reason) : Status();
  return outcome;
}

}  // namespace kvtrie
