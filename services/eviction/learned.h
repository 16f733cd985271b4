// What a policy has learned, in the form in which nodes merge it and a data folder keeps it.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "services/eviction/lru_score.h"
#include "services/eviction/usage.h"

namespace kvtrie {

struct Learned {
  // The logarithm of a rate of reuse at every second octave of age, and last a weight that holds at every age.
  using Weights = std::array<float, 18>;

  // One for each level of each trait, and last the one for all segments.
  static constexpr size_t kCurves = size_t{kTraitCount} * kTraitLevels + 1;

  struct Curve {
    float samples = 0;  // The waits that it was fitted to.
    Weights weights{};
  };

  std::vector<Curve> curves = std::vector<Curve>(kCurves);
  LruScore score;
  double requests = 0;  // Between the last two merges, each counted by the part of its tokens that lie here.
  double nodes = 1;     // That share one copy of each block.

  [[nodiscard]] float samples() const { return curves.back().samples; }
};

// A cluster is judged by this many of its nodes at most, so the traffic of a merge does not grow with it.
inline constexpr size_t kMergedNodes = 16;

// What a cluster has learned, from some of its nodes. The samples are those of an average one.
Learned MergeLearned(std::span<const Learned> parts, double nodes);

}  // namespace kvtrie
