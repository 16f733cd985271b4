#include "services/eviction/turn.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/base/limits.h"

namespace kvtrie {
namespace {

constexpr double kPace = 0.5;
uint8_t GapSince(const Usage& usage, Tick now) {
  const double latest = std::min(8 * std::log2(static_cast<double>(now - usage.last + 2)), 240.0);
  return static_cast<uint8_t>(usage.gap == 0 ? latest : latest * kPace + usage.gap * (1 - kPace));
}

}  // namespace

Turn::Turn(const Visit& visit, std::span<Usage* const> known, Tick now) {
  size_t known_stops = 0;
  for (size_t index = 0; index < known.size(); ++index) {
    if (known[index] != nullptr && known[index]->prompt_tokens > 0) known_stops = index + 1;
  }
  // The blocks up to here that lie on other nodes may be known too.
  const uint32_t next = known_stops < known.size() ? visit.stops[known_stops].range.begin : visit.tokens;
  known_tokens_ = known_stops > 0 ? std::min(visit.stops[known_stops - 1].range.end, next) : 0;
  const auto blocks_past = [&visit](uint32_t tokens) {
    return (visit.tokens - std::min(tokens, visit.tokens)) / kBlockTokens;
  };
  class_.added = Octave(blocks_past(known_tokens_));
  if (known_stops == 0) return;

  const Usage& before = *known[known_stops - 1];
  // A reader leaves out the last token, and a hit is cut at a link.
  const bool same_prompt =
      known_stops == known.size() &&
      std::max(before.prompt_tokens, visit.tokens) - std::min(before.prompt_tokens, visit.tokens) < kLinkTokens;
  // The last block of a turn is often rewritten by the next.
  const auto goes_on_from = [&](uint32_t tokens) {
    return before.prompt_tokens <= tokens + kBlockTokens && before.prompt_tokens <= visit.tokens;
  };
  // An engine writes a prompt chunk by chunk, and again with what it has generated.
  const bool follows_read = before.was_read && (visit.tokens <= before.prompt_tokens || goes_on_from(next));
  if (visit.writes ? same_prompt || follows_read : same_prompt && before.only_read && before.last == now) {
    class_ = {Kind::kSameRequest, before.turns, before.added, before.gap, before.rereads};
  } else if (same_prompt && known_tokens_ >= visit.tokens) {
    // The first may be the decoder's, which says nothing of the pace of the conversation.
    const uint8_t gap = std::max<uint8_t>(GapSince(before, now), before.rereads == 0 ? before.gap : 0);
    class_ = {Kind::kReread, before.turns, before.added, gap, OneMore(before.rereads)};
  } else if (goes_on_from(known_tokens_) && before.forks == 0) {
    class_ = {Kind::kExtension, OneMore(before.turns), Octave(blocks_past(before.prompt_tokens)),
              GapSince(before, now)};
  }
}

Turn::Turn(const Stamp& stamp) : known_tokens_(stamp.known_tokens), class_(std::bit_cast<Class>(stamp.prompt_class)) {}

Stamp Turn::stamp() const { return {known_tokens_, std::bit_cast<uint64_t>(class_)}; }

void Turn::Apply(const Usage& before, Tick now, Usage& usage) const {
  const bool forks = class_.kind == Kind::kFork && before.uses > 0;
  usage.forks = forks ? OneMore(before.forks) : before.forks;
  if (is_new_request() || before.uses == 0) usage.gap = usage.forks > 0 ? GapSince(before, now) : class_.gap;
  usage.turns = class_.turns;
  usage.added = class_.added;
  usage.rereads = class_.rereads;
}

}  // namespace kvtrie
