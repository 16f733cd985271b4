// One tenant's segments, arranged by the prefixes that they continue.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include <span>
#include <vector>

#include "common/base/result.h"
#include "common/base/sharded_map.h"
#include "common/keys/segment_key.h"
#include "services/entry_id.h"

namespace kvtrie {

// Each placement range is a trie of its own, so that placement ranges can be lost, healed and placed one by one. Its
// owner serialises the calls.
class PrefixTrie {
 public:
  // How many short links a match lists. A prompt that ends in an older one finds it by asking for exactly that.
  static constexpr size_t kMaxShortLinks = 64;

  // A segment, and the token up to which it is read for the path that was asked for.
  struct Step {
    EntryId segment = kNoEntry;
    uint32_t end = 0;  // Zero for a segment that only leads to a later one, which holds those tokens too.
  };

  // Whether a segment may be stored although another holds its first links. A writer that can try again may not.
  enum class Overlap : uint8_t { kRefused, kAllowed };

  // Has the CPU load what walks along these paths begin with. In a large trie each walk waits for main memory several
  // times, and this makes the waits of all of them overlap.
  void Prefetch(std::span<const BlockPath> paths) const;

  // Appends the segments that lead to the longest stored prefix of `path`, and returns the end of that.
  uint32_t Walk(const BlockPath& path, std::vector<Step>& steps) const;

  // What goes on from `end`, where a walk ended.
  [[nodiscard]] BlockMatch MatchAt(const BlockPath& path, uint32_t end) const;
  [[nodiscard]] EntryId SplitMarkerAt(const BlockPath& path, uint32_t end) const;

  // How many segments go on from a full link, in any placement range.
  [[nodiscard]] uint32_t BranchesAfter(const Link& link) const;

  // The segment that holds the token before `key`'s first, or kNoEntry.
  [[nodiscard]] EntryId ParentOf(const SegmentKey& key) const;

  // False, inserting nothing, if others hold its links. It fails if the segment before it in its placement range is
  // missing.
  Result<bool> Insert(EntryId id, const SegmentKey& key, Overlap overlap);

  // A segment and those that continue it in its placement range, parents first.
  [[nodiscard]] std::vector<EntryId> Subtree(EntryId id) const;

  // The segment must have no children.
  void Remove(EntryId id);

  [[nodiscard]] bool HasChildren(EntryId id) const { return segments_.at(id).first_child != nullptr; }
  [[nodiscard]] bool BeginsPlacementRange(EntryId id) const { return segments_.at(id).parent == nullptr; }
  [[nodiscard]] const Link& PlacementKeyOf(EntryId id) const { return segments_.at(id).placement_key; }
  [[nodiscard]] TokenRange RangeOf(EntryId id) const { return segments_.at(id).range; }

  // The link by which a walk finds it.
  [[nodiscard]] const Link& EntranceOf(EntryId id) const { return segments_.at(id).entrance(); }

  // Without its parts and its profile.
  [[nodiscard]] SegmentKey KeyOf(EntryId id) const;

 private:
  struct Segment;

  struct Neighbours {
    Segment* next = nullptr;
    Segment* previous = nullptr;
  };

  struct Segment {
    EntryId id = kNoEntry;
    TokenRange range;
    Link placement_key{};
    Link before{};  // The last full link at or before range.begin.
    std::vector<Link> links;
    uint32_t shared = 0;  // How many of them other segments held already.
    uint32_t placement_begin = 0;
    Segment* parent = nullptr;  // Null at the start of a placement range.
    Segment* first_child = nullptr;
    Neighbours siblings;
    Neighbours shorts;

    [[nodiscard]] const Link& entrance() const { return links[shared]; }
    [[nodiscard]] const Link& LinkBefore(size_t index) const { return index == 0 ? before : links[index - 1]; }

    // Whether it ends in a short link that a longer prompt can reach.
    [[nodiscard]] bool listed_as_short() const;

    // Whether `link`, which ends at token `end`, is one of its links.
    [[nodiscard]] bool Holds(const Link& link, uint32_t end) const;
  };

  // What goes on from one full link.
  struct Fork {
    uint32_t branches = 0;
    Segment* newest_short = nullptr;
  };

  struct Reach {
    Segment* segment = nullptr;
    uint32_t end = 0;
  };

  [[nodiscard]] Reach Follow(const BlockPath& path) const;
  [[nodiscard]] Segment* Enter(const Link& link, uint32_t end, const BlockPath& path) const;
  [[nodiscard]] Segment* ParentInPlacementRange(const SegmentKey& key) const;
  void ForgetIfBare(const Link& fork);

  static void Prepend(Segment*& first, Segment& segment, Neighbours Segment::* list);
  static void Detach(Segment*& first, Segment& segment, Neighbours Segment::* list);

  ShardedMap<absl::node_hash_map<EntryId, Segment>> segments_;

  // These two go by 64 bits of a link. Links that share them cost a miss at worst, since a walk compares the whole.
  ShardedMap<absl::flat_hash_map<uint64_t, Segment*>> by_entrance_;  // Mixed with the placement key.
  ShardedMap<absl::flat_hash_map<uint64_t, Segment*>> by_block_end_;
  ShardedMap<absl::flat_hash_map<Link, Fork, LinkHash>> forks_;
};

}  // namespace kvtrie
