// The codecs that store a prompt's tokens, and leave it to the reader's model to compute their KV again.
#pragma once

#include <optional>

#include "kernels/codecs/codec.h"

namespace kvtrie {

constexpr bool Replays(std::optional<CodecId> codec) {
  return codec == CodecId::kTokens || codec == CodecId::kTokenIds;
}

// What a view holds for these codecs in place of KV: one head, whose key for each token is its tokens::Odds.
const Geometry& OddsGeometry();

// A reader knows the tokens that it asks for, and brings its own odds of them. So Decode writes nothing: it checks
// that the payload gives those tokens. kTokenIds never looks at the odds.
class ReplayCodec final : public Codec {
 public:
  explicit ReplayCodec(CodecId id) : id_(id) {}

  [[nodiscard]] CodecId id() const override { return id_; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override { return {geometry.whole()}; }
  Status Encode(const KvSlice& slice, Bytes& out) const override;
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override;

 private:
  CodecId id_;
};

}  // namespace kvtrie
