// What an instruction works on.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "tests/emulation/ptx/program.h"

namespace kvtrie::emulation {

// When a thread touched a byte of shared memory. Phases end at barriers, and no two of a process have one number.
struct Touch {
  uint32_t thread = 0;
  uint32_t block_phase = 0;
  uint32_t warp_phase = 0;
};

struct Variable {
  std::vector<uint8_t> bytes;
  std::vector<Touch> written;
  std::vector<Touch> read;
};

struct Warp {
  std::vector<Register> registers;
  std::vector<Variable>* variables = nullptr;  // Its block's.
  Touch now;                                   // For its first lane.

  Register& operator[](uint32_t index) { return registers[index]; }
};

template <typename T>
T FromBits(uint64_t bits) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(bits));
  } else {
    return static_cast<T>(bits);
  }
}

template <typename T>
uint64_t ToBits(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

template <typename Visit>
void ForEachLane(uint32_t lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<uint32_t>(std::countr_zero(lanes)));
}

// The operation that sets the first operand to a function of the others. `Function` is a lambda without captures.
template <typename... Inputs, typename Function>
Operation Lanewise(Function /*function*/) {
  return [](const Instruction& instruction, Warp& warp, uint32_t lanes) {
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      const std::array<const uint64_t*, sizeof...(Inputs)> inputs = {warp[instruction.operands[Index + 1]].data()...};
      uint64_t* const out = warp[instruction.operands[0]].data();
      const auto compute = [=](size_t lane) {
        out[lane] = ToBits(Function()(FromBits<Inputs>(inputs[Index][lane])...));
      };
      if (lanes != kAllLanes) return ForEachLane(lanes, compute);
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (size_t lane = 0; lane < kLanes; ++lane) compute(lane);
    }(std::index_sequence_for<Inputs...>());
  };
}

// Each calls `find` with a value of the type that has this name, or gives null.
template <typename Find>
Operation WithInteger(std::string_view name, const Find& find) {
  if (name == "s16") return find(int16_t{});
  if (name == "s32") return find(int32_t{});
  if (name == "s64") return find(int64_t{});
  if (name == "u16" || name == "b16") return find(uint16_t{});
  if (name == "u32" || name == "b32") return find(uint32_t{});
  return name == "u64" || name == "b64" ? find(uint64_t{}) : nullptr;
}

template <typename Find>
Operation WithFloat(std::string_view name, const Find& find) {
  if (name == "f32") return find(float{});
  return name == "f64" ? find(double{}) : nullptr;
}

template <typename Find>
Operation WithAnyType(std::string_view name, const Find& find) {
  if (name == "s8") return find(int8_t{});
  if (name == "u8" || name == "b8") return find(uint8_t{});
  return name.starts_with('f') ? WithFloat(name, find) : WithInteger(name, find);
}

// Whether the opcode is this, followed by one type.
inline bool Is(const Opcode& opcode, std::initializer_list<std::string_view> head) {
  return std::equal(head.begin(), head.end(), opcode.begin(), opcode.end() - 1);
}

}  // namespace kvtrie::emulation
