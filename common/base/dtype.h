// The element types of a KV cache, and their scalar conversions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>

#include "common/base/result.h"

namespace kvtrie {

enum class DType : uint8_t { kBFloat16 = 0, kFloat16 = 1, kFloat32 = 2 };

constexpr size_t ElementBytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr std::string_view DTypeName(DType dtype) {
  constexpr std::array<std::string_view, 3> kNames = {"bfloat16", "float16", "float32"};
  return kNames.at(static_cast<size_t>(dtype));
}

inline Result<DType> ParseDType(std::string_view name) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    if (name == DTypeName(dtype)) return dtype;
  }
  return Invalid("KV of type ", name, " is not supported: use bfloat16, float16 or float32");
}

inline constexpr float kFloat16Max = 65504.0F;

inline float BFloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds a finite value to the nearest, ties to even.
inline uint16_t FloatToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float Float16ToFloat(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  float magnitude =
      std::ldexp(static_cast<float>(exponent == 0 ? fraction : fraction + 1024), std::max(exponent, 1) - 25);
  if (exponent == 31) {
    magnitude = fraction == 0 ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

// Rounds a finite value to the nearest, ties to even. It saturates, since one infinite key would spoil all attention.
inline uint16_t FloatToFloat16(float value) {
  const float magnitude = std::min(std::abs(value), kFloat16Max);
  const int exponent = std::max(std::ilogb(magnitude), -14);
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) + significand);
}

}  // namespace kvtrie
