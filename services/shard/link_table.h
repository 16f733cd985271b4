#pragma once

#include "common/base/split_table.h"
#include "services/shard/prefix_trie.h"

namespace kvtrie {

// What meets at a link, in whichever placement range. Its owner serialises the calls.
class LinkTable {
 public:
  void Add(TrieNode& node) {
    if (node.range.end % kBlockTokens == 0) by_block_end_.Insert(&node);
    ++branches_.Insert({KeyOf(node.tenant, node.fork()), 0}).second;
  }

  void Remove(TrieNode& node) {
    if (TrieNode* const* end = by_block_end_.Find(&node); end != nullptr && *end == &node) by_block_end_.Erase(&node);
    const LinkTag key = KeyOf(node.tenant, node.fork());
    if (--branches_.Insert({key, 0}).second == 0) branches_.Erase(key);
  }

  // A segment that ends a block with this link, or null.
  [[nodiscard]] TrieNode* BlockEndingIn(TenantNumber tenant, const Link& link) const {
    TrieNode* const* found = by_block_end_.Find(End{tenant, NumberOf(TagOfLink(link))});
    return found == nullptr ? nullptr : *found;
  }

  // How many segments go on from a full link.
  [[nodiscard]] uint32_t BranchesAfter(TenantNumber tenant, const Link& link) const {
    const auto* found = branches_.Find(KeyOf(tenant, TagOfLink(link)));
    return found == nullptr ? 0 : found->second;
  }

 private:
  using End = std::pair<TenantNumber, uint64_t>;

  struct ByEnd {
    using is_transparent = void;

    static End EndOf(const End& end) { return end; }
    static End EndOf(const TrieNode* node) { return {node->tenant, NumberOf(node->last_link())}; }

    size_t operator()(const auto& key) const { return absl::HashOf(EndOf(key)); }
    bool operator()(const auto& one, const auto& other) const { return EndOf(one) == EndOf(other); }
  };

  // The seed of the hash is secret, so that no tenant can ask for another's links.
  static LinkTag KeyOf(TenantNumber tenant, const LinkTag& link) {
    const uint64_t hash = absl::HashOf(tenant, NumberOf(link));
    return {static_cast<uint16_t>(hash), static_cast<uint16_t>(hash >> 16), static_cast<uint16_t>(hash >> 32)};
  }

  SplitTable<absl::flat_hash_set<TrieNode*, ByEnd, ByEnd>> by_block_end_;
  SplitTable<absl::flat_hash_map<LinkTag, uint32_t>> branches_;
};

}  // namespace kvtrie
