// One tenant's segments, arranged by the prefixes that they continue.
#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "common/keys/segment_key.h"
#include "services/entry_id.h"

namespace kvtrie {

// Each block is a trie of its own, found by its first link, so that blocks can be lost, healed and placed one by
// one. Its owner serialises the calls.
class PrefixTrie {
 public:
  // How many short links a match lists. A prompt that ends in an older one finds it by asking for exactly that.
  static constexpr size_t kMaxShortLinks = 64;

  // A segment, and the token up to which it agrees with the path that was asked for.
  struct Step {
    EntryId segment = kNoEntry;
    uint32_t end = 0;
  };

  // The segments that hold the longest stored prefix of `path`, from the start of its block.
  [[nodiscard]] std::vector<Step> Walk(const BlockPath& path) const;

  // The short links that go on from `position`, where a walk ended, and that stop before the path does.
  [[nodiscard]] std::vector<ShortLink> ShortLinksAfter(const BlockPath& path, uint32_t position) const;

  // Whether another segment holds the first link of `key` already.
  [[nodiscard]] bool Conflicts(const SegmentKey& key) const;

  // The segment that holds the token before `key`'s first, or kNoEntry.
  [[nodiscard]] EntryId ParentOf(const SegmentKey& key) const;

  // The key must not conflict, and must have a parent unless it starts a block.
  void Insert(EntryId id, const SegmentKey& key);

  // Removes a segment and those that continue it inside its block, and returns them all.
  std::vector<EntryId> Remove(EntryId id);

 private:
  struct Segment {
    EntryId id = kNoEntry;
    TokenRange range;
    std::vector<Link> links;
    Segment* parent = nullptr;  // Null at the start of a block.
    Segment* first_child = nullptr;
    Segment* next_sibling = nullptr;
    Segment* previous_sibling = nullptr;
    Link last_full_link{};                       // Only where the last link is short.
    std::list<Segment*>::iterator among_shorts;  // Likewise.

    [[nodiscard]] bool ends_short() const { return range.end % kLinkTokens != 0; }

    // Whether `link`, which ends at token `end`, is one of its links.
    [[nodiscard]] bool Holds(const Link& link, uint32_t end) const;
  };

  struct Reach {
    Segment* segment = nullptr;
    uint32_t end = 0;
  };

  // Follows the full and short links of `path` that end at or before `limit`.
  [[nodiscard]] Reach Follow(const BlockPath& path, uint32_t limit) const;

  // The segment that `link` opens or closes, if that link ends at token `end`.
  [[nodiscard]] Segment* Find(const Link& link, uint32_t end) const;
  [[nodiscard]] Segment* Parent(const SegmentKey& key) const;
  void Unlist(Segment& segment);

  std::unordered_map<EntryId, Segment> segments_;
  std::unordered_map<Link, Segment*, LinkHash> by_first_link_;
  std::unordered_map<Link, Segment*, LinkHash> by_last_link_;
  std::unordered_map<Link, std::list<Segment*>, LinkHash> shorts_by_last_full_link_;  // Newest first.
};

}  // namespace kvtrie
