#include "client/lookup/search.h"

namespace kvtrie {

void Search::AddRows(const KeyChain& keys) {
  if (paths_.empty()) paths_.reserve(size_t{2} * keys.blocks());
  for (uint32_t index = 0; index < keys.blocks(); ++index) {
    const TokenRange range = keys.Block(index);
    Block block = {&keys, range, Ask(BlockPath::To(keys, range.end))};
    // A writer cannot go on from what that lists, since it lies in another placement range.
    if (range.size() >= kLinkTokens && !lookup_options_.writes()) {
      block.listing = Ask(BlockPath::ShortLinksAt(keys, range.begin));
    }
    for (const uint32_t split : router_->splits().Inside(keys, range)) {
      block.past_splits.push_back(Ask(BlockPath::PastSplit(keys, {split, range.end})));
    }
    blocks_.push_back(std::move(block));
  }
  EndCacheGroup(keys, false);
}

void Search::EndCacheGroup(const KeyChain& keys, bool states) {
  PathOrigin origin = {.cache_group = static_cast<uint32_t>(origins_.size()), .tokens = keys.size(), .state = states};
  for (size_t summed = 0; origins_.size() < paths_.size(); origins_.push_back(origin)) {
    const size_t end = std::min<size_t>(paths_[origins_.size()].range.end, lookup_options_.log_probs.size());
    for (; summed < end; ++summed) origin.log_probability += lookup_options_.log_probs[summed];
  }
}

void Search::AddPath(const BlockPath& path) { loose_paths_.push_back(Ask(path)); }

size_t Search::Ask(const BlockPath& path) {
  paths_.push_back(path);
  return paths_.size() - 1;
}

Task<> Search::Run(Deadline deadline) {
  for (size_t asked = 0; asked < paths_.size();) {
    const std::span<const PathOrigin> origins =
        std::span(origins_).first(origins_.size() == paths_.size() ? paths_.size() : 0);
    const std::span<const BlockPath> paths = std::span(paths_).subspan(asked);
    LookupFanout fanout = co_await LookupFanout::Take(*router_, paths, lookup_options_, deadline, origins);
    rounds_.push_back({asked, std::move(fanout)});
    asked = paths_.size();
    for (Block& block : blocks_) AskPastNewSplit(block);
  }
}

void Search::AskPastNewSplit(Block& block) {
  for (uint32_t split = SplitOf(block.first_placement); split != 0;) {
    if (const std::optional<size_t> next = PlacementRangePast(block, split)) {
      split = SplitOf(*next);
      continue;
    }
    router_->splits().Add(*block.keys, split);
    block.past_splits.push_back(Ask(BlockPath::PastSplit(*block.keys, {split, block.range.end})));
    return;
  }
}

std::pair<const LookupFanout*, size_t> Search::Locate(size_t path) const {
  const Round& round = *std::prev(std::ranges::upper_bound(rounds_, path, {}, &Round::first_path));
  return {&round.fanout, path - round.first_path};
}

uint32_t Search::SplitOf(size_t path) const {
  const auto [fanout, index] = Locate(path);
  const TokenRange range = paths_[path].range;
  uint32_t split = 0;
  for (const LookupFanout::ReplicaResult& replica_result : fanout->ReplicaResultsOf(index)) {
    const BlockMatch* match = fanout->MatchOf(replica_result);
    if (match == nullptr || !match->split || match->end % kLinkTokens != 0) continue;
    if (range.begin < match->end && match->end < range.end) split = std::max(split, match->end);
  }
  return split;
}

std::optional<size_t> Search::PlacementRangePast(const Block& block, uint32_t split) const {
  const auto found =
      std::ranges::find(block.past_splits, split, [this](size_t path) { return paths_[path].range.begin; });
  return found == block.past_splits.end() ? std::nullopt : std::optional(*found);
}

bool Search::ListsAny(size_t handle) const {
  const auto [fanout, index] = Locate(handle);
  return std::ranges::any_of(fanout->ReplicaResultsOf(index),
                             [source = fanout](const LookupFanout::ReplicaResult& replica_result) {
                               const BlockMatch* match = source->MatchOf(replica_result);
                               return match != nullptr && !match->short_links.empty();
                             });
}

PlacementRange Search::PlacementRangeOf(size_t handle, const KeyChain& keys, TokenRange range) const {
  const auto [fanout, index] = Locate(handle);
  PlacementRange placement = {.range = {range.begin, range.begin},
                              .placement_key = paths_[handle].placement_key,
                              .error = fanout->ErrorAt(index)};
  placement.replicas.reserve(fanout->ReplicaResultsOf(index).size());
  for (const LookupFanout::ReplicaResult& replica_result : fanout->ReplicaResultsOf(index)) {
    const LookupFanout::NodeRequest& node_request = fanout->NodeRequestOf(replica_result);
    Replica& replica = placement.replicas.emplace_back(Replica{node_request.node, range.begin, replica_result.owner});
    const BlockMatch* match = fanout->MatchOf(replica_result);
    if (match == nullptr) continue;
    replica = {std::move(replica.node), match->end, replica_result.owner, true, node_request.has_profile, match->split};
    // Short links come with no promise: only the client has the tokens to check them with.
    for (const ShortLink& link : match->short_links) {
      if (link.end > replica.end && link.end <= range.end && keys.At(link.end) == link.link) replica.end = link.end;
    }
    if (replica.end > placement.range.end) placement.branches = 0;
    if (replica.end >= placement.range.end) placement.branches = std::max(placement.branches, match->branches);
    placement.range.end = std::max(placement.range.end, replica.end);
  }
  return placement;
}

void Search::AppendPlacementRanges(const Block& block, std::vector<PlacementRange>& placements) const {
  const size_t first = placements.size();
  size_t last = first;
  for (std::optional<size_t> path = block.first_placement; path; path = PlacementRangePast(block, SplitOf(*path))) {
    const PlacementRange& placement =
        placements.emplace_back(PlacementRangeOf(*path, *block.keys, paths_[*path].range));
    // Branches that are older than a split stay before it. A writer leaves even a short one, or they would grow there.
    const uint32_t best = placements[last].range.end;
    const bool leaves =
        lookup_options_.writes() && best < block.range.end && placement.range.begin + kLinkTokens > best;
    if (placement.range.end >= best || leaves) last = placements.size() - 1;
  }
  placements.resize(last + 1);
  for (size_t index = first; index < last; ++index) {
    placements[index].range.end = placements[index + 1].range.begin;
    placements[index].split = true;
  }
  if (block.listing && placements.back().range.end == block.range.begin) {
    PlacementRange listed =
        PlacementRangeOf(*block.listing, *block.keys, {block.range.begin, block.range.begin + kLinkTokens - 1});
    listed.error = placements.back().error;
    if (listed.range.size() > 0) placements.back() = std::move(listed);
  }
}

BlockLocations Search::TakeRows(const KeyChain& keys) {
  BlockLocations locations;
  locations.placements.reserve(keys.blocks());
  for (uint32_t index = 0; index < keys.blocks(); ++index) {
    const Block& block = blocks_[next_block_++];
    AppendPlacementRanges(block, locations.placements);
    if (locations.prefix < block.range.begin) continue;
    locations.prefix = locations.placements.back().range.end;
    if (locations.prefix < block.range.end) locations.error = locations.placements.back().error;
  }
  return locations;
}

Status Search::AnyError() const {
  for (const Round& round : rounds_) KVTRIE_RETURN_IF_ERROR(round.fanout.AnyError());
  return {};
}

}  // namespace kvtrie
