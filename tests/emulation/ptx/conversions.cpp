// The instruction cvt.
#include <cmath>
#include <limits>

#include "common/base/dtype.h"
#include "tests/emulation/ptx/warp.h"

namespace kvtrie::emulation {
namespace {

constexpr uint16_t kNotANumber = 0x7FFF;

// Unlike our own conversion, it overflows.
uint32_t HalfOf(float value) {
  if (std::isnan(value)) return kNotANumber;
  if (std::abs(value) >= 65520) return value < 0 ? 0xFC00 : 0x7C00;
  return FloatToFloat16(value);
}

uint32_t BFloatOf(float value) { return std::isnan(value) ? kNotANumber : FloatToBFloat16(value); }

template <bool IsE4M3>
Operation ToEightBits() {
  return Lanewise<float, float>([](float high, float low) {
    const auto byte = [](float value) {
      return std::isnan(value) ? 0x7F : FloatToFloat8(IsE4M3 ? kE4M3 : kE5M2, value);
    };
    return byte(high) << 8 | byte(low);
  });
}

template <bool IsE4M3>
Operation FromEightBits() {
  return Lanewise<uint16_t>([](uint16_t pair) {
    const auto half = [](int bits) {
      return HalfOf(Float8ToFloat(IsE4M3 ? kE4M3 : kE5M2, static_cast<uint8_t>(bits)));
    };
    return half(pair >> 8) << 16 | half(pair);
  });
}

Operation FindShortFloat(const Opcode& opcode) {
  const auto is = [&](const Opcode& other) { return opcode == other; };
  if (is({"cvt", "f32", "f16"})) return Lanewise<uint16_t>([](uint16_t bits) { return Float16ToFloat(bits); });
  if (is({"cvt", "rn", "f16", "f32"})) return Lanewise<float>([](float value) { return HalfOf(value); });
  if (is({"cvt", "rn", "bf16", "f32"})) return Lanewise<float>([](float value) { return BFloatOf(value); });
  if (is({"cvt", "rn", "f16x2", "f32"}))
    return Lanewise<float, float>([](float high, float low) { return HalfOf(high) << 16 | HalfOf(low); });
  if (is({"cvt", "rn", "bf16x2", "f32"}))
    return Lanewise<float, float>([](float high, float low) { return BFloatOf(high) << 16 | BFloatOf(low); });
  if (is({"cvt", "rn", "satfinite", "e4m3x2", "f32"})) return ToEightBits<true>();
  if (is({"cvt", "rn", "satfinite", "e5m2x2", "f32"})) return ToEightBits<false>();
  if (is({"cvt", "rn", "f16x2", "e4m3x2"})) return FromEightBits<true>();
  return is({"cvt", "rn", "f16x2", "e5m2x2"}) ? FromEightBits<false>() : nullptr;
}

// For a whole number.
template <typename To, typename From>
To Saturated(From value) {
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(value);
}

template <typename To, typename From>
Operation FindCast(std::string_view rounding) {
  if constexpr (std::is_floating_point_v<From>) {
    if (rounding == "rni") return Lanewise<From>([](From value) { return Saturated<To>(std::nearbyint(value)); });
    if (rounding == "rzi") return Lanewise<From>([](From value) { return Saturated<To>(std::trunc(value)); });
  }
  if (!rounding.empty() && rounding != "rn") return nullptr;
  return Lanewise<From>([](From value) { return static_cast<To>(value); });
}

}  // namespace

Operation FindConversion(const Opcode& opcode) {
  if (opcode[0] != "cvt") return nullptr;
  if (const Operation found = FindShortFloat(opcode)) return found;
  if (opcode.size() > 4) return nullptr;
  return WithAnyType(opcode[opcode.size() - 2], [&]<typename To>(To) {
    return WithAnyType(opcode.back(),
                       [&]<typename From>(From) { return FindCast<To, From>(opcode.size() == 4 ? opcode[1] : ""); });
  });
}

}  // namespace kvtrie::emulation
