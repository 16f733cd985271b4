#include "services/replay/trace.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <span>
#include <utility>

#include "common/base/limits.h"
#include "services/replay/trace_line.h"

namespace kvtrie {
namespace {

constexpr size_t kMaxLineBytes = 16 * kMiB;
constexpr uint64_t kMaxTraceBlocks = 1'000'000'000;

bool IsBlank(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  return text.find_first_not_of(" \t\r", text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0) ==
         std::string_view::npos;
}

// The tokens that a line's ids stand for.
uint64_t HashedTokens(const TraceLine& line) {
  return std::min<uint64_t>(line.ids.size() * line.block_tokens, line.tokens > 0 ? line.tokens : UINT64_MAX);
}

// A request loses under one block of its hit. With 64 to the mean prompt that is little, and more would only take time.
uint32_t FittingBlockTokens(std::span<const TraceLine> lines) {
  uint64_t tokens = 0;
  for (const TraceLine& line : lines) tokens += HashedTokens(line);
  const uint32_t coarsest = lines.front().block_tokens;
  if (std::ranges::all_of(lines, [](const TraceLine& line) { return line.link_ids.empty(); })) return coarsest;
  const uint64_t fitting = std::max<uint64_t>(std::bit_floor(tokens / lines.size() / 64), kLinkTokens);
  return static_cast<uint32_t>(std::min<uint64_t>(fitting, coarsest));
}

// A new block is named by all the ids that it overlaps, which are the links' as far as those reach.
void Recut(TraceLine& line, uint32_t block_tokens) {
  const uint64_t tokens = HashedTokens(line);
  TraceLine cut = {.milliseconds = line.milliseconds, .block_tokens = block_tokens};
  cut.tokens = line.tokens > 0 ? line.tokens : tokens;
  for (uint64_t begin = 0; begin < tokens; begin += block_tokens) {
    const uint64_t last = std::min(begin + block_tokens, tokens) - 1;
    const bool has_links = last / kLinkTokens < line.link_ids.size();
    const uint32_t step = has_links ? kLinkTokens : line.block_tokens;
    uint64_t& id = cut.ids.emplace_back();
    for (uint64_t index = begin / step; index <= last / step; ++index) {
      id = id * 0x9E3779B97F4A7C15 + (has_links ? line.link_ids : line.ids)[index];
    }
    if (!line.log_probs.empty()) cut.log_probs.push_back(line.log_probs[last / line.block_tokens]);
  }
  line = std::move(cut);
}

Status RecutAll(std::span<TraceLine> lines, uint32_t block_tokens) {
  if (lines.front().block_tokens == 0 || lines.front().block_tokens == block_tokens) return {};
  uint64_t blocks = 0;
  for (const TraceLine& line : lines) {
    const uint64_t count = (HashedTokens(line) + block_tokens - 1) / block_tokens;
    blocks += count;
    if (count > kMaxRequestBlocks || blocks > kMaxTraceBlocks) {
      return Invalid("at ", block_tokens, " tokens a block, it is past the limit of ", kMaxRequestBlocks,
                     " blocks in a line or ", kMaxTraceBlocks, " in all");
    }
  }
  for (TraceLine& line : lines) Recut(line, block_tokens);
  return {};
}

// An id after another prefix is another block, since its KV is.
Trace NumberBlocks(std::vector<TraceLine> lines, uint32_t block_tokens) {
  std::ranges::stable_sort(lines, {}, &TraceLine::milliseconds);
  Trace trace = {.seconds = (lines.back().milliseconds - lines.front().milliseconds) / 1000,
                 .block_tokens = block_tokens};
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, uint32_t> numbers;
  for (TraceLine& line : lines) {
    Trace::Request& request = trace.requests.emplace_back(Trace::Request{.log_probs = std::move(line.log_probs)});
    request.tokens = line.tokens > 0 ? line.tokens : line.ids.size() * block_tokens;
    uint32_t block = UINT32_MAX;
    for (const uint64_t id : std::exchange(line.ids, {})) {
      block = numbers.try_emplace({block, id}, static_cast<uint32_t>(numbers.size())).first->second;
      request.blocks.push_back(block);
    }
  }
  trace.distinct_blocks = static_cast<uint32_t>(numbers.size());
  return trace;
}

}  // namespace

Result<Trace> ReadTrace(std::istream& text, uint32_t block_tokens) {
  std::vector<TraceLine> lines;
  const auto room = std::make_unique_for_overwrite<std::array<char, kMaxLineBytes + 1>>();
  const std::span<char> buffer = *room;
  uint64_t blocks = 0;
  uint64_t number = 1;
  for (; text.getline(buffer.data(), std::ssize(buffer)); ++number) {
    const std::string_view bytes(buffer.data(), static_cast<size_t>(text.gcount() - (text.eof() ? 0 : 1)));
    if (IsBlank(bytes)) continue;
    Result<TraceLine> line = ParseTraceLine(bytes, lines.empty() ? 0 : lines.back().milliseconds);
    if (!line.ok()) return Invalid("line ", number, ": ", line.status().message());
    if (!lines.empty() && line->block_tokens != lines.back().block_tokens) {
      return Invalid("line ", number, ": its block_size is not that of the lines before, so replay them apart");
    }
    blocks += line->ids.size();
    if (blocks > kMaxTraceBlocks) return Invalid("line ", number, ": past the limit of ", kMaxTraceBlocks, " blocks");
    lines.push_back(*std::move(line));
  }
  if (text.bad()) return Invalid("line ", number, ": it cannot be read");
  if (!text.eof()) return Invalid("line ", number, ": it is past the limit of ", kMaxLineBytes, " bytes");
  if (blocks == 0) return Invalid("no request has any blocks");
  if (block_tokens == 0) {
    block_tokens = lines.front().block_tokens == 0 ? Trace::kMooncakeBlockTokens : FittingBlockTokens(lines);
  }
  KVTRIE_RETURN_IF_ERROR(RecutAll(lines, block_tokens));
  return NumberBlocks(std::move(lines), block_tokens);
}

}  // namespace kvtrie
