// What a client is asked, and what it answers.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/kv_view.h"
#include "common/base/quality.h"
#include "common/keys/block_hashes.h"
#include "common/keys/key_chain.h"
#include "common/keys/salt_tag.h"
#include "kernels/format/turbo_widths.h"

namespace kvtrie {

struct Routes;

// Whether a read counts the blocks that a hand-off is still writing, and waits for them up to its deadline.
enum class HandOffs : uint8_t { kIgnore, kAwait };

struct Prompt {
  std::vector<Token> tokens;
  std::string salt;  // Prompts share KV only under the same salt.
  std::vector<Media> media;
  std::string adapter;  // Unless it is empty, it takes the place of the model's.

  // What `kvtrie drop --salt` finds it by, if that is not the salt above. With kUnknownSalt, any such drop takes it.
  std::optional<SaltTag> salt_tag;

  // Unless it is empty, `kvtrie status` shows it, and `kvtrie drop --model` takes it, in place of the model's weights.
  // It has no part in the keys, so `adapter` must tell such weights apart.
  std::string weights_label;

  // Leaves its lookup out of the nodes' hit rate, where another stands for the same request.
  bool uncounted = false;

  // A put leaves them with the segments that it writes, for `kvtrie events`.
  BlockHashes block_hashes;
};

// Where KV came from. Keep it with the KV of a hit, and with all that is computed on top of that.
struct Provenance {
  Quality quality = Quality::kExact;
  uint32_t decoded_tokens = 0;       // How many leading tokens came out of a lossy read.
  std::optional<TurboWidths> turbo;  // Set if that read was of the codec turbo, which no calibration vouches for.
};

// What a lookup saw of a prompt. A get trusts it for nothing but what to ask for.
struct Findings {
  uint32_t full_rows = 0;                // The prefix whose rows of full attention are stored.
  uint32_t windowed_rows = 0;            // The prefix that needs no state, since the other layers are stored as rows.
  std::vector<uint32_t> states;          // The lengths after which a state is stored, in rising order.
  std::shared_ptr<const Routes> routes;  // Which nodes hold all that, and the leases on it.
  uint32_t prompt_tokens = 0;

  [[nodiscard]] uint32_t by_rows() const { return std::min(full_rows, windowed_rows); }

  // The length of the longest hit.
  [[nodiscard]] uint32_t longest() const {
    const auto past = std::ranges::upper_bound(states, full_rows);
    return std::max(by_rows(), past == states.begin() ? 0 : *std::prev(past));
  }
};

struct PutRequest {
  Prompt prompt;
  KvView kv;  // Exactly the prompt's tokens. With a state, only the layers of full attention.
  Provenance provenance;

  // All that the windowed and recurrent layers hold after the prompt, in the model's state_format. Leave it empty
  // where `kv` has every row of every layer: then any prefix can hit, and the codec covers all layers.
  ByteSpan state;

  std::chrono::milliseconds ttl{};  // How long it is to be kept at most. Zero takes each node's own time to live.

  // Only for ranks. All give the same one for a prompt, and never use it again.
  uint64_t write_id = 0;

  // Empty, or for each token the natural logarithm of the probability that the model gave it, after those before it.
  // Nodes keep likelier prefixes longer, until their traffic has taught them otherwise.
  std::vector<float> log_probs;
};

struct GetRequest {
  Prompt prompt;

  // With room for the prompt's tokens. Rows past the hit may be overwritten with anything, and a windowed layer gets
  // only the blocks that its next token attends to. With only the layers of full attention, a hit needs a state.
  // Rows with kNoPage count as loaded, and leading blocks of them are not fetched.
  KvView destination;

  std::optional<Findings> found;  // From a lookup of this prompt, or of a longer one. It saves another.

  // Only for the ranks of a team, which then share the fetch. All give the same one, and never use it again.
  uint64_t read_id = 0;
};

// Trouble in the cache is an outcome, not an error.
struct Outcome {
  uint32_t tokens = 0;    // The prefix that is stored (lookup, put), or that is in the destination (get).
  uint64_t bytes = 0;     // Every frame that moved, to or from each replica.
  Status reason;          // Why `tokens` is short of the prompt; kNotFound is an ordinary miss.
  Provenance provenance;  // Of what a get wrote.
  Bytes state;            // Of a get. Unless it is empty, it stands for all layers but those of full attention.
  Findings found;         // Of a lookup.
  double seconds = 0;     // That its call took.

  // Of a get that is not layerwise: how long before its end the first and the last frame of rows arrived. Frames are
  // decoded from the first on.
  double seconds_since_first_frame = 0;
  double seconds_since_last_frame = 0;
};

// Where the KV of one request's prompt came from.
struct PromptUsage {
  uint32_t prompt_tokens = 0;    // Zero on the decode side of a hand-off, whose prefill has counted them.
  uint32_t local_tokens = 0;     // Those that the engine's own prefix cache had.
  uint32_t reused_tokens = 0;    // Those that were loaded in place of being computed.
  uint32_t hand_off_tokens = 0;  // All that the decode side loaded.
  bool missed_hand_off = false;
  double saved_seconds = 0;  // What computing the reused tokens would have taken, if that is known.
};

// Names opaque bytes. As with KV, clients share them only under the same model, quality and salt.
struct ObjectName {
  std::string name;
  std::string salt;
};

}  // namespace kvtrie
