#include "client/lookup/search.h"

namespace kvtrie {

void Search::AddRows(const KeyChain& keys) {
  if (paths_.empty()) paths_.reserve(size_t{2} * keys.blocks());
  for (uint32_t index = 0; index < keys.blocks(); ++index) {
    const TokenRange range = keys.Block(index);
    Block block = {&keys, range, Ask(BlockPath::To(keys, range.end))};
    // A writer cannot go on from what that lists, since it lies in another leg.
    if (range.size() >= kLinkTokens && !question_.writes()) {
      block.listing = Ask(BlockPath::ShortLinksAt(keys, range.begin));
    }
    for (const uint32_t split : router_->splits().Inside(keys, range)) {
      block.past_splits.push_back(Ask(BlockPath::PastSplit(keys, {split, range.end})));
    }
    blocks_.push_back(std::move(block));
  }
  EndStrand(keys, false);
}

void Search::EndStrand(const KeyChain& keys, bool states) {
  PathOrigin origin = {.strand = static_cast<uint32_t>(origins_.size()), .tokens = keys.size(), .state = states};
  for (size_t summed = 0; origins_.size() < paths_.size(); origins_.push_back(origin)) {
    const size_t end = std::min<size_t>(paths_[origins_.size()].range.end, question_.log_probs.size());
    for (; summed < end; ++summed) origin.log_probability += question_.log_probs[summed];
  }
}

void Search::AddPath(const BlockPath& path) { loose_paths_.push_back(Ask(path)); }

size_t Search::Ask(const BlockPath& path) {
  paths_.push_back(path);
  return paths_.size() - 1;
}

void Search::Run(Deadline deadline) {
  for (size_t asked = 0; asked < paths_.size();) {
    const std::span<const PathOrigin> origins =
        std::span(origins_).first(origins_.size() == paths_.size() ? paths_.size() : 0);
    rounds_.push_back({asked, Survey::Take(*router_, std::span(paths_).subspan(asked), question_, deadline, origins)});
    asked = paths_.size();
    for (Block& block : blocks_) AskPastNewSplit(block);
  }
}

void Search::AskPastNewSplit(Block& block) {
  for (uint32_t split = SplitOf(block.first_leg); split != 0;) {
    if (const std::optional<size_t> next = LegPast(block, split)) {
      split = SplitOf(*next);
      continue;
    }
    router_->splits().Add(*block.keys, split);
    block.past_splits.push_back(Ask(BlockPath::PastSplit(*block.keys, {split, block.range.end})));
    return;
  }
}

std::pair<const Survey*, size_t> Search::Locate(size_t path) const {
  const Round& round = *std::prev(std::ranges::upper_bound(rounds_, path, {}, &Round::first_path));
  return {&round.survey, path - round.first_path};
}

uint32_t Search::SplitOf(size_t path) const {
  const auto [survey, index] = Locate(path);
  const TokenRange range = paths_[path].range;
  uint32_t split = 0;
  for (const Survey::Sighting& sighting : survey->SightingsOf(index)) {
    const BlockMatch* match = survey->MatchOf(sighting);
    if (match == nullptr || !match->split || match->end % kLinkTokens != 0) continue;
    if (range.begin < match->end && match->end < range.end) split = std::max(split, match->end);
  }
  return split;
}

std::optional<size_t> Search::LegPast(const Block& block, uint32_t split) const {
  const auto found =
      std::ranges::find(block.past_splits, split, [this](size_t path) { return paths_[path].range.begin; });
  return found == block.past_splits.end() ? std::nullopt : std::optional(*found);
}

bool Search::ListsAny(size_t handle) const {
  const auto [survey, index] = Locate(handle);
  return std::ranges::any_of(survey->SightingsOf(index), [source = survey](const Survey::Sighting& sighting) {
    const BlockMatch* match = source->MatchOf(sighting);
    return match != nullptr && !match->short_links.empty();
  });
}

Leg Search::LegOf(size_t handle, const KeyChain& keys, TokenRange range) const {
  const auto [survey, index] = Locate(handle);
  Leg leg = {.range = {range.begin, range.begin}, .home = paths_[handle].home, .trouble = survey->TroubleAt(index)};
  leg.holders.reserve(survey->SightingsOf(index).size());
  for (const Survey::Sighting& sighting : survey->SightingsOf(index)) {
    const Survey::Errand& errand = survey->ErrandOf(sighting);
    Holder& holder = leg.holders.emplace_back(Holder{errand.node, range.begin, sighting.owner});
    const BlockMatch* match = survey->MatchOf(sighting);
    if (match == nullptr) continue;
    holder = {std::move(holder.node), match->end, sighting.owner, true, errand.has_profile, match->split};
    // Short links come with no promise: only the client has the tokens to check them with.
    for (const ShortLink& link : match->short_links) {
      if (link.end > holder.end && link.end <= range.end && keys.At(link.end) == link.link) holder.end = link.end;
    }
    if (holder.end > leg.range.end) leg.branches = 0;
    if (holder.end >= leg.range.end) leg.branches = std::max(leg.branches, match->branches);
    leg.range.end = std::max(leg.range.end, holder.end);
  }
  return leg;
}

void Search::AppendLegs(const Block& block, std::vector<Leg>& legs) const {
  const size_t first = legs.size();
  size_t last = first;
  for (std::optional<size_t> path = block.first_leg; path; path = LegPast(block, SplitOf(*path))) {
    const Leg& leg = legs.emplace_back(LegOf(*path, *block.keys, paths_[*path].range));
    // Branches that are older than a split stay before it. A writer leaves even a short one, or they would grow there.
    const uint32_t best = legs[last].range.end;
    const bool leaves = question_.writes() && best < block.range.end && leg.range.begin + kLinkTokens > best;
    if (leg.range.end >= best || leaves) last = legs.size() - 1;
  }
  legs.resize(last + 1);
  for (size_t index = first; index < last; ++index) {
    legs[index].range.end = legs[index + 1].range.begin;
    legs[index].split = true;
  }
  if (block.listing && legs.back().range.end == block.range.begin) {
    Leg listed = LegOf(*block.listing, *block.keys, {block.range.begin, block.range.begin + kLinkTokens - 1});
    listed.trouble = legs.back().trouble;
    if (listed.range.size() > 0) legs.back() = std::move(listed);
  }
}

Trail Search::TakeRows(const KeyChain& keys) {
  Trail trail;
  trail.legs.reserve(keys.blocks());
  for (uint32_t index = 0; index < keys.blocks(); ++index) {
    const Block& block = blocks_[next_block_++];
    AppendLegs(block, trail.legs);
    if (trail.prefix < block.range.begin) continue;
    trail.prefix = trail.legs.back().range.end;
    if (trail.prefix < block.range.end) trail.trouble = trail.legs.back().trouble;
  }
  return trail;
}

Status Search::AnyTrouble() const {
  for (const Round& round : rounds_) KVTRIE_RETURN_IF_ERROR(round.survey.AnyTrouble());
  return {};
}

}  // namespace kvtrie
