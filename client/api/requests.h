// What a client is asked, and what it answers.
#pragma once

#include <string>
#include <vector>

#include "common/base/kv_view.h"
#include "common/base/quality.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

struct Prompt {
  std::vector<Token> tokens;
  std::string salt;  // Prompts share KV only under the same salt.
  std::vector<Media> media;
};

// Where KV came from. Keep it with the KV of a hit, and with all that is computed on top of that.
struct Provenance {
  Quality quality = Quality::kExact;
  uint32_t decoded_tokens = 0;  // How many leading tokens came out of a lossy read.
};

struct PutRequest {
  Prompt prompt;
  KvView kv;  // Exactly the prompt's tokens.
  Provenance provenance;
};

struct GetRequest {
  Prompt prompt;
  KvView destination;      // With room for the prompt's tokens. Rows past the hit may be overwritten with anything.
  bool looked_up = false;  // The prompt is cut to what a lookup has just found, so there is no need for another.
};

// Trouble in the cache is an outcome, not an error.
struct Outcome {
  uint32_t tokens = 0;    // The prefix that is stored (lookup, put), or that is in the destination (get).
  uint64_t bytes = 0;     // Every frame that moved.
  Status reason;          // Why `tokens` is short of the prompt; kNotFound is an ordinary miss.
  Provenance provenance;  // Of what a get wrote.
};

}  // namespace kvtrie
