#include "common/keys/key_chain.h"

#include <algorithm>
#include <cstring>

#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

Link Truncate(const Digest& digest) {
  Link link{};
  std::copy_n(digest.begin(), link.size(), link.begin());
  return link;
}

}  // namespace

KeyChain::KeyChain(std::vector<Token> tokens, std::vector<Media> media)
    : tokens_(std::move(tokens)), media_(std::move(media)) {}

Result<KeyChain> KeyChain::Make(const Digest& root, std::vector<Token> tokens, std::vector<Media> media) {
  if (tokens.size() > kMaxPromptTokens) {
    return Invalid("a prompt of ", tokens.size(), " tokens is past the limit of ", kMaxPromptTokens);
  }
  uint32_t previous_end = 0;
  for (const Media& item : media) {
    if (item.range.begin < previous_end || item.range.begin >= item.range.end) {
      return Invalid("the media at token ", item.range.begin, " is empty, out of order or overlaps another");
    }
    previous_end = item.range.end;
  }
  KeyChain chain(std::move(tokens), std::move(media));
  chain.full_links_.resize(chain.size() / kLinkTokens + 1);
  chain.full_links_.front() = Truncate(root);
  chain.HashFullLinks();
  return chain;
}

// It gives what Extend would, which takes half as long again.
void KeyChain::HashFullLinks() {
  constexpr size_t kIdBytes = kLinkTokens * sizeof(Token);
  alignas(64) auto message = Sha256::Padded<sizeof(Link) + 1 + kIdBytes>();
  message[sizeof(Link)] = kLinkTokens;
  Sha256 hash;
  for (uint32_t index = 1; index < full_links_.size(); ++index) {
    const TokenRange range = {(index - 1) * kLinkTokens, index * kLinkTokens};
    if (media_.empty() || MediaIn(range).empty()) {
      std::memcpy(&message[sizeof(Link) + 1], &tokens_[range.begin], kIdBytes);
      std::memcpy(message.data(), full_links_[index - 1].data(), sizeof(Link));
      hash.OfPadded(message, full_links_[index]);
    } else {
      full_links_[index] = Extend(hash, range);
    }
  }
}

TokenRange KeyChain::Block(uint32_t index) const {
  return {index * kBlockTokens, std::min((index + 1) * kBlockTokens, size())};
}

Link KeyChain::At(uint32_t length) const {
  if (length % kLinkTokens == 0) return full_links_.at(length / kLinkTokens);
  Sha256 hash;
  return Extend(hash, {length - length % kLinkTokens, length});
}

std::vector<Link> KeyChain::Links(TokenRange range) const {
  std::vector<Link> links(range.links());
  for (uint32_t index = 0; index < links.size(); ++index) links[index] = At(range.LinkEnd(index));
  return links;
}

std::span<const Media> KeyChain::MediaIn(TokenRange range) const {
  return {std::ranges::upper_bound(media_, range.begin, {}, [](const Media& item) { return item.range.end; }),
          std::ranges::lower_bound(media_, range.end, {}, [](const Media& item) { return item.range.begin; })};
}

Link KeyChain::Extend(Sha256& hash, TokenRange range) const {
  // The count keeps tokens from being read as media, and a short link from equalling a full one.
  const auto count = static_cast<uint8_t>(range.size());
  const Link& parent = full_links_.at(range.begin / kLinkTokens);
  const ByteSpan ids = BytesOf(tokens().subspan(range.begin, range.size()));
  hash.Add(parent).Add({&count, 1}).Add(ids);
  for (const Media& item : MediaIn(range)) hash.Add(BytesOf(std::span(&item.range, 1))).Add(item.digest);
  return Truncate(hash.Finish());
}

}  // namespace kvtrie
