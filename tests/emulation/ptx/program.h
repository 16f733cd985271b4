// One kernel of nvcc's PTX, in the form in which it is run.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kvtrie::emulation {

inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// A value of any type for each lane. Signed ones are extended.
struct alignas(64) Register : std::array<uint64_t, kLanes> {};

// These come first, each with its x, y and z.
inline constexpr uint32_t kThreadRegister = 0;
inline constexpr uint32_t kBlockRegister = 3;
inline constexpr uint32_t kGridRegister = 6;
inline constexpr uint32_t kSpecialRegisters = 9;

struct Warp;
struct Instruction;

// `lanes` has a bit for each lane that takes part.
using Operation = void (*)(const Instruction& instruction, Warp& warp, uint32_t lanes);

enum class Flow : uint8_t { kNext, kBranch, kReturn, kWholeWarp, kBarrier };

struct Instruction {
  Operation operation = nullptr;
  Flow flow = Flow::kNext;
  bool is_target = false;
  bool negated = false;
  uint32_t guard = 0;  // A predicate, or zero.

  // Registers, as they are written from left to right, with the members of vectors one by one.
  std::array<uint32_t, 6> operands{};
  uint32_t operand_count = 0;
  int64_t offset = 0;  // Of its address.
  uint32_t target = 0;

  // How many instructions lie on every path from it to the end. Lanes that have parted meet again if the deepest run
  // first.
  uint32_t depth = 0;
  std::string_view text;
};

// Variable i begins at address (i + 1) << kVariableBits, so that no index leads from one into the next.
inline constexpr uint32_t kVariableBits = 20;

struct Program {
  std::vector<Instruction> code;
  uint32_t registers = kSpecialRegisters;
  std::map<uint64_t, uint32_t> constants;  // Each has a register.
  std::vector<size_t> variable_bytes;      // The parameter, and then those in shared memory.
};

// `text` begins at a kernel's `.entry`, and must outlive the result. It aborts at anything that it does not know.
Program ParseKernel(std::string_view text);

// An opcode, cut at its dots.
using Opcode = std::vector<std::string_view>;

// Each is null for an opcode that is not of its kind.
Operation FindArithmetic(const Opcode& opcode, const Instruction& instruction);
Operation FindConversion(const Opcode& opcode);
Operation FindAccess(const Opcode& opcode);
Operation FindExchange(const Opcode& opcode);

[[noreturn]] void Die(std::string_view cause, std::string_view instruction);

}  // namespace kvtrie::emulation
