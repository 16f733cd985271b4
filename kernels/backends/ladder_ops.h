// The operations of `exact` with a profile, each on one token's keys or values in one layer. All are exact.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/format/ladder.h"
#include "kernels/format/profile.h"

namespace kvtrie {

// Where a prediction puts each value's ladder. Its rungs lie 2^floor apart until the dtype's own numbers lie further,
// and are those from there on. A value is a rung, and the bits of it that lie below that rung.
struct Rungs {
  int32_t* floor = nullptr;
  int32_t* expected = nullptr;
  uint8_t* table = nullptr;
};

class LadderOps {
 public:
  LadderOps() = default;
  LadderOps(const LadderOps&) = delete;
  LadderOps& operator=(const LadderOps&) = delete;
  virtual ~LadderOps() = default;

  // Floats in the plane's units, toward zero and bounded. False if one is not finite.
  virtual bool Fix(const PlaneModel& plane, const float* values, int32_t* fixed) const = 0;

  // The prediction in those units, before RoPE.
  virtual void Expect(const PlaneModel& plane, const int32_t* sums, int32_t* fixed) const = 0;

  // Turns the pairs of each head. `sines` follow `cosines`, and a pair is `apart` dimensions apart.
  virtual void Turn(std::span<const int32_t> cosines, const int32_t* sines, size_t apart, size_t dim,
                    std::span<int32_t> fixed) const = 0;

  // What later planes are predicted from.
  virtual void Remember(const PlaneModel& plane, const int32_t* fixed, int16_t* context) const = 0;

  // How far values lie from their predictions, as a mean square in units of their usual deviation.
  [[nodiscard]] virtual float Surprise(const PlaneModel& plane, const int32_t* fixed,
                                       const int32_t* expected) const = 0;

  virtual void Place(const PlaneModel& plane, ladder::Precision precision, const int32_t* expected, int energy,
                     const Rungs& rungs) const = 0;

  // Each value's distance in rungs from its prediction, and its bits below its rung. Their count is negative for a
  // value below the first rung, which needs its exponent too. False if a distance does not fit.
  virtual bool Split(ladder::Precision precision, std::span<const float> values, const Rungs& rungs, int16_t* symbols,
                     int32_t* low_counts, uint32_t* low_bits) const = 0;

  // The reverse: the values with their low bits still zero, and the same counts.
  virtual void Join(ladder::Precision precision, const int16_t* symbols, const Rungs& rungs, std::span<float> values,
                    int32_t* low_counts) const = 0;

  // Puts the lowest of `low_bits` in place, where their count is not negative.
  virtual void FillIn(const int32_t* floors, const int32_t* low_counts, const uint32_t* low_bits,
                      std::span<float> values) const = 0;
};

}  // namespace kvtrie
