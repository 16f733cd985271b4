// The keys of all prefixes of one prompt.
#pragma once

#include <span>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/result.h"
#include "common/base/token_range.h"
#include "common/keys/link.h"

namespace kvtrie {

class Sha256;

// An image or other input that placeholder tokens stand for, so that the ids alone do not decide the KV.
struct Media {
  TokenRange range;
  Digest digest{};
};

// Immutable once made, so any thread may read it.
class KeyChain {
 public:
  // `media` must be in order and must not overlap.
  static Result<KeyChain> Make(const Digest& root, std::vector<Token> tokens, std::vector<Media> media = {});

  [[nodiscard]] std::span<const Token> tokens() const { return tokens_; }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(tokens_.size()); }
  [[nodiscard]] uint32_t blocks() const { return (size() + kBlockTokens - 1) / kBlockTokens; }
  [[nodiscard]] TokenRange Block(uint32_t index) const;

  // The key of the first `length` tokens, for any length up to size(). Length zero gives the root's own link.
  [[nodiscard]] Link At(uint32_t length) const;

  // The keys at each of `range`'s link ends.
  [[nodiscard]] std::vector<Link> Links(TokenRange range) const;

  // Those that overlap the range.
  [[nodiscard]] std::span<const Media> MediaIn(TokenRange range) const;

 private:
  KeyChain(std::vector<Token> tokens, std::vector<Media> media);

  void HashFullLinks();

  // Hashes the tokens of `range`, which starts on a link boundary, onto the link before it.
  Link Extend(Sha256& hash, TokenRange range) const;

  std::vector<Token> tokens_;
  std::vector<Media> media_;
  std::vector<Link> full_links_;  // Entry i is the key of i * kLinkTokens tokens.
};

}  // namespace kvtrie
