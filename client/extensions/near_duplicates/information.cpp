#include "client/extensions/near_duplicates/information.h"

#include <cmath>
#include <unordered_map>

#include "client/extensions/near_duplicates/min_hash.h"

namespace kvtrie::near {
namespace {

constexpr double kChanceOfUnseen = 1.0 / (1 << 16);
constexpr uint32_t kLongestContext = 2;

// It starts afresh this often, which bounds its memory.
constexpr uint32_t kRememberedTokens = 1 << 16;

}  // namespace

Information::Information(std::span<const float> surprisals, uint32_t first)
    : first_(first), sums_(surprisals.size() + 1) {
  for (size_t index = 0; index < surprisals.size(); ++index) sums_[index + 1] = sums_[index] + surprisals[index];
}

// Witten-Bell interpolation.
Information Information::Estimate(std::span<const Token> prompt, TokenRange range) {
  struct Counts {
    uint32_t seen = 0;
    uint32_t followed = 0;
    uint32_t followers = 0;  // Distinct ones.
  };
  std::unordered_map<uint64_t, Counts> phrases;
  std::vector<float> surprisals(range.size());
  for (uint32_t index = 0; index < range.size(); ++index) {
    if (index % kRememberedTokens == 0) phrases.clear();
    double chance = kChanceOfUnseen;
    for (uint32_t order = 0; order <= std::min(index, kLongestContext); ++order) {
      const std::span<const Token> phrase = prompt.subspan(range.begin + index - order, order + 1);
      Counts& context = phrases[HashOf(phrase.first(order))];
      Counts& whole = phrases[HashOf(phrase)];
      if (context.followed > 0)
        chance = (whole.seen + context.followers * chance) / (context.followed + context.followers);
      ++context.followed;
      if (whole.seen++ == 0) ++context.followers;
    }
    surprisals[index] = static_cast<float>(-std::log2(chance));
  }
  return {surprisals, range.begin};
}

Neighbour Information::Weigh(std::vector<SharedRun> runs) const {
  Neighbour neighbour = {.runs = std::move(runs)};
  for (const SharedRun& run : neighbour.runs) {
    neighbour.tokens += run.length;
    neighbour.bits += Of(run.range());
  }
  return neighbour;
}

}  // namespace kvtrie::near
