#include "services/shard/prefix_trie.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvtrie {
namespace {

// Not LinkHash, which is the same for a link and its split marker.
uint64_t HeadOf(const Link& link) { return std::bit_cast<std::array<uint64_t, 2>>(link)[0]; }

// The placement key is rotated, since a placement range's first link is often its placement key.
uint64_t InPlacementRange(const Link& link, const Link& placement_key) {
  return HeadOf(link) ^ std::rotl(HeadOf(placement_key), 23);
}

}  // namespace

bool PrefixTrie::Segment::listed_as_short() const {
  return range.end % kLinkTokens != 0 && links.back() != placement_key && links.back() != SplitMarkerLink(before);
}

bool PrefixTrie::Segment::Holds(const Link& link, uint32_t end) const {
  if (end <= range.begin || end > range.end) return false;
  const uint32_t index = TokenRange{range.begin, end}.links() - 1;
  return range.LinkEnd(index) == end && links[index] == link;
}

PrefixTrie::Segment* PrefixTrie::Enter(const Link& link, uint32_t end, const BlockPath& path) const {
  Segment* const* found = by_entrance_.Find(InPlacementRange(link, path.placement_key));
  if (found == nullptr) return nullptr;
  Segment* segment = *found;
  const bool in_placement =
      segment->placement_key == path.placement_key && segment->placement_begin == path.range.begin;
  return in_placement && segment->Holds(link, end) ? segment : nullptr;
}

void PrefixTrie::Prefetch(std::span<const BlockPath> paths) const {
  for (const BlockPath& path : paths) {
    path.range.size() == 0 ? forks_.Prefetch(path.anchor)
                           : by_entrance_.Prefetch(InPlacementRange(path.slots[0], path.placement_key));
  }
  std::vector<const Segment*> tops;
  tops.reserve(paths.size());
  for (const BlockPath& path : paths) {
    if (path.range.size() == 0) continue;
    Segment* const* found = by_entrance_.Find(InPlacementRange(path.slots[0], path.placement_key));
    if (found == nullptr) continue;
    const Segment* top = tops.emplace_back(*found);
    __builtin_prefetch(&top->id);
    __builtin_prefetch(static_cast<const void*>(&top->parent));
  }
  for (const Segment* top : tops) {
    __builtin_prefetch(&top->links.front());
    __builtin_prefetch(&top->links.back());
  }
}

PrefixTrie::Reach PrefixTrie::Follow(const BlockPath& path) const {
  Reach reach = {nullptr, path.range.begin};
  const uint32_t links = path.range.links();
  for (uint32_t index = 0; index < links; ++index) {
    const uint32_t end = path.range.LinkEnd(index);
    const bool continues = reach.segment != nullptr && reach.segment->Holds(path.slots[index], end);
    Segment* replica = continues ? reach.segment : Enter(path.slots[index], end, path);
    if (replica == nullptr && reach.segment == nullptr) break;
    // One that goes on from a short link may have outlived those that held its first links.
    if (replica == nullptr) continue;
    reach = {replica, end};
    // A link stands for all that come before it.
    if (!continues && replica->Holds(path.slots[links - 1], path.range.end)) return {replica, path.range.end};
  }
  return reach;
}

uint32_t PrefixTrie::Walk(const BlockPath& path, std::vector<Step>& steps) const {
  const Reach reach = Follow(path);
  const auto first = std::ssize(steps);
  uint32_t needed = reach.end;
  for (const Segment* segment = reach.segment; segment != nullptr; segment = segment->parent) {
    steps.push_back({segment->id, segment->range.begin < needed ? needed : 0});
    needed = std::min(needed, segment->range.begin);
  }
  std::reverse(steps.begin() + first, steps.end());
  return reach.end;
}

BlockMatch PrefixTrie::MatchAt(const BlockPath& path, uint32_t end) const {
  BlockMatch match = {.end = end};
  const bool only_lists = path.range.size() == 0;
  if (end == path.range.end && !only_lists) return match;
  if (end > path.range.begin) {
    const Reach reach = Follow(path);
    if (reach.end == end && reach.segment->range.end > end) ++match.branches;
  }
  const Fork* fork = forks_.Find(path.FullLinkAt(end));
  if (fork == nullptr) return match;
  if (end > path.range.begin) {
    match.branches += fork->branches;
    match.split = SplitMarkerAt(path, end) != kNoEntry;
  }
  const Segment* segment = fork->newest_short;
  for (size_t seen = 0; segment != nullptr && seen < kMaxShortLinks; ++seen, segment = segment->shorts.next) {
    const bool follows = segment->range.end / kLinkTokens == end / kLinkTokens;
    if (follows && segment->placement_key == path.placement_key &&
        (only_lists || segment->range.end < path.range.end)) {
      match.short_links.push_back({segment->range.end, segment->links.back()});
    }
  }
  return match;
}

EntryId PrefixTrie::SplitMarkerAt(const BlockPath& path, uint32_t end) const {
  const Segment* split_marker = Enter(SplitMarkerLink(path.FullLinkAt(end)), end + 1, path);
  return split_marker == nullptr ? kNoEntry : split_marker->id;
}

uint32_t PrefixTrie::BranchesAfter(const Link& link) const {
  const Fork* fork = forks_.Find(link);
  return fork == nullptr ? 0 : fork->branches;
}

PrefixTrie::Segment* PrefixTrie::ParentInPlacementRange(const SegmentKey& key) const {
  const Reach reach = Follow(key.path.CutAt(key.begin, key.parent));
  return reach.end == key.begin ? reach.segment : nullptr;
}

EntryId PrefixTrie::ParentOf(const SegmentKey& key) const {
  if (const Segment* parent = ParentInPlacementRange(key)) return parent->id;
  Segment* const* before = by_block_end_.Find(HeadOf(key.parent));
  return before == nullptr ? kNoEntry : (*before)->id;
}

Result<bool> PrefixTrie::Insert(EntryId id, const SegmentKey& key, Overlap overlap) {
  const Reach held = Follow(key.path);
  const bool overlaps = held.end > key.begin;
  if (held.end == key.path.range.end || (overlaps && overlap == Overlap::kRefused)) return false;
  // Only the segment that ends in a short link leads up to it.
  Segment* parent = overlaps && key.begin % kLinkTokens == 0 ? held.segment : ParentInPlacementRange(key);
  if (parent == nullptr && key.begin != key.path.range.begin) {
    return Error(Code::kNotFound, "the tokens before token ", key.begin, " are no longer stored");
  }
  const std::span<const Link> links = key.own_links();
  const uint32_t shared = overlaps ? held.end / kLinkTokens - key.begin / kLinkTokens : 0;
  Segment*& entrance = by_entrance_[InPlacementRange(links[shared], key.path.placement_key)];
  if (entrance != nullptr) return false;

  Segment& segment = segments_[id] = {.id = id,
                                      .range = key.range(),
                                      .placement_key = key.path.placement_key,
                                      .before = key.path.FullLinkAt(key.begin),
                                      .links = {links.begin(), links.end()},
                                      .shared = shared,
                                      .placement_begin = key.path.range.begin,
                                      .parent = parent};
  entrance = &segment;
  if (parent != nullptr) Prepend(parent->first_child, segment, &Segment::siblings);
  if (segment.range.end % kBlockTokens == 0) {
    if (Segment*& end = by_block_end_[HeadOf(links.back())]; end == nullptr) end = &segment;
  }
  ++forks_[segment.LinkBefore(shared)].branches;
  if (segment.listed_as_short()) {
    Prepend(forks_[segment.LinkBefore(links.size() - 1)].newest_short, segment, &Segment::shorts);
  }
  return true;
}

std::vector<EntryId> PrefixTrie::Subtree(EntryId id) const {
  std::vector<EntryId> ids = {id};
  for (size_t next = 0; next < ids.size(); ++next) {
    for (const Segment* child = segments_.at(ids[next]).first_child; child != nullptr; child = child->siblings.next) {
      ids.push_back(child->id);
    }
  }
  return ids;
}

void PrefixTrie::Remove(EntryId id) {
  Segment& segment = segments_.at(id);
  if (segment.parent != nullptr) Detach(segment.parent->first_child, segment, &Segment::siblings);
  by_entrance_.Erase(InPlacementRange(segment.entrance(), segment.placement_key));
  if (Segment* const* end = by_block_end_.Find(HeadOf(segment.links.back())); end != nullptr && *end == &segment)
    by_block_end_.Erase(HeadOf(segment.links.back()));
  if (segment.listed_as_short()) {
    const Link& fork = segment.LinkBefore(segment.links.size() - 1);
    Detach(forks_.at(fork).newest_short, segment, &Segment::shorts);
    ForgetIfBare(fork);
  }
  --forks_.at(segment.LinkBefore(segment.shared)).branches;
  ForgetIfBare(segment.LinkBefore(segment.shared));
  segments_.Erase(id);
}

SegmentKey PrefixTrie::KeyOf(EntryId id) const {
  const Segment& own = segments_.at(id);
  const Segment* top = &own;
  while (top->parent != nullptr) top = top->parent;
  SegmentKey key = {.path = {{top->range.begin, own.range.end}, own.placement_key, top->before},
                    .begin = own.range.begin,
                    .parent = own.range.begin % kLinkTokens == 0 ? own.before : own.parent->links.back()};
  // Each segment fills the slots that those after it have left.
  uint32_t unfilled = key.path.range.links();
  for (const Segment* segment = &own; segment != nullptr; segment = segment->parent) {
    const uint32_t first = (segment->range.begin - top->range.begin) / kLinkTokens;
    for (; unfilled > first; --unfilled) key.path.slots[unfilled - 1] = segment->links.at(unfilled - 1 - first);
  }
  return key;
}

void PrefixTrie::ForgetIfBare(const Link& fork) {
  if (const Fork& found = forks_.at(fork); found.branches == 0 && found.newest_short == nullptr) forks_.Erase(fork);
}

void PrefixTrie::Prepend(Segment*& first, Segment& segment, Neighbours Segment::* list) {
  if (first != nullptr) (first->*list).previous = &segment;
  (segment.*list).next = std::exchange(first, &segment);
}

void PrefixTrie::Detach(Segment*& first, Segment& segment, Neighbours Segment::* list) {
  const auto [next, previous] = segment.*list;
  if (next != nullptr) (next->*list).previous = previous;
  (previous != nullptr ? (previous->*list).next : first) = next;
}

}  // namespace kvtrie
