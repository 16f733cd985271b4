#include "client/pipeline/lookup.h"

#include <algorithm>

namespace kvtrie {
namespace {

// Keeps the request and its answer inside a message, even with every block's list of short links full.
constexpr size_t kBlocksPerRequest = 4096;

// Short links come with no promise: only the client has the tokens to check them with.
uint32_t StoredEnd(const KeyChain& keys, TokenRange block, const BlockMatch& match) {
  uint32_t end = std::clamp(match.end, block.begin, block.end);
  for (const ShortLink& link : match.short_links) {
    if (link.end > end && link.end <= block.end && keys.At(link.end) == link.link) end = link.end;
  }
  return end;
}

}  // namespace

uint32_t Holdings::prefix() const {
  const auto gap = std::ranges::find_if(missing, [](TokenRange range) { return range.size() > 0; });
  if (gap != missing.end()) return gap->begin;
  return missing.empty() ? 0 : missing.back().end;
}

Result<std::vector<Holdings>> LookUp(const PipelineContext& context, std::span<const KeyChain* const> prompts,
                                     const std::optional<Digest>& profile, Deadline deadline) {
  std::vector<BlockPath> paths;
  for (const KeyChain* keys : prompts) std::ranges::move(PathsTo(*keys, keys->size()), std::back_inserter(paths));

  LookupReply whole;
  whole.blocks.resize(paths.size());
  // From the tail, so that the heads of a request that has to be split are left as the most recently used.
  for (size_t end = paths.size(); end > 0;) {
    const size_t begin = end - std::min(end, kBlocksPerRequest);
    Result<LookupReply> reply = context.transport->Lookup(std::span(paths).subspan(begin, end - begin), profile,
                                                          std::min(deadline, After(context.lookup_timeout)));
    KVTRIE_RETURN_IF_ERROR(reply.status());
    std::ranges::move(reply->blocks, &whole.blocks[begin]);
    whole.has_profile = reply->has_profile;
    end = begin;
  }

  std::vector<Holdings> holdings;
  auto match = whole.blocks.begin();
  for (const KeyChain* keys : prompts) {
    holdings.push_back({.has_profile = whole.has_profile});
    for (uint32_t index = 0; index < keys->blocks(); ++index) {
      const TokenRange block = keys->Block(index);
      holdings.back().missing.push_back({StoredEnd(*keys, block, *match++), block.end});
    }
  }
  return holdings;
}

std::vector<BlockPath> PathsTo(const KeyChain& keys, uint32_t length) {
  std::vector<BlockPath> paths;
  for (uint32_t begin = 0; begin < length; begin += kBlockTokens) {
    paths.push_back(BlockPath::To(keys, std::min(begin + kBlockTokens, length)));
  }
  return paths;
}

Status ReasonForPrefix(uint32_t prefix, const KeyChain& keys) {
  return prefix == keys.size() ? Status() : Error(Code::kNotFound, "nothing is stored past token ", prefix);
}

}  // namespace kvtrie
