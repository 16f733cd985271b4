// Loads, stores and atomics. AddressSanitizer checks those of global memory, as this file is built with it.
#include "tests/emulation/ptx/warp.h"

namespace kvtrie::emulation {
namespace {

enum class Access : uint8_t { kLoad, kStore, kAtomic };

bool Races(const Touch& earlier, const Touch& now) {
  if (earlier.block_phase != now.block_phase || earlier.thread == now.thread) return false;
  return earlier.thread / kLanes != now.thread / kLanes || earlier.warp_phase == now.warp_phase;
}

// Of a byte's readers it knows only the last.
[[gnu::no_sanitize_address]] uint8_t* InVariable(const Instruction& instruction, Warp& warp, uint32_t lane,
                                                 uint32_t address, size_t bytes, Access access) {
  const size_t index = (address >> kVariableBits) - 1;
  const size_t first = address % (1U << kVariableBits);
  if (index >= warp.variables->size() || first + bytes > (*warp.variables)[index].bytes.size())
    Die("an access leaves its array in shared memory", instruction.text);
  Variable& variable = (*warp.variables)[index];
  Touch now = warp.now;
  now.thread += lane;
  for (size_t at = first; at < first + bytes && index > 0; ++at) {
    if (Races(variable.written[at], now) || (access != Access::kLoad && Races(variable.read[at], now)))
      Die("two threads race in shared memory", instruction.text);
    if (access != Access::kAtomic) (access == Access::kLoad ? variable.read : variable.written)[at] = now;
  }
  return &variable.bytes[first];
}

// Calls visit(lane, its `Count` values in memory).
template <typename T, size_t Count, bool IsGlobal, typename Visit>
[[gnu::no_sanitize_address]] void ForEachPlace(const Instruction& instruction, Warp& warp, uint32_t lanes,
                                               Access access, const Visit& visit) {
  const Register& bases = warp[instruction.operands[access == Access::kStore ? 0 : Count]];
  for (; lanes != 0; lanes &= lanes - 1) {
    const auto lane = static_cast<uint32_t>(std::countr_zero(lanes));
    const uint64_t address = bases[lane] + static_cast<uint64_t>(instruction.offset);
    if (address % (Count * sizeof(T)) != 0) Die("an access is misaligned", instruction.text);
    void* place = std::bit_cast<void*>(address);
    if (!IsGlobal)
      place = InVariable(instruction, warp, lane, static_cast<uint32_t>(address), Count * sizeof(T), access);
    visit(lane, static_cast<T*>(place));
  }
}

template <typename T, size_t Count, bool IsGlobal>
void Load(const Instruction& instruction, Warp& warp, uint32_t lanes) {
  std::array<uint64_t*, Count> out{};
  for (size_t index = 0; index < Count; ++index) out[index] = warp[instruction.operands[index]].data();
  ForEachPlace<T, Count, IsGlobal>(instruction, warp, lanes, Access::kLoad, [out](uint32_t lane, const T* place) {
    for (size_t index = 0; index < Count; ++index) out[index][lane] = ToBits(place[index]);
  });
}

template <typename T, size_t Count, bool IsGlobal>
void Store(const Instruction& instruction, Warp& warp, uint32_t lanes) {
  std::array<const uint64_t*, Count> in{};
  for (size_t index = 0; index < Count; ++index) in[index] = warp[instruction.operands[index + 1]].data();
  ForEachPlace<T, Count, IsGlobal>(instruction, warp, lanes, Access::kStore, [in](uint32_t lane, T* place) {
    for (size_t index = 0; index < Count; ++index) place[index] = FromBits<T>(in[index][lane]);
  });
}

template <typename T, bool IsGlobal, typename Function>
Operation Atomic(Function /*function*/) {
  return [](const Instruction& instruction, Warp& warp, uint32_t lanes) {
    ForEachPlace<T, 1, IsGlobal>(instruction, warp, lanes, Access::kAtomic, [&](uint32_t lane, T* place) {
      const auto changed = static_cast<T>(Function()(*place, FromBits<T>(warp[instruction.operands[2]][lane])));
      warp[instruction.operands[0]][lane] = ToBits(std::exchange(*place, changed));
    });
  };
}

template <bool IsGlobal>
Operation FindInSpace(const Opcode& opcode) {
  const auto has = [&](std::string_view word) { return std::ranges::count(opcode, word) > 0; };
  if (opcode[0] == "atom") {
    return WithInteger(opcode.back(), [&]<typename T>(T) -> Operation {
      if (has("or")) return Atomic<T, IsGlobal>([](T a, T b) { return a | b; });
      if (has("add")) return Atomic<T, IsGlobal>([](T a, T b) { return a + b; });
      return has("max") ? Atomic<T, IsGlobal>([](T a, T b) { return std::max(a, b); }) : nullptr;
    });
  }
  return WithAnyType(opcode.back(), [&]<typename T>(T) -> Operation {
    const bool loads = opcode[0] == "ld";
    if (has("v4")) return loads ? Load<T, 4, IsGlobal> : Store<T, 4, IsGlobal>;
    if (has("v2")) return loads ? Load<T, 2, IsGlobal> : Store<T, 2, IsGlobal>;
    return loads ? Load<T, 1, IsGlobal> : Store<T, 1, IsGlobal>;
  });
}

}  // namespace

// No kernel makes a generic address of shared memory, since the cvta for that is not emulated.
Operation FindAccess(const Opcode& opcode) {
  if (opcode[0] != "ld" && opcode[0] != "st" && opcode[0] != "atom") return nullptr;
  return opcode[1] == "shared" || opcode[1] == "param" ? FindInSpace<false>(opcode) : FindInSpace<true>(opcode);
}

}  // namespace kvtrie::emulation
