// Follows prompts through the cluster: in one fan-out, and one more for each split that is new to the client.
#pragma once

#include <vector>

#include "client/lookup/block_locations.h"
#include "client/lookup/fanout.h"

namespace kvtrie {

// Add what to look for, run it once, and then take the results in the same order.
class Search {
 public:
  Search(Router& router, LookupOptions lookup_options) : router_(&router), lookup_options_(std::move(lookup_options)) {}

  // The keys must outlive the search.
  void AddRows(const KeyChain& keys);

  // A path that no split can concern.
  void AddPath(const BlockPath& path);

  // Says that the paths added since the last cache group are those of a prompt's states.
  void EndStates(const KeyChain& keys) { EndCacheGroup(keys, true); }

  Task<> Run(Deadline deadline);

  BlockLocations TakeRows(const KeyChain& keys);

  // What was added by AddPath, as a handle for the next two.
  size_t TakePath() { return loose_paths_[next_loose_path_++]; }
  [[nodiscard]] bool ListsAny(size_t handle) const;

  // With the short links of `keys` counted in.
  [[nodiscard]] PlacementRange PlacementRangeOf(size_t handle, const KeyChain& keys, TokenRange range) const;

  [[nodiscard]] Status AnyError() const;

 private:
  // Paths are numbered through all rounds.
  struct Round {
    size_t first_path = 0;
    LookupFanout fanout;
  };

  struct Block {
    const KeyChain* keys = nullptr;
    TokenRange range;
    size_t first_placement = 0;
    std::optional<size_t> listing;
    std::vector<size_t> past_splits;
  };

  size_t Ask(const BlockPath& path);
  void EndCacheGroup(const KeyChain& keys, bool states);
  [[nodiscard]] std::pair<const LookupFanout*, size_t> Locate(size_t path) const;

  // Zero if no node reports one.
  [[nodiscard]] uint32_t SplitOf(size_t path) const;
  [[nodiscard]] std::optional<size_t> PlacementRangePast(const Block& block, uint32_t split) const;
  void AskPastNewSplit(Block& block);
  void AppendPlacementRanges(const Block& block, std::vector<PlacementRange>& placements) const;

  Router* router_;
  LookupOptions lookup_options_;
  std::vector<BlockPath> paths_;
  std::vector<PathOrigin> origins_;  // Of the first round's paths.
  std::vector<Round> rounds_;
  std::vector<Block> blocks_;
  std::vector<size_t> loose_paths_;
  size_t next_block_ = 0;
  size_t next_loose_path_ = 0;
};

}  // namespace kvtrie
