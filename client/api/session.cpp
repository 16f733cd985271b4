#include "client/api/session.h"

#include <algorithm>
#include <utility>

#include "client/api/checks.h"
#include "client/api/client.h"
#include "client/api/extensions.h"
#include "client/api/pins.h"
#include "client/api/prompt.h"
#include "client/lookup/lookup.h"
#include "client/parallel/gpu_encoder.h"
#include "client/parallel/joint_write.h"
#include "client/read/fetcher.h"
#include "client/write/writer.h"
#include "common/base/fork.h"
#include "common/keys/model_label.h"
#include "common/transport/choice.h"
#include "kernels/backends/choice.h"

namespace kvtrie {
namespace {

// Each codec thread keeps a workspace, so this also bounds the client's memory.
constexpr size_t kMostDefaultThreads = 8;

Result<std::optional<ProfileFile>> OwnProfile(const ClientOptions& options) {
  if (options.profile.empty()) return {std::nullopt};
  Result<ProfileFile> file = ReadProfile(options.profile);
  KVTRIE_RETURN_IF_ERROR(file.status());
  KVTRIE_RETURN_IF_ERROR(CheckProfile(*file->profile, options.checkpoint, options.model.geometry));
  return {*std::move(file)};
}

// A GPU that has failed or is full is trouble in the cache, and no fault of the request.
Status CheckView(const PipelineContext& context, const KvView& view, const GpuWork* gpu) {
  for (const auto& extension : context.extensions) KVTRIE_RETURN_IF_ERROR(extension->CheckView(view));
  if (gpu == nullptr) return {};
  const Status status = gpu->status().ok() ? gpu->accelerator().Check(view) : gpu->status();
  return status.code() == Code::kInvalidArgument ? status : Status();
}

// It comes as soon as a request has ended, or the other ranks would wait for it while this one waits for their next.
void Leave(const GpuWork* gpu) {
  if (gpu != nullptr) gpu->Leave();
}

// The root names a codec whose frames are only for the readers that name it too. Where predictive cannot give
// the quality, it names exact, since a writer of 0.1.0 stores predictive frames there.
std::string CodecInRoot(const ClientOptions& options, const CodecInfo& codec, std::optional<TurboWidths> turbo) {
  if (!codec.own_keys) return PredictiveGives(options.quality, options.model.geometry.dtype) ? "" : "exact";
  return turbo ? Concat(codec.name, '-', int{turbo->keys}, '-', int{turbo->values}) : std::string(codec.name);
}

// A hit of a model with a state can end only where the writer left one.
bool LeavesLastTokens(const PipelineContext& context) {
  const Geometry& geometry = *context.geometry;
  return context.quality != Quality::kExact && context.codec->holds_kv && !geometry.has_state();
}

// Its lookups stand for those of all ranks in the hit rate.
bool IsFirst(const Rank& rank) {
  return rank.tensor_rank == 0 && (rank.layers.empty() || std::ranges::min(rank.layers) == 0);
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
  const CodecInfo* codec = nullptr;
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
  // With a profile, exact predicts all heads at once, and knows no scales.
  const bool predicts_exactly = !options.profile.empty() && shard->whole() && !options.model.geometry.has_scales();
  const Result<CodecId> codec =
      ChooseCodec(options.quality, options.codec, predicts_exactly, options.model.geometry.dtype);
  KVTRIE_RETURN_IF_ERROR(codec.status());
  if (*codec == CodecId::kExact && options.quality != Quality::kExact && options.codec != CodecId::kExact)
    (*log)(LogLevel::kWarning, "no lossy step keeps float8_e5m2 within the quality high, so it is stored exactly");
  const Result<std::optional<TurboWidths>> turbo = TurboWidthsOf(options);
  KVTRIE_RETURN_IF_ERROR(turbo.status());
  Result<std::optional<ProfileFile>> profile = OwnProfile(options);
  KVTRIE_RETURN_IF_ERROR(profile.status());
  if (ForkedAfterFirstCall()) {
    (*log)(LogLevel::kWarning, NoteCall().message());
  } else if (options.greeting_timeout.count() > 0) {
    const Status greeted = SyncWait(LookupFanout::Greet(**router, After(options.greeting_timeout)));
    if (greeted.code() == Code::kIncompatible) return greeted;
  }
  return std::unique_ptr<Session>(new Session(std::move(options), {log, *std::move(shard), *std::move(router), *backend,
                                                                   *FindCodec(*codec), *turbo, *std::move(profile)}));
}

Session::Session(ClientOptions options, Parts parts)
    : options_(std::move(options)),
      codec_in_root_(CodecInRoot(options_, *parts.codec, parts.turbo)),
      shard_(parts.shard),
      reporter_(parts.log, shard_.whole() ? options_.model.geometry : shard_.geometry()),
      router_(std::move(parts.router)),
      profiles_(options_.profile_cache, parts.profile.value_or(ProfileFile())),
      device_({.memory = options_.gpu_memory,
               .geometry = options_.model.geometry,
               .held = shard_.held(),
               .written = shard_.written(),
               .on_eviction = [this] { reporter_.counters().gpu_profile_evictions->Increment(); },
               .expects_profiles = parts.codec->id == CodecId::kPredictive,
               .expects_team = options_.rank.tensor_width > 1 &&
                               (parts.codec->id == CodecId::kPredictive || !shard_.splits_heads()),
               .warn = [this](const std::string& message) { reporter_.Log(LogLevel::kWarning, message); }}),
      codec_threads_(options_.threads),
      size_ratio_(parts.codec->lossy),
      context_{.geometry = &GeometryOfViews(options_),
               .checkpoint = options_.checkpoint,
               .state_format = options_.model.state_format,
               .quality = options_.quality,
               .codec = parts.codec,
               .turbo = parts.turbo,
               .fallback = FrameEncoder::FallbackFor(*parts.codec, *parts.backend),
               .label = LabelOf(options_.model_name, FieldsOfRoot(options_.model, options_.quality, codec_in_root_)),
               .team_timeout = options_.team_timeout,
               .gpu_memory = options_.gpu_memory,
               .backend = parts.backend,
               .shard = &shard_,
               .router = router_.get(),
               .codec_threads = &codec_threads_,
               .profiles = &profiles_,
               .size_ratio = &size_ratio_,
               .counters = &reporter_.counters(),
               .extensions = ExtensionsOf(options_)},
      writer_codec_(options_, context_, reporter_, std::move(parts.profile)),
      reads_(Client::kMaxCalls, Client::kMaxBytesInFlight),
      writes_(Client::kMaxCalls, Client::kMaxBytesInFlight),
      hand_offs_(Client::kMaxCalls, Client::kMaxBytesInFlight),
      blocking_(Client::kMaxBlockingCalls, 0),
      awaiting_reads_(Client::kMaxBytesInFlight) {
  reporter_.Log(LogLevel::kInfo, Concat("node=", options_.address, " backend=", parts.backend->name(), ' ',
                                        DescribeRoot(options_.model, options_.quality, codec_in_root_)));
  if (options_.near_duplicates && parts.codec->id != CodecId::kPredictive)
    reporter_.Log(LogLevel::kWarning, "near_duplicates saves bytes only with the codec predictive");
}

Session::Results Session::Conclude(const Call& call, const Jobs& jobs, std::vector<Outcome> outcomes) {
  Results results;
  results.reserve(jobs.size());
  auto outcome = outcomes.begin();
  for (const Result<Job>& job : jobs) {
    if (job.ok()) {
      outcome->seconds = SecondsSince(call.began);
      reporter_.Report(call.operation, job->keys.full.size(), *outcome);
    }
    results.push_back(job.ok() ? Result<Outcome>(std::move(*outcome++)) : job.status());
  }
  return results;
}

CallQueue& Session::QueueOf(const Call& call) {
  const auto with_team = [](const std::shared_ptr<GpuWork>& gpu) { return gpu && gpu->named_to_team(); };
  if (call.operation == Operation::kPin || call.operation == Operation::kUnpin ||
      std::ranges::any_of(call.works, with_team))
    return blocking_;
  if (call.operation != Operation::kPut) return reads_;
  return call.readiness ? hand_offs_ : writes_;
}

template <typename Request>
std::future<Session::Results> Session::Start(std::vector<Request> requests, Call call) {
  call.works.resize(requests.size());
  call.place = QueueOf(call).Enter();
  std::future<Results> results = call.results.get_future();
  const bool placed = call.place.ok();
  Launch(placed, Serve(std::move(requests), std::move(call)));
  return results;
}

void Session::Launch(bool placed, Task<> call) {
  if (placed) {
    calls_.Spawn(EventLoop::NextShared(), std::move(call));
  } else {
    SyncWait(std::move(call));
  }
}

template <typename Request>
Task<> Session::Serve(std::vector<Request> requests, Call call) {
  Jobs jobs;
  jobs.reserve(requests.size());
  std::vector<const Job*> admitted;
  for (Request& request : requests) {
    GpuWork* const gpu = call.works[jobs.size()].get();
    if (jobs.emplace_back(Admit(std::move(request), gpu)).ok()) {
      admitted.push_back(&*jobs.back());
    } else {
      Leave(gpu);
    }
  }
  Result<std::vector<Outcome>> outcomes = co_await RunIfPlaced(call.place.status(), Run(admitted, call));
  if (!outcomes.ok()) outcomes = std::vector<Outcome>(admitted.size(), {.reason = outcomes.status()});
  for (const std::shared_ptr<GpuWork>& gpu : std::exchange(call.works, {})) Leave(gpu.get());
  if (!call.place.ok() && call.operation == Operation::kPut) Count(*context_.counters->dropped_writes, admitted.size());
  if (call.readiness) call.readiness->Announce(admitted.empty() ? jobs.front().status() : Result<bool>(false));
  Results results = Conclude(call, jobs, *std::move(outcomes));
  if (call.progress) call.progress->ReleaseAll(results.front().ok() ? results.front()->tokens : 0);
  call.place = CallQueue::Place();
  jobs.clear();  // With the leases of their findings.
  call.results.set_value(std::move(results));
}

// Each write makes its own lookup, so that it sees what the writes before it have stored.
Task<std::vector<Outcome>> Session::Run(Admitted jobs, const Call& call) {
  if (call.operation == Operation::kLookup) co_return co_await Look(jobs, call);
  if (call.operation == Operation::kGet) co_return co_await Read(jobs, call);
  std::vector<Outcome> outcomes(jobs.size());
  for (size_t index = 0; index < jobs.size(); ++index) {
    const Job& job = *jobs[index];
    const auto pin = [&] {
      return (call.operation == Operation::kPin ? PinPrompt : UnpinPrompt)(context_, job.keys, call.deadline);
    };
    if (call.operation == Operation::kPut) {
      outcomes[index] = co_await Write(job, call);
    } else {
      outcomes[index] = co_await Offload(pin);
    }
    Leave(job.gpu);
  }
  co_return outcomes;
}

std::future<Session::Results> Session::Ask(Operation operation, std::vector<Prompt> prompts, HandOffs hand_offs,
                                           Deadline deadline) {
  return Start(std::move(prompts), {operation, hand_offs, deadline});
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

std::future<Session::Results> Session::Get(std::vector<GetRequest> requests, HandOffs hand_offs, Deadline deadline,
                                           std::shared_ptr<LayerProgress> progress) {
  GpuWorks works(requests.size());
  std::ranges::transform(requests, works.begin(), [this](const GetRequest& request) {
    // An engine may give one request's read and write the same number.
    return BeginGpuWork(request.destination, request.read_id == 0 ? 0 : ~request.read_id, nullptr);
  });
  return Start(std::move(requests),
               {Operation::kGet, hand_offs, deadline, std::move(works), nullptr, std::move(progress)});
}

std::future<Session::Results> Session::Put(std::vector<PutRequest> requests,
                                           const std::shared_ptr<Readiness>& readiness, Deadline deadline) {
  GpuWorks works(requests.size());
  std::ranges::transform(requests, works.begin(), [&](const PutRequest& request) {
    return BeginGpuWork(request.kv, request.write_id, readiness.get());
  });
  return Start(std::move(requests), {Operation::kPut, HandOffs::kIgnore, deadline, std::move(works), readiness});
}

Digest Session::RootFor(const std::string& salt, const std::string& adapter) const {
  return RootOf(options_.model, options_.quality, salt, codec_in_root_, adapter);
}

Result<PromptKeys> Session::KeysOf(Prompt prompt) const {
  const Geometry& geometry = *context_.geometry;
  const Digest root = RootFor(prompt.salt, prompt.adapter);
  Result<KeyChain> full = KeyChain::Make(root, std::move(prompt.tokens), prompt.media);
  KVTRIE_RETURN_IF_ERROR(full.status());
  PromptKeys keys = {.full = *std::move(full),
                     .salt_tag = prompt.salt_tag.value_or(TagOfSalt(prompt.salt)),
                     .weights_label = std::move(prompt.weights_label),
                     .uncounted = prompt.uncounted || !IsFirst(options_.rank),
                     .block_hashes = std::move(prompt.block_hashes)};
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
  KVTRIE_RETURN_IF_ERROR(CheckView(context_, request.destination, gpu));
  if (options_.leave_last_tokens && LeavesLastTokens(context_)) {
    std::vector<Token>& tokens = request.prompt.tokens;
    const auto asked = std::max(static_cast<uint32_t>(tokens.size()), request.found ? request.found->prompt_tokens : 0);
    tokens.resize(std::min<size_t>(tokens.size(), LoadableTokens(asked)));
  }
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
  KVTRIE_RETURN_IF_ERROR(writer_codec_.status());
  KVTRIE_RETURN_IF_ERROR(CheckView(context_, request.kv, gpu));
  if (context_.codec->id == CodecId::kPredictive && writer_codec_.may_have_profile() && shard_.splits_heads() &&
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

Task<std::vector<Outcome>> Session::Look(Admitted jobs, const Call& call) const {
  std::vector<const PromptKeys*> prompts(jobs.size());
  std::ranges::transform(jobs, prompts.begin(), [](const Job* job) { return &job->keys; });
  const LookupOptions lookup_options = {
      .purpose = options_.peeks ? v1::LookupRequest::PURPOSE_PEEK : v1::LookupRequest::PURPOSE_READ,
      .arriving = call.hand_offs == HandOffs::kAwait,
      .lease = options_.lease,
      .leases = std::make_shared<LeaseSet>(),
      .uncounted = std::ranges::all_of(prompts, &PromptKeys::uncounted)};
  std::vector<Findings> findings = co_await Find(context_, prompts, lookup_options, call.deadline);
  std::vector<Outcome> outcomes;
  outcomes.reserve(jobs.size());
  for (Findings& found : findings) {
    const uint32_t tokens = found.longest();
    found.prompt_tokens = prompts[outcomes.size()]->full.size();
    Status reason = ReasonForPrefix(tokens, prompts[outcomes.size()]->full, found.routes->error);
    outcomes.push_back({.tokens = tokens, .reason = std::move(reason), .found = std::move(found)});
  }
  co_return outcomes;
}

// Reads share one lookup.
Task<std::vector<Outcome>> Session::Read(Admitted jobs, const Call& call) {
  const auto knows_way = [](const Job* job) { return job->get.found && LeadsTo(*job->get.found, job->keys); };
  std::vector<const PromptKeys*> unknown;
  LookupOptions lookup_options = {.arriving = call.hand_offs == HandOffs::kAwait, .uncounted = true};
  for (const Job* job : jobs) {
    if (knows_way(job)) continue;
    unknown.push_back(&job->keys);
    const std::optional<Findings>& found = job->get.found;
    if (found && found->routes && found->routes->arriving) lookup_options.arriving = true;
    if (!found && !job->keys.uncounted) lookup_options.uncounted = false;
  }
  const std::vector<Findings> findings = co_await Find(context_, unknown, lookup_options, call.deadline);
  auto next = findings.begin();
  std::vector<Outcome> outcomes;
  outcomes.reserve(jobs.size());
  for (const Job* job : jobs) {
    Findings found = knows_way(job) ? job->get.found.value_or(Findings()) : *next++;
    Outcome outcome = co_await ReadOne(*job, std::move(found), call);
    Leave(job->gpu);
    if (options_.quality != Quality::kExact && outcome.tokens > 0)
      outcome.provenance = {options_.quality, outcome.tokens, context_.turbo};
    outcomes.push_back(std::move(outcome));
  }
  co_return outcomes;
}

Task<Outcome> Session::ReadOne(const Job& job, Findings found, const Call& call) {
  if (job.gpu != nullptr && !job.gpu->status().ok()) co_return Outcome{.reason = job.gpu->status()};
  // Ranks that took their turns in different orders would wait for each other.
  const Routes& routes = *found.routes;
  Result<ByteBudget::Grant> grant = ByteBudget::Grant();
  if (found.longest() > 0 && (job.gpu == nullptr || !job.gpu->named_to_team())) {
    const uint64_t raw_bytes = context_.geometry->BytesOf(context_.geometry->whole(), found.longest());
    ByteBudget& budget = routes.arriving ? awaiting_reads_ : reads_.budget();
    grant = co_await budget.Take(std::min<uint64_t>(raw_bytes, FetchWindowBytes(routes.arriving)), call.deadline);
  }
  if (!grant.ok()) co_return Outcome{.reason = grant.status()};
  co_return co_await ReadPrompt(context_, job.keys, std::move(found), job.get.destination, job.gpu, call.progress.get(),
                                call.deadline);
}

Task<Outcome> Session::Write(const Job& job, const Call& call) {
  const std::shared_ptr<const FrameEncoder> encoder =
      co_await writer_codec_.ForPut(call.readiness != nullptr, call.deadline);
  HostEncoder on_host(context_, *encoder, job.put.kv);
  CallQueue& queue = call.readiness ? hand_offs_ : writes_;
  PromptWrite write = {
      encoder.get(), &job.keys, &job.put, {&on_host, call.readiness.get(), &queue.budget()}, shard_.written()};
  if (job.gpu == nullptr) co_return co_await WritePrompt(context_, write, call.deadline);
  if (!job.gpu->status().ok()) co_return Outcome{.reason = job.gpu->status()};
  const auto with_team = [&] { return WriteJointly(context_, write, *job.gpu, call.deadline); };
  if (WritesJointly(context_, *job.gpu)) co_return co_await Offload(with_team);
  GpuEncoder on_gpu(context_, *encoder, job.put.kv, *job.gpu);
  write.supply.encoder = &on_gpu;
  co_return co_await WritePrompt(context_, write, call.deadline);
}

}  // namespace kvtrie
