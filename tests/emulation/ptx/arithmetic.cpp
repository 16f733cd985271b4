// The instructions that each lane computes by itself, as NVIDIA's "Parallel Thread Execution ISA" defines them.
#include <cmath>

#include "tests/emulation/ptx/warp.h"

namespace kvtrie::emulation {
namespace {

template <typename T>
constexpr uint32_t kBits = 8 * sizeof(T);

// Signed arithmetic wraps on a GPU.
template <typename T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

uint64_t LowBits(uint32_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

template <typename T>
Operation FindIntegerSum(const Opcode& opcode) {
  using W = Wrapping<T>;
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  using Widest = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
  if (Is(opcode, {"add"})) return Lanewise<W, W>([](W a, W b) { return static_cast<T>(a + b); });
  if (Is(opcode, {"sub"})) return Lanewise<W, W>([](W a, W b) { return static_cast<T>(a - b); });
  if (Is(opcode, {"neg"})) return Lanewise<W>([](W a) { return static_cast<T>(0 - a); });
  if (Is(opcode, {"mul", "lo"})) return Lanewise<W, W>([](W a, W b) { return static_cast<T>(a * b); });
  if (Is(opcode, {"mad", "lo"})) return Lanewise<W, W, W>([](W a, W b, W c) { return static_cast<T>(a * b + c); });
  if (Is(opcode, {"mul", "wide"})) return Lanewise<T, T>([](Wide a, Wide b) { return a * b; });
  if (Is(opcode, {"mad", "wide"}))
    return Lanewise<T, T, uint64_t>([](Wide a, Wide b, uint64_t c) { return static_cast<uint64_t>(a * b) + c; });
  if (Is(opcode, {"mul", "hi"}))
    return Lanewise<T, T>([](Widest a, Widest b) { return static_cast<T>(a * b >> kBits<T>); });
  if (Is(opcode, {"div"})) return Lanewise<T, T>([](T a, T b) { return static_cast<T>(b == 0 ? ~T() : a / b); });
  if (Is(opcode, {"rem"})) return Lanewise<T, T>([](T a, T b) { return static_cast<T>(b == 0 ? ~T() : a % b); });
  if (Is(opcode, {"min"})) return Lanewise<T, T>([](T a, T b) { return a < b ? a : b; });
  if (Is(opcode, {"max"})) return Lanewise<T, T>([](T a, T b) { return a > b ? a : b; });
  return nullptr;
}

// Shifts by the width or more are defined, unlike C++'s.
template <typename T>
Operation FindBitwise(const Opcode& opcode) {
  using U = std::make_unsigned_t<T>;
  if (Is(opcode, {"and"})) return Lanewise<T, T>([](T a, T b) { return static_cast<T>(a & b); });
  if (Is(opcode, {"or"})) return Lanewise<T, T>([](T a, T b) { return static_cast<T>(a | b); });
  if (Is(opcode, {"xor"})) return Lanewise<T, T>([](T a, T b) { return static_cast<T>(a ^ b); });
  if (Is(opcode, {"not"})) return Lanewise<T>([](T a) { return static_cast<T>(~a); });
  if (Is(opcode, {"shl"}))
    return Lanewise<uint64_t, uint32_t>([](uint64_t a, uint32_t by) { return static_cast<T>(by < 64 ? a << by : 0); });
  if (Is(opcode, {"shr"})) {
    return Lanewise<T, uint32_t>([](T a, uint32_t by) {
      return static_cast<T>(by < kBits<T> || std::is_signed_v<T> ? a >> std::min(by, kBits<T> - 1) : 0);
    });
  }
  if (Is(opcode, {"popc"})) return Lanewise<U>([](U a) { return std::popcount(a); });
  if (Is(opcode, {"clz"})) return Lanewise<U>([](U a) { return std::countl_zero(a); });
  if (Is(opcode, {"bfi"})) {
    return Lanewise<U, U, uint8_t, uint8_t>([](uint64_t field, uint64_t into, uint32_t first, uint32_t count) {
      const uint64_t mask = LowBits(first + count) & ~LowBits(first);
      return static_cast<U>((into & ~mask) | (field << first % 64 & mask));
    });
  }
  if (Is(opcode, {"bfe"}) && std::is_unsigned_v<T>) {
    return Lanewise<U, uint8_t, uint8_t>(
        [](uint64_t from, uint32_t first, uint32_t count) { return first < 64 ? from >> first & LowBits(count) : 0; });
  }
  return nullptr;
}

uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t chosen = 0;
  for (uint32_t place = 0; place < 4; ++place, selector >>= 4) {
    const uint32_t byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 0xFF;
    chosen |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * place;
  }
  return chosen;
}

Operation FindWordwise(const Opcode& opcode) {
  using U = uint32_t;
  if (Is(opcode, {"prmt"})) return Lanewise<U, U, U>([](U a, U b, U selector) { return Permute(a, b, selector); });
  if (Is(opcode, {"shf", "l", "wrap"}))
    return Lanewise<U, U, U>(
        [](U low, uint64_t high, U by) { return static_cast<U>((high << 32 | low) << by % 32 >> 32); });
  if (Is(opcode, {"shf", "r", "wrap"}))
    return Lanewise<U, U, U>([](U low, uint64_t high, U by) { return static_cast<U>((high << 32 | low) >> by % 32); });
  if (Is(opcode, {"bfind", "shiftamt"})) return Lanewise<U>([](U a) { return a == 0 ? -1 : std::countl_zero(a); });
  if (opcode == Opcode{"dp4a", "s32", "s32"}) {
    return Lanewise<U, U, U>([](U a, U b, U sum) {
      for (U at = 0; at < 32; at += 8)
        sum += static_cast<U>(static_cast<int8_t>(a >> at) * static_cast<int8_t>(b >> at));
      return sum;
    });
  }
  if (!Is(opcode, {"brev"})) return nullptr;
  return Lanewise<U>([](U a) {
    U reversed = 0;
    for (U bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
}

// The assembler may fuse a product and a sum that lack `rn`. Here each is rounded.
template <typename T>
Operation FindReal(const Opcode& opcode) {
  const auto nearest = [&](std::string_view name) { return Is(opcode, {name}) || Is(opcode, {name, "rn"}); };
  if (nearest("add")) return Lanewise<T, T>([](T a, T b) { return a + b; });
  if (nearest("sub")) return Lanewise<T, T>([](T a, T b) { return a - b; });
  if (nearest("mul")) return Lanewise<T, T>([](T a, T b) { return a * b; });
  if (nearest("div")) return Lanewise<T, T>([](T a, T b) { return a / b; });
  if (nearest("fma")) return Lanewise<T, T, T>([](T a, T b, T c) { return std::fma(a, b, c); });
  if (nearest("rcp")) return Lanewise<T>([](T a) { return 1 / a; });
  if (nearest("sqrt")) return Lanewise<T>([](T a) { return std::sqrt(a); });
  if (Is(opcode, {"neg"})) return Lanewise<T>([](T a) { return -a; });
  if (Is(opcode, {"abs"})) return Lanewise<T>([](T a) { return std::abs(a); });
  if (Is(opcode, {"min"})) return Lanewise<T, T>([](T a, T b) { return a < b || std::isnan(b) ? a : b; });
  if (Is(opcode, {"max"})) return Lanewise<T, T>([](T a, T b) { return a > b || std::isnan(b) ? a : b; });
  if (Is(opcode, {"copysign"})) return Lanewise<T, T>([](T sign, T size) { return std::copysign(size, sign); });
  if (Is(opcode, {"ex2", "approx"})) return Lanewise<T>([](T a) { return std::exp2(a); });
  if (!Is(opcode, {"add", "rz"})) return nullptr;
  return Lanewise<T, T>([](T a, T b) {
    const T sum = a + b;
    return std::abs(sum) > std::abs(static_cast<long double>(a) + b) ? std::nextafter(sum, T()) : sum;
  });
}

// Those that end in `u` also hold where a float is not a number.
template <typename T>
Operation FindComparison(std::string_view name) {
  if (name == "eq") return Lanewise<T, T>([](T a, T b) { return a == b; });
  if (name == "ne") return Lanewise<T, T>([](T a, T b) { return a < b || a > b; });
  if (name == "lt") return Lanewise<T, T>([](T a, T b) { return a < b; });
  if (name == "le") return Lanewise<T, T>([](T a, T b) { return a <= b; });
  if (name == "gt") return Lanewise<T, T>([](T a, T b) { return a > b; });
  if (name == "ge") return Lanewise<T, T>([](T a, T b) { return a >= b; });
  if constexpr (std::is_floating_point_v<T>) {
    if (name == "neu") return Lanewise<T, T>([](T a, T b) { return a != b; });
    if (name == "ltu") return Lanewise<T, T>([](T a, T b) { return !(a >= b); });
    if (name == "leu") return Lanewise<T, T>([](T a, T b) { return !(a > b); });
    if (name == "gtu") return Lanewise<T, T>([](T a, T b) { return !(a <= b); });
    if (name == "geu") return Lanewise<T, T>([](T a, T b) { return !(a < b); });
  }
  return nullptr;
}

template <typename Half>
Operation JoinOrSplit(const Instruction& instruction) {
  const std::string_view text = instruction.text;
  if (text.find('{') > text.find('%'))
    return Lanewise<Half, Half>([](uint64_t low, uint64_t high) { return high << kBits<Half> | low; });
  return [](const Instruction& split, Warp& warp, uint32_t lanes) {
    ForEachLane(lanes, [&](uint32_t lane) {
      const uint64_t whole = warp[split.operands[2]][lane];
      warp[split.operands[0]][lane] = static_cast<Half>(whole);
      warp[split.operands[1]][lane] = static_cast<Half>(whole >> kBits<Half>);
    });
  };
}

Operation FindMove(const Opcode& opcode, const Instruction& instruction) {
  using U = uint64_t;
  if (Is(opcode, {"selp"})) return Lanewise<U, U, bool>([](U a, U b, bool first) { return first ? a : b; });
  if (!Is(opcode, {"mov"}) && !Is(opcode, {"cvta", "to", "global"})) return nullptr;
  if (instruction.operand_count == 2) return Lanewise<U>([](U a) { return a; });
  if (instruction.operand_count != 3) return nullptr;
  return opcode.back() == "b32" ? JoinOrSplit<uint16_t>(instruction) : JoinOrSplit<uint32_t>(instruction);
}

Operation FindLogic(const Opcode& opcode) {
  if (Is(opcode, {"and"})) return Lanewise<bool, bool>([](bool a, bool b) { return a && b; });
  if (Is(opcode, {"or"})) return Lanewise<bool, bool>([](bool a, bool b) { return a || b; });
  if (Is(opcode, {"xor"})) return Lanewise<bool, bool>([](bool a, bool b) { return a != b; });
  return Is(opcode, {"not"}) ? Lanewise<bool>([](bool a) { return !a; }) : nullptr;
}

}  // namespace

Operation FindArithmetic(const Opcode& opcode, const Instruction& instruction) {
  const std::string_view type = opcode.back();
  if (const Operation move = FindMove(opcode, instruction)) return move;
  if (type == "pred") return FindLogic(opcode);
  if (opcode.size() == 3 && opcode[0] == "setp" && instruction.operand_count == 3)
    return WithAnyType(type, [&]<typename T>(T) { return FindComparison<T>(opcode[1]); });
  if (type.starts_with('f')) return WithFloat(type, [&]<typename T>(T) { return FindReal<T>(opcode); });
  if (const Operation word = type.ends_with("32") ? FindWordwise(opcode) : nullptr) return word;
  return WithInteger(type, [&]<typename T>(T) {
    const Operation sum = FindIntegerSum<T>(opcode);
    return sum != nullptr ? sum : FindBitwise<T>(opcode);
  });
}

}  // namespace kvtrie::emulation
