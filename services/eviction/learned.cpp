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

// A trust that changes no hit can earn no more, so it rises to 1 over this many of LRU's lifetimes.
constexpr double kPatience = 8;

}  // namespace

double LruScore::trust() const {
  const double affordable = std::max(kAllowance * lru_hits, 1.0);
  const double luck = kLuck * std::sqrt(std::max(variance, 0.0));
  const double untried = std::min(lifetimes / kPatience, 1.0) * std::max(1 - luck / affordable, 0.0);
  const double level = std::lerp(kFirstTrust, 1.0, untried);
  const double slope = lead < 0 ? level : (1 - level) / 2;
  return std::clamp(level + slope * lead / std::max(affordable, luck), 0.0, 1.0);
}

Learned MergeLearned(std::span<const Learned> parts, double nodes) {
  Learned merged = {.nodes = std::max(nodes, 1.0)};
  const double scale = merged.nodes / static_cast<double>(parts.size());
  for (const Learned& part : parts) {
    merged.score.lru_hits += part.score.lru_hits * scale;
    merged.score.lead += part.score.lead * scale;
    merged.score.variance += part.score.variance * scale;
    merged.score.lifetimes += part.score.lifetimes / static_cast<double>(parts.size());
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
