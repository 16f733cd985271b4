#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace kvtrie::test {

// Seeded, so that a failure repeats.
class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  template <typename T>
  T Between(T lowest, T highest) {
    return static_cast<T>(std::uniform_int_distribution<int64_t>(lowest, highest)(engine_));
  }

  template <typename T>
  std::vector<T> Many(size_t count, T lowest, T highest) {
    std::vector<T> values(count);
    for (T& value : values) value = Between(lowest, highest);
    return values;
  }

  float Normal(float deviation) { return deviation * normal_(engine_); }

  std::mt19937& engine() { return engine_; }

 private:
  std::mt19937 engine_;
  std::normal_distribution<float> normal_;
};

}  // namespace kvtrie::test
