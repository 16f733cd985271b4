#include "services/shard/learned_wire.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

// It changes with the meaning of a trait, a level or a weight.
constexpr uint32_t kTraitsVersion = 1;

// A NaN would break the order of the leaves, and so would a sum that overflows.
bool IsModerate(double value) { return std::abs(value) < 1e30; }

}  // namespace

void ToWire(const Learned& learned, v1::EvictionModel& wire) {
  wire.set_traits_version(kTraitsVersion);
  wire.set_lru_hits(learned.score.lru_hits);
  wire.set_lead(learned.score.lead.tokens);
  wire.set_lead_variance(learned.score.lead.variance);
  wire.set_recent_lead(learned.score.recent.tokens);
  wire.set_recent_lead_variance(learned.score.recent.variance);
  wire.set_age(learned.score.age);
  wire.set_requests(learned.requests);
  for (uint32_t index = 0; index < learned.curves.size(); ++index) {
    const Learned::Curve& curve = learned.curves[index];
    if (curve.samples == 0) continue;
    v1::EvictionModel::Curve& added = *wire.add_curves();
    added.set_index(index);
    added.set_samples(curve.samples);
    added.mutable_weights()->Add(curve.weights.begin(), curve.weights.end());
  }
}

std::optional<Learned> FromWire(const v1::EvictionModel& wire) {
  const std::array numbers = {
      wire.lru_hits(), wire.lead(),    wire.lead_variance(), wire.recent_lead(), wire.recent_lead_variance(),
      wire.age(),      wire.requests()};
  if (wire.traits_version() != kTraitsVersion || !std::ranges::all_of(numbers, IsModerate) || wire.requests() < 0)
    return std::nullopt;
  Learned learned = {.score = {wire.lru_hits(),
                               wire.age(),
                               {wire.lead(), wire.lead_variance()},
                               {wire.recent_lead(), wire.recent_lead_variance()}},
                     .requests = wire.requests()};
  for (const v1::EvictionModel::Curve& curve : wire.curves()) {
    if (curve.index() >= learned.curves.size() || curve.weights_size() != std::tuple_size_v<Learned::Weights> ||
        !std::ranges::all_of(curve.weights(), IsModerate) || !IsModerate(curve.samples()) || curve.samples() < 0) {
      return std::nullopt;
    }
    learned.curves[curve.index()].samples = curve.samples();
    std::ranges::copy(curve.weights(), learned.curves[curve.index()].weights.begin());
  }
  return learned;
}

}  // namespace kvtrie
