// The list of a format's golden files. tests/golden/README.md describes it.
#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "client/api/client.h"
#include "kernels/codecs/registry.h"
#include "tests/support/checks.h"

namespace kvtrie {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rope, frequencies, pairing, gain)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(LayerGeometry, heads, key_dim, value_dim, rope, window, key_scale,
                                                value_scale)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Geometry, dtype, layers, recurrent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenRange, begin, end)

namespace test {

struct GoldenPrompt {
  std::string name;  // Its files' names begin with it.
  Geometry geometry;
  Quality quality = Quality::kExact;
  std::string codec;  // That the reader must name, if any.
  std::vector<Token> tokens;
  std::vector<TokenRange> media;  // Their digests are zeros.
  std::string salt;
  std::string state;
  size_t frames = 0;

  [[nodiscard]] Prompt prompt() const {
    Prompt made = {tokens, salt};
    for (const TokenRange& range : media) made.media.push_back({range});
    return made;
  }

  [[nodiscard]] ClientOptions ReaderAt(const std::string& address) const {
    return {.address = address,
            .model = {.weights = "toy", .geometry = geometry, .state_format = state.empty() ? "" : "text"},
            .quality = quality,
            .codec = codec.empty() ? std::nullopt : std::optional(Must(ParseCodec(codec))),
            .leave_last_tokens = false,
            .lookup_timeout = std::chrono::seconds(60),
            .log = [](LogLevel /*level*/, const std::string& /*line*/) {}};
  }

  [[nodiscard]] std::string FrameName(size_t index) const { return Concat(name, '-', index, ".frame"); }
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GoldenPrompt, name, geometry, quality, codec, tokens, media, salt, state, frames)

inline std::filesystem::path GoldenFolder(int format) { return Concat(KVTRIE_TESTS_DIR "/golden/format-", format); }

inline std::filesystem::path GoldenScalesFolder() { return GoldenFolder(1) += "-scales"; }

inline std::filesystem::path GoldenFirstTokenFolder() { return GoldenFolder(1) += "-first-token"; }

// The archives are coded under these for every token.
inline std::vector<float> GoldenLogits() {
  std::vector<float> logits(200);
  for (size_t id = 0; id < logits.size(); ++id) logits[id] = -static_cast<float>(id) / 2;
  return logits;
}

}  // namespace test
}  // namespace kvtrie
