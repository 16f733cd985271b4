// The element types of a KV cache, and their scalar conversions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>

#include "common/base/result.h"

namespace kvtrie {

// The numbers are stored.
enum class DType : uint8_t { kBFloat16 = 0, kFloat16 = 1, kFloat32 = 2, kFloat8E4M3 = 3, kFloat8E5M2 = 4 };

inline constexpr std::array kAllDTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3,
                                          DType::kFloat8E5M2};

constexpr size_t ElementBytes(DType dtype) {
  if (dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2) return 1;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// As PyTorch spells it.
constexpr std::string_view DTypeName(DType dtype) {
  constexpr std::array<std::string_view, kAllDTypes.size()> kNames = {"bfloat16", "float16", "float32", "float8_e4m3fn",
                                                                      "float8_e5m2"};
  return kNames.at(static_cast<size_t>(dtype));
}

inline Result<DType> ParseDType(std::string_view name) {
  for (const DType dtype : kAllDTypes) {
    if (name == DTypeName(dtype)) return dtype;
  }
  return Invalid("KV of type ", name,
                 " is not supported: use bfloat16, float16, float32, float8_e4m3fn or float8_e5m2");
}

inline constexpr float kFloat16Max = 65504.0F;

inline float BFloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds a finite value to the nearest, ties to even.
constexpr uint16_t FloatToBFloat16(float value) {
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

struct Float8Format {
  int fraction_bits = 0;
  int bias = 0;
  float largest = 0;
  int largest_bits = 0;  // Past them come infinity, if the format has it, and then NaNs.
  bool has_infinity = false;
};

inline constexpr Float8Format kE4M3 = {.fraction_bits = 3, .bias = 7, .largest = 448, .largest_bits = 0x7E};
inline constexpr Float8Format kE5M2 = {
    .fraction_bits = 2, .bias = 15, .largest = 57344, .largest_bits = 0x7B, .has_infinity = true};

inline float Float8ToFloat(const Float8Format& format, uint8_t bits) {
  const int unsigned_bits = bits & 0x7F;
  const int exponent = std::max(unsigned_bits >> format.fraction_bits, 1);
  const int significand = unsigned_bits - ((exponent - 1) << format.fraction_bits);
  float magnitude = std::ldexp(static_cast<float>(significand), exponent - format.bias - format.fraction_bits);
  if (unsigned_bits > format.largest_bits) {
    const bool infinite = format.has_infinity && unsigned_bits == format.largest_bits + 1;
    magnitude = infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

// Rounds and saturates as FloatToFloat16 does.
inline uint8_t FloatToFloat8(const Float8Format& format, float value) {
  const float magnitude = std::min(format.largest, std::abs(value));
  const int exponent = std::max(std::ilogb(magnitude), 1 - format.bias);
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent)));
  return static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) +
                              ((exponent + format.bias - 1) << format.fraction_bits) + significand);
}

// The element need not be aligned.
inline float LoadElement(DType dtype, const uint8_t* element) {
  if (ElementBytes(dtype) == 1) return Float8ToFloat(dtype == DType::kFloat8E4M3 ? kE4M3 : kE5M2, *element);
  if (dtype == DType::kFloat32) {
    float value = 0;
    std::memcpy(&value, element, sizeof(value));
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof(bits));
  return dtype == DType::kBFloat16 ? BFloat16ToFloat(bits) : Float16ToFloat(bits);
}

inline void StoreElement(float value, DType dtype, uint8_t* element) {
  if (ElementBytes(dtype) == 1) {
    *element = FloatToFloat8(dtype == DType::kFloat8E4M3 ? kE4M3 : kE5M2, value);
  } else if (dtype == DType::kFloat32) {
    std::memcpy(element, &value, sizeof(value));
  } else {
    const uint16_t bits = dtype == DType::kBFloat16 ? FloatToBFloat16(value) : FloatToFloat16(value);
    std::memcpy(element, &bits, sizeof(bits));
  }
}

}  // namespace kvtrie
