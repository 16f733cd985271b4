#include "services/replay/cluster_simulation.h"

#include <algorithm>

#include "common/base/limits.h"
#include "services/eviction/history.h"
#include "services/replay/placement.h"

namespace kvtrie {
namespace {

// Nodes merge their models every two seconds, so this stands for 32 requests a second.
constexpr uint64_t kRequestsPerMerge = 64;

// For each node: its part of what the default --memory gives, or room to remember four times its blocks if that is
// more.
uint64_t LearningBytesFor(uint64_t blocks, uint32_t nodes) {
  const uint64_t all = std::max(LearningBytes(PolicyChoice::kReuse, kGiB), 4 * blocks * sizeof(History::Memory));
  return std::max(all / nodes, 4 * kMiB);
}

class SimulatedCluster {
 public:
  SimulatedCluster(const Trace& trace, const Deployment& deployment)
      : block_tokens_(std::min(trace.block_tokens, kBlockTokens)),
        owners_(NodesOfBlocks(trace, deployment.nodes)),
        entries_(trace.distinct_blocks) {
    const uint64_t capacity = deployment.capacity_blocks;
    const uint64_t learning = LearningBytesFor(std::min<uint64_t>(capacity, trace.distinct_blocks), deployment.nodes);
    const auto find = [this](EntryId id) {
      Evictable& entry = entries_[id % entries_.size()];
      return id != kNoEntry && entry.id == id ? &entry : nullptr;
    };
    for (uint32_t node = 0; node < deployment.nodes; ++node) {
      nodes_.push_back({MakePolicy(deployment.policy, learning, find), RoomOfNode(node, deployment.nodes, capacity)});
    }
  }

  size_t Serve(const Trace::Request& request) {
    const auto missing = [this](uint32_t block) { return entries_[block].id == kNoEntry; };
    const auto hits = static_cast<size_t>(std::ranges::find_if(request.blocks, missing) - request.blocks.begin());
    for (size_t depth = 0; depth < request.blocks.size(); ++depth) {
      nodes_[owners_[request.blocks[depth]]].depths.push_back(depth);
    }
    LookUp(request, /*writes=*/false);
    LookUp(request, /*writes=*/true);
    for (Node& node : nodes_) {
      Store(node, request);
      node.depths.clear();
    }
    if (nodes_.size() > 1 && ++requests_ % kRequestsPerMerge == 0) Merge();
    return hits;
  }

 private:
  struct Node {
    std::unique_ptr<EvictionPolicy> policy;
    uint64_t room = 0;
    std::vector<size_t> depths;  // Of its blocks in the request.
    std::optional<ProposedStamp> proposed;
  };

  [[nodiscard]] TokenRange RangeAt(size_t depth) const {
    return {static_cast<uint32_t>(depth) * block_tokens_, static_cast<uint32_t>(depth + 1) * block_tokens_};
  }

  void LookUp(const Trace::Request& request, bool writes) {
    Stamp merged;
    for (Node& node : nodes_) {
      node.proposed = node.depths.empty() ? std::nullopt : Ask(node, request, writes);
      if (node.proposed) merged.Merge(node.proposed->stamp);
    }
    for (const Node& node : nodes_) {
      if (node.proposed && node.proposed->IsChangedBy(merged)) node.policy->Restamp(node.proposed->visit, merged);
    }
  }

  void Merge() {
    std::vector<Learned> parts;
    for (const Node& node : std::span(nodes_).first(std::min(nodes_.size(), kMergedNodes))) {
      if (std::optional<Learned> learned = node.policy->learned()) parts.push_back(*std::move(learned));
    }
    if (parts.empty()) return;
    const Learned merged = MergeLearned(parts, static_cast<double>(nodes_.size()));
    for (const Node& node : nodes_) node.policy->Follow(&merged);
  }

  std::optional<ProposedStamp> Ask(Node& node, const Trace::Request& request, bool writes) {
    stops_.clear();
    for (const size_t depth : node.depths) {
      const uint32_t block = request.blocks[depth];
      Evictable* const entry = entries_[block].id == kNoEntry ? nullptr : &entries_[block];
      Visit::Stop& stop = stops_.emplace_back(Visit::Stop{entry, NameOfBlock(block), RangeAt(depth)});
      if (writes && !request.log_probs.empty()) stop.log_probability = request.log_probs[depth];
    }
    return node.policy->Observe({writes, RangeAt(request.blocks.size()).begin, stops_});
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

  const uint32_t block_tokens_;
  const std::vector<uint32_t> owners_;
  std::vector<Node> nodes_;
  std::vector<Evictable> entries_;  // For each block.
  uint64_t added_ = 0;
  uint64_t requests_ = 0;
  std::vector<Visit::Stop> stops_;
};

}  // namespace

Hits HitsOnCluster(const Trace& trace, const Deployment& deployment) {
  SimulatedCluster cluster(trace, deployment);
  Hits hits;
  for (const Trace::Request& request : trace.requests) hits.push_back(static_cast<uint32_t>(cluster.Serve(request)));
  return hits;
}

}  // namespace kvtrie
