#pragma once

#include <array>
#include <random>
#include <vector>

#include "services/eviction/policy.h"
#include "services/eviction/usage.h"

namespace kvtrie {

// Learns when segments are used again. The logarithm of the rate of reuse at each age is a sum of curves: one for all
// segments, and one for each trait's level. They are fitted, a few steps at a time, to a bounded sample of the latest
// waits, those that still go on included. With no evidence the rate is 1 / age, which orders segments as LRU does.
class ReuseModel {
 public:
  // It takes at most that much memory, and never less than what a few hundred samples need.
  explicit ReuseModel(uint64_t bytes);

  [[nodiscard]] uint64_t bytes() const { return sizeof(*this) + capacity_ * sizeof(Wait); }

  // The most hits that keeping a segment can bring for each tick that it stays, over all times at which it could be
  // given up (its Gittins index).
  [[nodiscard]] float HitRate(const Traits& traits, Tick age) const;

  // Called once for each request, before its waits begin. The sample is to span `horizon` at least.
  void BeginRequest(size_t segments, Tick horizon);

  // Samples the wait that begins at usage.last, or does not.
  void Begin(SegmentName name, Usage& usage);

  // Each does nothing for a wait that is not in the sample.
  void Restart(SegmentName name, const Usage& usage);
  void End(SegmentName name, const Usage& usage, Tick now, bool reused);

  void Train(Tick now);

  // As in EvictionPolicy, for the curves.
  [[nodiscard]] std::vector<Learned::Curve> curves() const;
  void Follow(const Learned* merged);
  void Restore(const Learned& earlier);

 private:
  static constexpr size_t kAges = 64;  // Half an octave each.
  static constexpr size_t kAgesPerKnot = 4;
  static constexpr size_t kKnots = kAges / kAgesPerKnot + 1;
  static constexpr size_t kHeight = kKnots;  // The weight that holds at every age.

  using Weights = Learned::Weights;
  static_assert(std::tuple_size_v<Weights> == kKnots + 1);

  struct Curve {
    Weights weights{};
    Weights steady{};     // Their running mean. An eviction cannot be undone, so it must not follow their jitter.
    Weights curvature{};  // Of the loss, over the latest steps.
    Weights used{};       // What eviction goes by: the cluster's, or else those of Own().
    Learned::Curve restored;
    uint32_t samples = 0;

    // The steady weights, with the restored ones in place of the samples that are yet to come.
    [[nodiscard]] Learned::Curve Own() const;
  };

  struct Wait {
    SegmentName name = 0;
    Tick begin = 0;
    uint32_t length = 0;  // Once it has ended.
    Traits traits{};
    bool ended = false;
    bool reused = false;
  };

  static size_t IndexOf(const Traits& traits, size_t trait) { return trait * kTraitLevels + traits[trait]; }
  Curve& common() { return curves_.back(); }

  Wait* Find(SegmentName name, const Usage& usage);
  void Count(const Traits& traits, int change);
  [[nodiscard]] Weights Sum(const Traits& traits, Weights Curve::* which) const;
  static float ReusesAt(const Weights& sum, size_t range);
  void Settle();
  void Step(const Wait& wait, Tick now);

  const size_t capacity_;
  std::vector<Wait> waits_;  // A ring.
  size_t begun_ = 0;
  double chance_ = 0;  // That a wait of this request is sampled.
  double due_ = 0;     // Its running sum. Sampling at even steps keeps luck out of a request's weight.
  double wanted_ = 1;  // How many waits a request would add on average, if the horizon were no concern.
  size_t steps_due_ = 0;
  uint64_t steps_ = 0;
  std::minstd_rand random_;

  bool follows_ = false;
  float stiffness_ = 1;

  std::array<Curve, Learned::kCurves> curves_{};
};

}  // namespace kvtrie
