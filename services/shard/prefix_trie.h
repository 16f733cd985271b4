// Segments, arranged by the prefixes that they continue.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <memory>
#include <vector>

#include "common/base/result.h"
#include "common/keys/segment_key.h"
#include "services/shard/link_tag.h"

namespace kvtrie {

// A node's name for a tenant, until it stops.
using TenantNumber = uint32_t;

// A segment's place in a trie. Only the trie changes it.
struct TrieNode {
  struct Neighbours {
    TrieNode* next = nullptr;
    TrieNode* previous = nullptr;
  };

  struct Relatives {
    TrieNode* parent = nullptr;  // Null at the start of a placement range.
    TrieNode* first_child = nullptr;
    Neighbours siblings;
    Neighbours shorts;
    std::optional<Link> short_link;  // That it ends in, if a longer prompt can reach it.
  };

  std::unique_ptr<Relatives> relatives;  // Most segments are whole blocks, and have none.
  Link placement_key{};
  TokenRange range;
  TenantNumber tenant = 0;
  uint8_t placement_link = 0;  // The link of its block with which its placement range begins.
  uint8_t shared = 0;          // How many of its links other segments held already.
  LinkTag before{};            // The last full link at or before range.begin.
  std::array<LinkTag, kBlockLinks> links{};

  [[nodiscard]] TrieNode* parent() const { return relatives ? relatives->parent : nullptr; }
  [[nodiscard]] TrieNode* first_child() const { return relatives ? relatives->first_child : nullptr; }
  [[nodiscard]] const LinkTag& last_link() const { return links[range.links() - 1]; }
  [[nodiscard]] const LinkTag& LinkBefore(size_t index) const { return index == 0 ? before : links[index - 1]; }

  // The link by which a walk finds it, and the one before that.
  [[nodiscard]] const LinkTag& entrance() const { return links[shared]; }
  [[nodiscard]] const LinkTag& fork() const { return LinkBefore(shared); }
};

// Each placement range of each tenant is a trie of its own, so that placement ranges can be lost, healed and placed one
// by one. It owns no node. Its owner lets no call run beside one that changes it.
class PrefixTrie {
 public:
  // How many short links a match lists. A prompt that ends in an older one finds it by asking for exactly that.
  static constexpr size_t kMaxShortLinks = 64;

  // A segment, and the token up to which it is read for the path that was asked for.
  struct Step {
    TrieNode* segment = nullptr;
    uint32_t end = 0;  // Zero for a segment that only leads to a later one, which holds those tokens too.
  };

  // Whether a segment may be stored although another holds its first links. A writer that can try again may not.
  enum class Overlap : uint8_t { kRefused, kAllowed };

  // A walk waits for main memory twice: for the table, and for its first segment. With these, many walks' waits
  // overlap. The second reads no segment, so it may name another.
  void PrefetchTable(TenantNumber tenant, const BlockPath& path) const;
  [[nodiscard]] const TrieNode* LikelyFirst(TenantNumber tenant, const BlockPath& path) const;

  // Appends the segments that lead to the longest stored prefix of `path`, and returns the end of that.
  uint32_t Walk(TenantNumber tenant, const BlockPath& path, std::vector<Step>& steps) const;

  // What goes on from `end`, where a walk ended.
  [[nodiscard]] BlockMatch MatchAt(TenantNumber tenant, const BlockPath& path, uint32_t end) const;
  [[nodiscard]] TrieNode* SplitMarkerAt(TenantNumber tenant, const BlockPath& path, uint32_t end) const;

  // The segment of its placement range that holds the token before `key`'s first, or null.
  [[nodiscard]] TrieNode* ParentOf(TenantNumber tenant, const SegmentKey& key) const;

  // False, inserting nothing, if others hold its links. It fails if the segment before it in its placement range is
  // missing.
  Result<bool> Insert(TrieNode& node, TenantNumber tenant, const SegmentKey& key, Overlap overlap);

  // A segment and those that continue it in its placement range, parents first.
  static std::vector<TrieNode*> Subtree(TrieNode& top);

  // The segment must have no children.
  void Remove(TrieNode& node);

 private:
  // A link in one placement range.
  struct Place {
    TenantNumber tenant = 0;
    const Link* placement_key = nullptr;
    LinkTag link{};

    [[nodiscard]] uint64_t Mixed() const;
  };

  struct AnyWithHashOf : Place {};

  struct ByEntrance {
    using is_transparent = void;

    size_t operator()(const Place& place) const { return place.Mixed(); }
    size_t operator()(const TrieNode* node) const { return (*this)(PlaceOf(*node, node->entrance())); }

    bool operator()(const TrieNode* node, const Place& place) const {
      return node->entrance() == place.link && node->tenant == place.tenant &&
             node->placement_key == *place.placement_key;
    }
    bool operator()(const TrieNode* one, const TrieNode* other) const {
      return (*this)(one, PlaceOf(*other, other->entrance()));
    }
    bool operator()(const TrieNode* /*node*/, const AnyWithHashOf& /*place*/) const { return true; }
  };

  // What goes on from one full link. Segments that begin their placement range are no branches.
  struct Fork {
    uint32_t branches = 0;
    TrieNode* newest_short = nullptr;
  };

  struct Reach {
    TrieNode* segment = nullptr;
    uint32_t end = 0;
  };

  static Place PlaceOf(const TrieNode& node, const LinkTag& link) { return {node.tenant, &node.placement_key, link}; }

  [[nodiscard]] Reach Follow(TenantNumber tenant, const BlockPath& path) const;
  [[nodiscard]] TrieNode* Enter(TenantNumber tenant, const LinkTag& link, uint32_t end, const BlockPath& path) const;
  Fork& ForkAt(const TrieNode& node, const LinkTag& link) { return forks_[PlaceOf(node, link).Mixed()]; }
  void ForgetIfBare(const TrieNode& node, const LinkTag& link);

  absl::flat_hash_set<TrieNode*, ByEntrance, ByEntrance> by_entrance_;
  absl::flat_hash_map<uint64_t, Fork> forks_;
};

}  // namespace kvtrie
