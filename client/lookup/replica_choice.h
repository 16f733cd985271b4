#pragma once

#include <random>
#include <tuple>
#include <vector>

#include "client/lookup/block_locations.h"

namespace kvtrie {

// The nodes from which one read may fetch one placement range, and which of them to ask next.
class ReplicaChoice {
 public:
  ReplicaChoice(const PlacementRange& placement, TokenRange wanted) {
    for (const Replica& replica : placement.replicas) {
      Holds holds = replica.end >= wanted.end ? Holds::kAll : Holds::kSome;
      if (replica.end <= wanted.begin) holds = Holds::kNone;
      // An owner is the last resort even so, since a holder that has stopped may have copied it there first.
      if (replica.answered && holds == Holds::kNone && !replica.owner) continue;
      candidates_.push_back({replica.node, replica.answered ? holds : Holds::kUnknown});
    }
    // Ties then fall evenly, which spreads the reads of a hot block even when they come one at a time.
    thread_local std::minstd_rand random(std::random_device{}());
    std::ranges::shuffle(candidates_, random);
  }

  // Null if none is left. A hedge takes only a node that is not being asked, and that may hold it all.
  [[nodiscard]] SharedNode Best(bool for_hedge) const {
    const Candidate* best = nullptr;
    for (const Candidate& candidate : candidates_) {
      if (for_hedge ? !candidate.spare() : candidate.tries >= kMaxTries) continue;
      if (best == nullptr || candidate.Cost() < best->Cost()) best = &candidate;
    }
    return best == nullptr ? nullptr : best->node;
  }

  [[nodiscard]] bool has_spare() const { return std::ranges::any_of(candidates_, &Candidate::spare); }

  void NoteAsked(const SharedNode& node) {
    ++Find(node).tries;
    Find(node).busy = true;
  }
  void NoteEnded(const SharedNode& node) { Find(node).busy = false; }
  void NoteUntried(const SharedNode& node) { --Find(node).tries; }
  void NoteFailed(const SharedNode& node) { Find(node).tries = 2 * kMaxTries; }

 private:
  // A node that lost to a hedge gets one more turn.
  static constexpr int kMaxTries = 2;

  enum class Holds : uint8_t { kAll, kUnknown, kSome, kNone };

  struct Candidate {
    SharedNode node;
    Holds holds = Holds::kAll;
    int tries = 0;
    bool busy = false;

    [[nodiscard]] bool spare() const { return !busy && tries < kMaxTries && holds < Holds::kSome; }
    [[nodiscard]] std::tuple<Holds, int, bool, int64_t> Cost() const {
      return {holds, tries, node->suspect(), node->load()};
    }
  };

  Candidate& Find(const SharedNode& node) { return *std::ranges::find(candidates_, node, &Candidate::node); }

  std::vector<Candidate> candidates_;
};

}  // namespace kvtrie
