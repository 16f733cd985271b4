#include "tests/emulation/ptx/grid.h"

#include <cxxabi.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <random>

#include "tests/emulation/emulation.h"
#include "tests/emulation/ptx/warp.h"

namespace kvtrie::emulation {
namespace {

// Lanes of one warp that are at the same instruction.
struct Path {
  uint32_t at = 0;
  uint32_t lanes = 0;
};

uint32_t ChosenLanes(const Instruction& instruction, Warp& warp) {
  if (instruction.guard == 0) return kAllLanes;
  const Register& guard = warp[instruction.guard];
  uint32_t chosen = 0;
  for (uint32_t lane = 0; lane < kLanes; ++lane) chosen |= static_cast<uint32_t>(guard[lane] & 1) << lane;
  return instruction.negated ? ~chosen : chosen;
}

class WarpRunner {
 public:
  WarpRunner(const Program& program, std::vector<Variable>& variables, uint32_t first_thread)
      : code_(program.code.data()), warp_{std::vector<Register>(program.registers), &variables, {first_thread}} {
    for (const auto& [value, index] : program.constants) warp_[index].fill(value);
    for (uint32_t lane = 0; lane < kLanes; ++lane) warp_[kThreadRegister][lane] = first_thread + lane;
  }

  void Start(dim3 block, dim3 grid) {
    uint32_t index = kBlockRegister;
    for (const uint32_t value : {block.x, block.y, block.z, grid.x, grid.y, grid.z}) warp_[index++].fill(value);
    paths_ = {{0, kAllLanes}};
  }

  [[nodiscard]] bool done() const { return paths_.empty(); }

  // Until it is done, or past a barrier. Returns its instructions.
  uint64_t Run(uint32_t block_phase) {
    warp_.now.block_phase = block_phase;
    count_ = 0;
    while (!done() && Follow(TakeNext())) {
    }
    return count_;
  }

 private:
  [[nodiscard]] bool Waits(Path path) const {
    return code_[path.at].flow >= Flow::kWholeWarp && path.lanes != kAllLanes;
  }

  Path TakeNext() {
    const auto next =
        std::ranges::max_element(paths_, {}, [this](Path path) { return Waits(path) ? 0 : 1 + code_[path.at].depth; });
    const Path path = *next;
    if (Waits(path)) Die("the lanes of a warp did not meet", code_[path.at].text);
    paths_.erase(next);
    return path;
  }

  void Leave(Path path) {
    if (path.lanes == 0) return;
    const auto same = std::ranges::find(paths_, path.at, &Path::at);
    same == paths_.end() ? paths_.push_back(path) : void(same->lanes |= path.lanes);
  }

  // As far as no other path could join it. False after a barrier.
  bool Follow(Path path) {
    do {
      const Instruction& instruction = code_[path.at++];
      const uint32_t lanes = path.lanes & ChosenLanes(instruction, warp_);
      ++count_;
      if (instruction.operation != nullptr) {
        if (lanes != 0) instruction.operation(instruction, warp_, lanes);
        continue;
      }
      if (instruction.flow == Flow::kBranch) Leave({instruction.target, lanes});
      Leave({path.at, instruction.flow == Flow::kBarrier ? path.lanes : path.lanes & ~lanes});
      return instruction.flow != Flow::kBarrier;
    } while (path.lanes == kAllLanes || !(code_[path.at].is_target || Waits(path)));
    Leave(path);
    return true;
  }

  const Instruction* code_;
  Warp warp_;
  std::vector<Path> paths_;
  uint64_t count_ = 0;
};

// Blocks, and the warps of each phase, run in either order at random.
class Kernel {
 public:
  explicit Kernel(std::string_view text) : program_(ParseKernel(text)) {
    for (const size_t bytes : program_.variable_bytes)
      variables_.push_back({std::vector<uint8_t>(bytes), std::vector<Touch>(bytes), std::vector<Touch>(bytes)});
  }

  void Run(dim3 grid, uint32_t threads, const std::vector<uint8_t>& arguments, KernelCounts& counts) {
    if (arguments.size() != variables_[0].bytes.size()) Die("the host's arguments are not the kernel's", "");
    variables_[0].bytes = arguments;
    while (warps_.size() < threads / kLanes) warps_.emplace_back(program_, variables_, warps_.size() * kLanes);
    uint64_t longest = 0;
    InEitherOrder(grid.x * grid.y * grid.z, [&](uint32_t block) {
      const dim3 place = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
      for (size_t index = 1; index < variables_.size(); ++index) std::ranges::fill(variables_[index].bytes, 0xFF);
      for (uint32_t warp = 0; warp < threads / kLanes; ++warp) warps_[warp].Start(place, grid);
      longest = std::max(longest, RunBlock(threads / kLanes, counts));
    });
    ++counts.launches;
    counts.serial += longest;
  }

 private:
  template <typename Visit>
  void InEitherOrder(uint32_t count, const Visit& visit) {
    const bool reversed = order_() % 2 == 0;
    for (uint32_t index = 0; index < count; ++index) visit(reversed ? count - 1 - index : index);
  }

  // Returns its serial instructions.
  uint64_t RunBlock(uint32_t warps, KernelCounts& counts) {
    uint64_t serial = 0;
    for (uint32_t waiting = warps; waiting > 0;) {
      uint64_t longest = 0;
      waiting = 0;
      ++phase_;
      InEitherOrder(warps, [&](uint32_t warp) {
        const uint64_t count = warps_[warp].Run(phase_);
        counts.instructions += count;
        longest = std::max(longest, count);
        waiting += warps_[warp].done() ? 0U : 1U;
      });
      if (waiting != 0 && waiting != warps) Die("some threads did not reach a barrier", "");
      serial += longest;
    }
    return serial;
  }

  Program program_;
  std::vector<Variable> variables_;
  std::vector<WarpRunner> warps_;
  std::minstd_rand order_;
  uint32_t phase_ = 0;
};

struct Entry {
  std::string_view text;
  std::unique_ptr<Kernel> kernel;  // From its first launch on.
  KernelCounts counts;
};

struct Library {
  std::mutex mutex;  // One kernel runs at a time.
  std::map<std::string, Entry, std::less<>> entries;
};

Library& TheLibrary() {
  static auto* const kLibrary = new Library;  // Streams may outlive main.
  return *kLibrary;
}

// Without its namespaces and its parameters.
std::string ShortName(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> full(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                         std::free);
  const std::string name(full.get(), std::strcspn(full.get(), "("));
  return name.substr(name.rfind(':') + 1);
}

}  // namespace

bool AddPtx(const char* text) {
  constexpr std::string_view kEntry = ".entry ";
  const std::string_view all = text;
  for (size_t at = all.find(kEntry); at != std::string_view::npos; at = all.find(kEntry, at + 1)) {
    const std::string_view rest = all.substr(at + kEntry.size());
    TheLibrary().entries[std::string(rest.substr(0, rest.find('(')))].text = all.substr(at);
  }
  return true;
}

std::map<std::string, KernelCounts> TakeKernelCounts() {
  const std::scoped_lock lock(TheLibrary().mutex);
  std::map<std::string, KernelCounts> counts;
  for (auto& [symbol, entry] : TheLibrary().entries) counts[ShortName(symbol)] = std::exchange(entry.counts, {});
  return counts;
}

cudaError_t Launch(const void* kernel, dim3 grid, dim3 block, std::vector<uint8_t> arguments, cudaStream_t stream) {
  constexpr uint32_t kMostRows = 65535;
  constexpr uint32_t kMostThreads = 1024;
  if (!IsLoaded(kernel) || grid.x * grid.y * grid.z == 0 || grid.y > kMostRows || grid.z > kMostRows ||
      block.y * block.z != 1 || block.x % kLanes != 0 || block.x > kMostThreads) {
    return cudaErrorInvalidValue;
  }
  return Enqueue(stream, [=, arguments = std::move(arguments)] {
    const std::scoped_lock lock(TheLibrary().mutex);
    Entry& entry = TheLibrary().entries.at(static_cast<const char*>(kernel));
    if (!entry.kernel) entry.kernel = std::make_unique<Kernel>(entry.text);
    entry.kernel->Run(grid, block.x, arguments, entry.counts);
  });
}

}  // namespace kvtrie::emulation
