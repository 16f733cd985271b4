#include "client/read/reader.h"

#include <algorithm>

#include "client/core/extension.h"
#include "client/lookup/lookup.h"
#include "client/read/fetcher.h"
#include "common/base/coverage.h"

namespace kvtrie {
namespace {

using ReadHooks = std::vector<std::unique_ptr<ReadHook>>;

// The frames of a hand-off come layer by layer, so many segments are open at once.
class RowUnpacker final : public Unpacker {
 public:
  RowUnpacker(const RowRead& read, std::span<const Part> shard, std::vector<const BlockPath*> paths,
              FrameDecoder decoder, const ReadHooks& hooks)
      : read_(&read),
        hooks_(&hooks),
        shard_(shard),
        paths_(std::move(paths)),
        decoder_(std::move(decoder)),
        segments_(paths_.size()),
        loader_(read.make_loader(decoder_)) {
    for (const auto& hook : hooks) loader_ = hook->Wrap(std::move(loader_));
  }

  Task<Result<bool>> Accept(FetchedFrame& fetched) override {
    const auto owns = [&fetched](const auto& hook) { return hook->Owns(fetched.bytes.span); };
    if (!fault_ && std::ranges::none_of(*hooks_, owns)) {
      Status started = co_await StartDecoding(fetched);
      Blame({fetched.path, fetched.segment_id, std::move(started)});
    }
    if (fault_) co_return fault_->status;
    co_return EndOf(fetched.path, &Segment::arrived) == paths_[fetched.path]->range.end;
  }

  Task<Unpacked> Finish(bool sent_all) override {
    co_await loader_->Finish(settle_);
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
    co_return Unpacked{std::move(ends), std::move(fault_), std::move(spoiled)};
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

  Task<Status> StartDecoding(FetchedFrame& fetched) {
    const CacheGroup& cache_group = read_->cache_group;
    const uint32_t stop = std::min(fetched.matched_end, paths_[fetched.path]->range.end);
    Result<VerifiedFrame> frame = VerifiedFrame::VerifyShared(std::move(fetched.bytes), *cache_group.keys, stop);
    KVTRIE_CO_RETURN_IF_ERROR(frame.status());
    const Part part = frame->header().part;
    Segment* segment = Place(fetched, {frame->header().range.begin, frame->usable_end()});
    if (segment == nullptr) co_return Damaged("the frame holds other tokens than its place in the prompt");
    if (!segment->coverage.Add(cache_group.InSegment(part))) {
      co_return Damaged("the frame's layers and heads do not fit the model's");
    }
    Result<std::shared_ptr<const Codec>> codec = co_await decoder_.CodecFor(*frame);
    Blame({fetched.path, fetched.segment_id, codec.status(), /*undecodable=*/true});
    KVTRIE_CO_RETURN_IF_ERROR(codec.status());
    segment->missing_area -= AreaInShard(part);
    ++segment->undecoded;
    if (read_->on_frame) read_->on_frame(part);
    ArrivedFrame arrival = {fetched.path, segment->id, *std::move(codec), *std::move(frame)};
    co_await loader_->Load(arrival, settle_);
    co_return Status();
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
  const ReadHooks* hooks_;
  std::span<const Part> shard_;
  const std::vector<const BlockPath*> paths_;
  const FrameDecoder decoder_;

  std::vector<std::vector<Segment>> segments_;  // For each path, in the order of their tokens.
  std::optional<Fault> fault_;
  const Loader::Settle settle_ = [this](const Settled& settled) { Settle(settled); };
  std::unique_ptr<Loader> loader_;  // Last, since its tasks use the rest.
};

}  // namespace

Task<Outcome> ReadRows(const PipelineContext& context, const RowRead& read, Deadline deadline) {
  const KeyChain& keys = *read.cache_group.keys;
  const std::vector<Part>& held = read.jointly ? context.shard->stage() : context.shard->held();
  const std::vector<Part> shard = read.only ? std::vector{*read.only} : read.cache_group.Clip(held);
  if (shard.empty() || read.range.begin >= read.range.end) co_return Outcome{.tokens = read.range.end};

  // A node finds tokens only by a link that it holds.
  const uint32_t next_link = (read.range.end + kLinkTokens - 1) / kLinkTokens * kLinkTokens;
  const uint32_t end = std::min({next_link, read.locations->prefix, keys.size()});
  FetchJob job = {.streams = read.streams,
                  .arriving = read.arriving,
                  .staging = {read.memory, read.memory && !read.jointly},
                  .stop = read.stop};
  for (const PlacementRange& placement : read.locations->placements) {
    if (placement.range.begin < read.range.begin || placement.range.begin >= end) continue;
    if (read.jointly &&
        placement.range.begin / kBlockTokens % context.shard->tensor_width() != context.shard->tensor_rank())
      continue;
    job.paths.push_back(placement.PathTo(keys, std::min(placement.range.end, end)));
    job.placements.push_back(&placement);
  }
  if (!context.shard->whole() || read.only) {
    for (const Part& part : shard) job.shard.push_back(read.cache_group.InSegment(part));
  }
  ReadHooks hooks;
  for (const auto& extension : context.extensions) {
    if (auto hook = extension->BeginRead(context, read, job.shard, deadline)) hooks.push_back(std::move(hook));
  }
  job.make_unpacker = [&](std::vector<const BlockPath*> paths, NodeClient& node, std::stop_token stop) {
    return std::make_unique<RowUnpacker>(read, shard, std::move(paths),
                                         FrameDecoder(context, node.channel(), deadline, std::move(stop)), hooks);
  };
  Outcome outcome = {.tokens = read.range.begin};
  if (!job.paths.empty()) outcome = co_await Fetch(context, job, deadline);
  for (const auto& hook : hooks) co_await hook->AfterFetch(end, outcome);
  if (read.jointly && (job.paths.empty() || outcome.tokens == job.paths.back().range.end)) outcome.tokens = end;
  outcome.reason = outcome.tokens < read.range.end ? ReasonForPrefix(outcome.tokens, keys, outcome.reason) : Status();
  co_return outcome;
}

}  // namespace kvtrie
