// A prompt as bytes that need no node, and no reader who knows its tokens. docs/formats.md has the layout.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/limits.h"
#include "common/base/result.h"
#include "kernels/format/tokens.h"

namespace kvtrie {

// `odds` has an entry for each token. Without any, all ids are packed.
Result<Bytes> WriteArchive(std::string_view checkpoint, std::span<const Token> ids, std::span<const tokens::Odds> odds);

struct ArchivedTokens {
  std::vector<Token> ids;  // The blocks that agree with their links.
  Status reason;           // Why those are not all.
};

// Takes the tokens that follow those of its earlier calls, and gives the logits of the next. They need last only until
// it is called again. Only the first call may bring no tokens.
using NextLogits = std::function<std::span<const float>(std::span<const Token>)>;

ArchivedTokens ReadArchive(ByteSpan archive, std::string_view checkpoint, uint32_t vocabulary,
                           const NextLogits& next_logits);

}  // namespace kvtrie
