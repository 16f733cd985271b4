#include "tests/emulation/ptx/program.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <unordered_map>
#include <utility>

namespace kvtrie::emulation {
namespace {

std::vector<std::string_view> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (size_t begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, begin);
    words.push_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return words;
}

// Floats are written as their bits.
uint64_t NumberOf(std::string_view word) {
  if (word.starts_with("0f") || word.starts_with("0d")) return std::stoull(std::string(word.substr(2)), nullptr, 16);
  return std::stoull(std::string(word), nullptr, 0);
}

// Sets the depths, which are those of the tree of post-dominators.
class DepthFinder {
 public:
  explicit DepthFinder(std::vector<Instruction>& code)
      : code_(&code), end_(static_cast<uint32_t>(code.size())), parents_(end_ + 1, kUnknown), ranks_(end_ + 1) {}

  void Run() {
    const std::vector<uint32_t> order = OrderFromTheEnd();
    parents_[end_] = end_;
    for (bool changed = true; std::exchange(changed, false);) {
      for (const uint32_t at : order) {
        uint32_t parent = kUnknown;
        for (const uint32_t next : Successors(at)) {
          if (parents_[next] != kUnknown) parent = parent == kUnknown ? next : CommonAncestor(parent, next);
        }
        changed = std::exchange(parents_[at], parent) != parent || changed;
      }
    }
    for (const uint32_t at : order) (*code_)[at].depth = parents_[at] == end_ ? 1 : (*code_)[parents_[at]].depth + 1;
  }

 private:
  static constexpr uint32_t kUnknown = 0xFFFFFFFF;

  [[nodiscard]] std::array<uint32_t, 2> Successors(uint32_t at) const {
    const Instruction& one = (*code_)[at];
    if (one.flow != Flow::kBranch && one.flow != Flow::kReturn) return {at + 1, at + 1};
    const uint32_t target = one.flow == Flow::kBranch ? one.target : end_;
    return {target, one.guard != 0 ? at + 1 : target};
  }

  // Breadth first, so that each comes after all that lie on its every path to the end.
  std::vector<uint32_t> OrderFromTheEnd() {
    std::vector<std::vector<uint32_t>> before(end_ + 1);
    for (uint32_t at = 0; at < end_; ++at) {
      for (const uint32_t next : Successors(at)) before[next].push_back(at);
    }
    std::vector<uint32_t> order = {end_};
    for (size_t index = 0; index < order.size(); ++index) {
      for (const uint32_t at : before[order[index]]) {
        if (ranks_[at] != 0) continue;
        ranks_[at] = order.size();
        order.push_back(at);
      }
    }
    order.erase(order.begin());
    return order;
  }

  [[nodiscard]] uint32_t CommonAncestor(uint32_t one, uint32_t other) const {
    while (one != other) {
      uint32_t& farther = ranks_[one] > ranks_[other] ? one : other;
      farther = parents_[farther];
    }
    return one;
  }

  std::vector<Instruction>* code_;
  uint32_t end_;
  std::vector<uint32_t> parents_;
  std::vector<size_t> ranks_;
};

class Parser {
 public:
  Parser() {
    uint32_t next = 0;
    for (const std::string_view name :
         Split("%tid.x %tid.y %tid.z %ctaid.x %ctaid.y %ctaid.z %nctaid.x %nctaid.y %nctaid.z", " "))
      names_[name] = next++;
  }

  Program Parse(std::string_view text) {
    for (const std::string_view line : Split(text.substr(0, text.find("\n}")), "\n")) {
      const std::vector<std::string_view> words = Split(line.substr(0, line.find("//")), " \t,;{}|()");
      if (words.empty() || words[0] == ".entry" || words[0] == ".reg" || words[0] == ".pragma") continue;
      if (words[0] == ".maxntid" || words[0] == ".minnctapersm") continue;
      if (words[0] == ".param" || words[0] == ".shared") {
        AddVariable(words.back());
      } else if (words[0].ends_with(':')) {
        labels_[words[0].substr(0, words[0].size() - 1)] = static_cast<uint32_t>(program_.code.size());
      } else {
        AddInstruction(words, line);
      }
    }
    for (const auto& [at, label] : branches_) {
      program_.code[at].target = labels_.at(label);
      program_.code[program_.code[at].target].is_target = true;
    }
    DepthFinder(program_.code).Run();
    return std::move(program_);
  }

 private:
  void AddVariable(std::string_view declaration) {
    const std::vector<std::string_view> parts = Split(declaration, "[]");
    if (parts.size() != 2) Die("only arrays of bytes are emulated", declaration);
    program_.variable_bytes.push_back(NumberOf(parts[1]));
    names_[parts[0]] = Constant(program_.variable_bytes.size() << kVariableBits);
  }

  uint32_t Constant(uint64_t value) {
    const auto [found, is_new] = program_.constants.try_emplace(value, program_.registers);
    if (is_new) ++program_.registers;
    return found->second;
  }

  uint32_t RegisterOf(std::string_view word) {
    if (word[0] == '-' || std::isdigit(word[0]) != 0) return Constant(NumberOf(word));
    const auto [found, is_new] = names_.try_emplace(word, program_.registers);
    if (is_new && word != "_" && std::isdigit(word.back()) == 0) Die("this operand is not emulated", word);
    if (is_new) ++program_.registers;
    return found->second;
  }

  void AddInstruction(std::vector<std::string_view> words, std::string_view line) {
    Instruction& one = program_.code.emplace_back();
    one.text = line;
    if (words[0].starts_with('@')) {
      one.negated = words[0][1] == '!';
      one.guard = RegisterOf(words[0].substr(one.negated ? 2 : 1));
      words.erase(words.begin());
    }
    const Opcode opcode = Split(words[0], ".");
    if (opcode.empty() || words[0].starts_with('.')) Die("this directive is not emulated", line);
    if (opcode[0] == "bra") {
      one.flow = Flow::kBranch;
      branches_.emplace_back(program_.code.size() - 1, words[1]);
      return;
    }
    if (opcode[0] == "ret" || words[0] == "bar.sync") {
      one.flow = opcode[0] == "ret" ? Flow::kReturn : Flow::kBarrier;
      return;
    }
    for (size_t index = 1; index < words.size(); ++index) {
      const std::vector<std::string_view> terms = Split(words[index], "[+]");
      one.operands.at(one.operand_count++) = RegisterOf(terms[0]);
      if (terms.size() > 1) one.offset = static_cast<int64_t>(NumberOf(terms[1]));
    }
    one.operation = FindExchange(opcode);
    if (one.operation != nullptr) one.flow = Flow::kWholeWarp;
    if (one.operation == nullptr) one.operation = FindAccess(opcode);
    if (one.operation == nullptr) one.operation = FindConversion(opcode);
    if (one.operation == nullptr) one.operation = FindArithmetic(opcode, one);
    if (one.operation == nullptr) Die("this instruction is not emulated", line);
  }

  Program program_;
  std::unordered_map<std::string_view, uint32_t> names_;
  std::unordered_map<std::string_view, uint32_t> labels_;
  std::vector<std::pair<size_t, std::string_view>> branches_;
};

}  // namespace

Program ParseKernel(std::string_view text) { return Parser().Parse(text); }

void Die(std::string_view cause, std::string_view instruction) {
  std::fprintf(stderr, "PTX: %s: %s\n", std::string(cause).c_str(), std::string(instruction).c_str());
  std::abort();
}

}  // namespace kvtrie::emulation
