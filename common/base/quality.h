#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/base/result.h"

namespace kvtrie {

// How close a read must be to the KV that the model computes. Ordered from best to worst; the numbers are stored.
enum class Quality : uint8_t { kExact = 0, kHigh = 1, kMedium = 2, kLow = 3 };

inline constexpr std::array kLossyQualities = {Quality::kHigh, Quality::kMedium, Quality::kLow};

constexpr std::string_view QualityName(Quality quality) {
  constexpr std::array<std::string_view, 4> kNames = {"exact", "high", "medium", "low"};
  return kNames.at(static_cast<size_t>(quality));
}

inline Result<Quality> ParseQuality(std::string_view name) {
  for (const Quality quality : {Quality::kExact, Quality::kHigh, Quality::kMedium, Quality::kLow}) {
    if (name == QualityName(quality)) return quality;
  }
  return Invalid("unknown quality '", name, "': choose exact, high, medium or low");
}

}  // namespace kvtrie
