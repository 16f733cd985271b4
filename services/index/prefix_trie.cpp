#include "services/index/prefix_trie.h"

#include <algorithm>
#include <utility>

namespace kvtrie {
namespace {

std::span<const Link> OwnLinks(const SegmentKey& key) { return std::span(key.path.links).last(key.range().links()); }

}  // namespace

bool PrefixTrie::Segment::Holds(const Link& link, uint32_t end) const {
  if (end <= range.begin || end > range.end) return false;
  const uint32_t index = TokenRange{range.begin, end}.links() - 1;
  return range.LinkEnd(index) == end && links[index] == link;
}

PrefixTrie::Segment* PrefixTrie::Find(const Link& link, uint32_t end) const {
  for (const auto* index : {&by_first_link_, &by_last_link_}) {
    const auto found = index->find(link);
    if (found != index->end() && found->second->Holds(link, end)) return found->second;
  }
  return nullptr;
}

PrefixTrie::Reach PrefixTrie::Follow(const BlockPath& path, uint32_t limit) const {
  Reach reach = {nullptr, path.range.begin};
  for (uint32_t index = 0; index < path.links.size() && path.range.LinkEnd(index) <= limit; ++index) {
    const uint32_t end = path.range.LinkEnd(index);
    const bool continues = reach.segment != nullptr && reach.segment->Holds(path.links[index], end);
    Segment* holder = continues ? reach.segment : Find(path.links[index], end);
    if (holder == nullptr) break;
    reach = {holder, end};
  }
  return reach;
}

std::vector<PrefixTrie::Step> PrefixTrie::Walk(const BlockPath& path) const {
  std::vector<Step> steps;
  for (Reach reach = Follow(path, path.range.end); reach.segment != nullptr;
       reach = {reach.segment->parent, reach.segment->range.begin}) {
    steps.push_back({reach.segment->id, reach.end});
  }
  std::ranges::reverse(steps);
  return steps;
}

std::vector<ShortLink> PrefixTrie::ShortLinksAfter(const BlockPath& path, uint32_t position) const {
  std::vector<ShortLink> links;
  const auto shorts = shorts_by_last_full_link_.find(path.FullLinkAt(position));
  if (position == path.range.end || shorts == shorts_by_last_full_link_.end()) return links;
  size_t seen = 0;
  for (const Segment* segment : shorts->second) {
    if (++seen > kMaxShortLinks) break;
    if (segment->range.end < path.range.end) links.push_back({segment->range.end, segment->links.back()});
  }
  return links;
}

bool PrefixTrie::Conflicts(const SegmentKey& key) const {
  const uint32_t first_end = key.range().LinkEnd(0);
  return Follow(key.path, first_end).end == first_end || by_first_link_.contains(OwnLinks(key).front()) ||
         by_last_link_.contains(key.path.links.back());
}

PrefixTrie::Segment* PrefixTrie::Parent(const SegmentKey& key) const {
  if (key.begin % kLinkTokens != 0 || key.begin % kBlockTokens == 0) return Find(key.parent, key.begin);
  const Reach reach = Follow(key.path, key.begin);
  return reach.end == key.begin ? reach.segment : nullptr;
}

EntryId PrefixTrie::ParentOf(const SegmentKey& key) const {
  const Segment* parent = Parent(key);
  return parent == nullptr ? kNoEntry : parent->id;
}

void PrefixTrie::Insert(EntryId id, const SegmentKey& key) {
  const std::span<const Link> links = OwnLinks(key);
  Segment* parent = key.begin % kBlockTokens == 0 ? nullptr : Parent(key);
  Segment& segment =
      segments_[id] = {.id = id, .range = key.range(), .links = {links.begin(), links.end()}, .parent = parent};
  if (parent != nullptr) {
    segment.next_sibling = std::exchange(parent->first_child, &segment);
    if (segment.next_sibling != nullptr) segment.next_sibling->previous_sibling = &segment;
  }
  by_first_link_.emplace(links.front(), &segment);
  by_last_link_.emplace(links.back(), &segment);
  if (segment.ends_short()) {
    segment.last_full_link = key.path.FullLinkAt(segment.range.end);
    std::list<Segment*>& shorts = shorts_by_last_full_link_[segment.last_full_link];
    segment.among_shorts = shorts.insert(shorts.begin(), &segment);
  }
}

std::vector<EntryId> PrefixTrie::Remove(EntryId id) {
  Segment& top = segments_.at(id);
  if (top.next_sibling != nullptr) top.next_sibling->previous_sibling = top.previous_sibling;
  if (top.previous_sibling != nullptr) {
    top.previous_sibling->next_sibling = top.next_sibling;
  } else if (top.parent != nullptr) {
    top.parent->first_child = top.next_sibling;
  }

  std::vector<EntryId> removed = {id};
  for (size_t next = 0; next < removed.size(); ++next) {
    Segment& segment = segments_.at(removed[next]);
    for (const Segment* child = segment.first_child; child != nullptr; child = child->next_sibling)
      removed.push_back(child->id);
    Unlist(segment);
    segments_.erase(removed[next]);
  }
  return removed;
}

void PrefixTrie::Unlist(Segment& segment) {
  by_first_link_.erase(segment.links.front());
  by_last_link_.erase(segment.links.back());
  if (!segment.ends_short()) return;
  const auto shorts = shorts_by_last_full_link_.find(segment.last_full_link);
  shorts->second.erase(segment.among_shorts);
  if (shorts->second.empty()) shorts_by_last_full_link_.erase(shorts);
}

}  // namespace kvtrie
