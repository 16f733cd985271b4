#include "services/eviction/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvtrie {
namespace {

constexpr uint64_t kFewestWaits = 256;
constexpr uint64_t kMostWaits = 32768;

constexpr float kPriorReuses = 0.03F;  // In half an octave of age.

// What these take off the logarithm of the rate, before any evidence.
constexpr float kSurprisalSlope = 0.25F;  // For each doubling.
constexpr int kUsualSurprisal = 12;       // The level at which it takes nothing.
constexpr float kTailPenalty = 3.F;

// How many reuses it takes to move a weight half-way from its prior.
constexpr float kStiffness = 10.F;
constexpr float kShapeStiffness = 30.F;
constexpr float kCommonStiffness = 1.F;

constexpr size_t kStepsPerWait = 4;
constexpr size_t kMostSteps = 64;
constexpr float kRemembered = 0.9998F;
constexpr float kDamping = 5.F;
constexpr float kSettleShare = 0.02F;

// Ages 0, 1, 2, 3, 4, 6, 8, 12, ... begin the ranges.
size_t RangeOfAge(Tick age) {
  if (age < 4) return age;
  const auto width = static_cast<size_t>(std::bit_width(age));
  return 2 * width - 2 + ((age >> (width - 2)) & 1);
}

float FirstAgeIn(size_t range) { return static_cast<float>(range < 4 ? range : (2 + range % 2) << (range / 2 - 1)); }

uint32_t Bounded(Tick age) { return static_cast<uint32_t>(std::min<Tick>(age, UINT32_MAX)); }

// One step of Newton's method on one weight, with a pull towards zero.
void Nudge(float& weight, float& curvature, float surplus, float expected, float pull) {
  curvature = curvature * kRemembered + expected + pull;
  weight += (surplus - pull * weight) / (curvature + kDamping);
}

}  // namespace

ReuseModel::ReuseModel(uint64_t bytes)
    : capacity_(
          std::clamp<uint64_t>((bytes - std::min(bytes, sizeof(*this))) / sizeof(Wait), kFewestWaits, kMostWaits)) {
  waits_.reserve(capacity_);
}

float ReuseModel::HitRate(const Traits& traits, Tick age) const {
  const Weights sum = Sum(traits, &Curve::used);
  float waiting = 1;
  float hits = 0;
  float ticks = 0;
  float best = 0;
  for (size_t range = RangeOfAge(Bounded(age)); range < kAges && hits + waiting > best * ticks; ++range) {
    const float width = FirstAgeIn(range + 1) - FirstAgeIn(range);
    const float left = std::clamp(FirstAgeIn(range + 1) - static_cast<float>(age), 1.F, width);
    const float rate = ReusesAt(sum, range) / width;
    const float reused = waiting * -std::expm1(-rate * left);
    hits += reused;
    ticks += reused / rate;
    waiting -= reused;
    best = std::max(best, hits / ticks);
  }
  return best;
}

// The blocks of one prompt share their fate, so a long prompt is not as much evidence as many short ones.
void ReuseModel::BeginRequest(size_t segments, Tick horizon) {
  const double wanted = std::pow(static_cast<double>(segments), 0.75);
  wanted_ += (wanted - wanted_) / 256;
  const double affordable = static_cast<double>(capacity_) / static_cast<double>(horizon);
  chance_ = wanted * std::min(1.0, affordable / wanted_) / static_cast<double>(segments);
  due_ = static_cast<double>(random_() - 1) / std::minstd_rand::max();
}

void ReuseModel::Begin(SegmentName name, Usage& usage) {
  usage.sample = Usage::kUnsampled;
  due_ += chance_;
  if (due_ < 1) return;
  due_ -= 1;
  usage.sample = static_cast<uint16_t>(begun_++ % capacity_);
  if (waits_.size() < capacity_) {
    waits_.emplace_back();
  } else {
    Count(waits_[usage.sample].traits, -1);
  }
  waits_[usage.sample] = {.name = name, .begin = usage.last, .traits = usage.traits()};
  Count(waits_[usage.sample].traits, 1);
  steps_due_ += kStepsPerWait;
}

void ReuseModel::Restart(SegmentName name, const Usage& usage) {
  Wait* wait = Find(name, usage);
  if (wait == nullptr) return;
  Count(wait->traits, -1);
  *wait = {.name = name, .begin = usage.last, .traits = usage.traits()};
  Count(wait->traits, 1);
}

void ReuseModel::End(SegmentName name, const Usage& usage, Tick now, bool reused) {
  Wait* wait = Find(name, usage);
  if (wait == nullptr) return;
  wait->length = Bounded(now - wait->begin);
  wait->ended = true;
  wait->reused = reused;
}

void ReuseModel::Train(Tick now) {
  for (size_t steps = std::min<size_t>(std::exchange(steps_due_, 0), kMostSteps); steps > 0; --steps) {
    Step(waits_[random_() % waits_.size()], now);
    if (++steps_ % 256 == 0) Settle();
  }
}

void ReuseModel::Settle() {
  const float share = std::min(1.F, std::max(kSettleShare, 1024 / static_cast<float>(steps_)));
  for (Curve& curve : curves_) {
    for (size_t index = 0; index < curve.steady.size(); ++index)
      curve.steady[index] += (curve.weights[index] - curve.steady[index]) * share;
    if (curve.restored.samples <= static_cast<float>(curve.samples)) curve.restored.samples = 0;
    if (!follows_) curve.used = curve.Own().weights;
  }
}

Learned::Curve ReuseModel::Curve::Own() const {
  Learned::Curve own = {static_cast<float>(samples), steady};
  if (restored.samples <= own.samples) return own;
  const float lacking = 1 - own.samples / restored.samples;
  for (size_t index = 0; index < steady.size(); ++index)
    own.weights[index] += (restored.weights[index] - steady[index]) * lacking;
  own.samples = restored.samples;
  return own;
}

std::vector<Learned::Curve> ReuseModel::curves() const {
  std::vector<Learned::Curve> own(curves_.size());
  std::ranges::transform(curves_, own.begin(), &Curve::Own);
  return own;
}

void ReuseModel::Follow(const Learned* merged) {
  // A newcomer starts from what the others know, so that it outlasts their restarts even with no disk.
  if (merged != nullptr && !follows_ && merged->samples() > 2 * common().Own().samples) Restore(*merged);
  follows_ = merged != nullptr;
  // Each node's fit leans on the prior, which their mean would then count several times.
  stiffness_ = follows_ ? 1 / std::cbrt(static_cast<float>(merged->nodes)) : 1;
  for (size_t index = 0; index < curves_.size(); ++index)
    curves_[index].used = follows_ ? merged->curves[index].weights : curves_[index].Own().weights;
}

void ReuseModel::Restore(const Learned& earlier) {
  // More samples than fit here could never be replaced.
  const float scale = std::min(1.F, static_cast<float>(capacity_) / std::max(earlier.samples(), 1.F));
  for (size_t index = 0; index < curves_.size(); ++index) {
    Curve& curve = curves_[index];
    curve.weights = curve.steady = curve.used = earlier.curves[index].weights;
    curve.restored = {earlier.curves[index].samples * scale, curve.weights};
  }
}

ReuseModel::Wait* ReuseModel::Find(SegmentName name, const Usage& usage) {
  if (usage.sample >= waits_.size()) return nullptr;
  Wait& wait = waits_[usage.sample];
  return wait.name == name && !wait.ended ? &wait : nullptr;
}

void ReuseModel::Count(const Traits& traits, int change) {
  common().samples += change;
  for (size_t trait = 0; trait < kTraitCount; ++trait) curves_[IndexOf(traits, trait)].samples += change;
}

ReuseModel::Weights ReuseModel::Sum(const Traits& traits, Weights Curve::* which) const {
  Weights sum = curves_.back().*which;
  for (size_t trait = 0; trait < kTraitCount; ++trait) {
    const Weights& weights = curves_[IndexOf(traits, trait)].*which;
    for (size_t index = 0; index < sum.size(); ++index) sum[index] += weights[index];
  }
  if (traits[kSurprisal] > 0)
    sum[kHeight] -= kSurprisalSlope * static_cast<float>(traits[kSurprisal] - kUsualSurprisal);
  if (traits[kPlace] > 0) sum[kHeight] -= kTailPenalty;
  return sum;
}

// How often a segment would be used in that range of ages, at the rate that holds there.
float ReuseModel::ReusesAt(const Weights& sum, size_t range) {
  const size_t knot = range / kAgesPerKnot;
  const float along = static_cast<float>(range % kAgesPerKnot) / kAgesPerKnot;
  const float exponent = sum[kHeight] + sum[knot] * (1 - along) + sum[knot + 1] * along;
  return kPriorReuses * std::exp(std::clamp(exponent, -16.F, 6.F));
}

// Towards the greatest Poisson likelihood of what was seen in each range of ages that the wait has reached.
void ReuseModel::Step(const Wait& wait, Tick now) {
  const uint32_t length = wait.ended ? wait.length : Bounded(now - wait.begin);
  const size_t last = RangeOfAge(length);
  const Weights sum = Sum(wait.traits, &Curve::weights);
  Weights surplus{};
  Weights expected{};
  for (size_t range = 0; range <= last; ++range) {
    const float width = FirstAgeIn(range + 1) - FirstAgeIn(range);
    const float reached = std::clamp((static_cast<float>(length) + 0.5F - FirstAgeIn(range)) / width, 0.F, 1.F);
    const float mean = std::min(ReusesAt(sum, range) * reached, 4.F);
    const float error = (range == last && wait.reused ? 1.F : 0.F) - mean;
    const size_t knot = range / kAgesPerKnot;
    const float along = static_cast<float>(range % kAgesPerKnot) / kAgesPerKnot;
    for (const auto& [index, weight] : {std::pair{knot, 1 - along}, {knot + 1, along}, {kHeight, 1.F}}) {
      surplus[index] += error * weight;
      expected[index] += mean * weight;
    }
  }
  const auto nudge = [&](Curve& curve, float height, float shape) {
    for (size_t index = 0; index < sum.size(); ++index) {
      const float pull = (index == kHeight ? height : shape) * stiffness_ / static_cast<float>(curve.samples);
      Nudge(curve.weights[index], curve.curvature[index], surplus[index], expected[index], pull);
    }
  };
  nudge(common(), kCommonStiffness, kCommonStiffness);
  for (size_t trait = 0; trait < kTraitCount; ++trait) {
    Curve& curve = curves_[IndexOf(wait.traits, trait)];
    if (curve.samples < common().samples) nudge(curve, kStiffness, kShapeStiffness);
  }
}

}  // namespace kvtrie
