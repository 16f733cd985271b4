#include "services/replay/simulation.h"

#include <algorithm>
#include <queue>
#include <ranges>
#include <tuple>

#include "common/base/limits.h"
#include "services/eviction/history.h"

namespace kvtrie {
namespace {

// As a node with the default --memory has, or room to remember four times its blocks if that is more.
uint64_t LearningBytesFor(uint64_t blocks) {
  return std::max(LearningBytes(PolicyChoice::kReuse, kGiB), 4 * blocks * sizeof(History::Memory));
}

// SplitMix64's finaliser, which gives only zero for zero.
SegmentName NameOfBlock(uint32_t block) {
  uint64_t name = uint64_t{block} + 1;
  name = (name ^ (name >> 30)) * 0xBF58476D1CE4E5B9;
  name = (name ^ (name >> 27)) * 0x94D049BB133111EB;
  return name ^ (name >> 31);
}

TokenRange RangeAt(size_t depth) {
  return {static_cast<uint32_t>(depth) * kBlockTokens, static_cast<uint32_t>(depth + 1) * kBlockTokens};
}

class SimulatedCluster {
 public:
  SimulatedCluster(const Trace& trace, const Deployment& deployment) : entries_(trace.distinct_blocks) {
    const uint64_t capacity = deployment.capacity_blocks;
    const uint64_t learning = LearningBytesFor(std::min<uint64_t>(capacity, trace.distinct_blocks));
    const auto find = [this](EntryId id) {
      Evictable& entry = entries_[id % entries_.size()];
      return id != kNoEntry && entry.id == id ? &entry : nullptr;
    };
    for (uint32_t node = 0; node < deployment.nodes; ++node) {
      const uint64_t room = capacity / deployment.nodes + (node < capacity % deployment.nodes ? 1 : 0);
      nodes_.push_back({MakePolicy(deployment.policy, learning / deployment.nodes, find), room});
    }
  }

  size_t Serve(const Trace::Request& request) {
    const auto missing = [this](uint32_t block) { return entries_[block].id == kNoEntry; };
    const auto hits = static_cast<size_t>(std::ranges::find_if(request.blocks, missing) - request.blocks.begin());
    for (size_t depth = 0; depth < request.blocks.size(); ++depth) {
      nodes_[NameOfBlock(request.blocks[depth]) % nodes_.size()].depths.push_back(depth);
    }
    for (Node& node : nodes_) {
      if (node.depths.empty()) continue;
      LookUp(node, request, /*writes=*/false);
      LookUp(node, request, /*writes=*/true);
      Store(node, request);
      node.depths.clear();
    }
    return hits;
  }

 private:
  struct Node {
    std::unique_ptr<EvictionPolicy> policy;
    uint64_t room = 0;
    std::vector<size_t> depths;  // Of its blocks in the request.
  };

  void LookUp(Node& node, const Trace::Request& request, bool writes) {
    stops_.clear();
    for (const size_t depth : node.depths) {
      const uint32_t block = request.blocks[depth];
      Evictable* const entry = entries_[block].id == kNoEntry ? nullptr : &entries_[block];
      Visit::Stop& stop = stops_.emplace_back(Visit::Stop{entry, NameOfBlock(block), RangeAt(depth)});
      if (writes && !request.log_probs.empty()) stop.log_probability = request.log_probs[depth];
    }
    node.policy->Observe({writes, RangeAt(request.blocks.size()).begin, stops_});
  }

  // As on a node, room is made first, and a prompt that does not fit keeps its head.
  void Store(Node& node, const Trace::Request& request) {
    EntryId parent = kNoEntry;
    for (const size_t depth : node.depths) {
      const uint32_t block = request.blocks[depth];
      Evictable& entry = entries_[block];
      if (entry.id == kNoEntry) {
        if (node.room == 0 && !Evict(node, parent)) return;
        --node.room;
        // Ids rise, as a node's do.
        entry.id = ++added_ * entries_.size() + block;
        node.policy->Add(entry, {parent, NameOfBlock(block), RangeAt(depth)});
      }
      parent = entry.id;
    }
  }

  static bool Evict(Node& node, EntryId spared) {
    Evictable* const victim = node.policy->Victim(spared);
    if (victim == nullptr || victim->id == spared) return false;
    node.policy->Remove(*victim);
    victim->id = kNoEntry;
    ++node.room;
    return true;
  }

  std::vector<Node> nodes_;
  std::vector<Evictable> entries_;  // For each block.
  uint64_t added_ = 0;
  std::vector<Visit::Stop> stops_;
};

double ShareOf(const Trace& trace, uint64_t hits) {
  return static_cast<double>(hits) / static_cast<double>(std::max<uint64_t>(trace.requested_blocks(), 1));
}

}  // namespace

double Replay(const Trace& trace, const Deployment& deployment) {
  SimulatedCluster cluster(trace, deployment);
  uint64_t hits = 0;
  for (const Trace::Request& request : trace.requests) hits += cluster.Serve(request);
  return ShareOf(trace, hits);
}

// A block is next needed no sooner than its parent, so with the deeper going first what is stored is always a prefix.
double ReplayBelady(const Trace& trace, uint64_t capacity_blocks) {
  constexpr uint32_t kNotAgain = UINT32_MAX;
  std::vector<uint32_t> next_use(trace.distinct_blocks, kNotAgain);
  std::vector<uint32_t> next_uses;  // For each requested block, from the last to the first.
  for (auto index = static_cast<uint32_t>(trace.requests.size()); index-- > 0;) {
    for (const uint32_t block : std::views::reverse(trace.requests[index].blocks)) {
      next_uses.push_back(std::exchange(next_use[block], index));
    }
  }
  // An item whose use has passed is stale. It sinks below all that are not, and is never taken.
  std::priority_queue<std::tuple<uint32_t, uint32_t, uint32_t>> furthest;
  std::vector<bool> stored(trace.distinct_blocks);
  uint64_t size = 0;
  uint64_t hits = 0;
  for (const Trace::Request& request : trace.requests) {
    for (uint32_t depth = 0; depth < request.blocks.size(); ++depth, next_uses.pop_back()) {
      const uint32_t block = request.blocks[depth];
      ++(stored[block] ? hits : size);
      stored[block] = true;
      furthest.emplace(next_uses.back(), depth, block);
    }
    for (; size > capacity_blocks; --size, furthest.pop()) stored[std::get<2>(furthest.top())] = false;
  }
  return ShareOf(trace, hits);
}

double HitRatioLimit(const Trace& trace) { return ShareOf(trace, trace.requested_blocks() - trace.distinct_blocks); }

}  // namespace kvtrie
