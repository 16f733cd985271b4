// LadderOps as plain loops. The scalar back end includes it, and the SIMD one does so again for each instruction set.

class LadderSteps final : public LadderOps {
 public:
  using FloatParts = scalar::FloatParts;

  bool Fix(const PlaneModel& plane, const float* __restrict values, int32_t* __restrict fixed) const override {
    const std::span<const int32_t> units = plane.unit;
    int32_t largest_exponent = 0;
    for (size_t column = 0; column < units.size(); ++column) {
      const FloatParts value(values[column]);
      fixed[column] = (std::min(value.In(units[column]), ladder::kMaxFixed) ^ value.sign) - value.sign;
      largest_exponent = std::max(largest_exponent, value.exponent);
    }
    return largest_exponent <= scalar::kFloatBias;
  }

  void Expect(const PlaneModel& plane, const int32_t* __restrict sums, int32_t* __restrict fixed) const override {
    const std::span<const int32_t> means = plane.mean;
    const int32_t* gains = plane.gain.data();
    for (size_t column = 0; column < means.size(); ++column) {
      const int32_t sum = std::min(std::max(sums[column], -ladder::kMaxSum), ladder::kMaxSum);
      fixed[column] = scalar::BoundedFixed(means[column] + scalar::Gained(sum, gains[column]));
    }
  }

  void Turn(std::span<const int32_t> cosines, const int32_t* sines, size_t apart, size_t dim,
            std::span<int32_t> fixed) const override {
    for (size_t head = 0; head < fixed.size(); head += dim) {
      if (apart == 1) {
        TurnPairs<2>(cosines, sines, &fixed[head], &fixed[head + 1]);
      } else {
        TurnPairs<1>(cosines, sines, &fixed[head], &fixed[head + apart]);
      }
    }
  }

  void Remember(const PlaneModel& plane, const int32_t* __restrict fixed, int16_t* __restrict context) const override {
    const std::span<const int32_t> means = plane.mean;
    const int32_t* shrinks = plane.shrink.data();
    for (size_t column = 0; column < means.size(); ++column) {
      const int32_t shrunk = scalar::Gained(fixed[column] - means[column], shrinks[column]);
      context[column] = static_cast<int16_t>(std::clamp(shrunk, -ladder::kMaxContext, ladder::kMaxContext));
    }
  }

  [[nodiscard]] float Surprise(const PlaneModel& plane, const int32_t* fixed, const int32_t* expected) const override {
    // In sixteenths of a deviation, with 2^(s / 4) taken as linear inside each octave, and outliers cut at eight.
    const std::span<const uint8_t> spreads = plane.spread;
    uint32_t squares = 0;
    for (size_t column = 0; column < spreads.size(); ++column) {
      const int32_t spread = spreads[column];
      const int32_t away = std::abs(fixed[column] - expected[column]) * (32 - 4 * (spread & 3)) >> (spread / 4 + 1);
      squares += static_cast<uint32_t>(std::min(away, 128) * std::min(away, 128));
    }
    return static_cast<float>(squares) / static_cast<float>(256 * spreads.size());
  }

  void Place(const PlaneModel& plane, ladder::Precision precision, const int32_t* expected, int energy,
             const Rungs& rungs) const override {
    Place(plane.unit, plane.spread.data(), precision, expected, energy, rungs.floor, rungs.expected, rungs.table);
  }

  bool Split(ladder::Precision precision, std::span<const float> values, const Rungs& rungs,
             int16_t* __restrict symbols, int32_t* __restrict low_counts,
             uint32_t* __restrict low_bits) const override {
    const int32_t* floors = rungs.floor;
    const int32_t* expected = rungs.expected;
    uint32_t too_far = 0;
    for (size_t column = 0; column < values.size(); ++column) {
      const FloatParts value(values[column]);
      const int32_t rung = value.Rung(precision, floors[column]);
      const uint32_t distance = static_cast<uint32_t>(rung) - static_cast<uint32_t>(expected[column]);
      symbols[column] = static_cast<int16_t>(distance);
      too_far |= (distance + 0x8000) >> 16;
      const int32_t count = low_counts[column] = scalar::LowCount(precision, value, rung ^ value.sign, floors[column]);
      low_bits[column] = static_cast<uint32_t>(value.In(floors[column] - count)) & ((1U << (count & 31)) - 1);
    }
    return too_far == 0;
  }

  void Join(ladder::Precision precision, const int16_t* symbols, const Rungs& rungs, std::span<float> values,
            int32_t* __restrict low_counts) const override {
    const int32_t* floors = rungs.floor;
    const int32_t* expected = rungs.expected;
    for (size_t column = 0; column < values.size(); ++column) {
      const int32_t rung = expected[column] + symbols[column];
      const int32_t sign = rung >> 31;
      const int32_t magnitude = rung ^ sign;
      const int32_t octaves = std::max((magnitude >> precision.fraction_bits) - 1, 0);
      const float value =
          scalar::TimesPowerOfTwo(magnitude - (octaves << precision.fraction_bits), floors[column] + octaves);
      values[column] = std::bit_cast<float>(std::bit_cast<int32_t>(value) | (sign & INT32_MIN));
      const int32_t count = scalar::LowCount(precision, FloatParts(value), magnitude, floors[column]);
      low_counts[column] = std::min(count, precision.fraction_bits);
    }
  }

  void FillIn(const int32_t* __restrict floors, const int32_t* __restrict low_counts,
              const uint32_t* __restrict low_bits, std::span<float> values) const override {
    for (size_t column = 0; column < values.size(); ++column) {
      const int32_t count = std::max(low_counts[column], 0);
      const int32_t place = floors[column] - count + scalar::kFloatFraction - FloatParts(values[column]).exponent;
      const uint32_t bits = (low_bits[column] & ((1U << count) - 1)) << (place & 31);
      values[column] = std::bit_cast<float>(std::bit_cast<uint32_t>(values[column]) | bits);
    }
  }

 private:
  template <size_t kStride>
  static void TurnPairs(std::span<const int32_t> cosines, const int32_t* sines, int32_t* __restrict xs,
                        int32_t* __restrict ys) {
    constexpr int32_t kHalf = 1 << (ladder::kSineBits - 1);
    for (size_t pair = 0; pair < cosines.size(); ++pair) {
      const int32_t x = xs[kStride * pair];
      const int32_t y = ys[kStride * pair];
      xs[kStride * pair] = scalar::BoundedFixed((x * cosines[pair] - y * sines[pair] + kHalf) >> ladder::kSineBits);
      ys[kStride * pair] = scalar::BoundedFixed((y * cosines[pair] + x * sines[pair] + kHalf) >> ladder::kSineBits);
    }
  }

  static void Place(std::span<const int32_t> units, const uint8_t* spreads, ladder::Precision precision,
                    const int32_t* expected, int energy, int32_t* __restrict floors, int32_t* __restrict rungs,
                    uint8_t* __restrict tables) {
    for (size_t column = 0; column < units.size(); ++column) {
      const int32_t deviation = 4 * units[column] + spreads[column] + energy - ladder::kUsualEnergy;
      const int32_t floor = std::max((deviation >> 2) - ladder::kRungOctaves, precision.least_exponent);
      const FloatParts value(scalar::TimesPowerOfTwo(expected[column], units[column]));
      const int32_t table = deviation - 4 * std::max(value.LastPlace(precision), floor) + ladder::kUnitTable;
      floors[column] = floor;
      rungs[column] = value.Rung(precision, floor);
      tables[column] = static_cast<uint8_t>(std::clamp(table, 0, ladder::kTables - 1));
    }
  }
};
