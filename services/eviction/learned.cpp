#include "services/eviction/learned.h"

#include <algorithm>

namespace kvtrie {

Learned MergeLearned(std::span<const Learned> parts, double nodes) {
  Learned merged = {.nodes = std::max(nodes, 1.0)};
  const double scale = merged.nodes / static_cast<double>(parts.size());
  for (const Learned& part : parts) {
    merged.score.Add(part.score, scale);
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
