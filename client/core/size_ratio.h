#pragma once

#include <atomic>
#include <cstdint>

namespace kvtrie {

// What a client's frames take for each byte of KV, of late. A hand-off asks for room by it. Any thread may call.
class SizeRatio {
 public:
  explicit SizeRatio(bool lossy) : ratio_(lossy ? 0.3 : 1) {}

  void Note(uint64_t raw_bytes, uint64_t frame_bytes) {
    constexpr double kWeight = 1.0 / 32;
    if (raw_bytes == 0) return;
    ratio_ = ratio_ * (1 - kWeight) + kWeight * static_cast<double>(frame_bytes) / static_cast<double>(raw_bytes);
  }

  [[nodiscard]] uint64_t Expect(uint64_t raw_bytes) const {
    return static_cast<uint64_t>(ratio_ * static_cast<double>(raw_bytes));
  }

 private:
  std::atomic<double> ratio_;  // An update that another overwrites is of no account.
};

}  // namespace kvtrie
