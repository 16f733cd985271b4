#include "client/api/session.h"

#include <algorithm>
#include <utility>

#include "client/api/checks.h"
#include "client/api/client.h"
#include "client/api/pins.h"
#include "client/api/prompt.h"
#include "client/lookup/lookup.h"
#include "client/parallel/joint_write.h"
#include "client/write/writer.h"
#include "common/base/fork.h"
#include "common/keys/model_label.h"
#include "common/transport/choice.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/tokens/replay.h"

namespace kvtrie {
namespace {

// Each codec thread keeps a workspace, so this also bounds the client's memory.
constexpr size_t kMostDefaultThreads = 8;

// More than all calls can use, so that no fetch queues behind one that waits. They start only as they are needed.
constexpr size_t kTransferThreads = 4096;

Result<std::optional<ProfileFile>> OwnProfile(const ClientOptions& options) {
  if (options.profile.empty()) return {std::nullopt};
  Result<ProfileFile> file = ReadProfile(options.profile);
  KVTRIE_RETURN_IF_ERROR(file.status());
  KVTRIE_RETURN_IF_ERROR(CheckProfile(*file->profile, options.checkpoint, options.model.geometry));
  return {*std::move(file)};
}

template <typename... Pieces>
Outcome Exhausted(const Pieces&... pieces) {
  return {.reason = Error(Code::kExhausted, pieces...)};
}

// A GPU that has failed or is full is trouble in the cache, and no fault of the request.
Status CheckOnGpu(const ClientOptions& options, const KvView& view, const GpuWork* gpu) {
  if (gpu == nullptr) return {};
  if (Replays(options.codec)) return Invalid("the odds of tokens must lie in the host's memory");
  const Status status = gpu->status().ok() ? gpu->accelerator().Check(view) : gpu->status();
  return status.code() == Code::kInvalidArgument ? status : Status();
}

// It comes as soon as a request has ended, or the other ranks would wait for it while this one waits for their next.
void Leave(const GpuWork* gpu) {
  if (gpu != nullptr) gpu->Leave();
}

// The root names a codec whose frames are only for the readers that name it too.
std::string CodecInRoot(const ClientOptions& options, std::optional<TurboWidths> turbo) {
  if (Replays(options.codec)) return options.codec == CodecId::kTokens ? "tokens" : "token_ids";
  return turbo ? Concat("turbo-", int{turbo->keys}, '-', int{turbo->values}) : "";
}

// Findings keep their transports, and may outlive the client and whatever its log writes to.
TransportMaker TransportsOf(TransportChoice choice, const std::weak_ptr<const LogSink>& log) {
  return [choice, log](std::shared_ptr<Channel> channel) {
    return MakeTransport(choice, std::move(channel), [log](const std::string& message) {
      if (const auto sink = log.lock()) (*sink)(LogLevel::kWarning, message);
    });
  };
}

}  // namespace

struct Session::Parts {
  std::shared_ptr<const LogSink> log;
  RankShard shard;
  std::unique_ptr<Router> router;
  const Backend* backend = nullptr;
  CodecId codec = CodecId::kRaw;
  std::optional<TurboWidths> turbo;
  std::optional<ProfileFile> profile;
};

Result<std::unique_ptr<Session>> Session::Open(ClientOptions options, TransportMaker make_transport) {
  KVTRIE_RETURN_IF_ERROR(CheckOptions(options));
  if (options.checkpoint.empty()) options.checkpoint = options.model.weights;
  if (options.threads == 0) {
    options.threads = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMostDefaultThreads);
  }
  const std::shared_ptr<const LogSink> log = Reporter::SinkOrDefault(options.log);
  if (!make_transport) make_transport = TransportsOf(options.transport, log);
  Result<std::unique_ptr<Router>> router =
      Router::Make(options.address, options.credentials, std::move(make_transport), options.lookup_timeout);
  KVTRIE_RETURN_IF_ERROR(router.status());
  Result<RankShard> shard = RankShard::Make(GeometryOfViews(options), options.rank);
  KVTRIE_RETURN_IF_ERROR(shard.status());
  const Result<const Backend*> backend = ChooseBackend(options.backend);
  KVTRIE_RETURN_IF_ERROR(backend.status());
  const Result<CodecId> codec = ChooseCodec(options.quality, options.codec, !options.profile.empty() && shard->whole());
  KVTRIE_RETURN_IF_ERROR(codec.status());
  const Result<std::optional<TurboWidths>> turbo = TurboWidthsOf(options);
  KVTRIE_RETURN_IF_ERROR(turbo.status());
  Result<std::optional<ProfileFile>> profile = OwnProfile(options);
  KVTRIE_RETURN_IF_ERROR(profile.status());
  if (ForkedAfterFirstCall()) {
    (*log)(LogLevel::kWarning, NoteCall().message());
  } else if (options.greeting_timeout.count() > 0) {
    const Status greeted = LookupFanout::Greet(**router, After(options.greeting_timeout));
    if (greeted.code() == Code::kIncompatible) return greeted;
  }
  return std::unique_ptr<Session>(new Session(
      std::move(options), {log, *std::move(shard), *std::move(router), *backend, *codec, *turbo, *std::move(profile)}));
}

Session::Session(ClientOptions options, Parts parts)
    : options_(std::move(options)),
      shard_(parts.shard),
      reporter_(parts.log, shard_.whole() ? options_.model.geometry : shard_.geometry()),
      router_(std::move(parts.router)),
      encoder_(FrameEncoder::Make(parts.codec, options_.quality, parts.turbo, parts.profile, *parts.backend)),
      profiles_(options_.profile_cache, parts.profile ? parts.profile->profile : nullptr),
      device_(options_.model.geometry, shard_, options_.gpu_memory,
              [this] { reporter_.counters().gpu_profile_evictions->Increment(); }),
      codec_threads_(options_.threads),
      transfer_threads_(kTransferThreads),
      context_{.geometry = &GeometryOfViews(options_),
               .checkpoint = options_.checkpoint,
               .state_format = options_.model.state_format,
               .quality = options_.quality,
               .turbo = parts.turbo,
               .near_duplicates = options_.near_duplicates,
               .fallback = FrameEncoder::FallbackFor(parts.codec, *parts.backend),
               .label = LabelOf(options_.model_name,
                                FieldsOfRoot(options_.model, options_.quality, CodecInRoot(options_, parts.turbo))),
               .team_timeout = options_.team_timeout,
               .gpu_memory = options_.gpu_memory,
               .backend = parts.backend,
               .shard = &shard_,
               .router = router_.get(),
               .codec_threads = &codec_threads_,
               .transfer_threads = &transfer_threads_,
               .profiles = &profiles_,
               .counters = &reporter_.counters()},
      reads_(Client::kMaxCalls),
      writes_(Client::kMaxCalls),
      hand_offs_(Client::kMaxCalls) {
  reporter_.Log(LogLevel::kInfo,
                Concat("node=", options_.address, " backend=", parts.backend->name(), ' ',
                       DescribeRoot(options_.model, options_.quality, CodecInRoot(options_, parts.turbo))));
  if (options_.near_duplicates && parts.codec != CodecId::kPredictive)
    reporter_.Log(LogLevel::kWarning, "near_duplicates saves bytes only with the codec predictive");
}

Session::Results Session::Conclude(Operation operation, const Jobs& jobs, std::vector<Outcome> outcomes,
                                   Clock::time_point began) {
  Results results;
  results.reserve(jobs.size());
  auto outcome = outcomes.begin();
  for (const Result<Job>& job : jobs) {
    if (job.ok()) reporter_.Report(operation, job->keys.full.size(), *outcome, began);
    results.push_back(job.ok() ? Result<Outcome>(std::move(*outcome++)) : job.status());
  }
  return results;
}

template <typename Request, typename Run>
std::future<Session::Results> Session::Start(Operation operation, ThreadPool& pool, std::vector<Request> requests,
                                             GpuWorks works, const std::shared_ptr<Readiness>& readiness, Run run) {
  works.resize(requests.size());
  std::unique_lock starting(starting_mutex_);
  const bool turned_away = pool.saturated();
  auto call = [this, operation, began = Clock::now(), turned_away, run, readiness, requests = std::move(requests),
               works = std::move(works)]() mutable {
    Jobs jobs;
    jobs.reserve(requests.size());
    std::vector<const Job*> admitted;
    for (Request& request : requests) {
      GpuWork* const gpu = works[jobs.size()].get();
      if (jobs.emplace_back(Admit(std::move(request), gpu)).ok()) {
        admitted.push_back(&*jobs.back());
      } else {
        Leave(gpu);
      }
    }
    std::vector<Outcome> outcomes;
    try {
      outcomes = turned_away ? std::vector(admitted.size(), Exhausted(Client::kMaxCalls, " calls are under way"))
                             : run(admitted);
    } catch (const std::exception& error) {
      outcomes.assign(admitted.size(), Exhausted("the client is out of memory or threads: ", error.what()));
    }
    for (const std::shared_ptr<GpuWork>& gpu : std::exchange(works, {})) Leave(gpu.get());
    if (turned_away && operation == Operation::kPut) Count(*context_.counters->dropped_writes, admitted.size());
    if (readiness) readiness->Announce(admitted.empty() ? jobs.front().status() : Result<bool>(false));
    return Conclude(operation, jobs, std::move(outcomes), began);
  };
  if (!turned_away) return pool.Submit(std::move(call));
  starting.unlock();
  std::promise<Results> refused;
  refused.set_value(call());
  return refused.get_future();
}

std::future<Session::Results> Session::Ask(Operation operation, std::vector<Prompt> prompts, HandOffs hand_offs,
                                           Deadline deadline) {
  return Start(operation, reads_, std::move(prompts), {}, nullptr, [=, this](std::span<const Job* const> jobs) {
    if (operation == Operation::kLookup) return Look(jobs, hand_offs, deadline);
    std::vector<Outcome> outcomes(jobs.size());
    std::ranges::transform(jobs, outcomes.begin(), [&](const Job* job) {
      return (operation == Operation::kPin ? PinPrompt : UnpinPrompt)(context_, job->keys, deadline);
    });
    return outcomes;
  });
}

std::shared_ptr<GpuWork> Session::BeginGpuWork(const KvView& view, uint64_t job, Readiness* readiness) {
  if (!view.gpu) {
    if (CollectiveScheduler* const scheduler = job != 0 ? device_.scheduler() : nullptr) scheduler->Drop(job);
    return nullptr;
  }
  auto work = std::make_shared<GpuWork>(device_, *view.gpu, job);
  if (readiness == nullptr) {
    work->Mark(~Readiness::Layers());
    return work;
  }
  // A hand-off that has ended may outlive the client.
  const std::weak_ptr<GpuWork> weak = work;
  readiness->Watch(
      [weak](const Readiness::Layers& layers) {
        if (const auto held = weak.lock()) held->Mark(layers);
      },
      [weak] { Leave(weak.lock().get()); });
  return work;
}

std::future<Session::Results> Session::Get(std::vector<GetRequest> requests, HandOffs hand_offs, Deadline deadline) {
  GpuWorks works(requests.size());
  std::ranges::transform(requests, works.begin(), [this](const GetRequest& request) {
    // An engine may give one request's read and write the same number.
    return BeginGpuWork(request.destination, request.read_id == 0 ? 0 : ~request.read_id, nullptr);
  });
  return Start(Operation::kGet, reads_, std::move(requests), std::move(works), nullptr,
               [=, this](std::span<const Job* const> jobs) { return Read(jobs, hand_offs, deadline); });
}

// Each write makes its own lookup, so that it sees what the writes before it have stored.
std::future<Session::Results> Session::Put(std::vector<PutRequest> requests,
                                           const std::shared_ptr<Readiness>& readiness, Deadline deadline) {
  ThreadPool& pool = readiness ? hand_offs_ : writes_;
  const auto write_all = [this, deadline, ready = readiness.get()](std::span<const Job* const> jobs) {
    std::vector<Outcome> outcomes(jobs.size());
    std::ranges::transform(jobs, outcomes.begin(), [&](const Job* job) {
      const PromptWrite write = {&*encoder_, &job->keys, &job->put, ready, shard_.written()};
      if (job->gpu == nullptr) return WritePrompt(context_, write, deadline);
      Outcome outcome = job->gpu->status().ok() ? WriteFromGpu(context_, write, *job->gpu, deadline)
                                                : Outcome{.reason = job->gpu->status()};
      Leave(job->gpu);
      return outcome;
    });
    return outcomes;
  };
  GpuWorks works(requests.size());
  std::ranges::transform(requests, works.begin(), [&](const PutRequest& request) {
    return BeginGpuWork(request.kv, request.write_id, readiness.get());
  });
  return Start(Operation::kPut, pool, std::move(requests), std::move(works), readiness, write_all);
}

Result<PromptKeys> Session::KeysOf(Prompt prompt) const {
  const Geometry& geometry = *context_.geometry;
  const Digest root =
      RootOf(options_.model, options_.quality, prompt.salt, CodecInRoot(options_, context_.turbo), prompt.adapter);
  Result<KeyChain> full = KeyChain::Make(root, std::move(prompt.tokens), prompt.media);
  KVTRIE_RETURN_IF_ERROR(full.status());
  PromptKeys keys = {.full = *std::move(full)};
  if (geometry.has_state() && !geometry.recurrent) {
    const std::span<const Token> tokens = keys.full.tokens();
    keys.windowed = *KeyChain::Make(WindowedRoot(root), {tokens.begin(), tokens.end()}, std::move(prompt.media));
  }
  return keys;
}

Result<Session::Job> Session::Admit(Prompt prompt, GpuWork* /*gpu*/) const {
  Result<PromptKeys> keys = KeysOf(std::move(prompt));
  KVTRIE_RETURN_IF_ERROR(keys.status());
  return Job{.keys = *std::move(keys)};
}

Result<Session::Job> Session::Admit(GetRequest request, GpuWork* gpu) const {
  KVTRIE_RETURN_IF_ERROR(CheckGet(request, shard_));
  KVTRIE_RETURN_IF_ERROR(CheckOnGpu(options_, request.destination, gpu));
  Result<Job> job = Admit(std::exchange(request.prompt, {}));
  if (!job.ok()) return job;
  request.destination = shard_.InModel(std::move(request.destination));
  job->get = std::move(request);
  job->gpu = gpu;
  return job;
}

Result<Session::Job> Session::Admit(PutRequest request, GpuWork* gpu) const {
  KVTRIE_RETURN_IF_ERROR(CheckPut(request, shard_, options_.model.state_format));
  KVTRIE_RETURN_IF_ERROR(CheckProvenance(request.provenance, options_.quality, context_.turbo));
  KVTRIE_RETURN_IF_ERROR(encoder_.status());
  KVTRIE_RETURN_IF_ERROR(CheckOnGpu(options_, request.kv, gpu));
  if (encoder_->codec->id() == CodecId::kPredictive && shard_.splits_heads() &&
      (gpu == nullptr || !gpu->named_to_team())) {
    return Invalid(
        "the codec predictive needs all heads, so ranks must join a team and have their KV on GPUs, or else store by "
        "exact, raw or turbo");
  }
  Result<Job> job = Admit(std::exchange(request.prompt, {}));
  if (!job.ok()) return job;
  request.kv = shard_.InModel(std::move(request.kv));
  job->put = std::move(request);
  job->gpu = gpu;
  return job;
}

std::vector<Outcome> Session::Look(std::span<const Job* const> jobs, HandOffs hand_offs, Deadline deadline) const {
  std::vector<const PromptKeys*> prompts(jobs.size());
  std::ranges::transform(jobs, prompts.begin(), [](const Job* job) { return &job->keys; });
  const LookupOptions lookup_options = {
      .arriving = hand_offs == HandOffs::kAwait, .lease = options_.lease, .leases = std::make_shared<LeaseSet>()};
  std::vector<Outcome> outcomes;
  outcomes.reserve(jobs.size());
  for (Findings& found : Find(context_, prompts, lookup_options, deadline)) {
    const uint32_t tokens = found.longest();
    Status reason = ReasonForPrefix(tokens, prompts[outcomes.size()]->full, found.routes->error);
    outcomes.push_back({.tokens = tokens, .reason = std::move(reason), .found = std::move(found)});
  }
  return outcomes;
}

// Reads share one lookup.
std::vector<Outcome> Session::Read(std::span<const Job* const> jobs, HandOffs hand_offs, Deadline deadline) const {
  const auto knows_way = [](const Job* job) { return job->get.found && LeadsTo(*job->get.found, job->keys); };
  std::vector<const PromptKeys*> unknown;
  LookupOptions lookup_options = {.arriving = hand_offs == HandOffs::kAwait};
  for (const Job* job : jobs) {
    if (knows_way(job)) continue;
    unknown.push_back(&job->keys);
    const std::optional<Findings>& found = job->get.found;
    if (found && found->routes && found->routes->arriving) lookup_options.arriving = true;
  }
  const std::vector<Findings> findings = Find(context_, unknown, lookup_options, deadline);
  auto next = findings.begin();
  std::vector<Outcome> outcomes(jobs.size());
  std::ranges::transform(jobs, outcomes.begin(), [&](const Job* job) {
    const Findings found = knows_way(job) ? job->get.found.value_or(Findings()) : *next++;
    Outcome outcome = job->gpu == nullptr || job->gpu->status().ok()
                          ? ReadPrompt(context_, job->keys, found, job->get.destination, job->gpu, deadline)
                          : Outcome{.reason = job->gpu->status()};
    Leave(job->gpu);
    if (options_.quality != Quality::kExact && outcome.tokens > 0) {
      outcome.provenance = {options_.quality, outcome.tokens, context_.turbo};
    }
    return outcome;
  });
  return outcomes;
}

}  // namespace kvtrie
