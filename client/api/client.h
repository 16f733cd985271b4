// The C++ client. docs/client.md has an example.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "client/api/hand_off.h"
#include "client/api/layerwise_get.h"
#include "client/api/options.h"
#include "client/types/explanation.h"
#include "client/types/hold.h"
#include "client/types/nearness.h"
#include "client/types/requests.h"
#include "common/base/deadline.h"

namespace prometheus {
class Registry;
}

namespace kvtrie {

class Channel;
class Collective;
class Session;
class Transport;

// Stores and loads the KV of one model at one quality. Any thread may call.
//
// A call takes a batch and returns at once. Its future holds a result for each request: an error for a request that
// is wrong in itself, which has then done nothing, and otherwise an outcome, whatever state the cache is in. The
// future is ready by the deadline, or as soon after it as the frames that are being coded take. The memory of the
// views and states must stay as it is until then, and is never touched afterwards.
//
// In a process that was forked after its parent's first call, every request of any client is a miss with kUnavailable.
class Client {
 public:
  using Batch = std::future<std::vector<Result<Outcome>>>;

  using TransportMaker = std::function<Result<std::unique_ptr<Transport>>(std::shared_ptr<Channel>)>;

  // Reads, puts and hand-offs beyond this many of each at once are turned away with kExhausted. A call holds no thread,
  // unless it pins or works with a team, so those have a lower limit.
  static constexpr size_t kMaxCalls = 4096;
  static constexpr size_t kMaxBlockingCalls = 512;

  // Of the frames that each kind has in memory, with reads that await hand-offs as a fourth. Past it, calls wait their
  // turn up to their deadline.
  static constexpr uint64_t kMaxBytesInFlight = 512 * kMiB;

  // Checks the options and reads the profile. No node need be up, but one of a release that cannot work with this one
  // fails it. `make_transport` is for a transport of the caller's own.
  static Result<std::unique_ptr<Client>> Connect(ClientOptions options, TransportMaker make_transport = {});

  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  // Waits for the calls under way, and up to a second for nodes to hear of released leases and needed repairs.
  ~Client();

  // The longest stored prefix of each prompt. What it finds is leased for as long as the findings are kept.
  Batch Lookup(std::vector<Prompt> prompts, Deadline deadline, HandOffs hand_offs = HandOffs::kIgnore);

  // Loads the longest stored prefix of each prompt, but at a lossy quality not the prompt's last tokens. A request with
  // findings treats hand-offs as their lookup did, and may be cut to what that found without losing more.
  Batch Get(std::vector<GetRequest> requests, Deadline deadline, HandOffs hand_offs = HandOffs::kIgnore);

  // Begins a get whose first layers can be used before the last have come. It must end before the client does. A rank
  // reads without its team, whose steps could not go on while the engine waits for a layer.
  std::unique_ptr<LayerwiseGet> BeginLayerwiseGet(GetRequest request, Deadline deadline,
                                                  HandOffs hand_offs = HandOffs::kIgnore);

  // Stores what is missing of each prompt. What an outcome counts is readable at once; for ranks, once all have put it.
  Batch Put(std::vector<PutRequest> requests, Deadline deadline);

  // Begins a put whose view is still to be filled. It must end before the client does.
  std::unique_ptr<HandOff> BeginHandOff(PutRequest request, Deadline deadline);

  // Keeps what is stored of each prompt from eviction and expiry, until any client unpins the same prompt.
  Batch Pin(std::vector<Prompt> prompts, Deadline deadline);
  Batch Unpin(std::vector<Prompt> prompts, Deadline deadline);

  // The same under a name, or for a time. They wait for the nodes.
  Result<Outcome> Hold(Prompt prompt, const HoldTerms& terms, Deadline deadline);
  Status EndHold(uint64_t name, HoldEnd end, Deadline deadline);

  // What servers say of themselves under a served name, to all clients of their tenant. They wait for the nodes.
  Status PutDescription(const std::string& name, ByteSpan bytes, std::chrono::milliseconds ttl, Deadline deadline);
  Result<std::vector<Bytes>> GetDescriptions(const std::string& name, Deadline deadline);

  // Opaque bytes, from 1 to 4 GiB, which are replicated and evicted as KV is. The first write of a name stands. The
  // bytes must stay as they are until the future is ready. A get that misses fails with kNotFound.
  std::future<Status> PutObject(const ObjectName& name, ByteSpan bytes, Deadline deadline,
                                std::chrono::milliseconds ttl = {});
  std::future<Result<Bytes>> GetObject(const ObjectName& name, Deadline deadline);

  // Why the prompt does not hit in full. It asks every node, and waits for them.
  Result<Explanation> Explain(Prompt prompt, Deadline deadline);

  // The stored prompts that share the most information with this one. It waits for the nodes.
  Result<Nearness> Nearest(NearestRequest request, Deadline deadline);

  // For a writer that has `on_published`. Later puts code by this file, or exactly if the path is empty.
  Status UseProfile(const std::filesystem::path& path);

  // Takes the GPU's memory now, which the first call with a view there would otherwise do before it returns.
  Status OpenGpu(int ordinal);

  // The tensor-parallel ranks of one pipeline stage form a team, to code `predictive` and to share fetches. One makes
  // an id, and all join with it. A batch runs in order, so requests that share one must have the same order on all
  // ranks. docs/gpu.md describes it.
  static Result<Bytes> NewTeamId();
  Status JoinTeam(int ordinal, ByteSpan team_id, Deadline deadline);
  Status JoinTeam(int ordinal, std::shared_ptr<Collective> collective, Deadline deadline);

  // Does the team's work that is ready on all ranks. All call it equally often, between the engine's own collectives:
  // it first waits for `stream`, the cudaStream_t that those are queued on, and then up to team_timeout for the GPU's
  // other streams. A failure means that the team has broken up, and that each rank goes on alone. Without a team it
  // does nothing.
  Status Step(void* stream = nullptr);

  // Once for each request, from one rank. It is what `kvtrie status` and the dashboard count as saved and as handed
  // off. It does not wait, and a report that is lost is not sent again.
  void ReportUsage(const PromptUsage& usage);

  // As `kvtrie status` shows it. Clients with different ids share no KV.
  [[nodiscard]] std::string model_id() const;

  // The kvtrie_client_ series.
  [[nodiscard]] const prometheus::Registry& metrics() const;

 private:
  explicit Client(std::unique_ptr<Session> session);

  std::unique_ptr<Session> session_;
};

}  // namespace kvtrie
