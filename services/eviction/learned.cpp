#include "services/eviction/learned.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

// The share of LRU's hits that the policy may lose before it falls back. Without any, it could never try again.
constexpr double kAllowance = 0.005;

// Or this many standard deviations, if that is more: a few unlucky requests are no reason to stop trying.
constexpr double kLuck = 1.5;

// A loss shows only long after the evictions that caused it, so the policy starts out careful. It has full trust once
// it leads by twice the allowance.
constexpr double kFirstTrust = 0.25;

}  // namespace

double LruScore::trust() const {
  const double allowance = std::max({kAllowance * lru_hits, kLuck * std::sqrt(std::max(variance, 0.0)), 1.0});
  const double slope = lead < 0 ? kFirstTrust : (1 - kFirstTrust) / 2;
  return std::clamp(kFirstTrust + slope * lead / allowance, 0.0, 1.0);
}

Learned MergeLearned(std::span<const Learned> parts, double nodes) {
  Learned merged = {.nodes = std::max(nodes, 1.0)};
  const double scale = merged.nodes / static_cast<double>(parts.size());
  for (const Learned& part : parts) {
    merged.score.lru_hits += part.score.lru_hits * scale;
    merged.score.lead += part.score.lead * scale;
    merged.score.variance += part.score.variance * scale;
    merged.requests += part.requests * scale;
    for (size_t index = 0; index < Learned::kCurves; ++index) {
      const Learned::Curve& curve = part.curves[index];
      if (curve.samples == 0) continue;
      Learned::Curve& mean = merged.curves[index];
      mean.samples += curve.samples;
      for (size_t knot = 0; knot < mean.weights.size(); ++knot)
        mean.weights[knot] += (curve.weights[knot] - mean.weights[knot]) * (curve.samples / mean.samples);
    }
  }
  for (Learned::Curve& curve : merged.curves) curve.samples /= static_cast<float>(parts.size());
  return merged;
}

}  // namespace kvtrie
