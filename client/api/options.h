#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "client/profiles/profile_file.h"
#include "client/types/rank.h"
#include "common/base/recompute.h"
#include "common/keys/root.h"
#include "common/rpc/credentials.h"
#include "common/transport/transport_choice.h"
#include "kernels/codecs/codec.h"

namespace kvtrie {

enum class LogLevel : uint8_t { kInfo, kWarning };

// It may be called from any thread. A message never holds tokens or a salt.
using LogSink = std::function<void(LogLevel, const std::string&)>;

struct ClientOptions {
  std::string address;  // HOST:PORT of any node, or of several with commas between.
  ModelIdentity model;
  Quality quality = Quality::kExact;
  std::optional<CodecId> codec;  // Overrides the one that the quality implies.

  // For the codec turbo, in place of the quality's own widths. A reader must name the writer's codec and widths.
  std::optional<int> key_bits;
  std::optional<int> value_bits;

  // A writer of a lossy quality that is given no profile follows the published one, and stores exactly while there is
  // none. One of exact is smaller and slower with a profile. Readers fetch those that frames name. Both keep what they
  // fetch in `profile_cache` if it is set. A profile must be of `checkpoint`, which defaults to the model's weights.
  std::filesystem::path profile;
  std::filesystem::path profile_cache;
  std::string checkpoint;
  bool follow_published = true;

  // For an engine that needs its own copy of a profile. `on_published` then gets each one that is published for
  // `published_checkpoint`, or none after the last is rolled back, and the engine answers with Client::UseProfile.
  std::string published_checkpoint;
  std::function<void(std::optional<ProfileFile>)> on_published;

  // A lossy get leaves the prompt's last tokens out, as LoadableTokens says, unless the model has a state. Turn it off
  // only where the caller does that itself, since the qualities do not hold otherwise.
  bool leave_last_tokens = true;

  // A writer makes its prompts findable by their text, and with the codec predictive stores those that are nearly a
  // stored one as residuals against it. A reader needs no option. docs/near-duplicates.md describes it.
  bool near_duplicates = false;

  // A lookup is quick or the node is in trouble, so it gets this long at most, whatever the call's deadline.
  std::chrono::milliseconds lookup_timeout{2000};

  // How long Connect waits to hear whether the nodes speak its protocol. With zero it starts no thread and sends
  // nothing, so that the process may still fork.
  std::chrono::milliseconds greeting_timeout{1000};

  // The longest that a lookup keeps what it found from eviction. Zero for no leases.
  std::chrono::milliseconds lease{5000};

  // For a client that only watches: its lookups take no lease, and change neither hit rates nor eviction.
  bool peeks = false;

  // The most that the client allocates on a GPU, for scratch and profiles; a team's NCCL buffers come on top. It also
  // pins up to a sixth as much of the host's.
  uint64_t gpu_memory = 2 * kGiB;

  // The longest that a rank waits for the others in a step. After that the team has broken up.
  std::chrono::milliseconds team_timeout{10000};

  Credentials credentials;
  Rank rank;
  TransportChoice transport = TransportChoice::kAuto;
  std::string model_name;  // For `kvtrie status` and `kvtrie drop`. It has no part in the keys.

  size_t threads = 0;   // For the codecs. Zero takes one for each core, up to eight.
  std::string backend;  // vnni, avx512, avx2, neon or scalar. Empty takes the fastest.
  LogSink log;          // Empty logs to standard error.
};

}  // namespace kvtrie
