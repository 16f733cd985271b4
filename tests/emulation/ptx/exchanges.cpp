// The instructions that all lanes of a warp take together. The last operand of each names those lanes.
#include "tests/emulation/ptx/warp.h"

namespace kvtrie::emulation {
namespace {

void CheckWhole(const Instruction& instruction, Warp& warp, uint32_t lanes) {
  if (lanes != kAllLanes ||
      static_cast<uint32_t>(warp[instruction.operands[instruction.operand_count - 1]][0]) != kAllLanes)
    Die("the lanes of a warp did not meet", instruction.text);
}

// `Source` gives the lane that one reads, or one outside the warp. Groups of fewer than 32 lanes are not emulated.
template <typename Source>
Operation Shuffle(Source /*source*/) {
  return [](const Instruction& instruction, Warp& warp, uint32_t lanes) {
    CheckWhole(instruction, warp, lanes);
    const auto [out, valid, value, distance, bounds, members] = instruction.operands;
    if (instruction.operand_count != 6 || warp[bounds][0] >> 8 != 0)
      Die("this shuffle is not emulated", instruction.text);
    const Register given = warp[value];
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      const uint32_t source = Source()(lane, static_cast<uint32_t>(warp[distance][lane] % kLanes));
      warp[out][lane] = given[source < kLanes ? source : lane];
      warp[valid][lane] = source < kLanes ? 1 : 0;
    }
  };
}

// `Term` gives a lane's share of the sum that all get.
template <typename Term>
Operation Sum(Term /*term*/) {
  return [](const Instruction& instruction, Warp& warp, uint32_t lanes) {
    CheckWhole(instruction, warp, lanes);
    uint32_t sum = 0;
    for (uint32_t lane = 0; lane < kLanes; ++lane)
      sum += Term()(lane, static_cast<uint32_t>(warp[instruction.operands[1]][lane]));
    warp[instruction.operands[0]].fill(sum);
  };
}

}  // namespace

Operation FindExchange(const Opcode& opcode) {
  using U = uint32_t;
  if (Is(opcode, {"shfl", "sync", "idx"})) return Shuffle([](U /*lane*/, U source) { return source; });
  if (Is(opcode, {"shfl", "sync", "bfly"})) return Shuffle([](U lane, U apart) { return lane ^ apart; });
  if (Is(opcode, {"shfl", "sync", "up"})) return Shuffle([](U lane, U apart) { return lane - apart; });
  if (Is(opcode, {"shfl", "sync", "down"})) return Shuffle([](U lane, U apart) { return lane + apart; });
  if (Is(opcode, {"vote", "sync", "ballot"})) return Sum([](U lane, U choice) { return choice != 0 ? 1U << lane : 0; });
  if (Is(opcode, {"redux", "sync", "add"})) return Sum([](U /*lane*/, U value) { return value; });
  if (opcode != Opcode{"bar", "warp", "sync"}) return nullptr;
  return [](const Instruction& instruction, Warp& warp, uint32_t lanes) {
    CheckWhole(instruction, warp, lanes);
    ++warp.now.warp_phase;
  };
}

}  // namespace kvtrie::emulation
