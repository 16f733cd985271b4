#include "services/shard/prefix_trie.h"

#include <algorithm>
#include <utility>

namespace kvtrie {
namespace {

using Siblings = TrieNode::Neighbours TrieNode::Relatives::*;

// Whether `link`, which ends at token `end`, is one of its links.
bool HoldsLink(const TrieNode& node, const LinkTag& link, uint32_t end) {
  if (end <= node.range.begin || end > node.range.end) return false;
  const uint32_t index = TokenRange{node.range.begin, end}.links() - 1;
  return node.range.LinkEnd(index) == end && node.links[index] == link;
}

uint8_t LinkInBlock(uint32_t token) { return static_cast<uint8_t>(token % kBlockTokens / kLinkTokens); }

TrieNode::Relatives& RelativesOf(TrieNode& node) {
  if (!node.relatives) node.relatives = std::make_unique<TrieNode::Relatives>();
  return *node.relatives;
}

void Prepend(TrieNode*& first, TrieNode& node, Siblings list) {
  if (first != nullptr) (RelativesOf(*first).*list).previous = &node;
  (RelativesOf(node).*list).next = std::exchange(first, &node);
}

void Detach(TrieNode*& first, TrieNode& node, Siblings list) {
  const auto [next, previous] = RelativesOf(node).*list;
  if (next != nullptr) (RelativesOf(*next).*list).previous = previous;
  (previous != nullptr ? (RelativesOf(*previous).*list).next : first) = next;
}

}  // namespace

// The seed of the hash is secret, so that no tenant can aim at another's forks.
uint64_t PrefixTrie::Place::Mixed() const {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(*placement_key);
  return absl::HashOf(tenant, halves[0], halves[1], NumberOf(link));
}

TrieNode* PrefixTrie::Enter(TenantNumber tenant, const LinkTag& link, uint32_t end, const BlockPath& path) const {
  const auto found = by_entrance_.find(Place{tenant, &path.placement_key, link});
  if (found == by_entrance_.end()) return nullptr;
  return (*found)->placement_link == LinkInBlock(path.range.begin) && HoldsLink(**found, link, end) ? *found : nullptr;
}

void PrefixTrie::PrefetchTable(TenantNumber tenant, const BlockPath& path) const {
  by_entrance_.prefetch(Place{tenant, &path.placement_key, TagOfLink(path.slots[0])});
}

const TrieNode* PrefixTrie::LikelyFirst(TenantNumber tenant, const BlockPath& path) const {
#ifndef NDEBUG
  // Abseil then checks that whatever is equal has the same hash.
  if (by_entrance_.capacity() < 64) return nullptr;
#endif
  const auto found = by_entrance_.find(AnyWithHashOf{{tenant, &path.placement_key, TagOfLink(path.slots[0])}});
  return found == by_entrance_.end() ? nullptr : *found;
}

PrefixTrie::Reach PrefixTrie::Follow(TenantNumber tenant, const BlockPath& path) const {
  Reach reach = {nullptr, path.range.begin};
  const uint32_t links = path.range.links();
  for (uint32_t index = 0; index < links; ++index) {
    const uint32_t end = path.range.LinkEnd(index);
    const LinkTag link = TagOfLink(path.slots[index]);
    const bool continues = reach.segment != nullptr && HoldsLink(*reach.segment, link, end);
    TrieNode* const holder = continues ? reach.segment : Enter(tenant, link, end, path);
    if (holder == nullptr && reach.segment == nullptr) break;
    // One that goes on from a short link may have outlived those that held its first links.
    if (holder == nullptr) continue;
    reach = {holder, end};
    // A link stands for all that come before it.
    if (!continues && HoldsLink(*holder, TagOfLink(path.slots[links - 1]), path.range.end))
      return {holder, path.range.end};
  }
  return reach;
}

uint32_t PrefixTrie::Walk(TenantNumber tenant, const BlockPath& path, std::vector<Step>& steps) const {
  const Reach reach = Follow(tenant, path);
  const auto first = std::ssize(steps);
  uint32_t needed = reach.end;
  for (TrieNode* segment = reach.segment; segment != nullptr; segment = segment->parent()) {
    steps.push_back({segment, segment->range.begin < needed ? needed : 0});
    needed = std::min(needed, segment->range.begin);
  }
  std::reverse(steps.begin() + first, steps.end());
  return reach.end;
}

BlockMatch PrefixTrie::MatchAt(TenantNumber tenant, const BlockPath& path, uint32_t end) const {
  BlockMatch match = {.end = end};
  const bool only_lists = path.range.size() == 0;
  if (end == path.range.end && !only_lists) return match;
  if (end > path.range.begin) {
    const Reach reach = Follow(tenant, path);
    if (reach.end == end && reach.segment->range.end > end) ++match.branches;
  }
  const auto fork = forks_.find(Place{tenant, &path.placement_key, TagOfLink(path.FullLinkAt(end))}.Mixed());
  if (fork == forks_.end()) return match;
  if (end > path.range.begin) {
    match.branches += fork->second.branches;
    match.split = SplitMarkerAt(tenant, path, end) != nullptr;
  }
  const TrieNode* node = fork->second.newest_short;
  for (size_t seen = 0; node != nullptr && seen < kMaxShortLinks; ++seen, node = node->relatives->shorts.next) {
    const bool follows = node->range.end / kLinkTokens == end / kLinkTokens;
    if (follows && node->tenant == tenant && node->placement_key == path.placement_key &&
        (only_lists || node->range.end < path.range.end)) {
      match.short_links.push_back({node->range.end, node->relatives->short_link.value_or(Link())});
    }
  }
  return match;
}

TrieNode* PrefixTrie::SplitMarkerAt(TenantNumber tenant, const BlockPath& path, uint32_t end) const {
  return Enter(tenant, TagOfLink(SplitMarkerLink(path.FullLinkAt(end))), end + 1, path);
}

TrieNode* PrefixTrie::ParentOf(TenantNumber tenant, const SegmentKey& key) const {
  const Reach reach = Follow(tenant, key.path.CutAt(key.begin, key.parent));
  return reach.end == key.begin ? reach.segment : nullptr;
}

Result<bool> PrefixTrie::Insert(TrieNode& node, TenantNumber tenant, const SegmentKey& key, Overlap overlap) {
  const Reach held = Follow(tenant, key.path);
  const bool overlaps = held.end > key.begin;
  if (held.end == key.path.range.end || (overlaps && overlap == Overlap::kRefused)) return false;
  // Only the segment that ends in a short link leads up to it.
  TrieNode* const parent = overlaps && key.begin % kLinkTokens == 0 ? held.segment : ParentOf(tenant, key);
  if (parent == nullptr && key.begin != key.path.range.begin) {
    return Error(Code::kNotFound, "the tokens before token ", key.begin, " are no longer stored");
  }
  const std::span<const Link> links = key.own_links();
  const Link& before = key.path.FullLinkAt(key.begin);
  node = {.placement_key = key.path.placement_key,
          .range = key.range(),
          .tenant = tenant,
          .placement_link = LinkInBlock(key.path.range.begin),
          .shared = static_cast<uint8_t>(overlaps ? held.end / kLinkTokens - key.begin / kLinkTokens : 0),
          .before = TagOfLink(before)};
  std::ranges::transform(links, node.links.begin(), TagOfLink);
  if (!by_entrance_.insert(&node).second) return false;

  if (parent != nullptr) {
    RelativesOf(node).parent = parent;
    Prepend(RelativesOf(*parent).first_child, node, &TrieNode::Relatives::siblings);
    ++ForkAt(node, node.fork()).branches;
  }
  if (node.range.end % kLinkTokens != 0 && links.back() != node.placement_key &&
      links.back() != SplitMarkerLink(before)) {
    RelativesOf(node).short_link = links.back();
    Prepend(ForkAt(node, node.LinkBefore(links.size() - 1)).newest_short, node, &TrieNode::Relatives::shorts);
  }
  return true;
}

std::vector<TrieNode*> PrefixTrie::Subtree(TrieNode& top) {
  std::vector<TrieNode*> nodes = {&top};
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (TrieNode* child = nodes[next]->first_child(); child != nullptr; child = child->relatives->siblings.next)
      nodes.push_back(child);
  }
  return nodes;
}

void PrefixTrie::Remove(TrieNode& node) {
  by_entrance_.erase(&node);
  if (!node.relatives) return;
  if (node.relatives->short_link) {
    const LinkTag& last_full = node.LinkBefore(node.range.links() - 1);
    Detach(ForkAt(node, last_full).newest_short, node, &TrieNode::Relatives::shorts);
    ForgetIfBare(node, last_full);
  }
  if (TrieNode* const parent = node.parent()) {
    Detach(parent->relatives->first_child, node, &TrieNode::Relatives::siblings);
    --ForkAt(node, node.fork()).branches;
    ForgetIfBare(node, node.fork());
  }
  node.relatives.reset();
}

void PrefixTrie::ForgetIfBare(const TrieNode& node, const LinkTag& link) {
  const auto fork = forks_.find(PlaceOf(node, link).Mixed());
  if (fork->second.branches == 0 && fork->second.newest_short == nullptr) forks_.erase(fork);
}

}  // namespace kvtrie
