#include "client/api/client.h"

#include <tuple>
#include <utility>

#include "client/api/descriptions.h"
#include "client/api/pins.h"
#include "client/api/session.h"
#include "client/extensions/near_duplicates/nearest.h"
#include "client/lookup/explain.h"
#include "common/base/fork.h"
#include "common/keys/model_label.h"

namespace kvtrie {
namespace {

// In a forked child that may not call, each request is a miss.
template <typename Start>
Client::Batch UnlessForked(size_t requests, const Start& start) {
  const Status refusal = NoteCall();
  if (refusal.ok()) return start();
  std::promise<std::vector<Result<Outcome>>> misses;
  misses.set_value({requests, Outcome{.reason = refusal}});
  return misses.get_future();
}

Client::Batch Ask(Session& session, Session::Operation operation, std::vector<Prompt> prompts, HandOffs hand_offs,
                  Deadline deadline) {
  return UnlessForked(prompts.size(), [&] { return session.Ask(operation, std::move(prompts), hand_offs, deadline); });
}

}  // namespace

Result<std::unique_ptr<Client>> Client::Connect(ClientOptions options, TransportMaker make_transport) {
  Result<std::unique_ptr<Session>> session = Session::Open(std::move(options), std::move(make_transport));
  KVTRIE_RETURN_IF_ERROR(session.status());
  return std::unique_ptr<Client>(new Client(*std::move(session)));
}

Client::Client(std::unique_ptr<Session> session) : session_(std::move(session)) {}

Client::~Client() {
  if (ForkedAfterFirstCall()) std::ignore = session_.release();
}

Client::Batch Client::Lookup(std::vector<Prompt> prompts, Deadline deadline, HandOffs hand_offs) {
  return Ask(*session_, Session::Operation::kLookup, std::move(prompts), hand_offs, deadline);
}

Client::Batch Client::Get(std::vector<GetRequest> requests, Deadline deadline, HandOffs hand_offs) {
  return UnlessForked(requests.size(), [&] { return session_->Get(std::move(requests), hand_offs, deadline); });
}

std::unique_ptr<LayerwiseGet> Client::BeginLayerwiseGet(GetRequest request, Deadline deadline, HandOffs hand_offs) {
  const auto progress = std::make_shared<LayerProgress>();
  std::vector<GetRequest> requests;
  requests.emplace_back(std::move(request)).read_id = 0;
  Batch call = UnlessForked(1, [&] { return session_->Get(std::move(requests), hand_offs, deadline, progress); });
  return std::make_unique<LayerwiseGet>(progress, session_->context().shard->layers(), std::move(call));
}

Client::Batch Client::Put(std::vector<PutRequest> requests, Deadline deadline) {
  return UnlessForked(requests.size(), [&] { return session_->Put(std::move(requests), nullptr, deadline); });
}

std::unique_ptr<HandOff> Client::BeginHandOff(PutRequest request, Deadline deadline) {
  const auto readiness = std::make_shared<Readiness>();
  std::vector<PutRequest> requests;
  requests.push_back(std::move(request));
  if (ForkedAfterFirstCall()) readiness->Announce(false);
  return std::make_unique<HandOff>(readiness, session_->context().shard->layers(), UnlessForked(1, [&] {
                                     return session_->Put(std::move(requests), readiness, deadline);
                                   }));
}

Client::Batch Client::Pin(std::vector<Prompt> prompts, Deadline deadline) {
  return Ask(*session_, Session::Operation::kPin, std::move(prompts), HandOffs::kIgnore, deadline);
}

Client::Batch Client::Unpin(std::vector<Prompt> prompts, Deadline deadline) {
  return Ask(*session_, Session::Operation::kUnpin, std::move(prompts), HandOffs::kIgnore, deadline);
}

Result<Outcome> Client::Hold(Prompt prompt, const HoldTerms& terms, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  const Result<PromptKeys> keys = session_->KeysOf(std::move(prompt));
  KVTRIE_RETURN_IF_ERROR(keys.status());
  return HoldPrompt(session_->context(), *keys, terms, deadline);
}

Status Client::EndHold(uint64_t name, HoldEnd end, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  return EndHoldOnNodes(session_->context(), name, end, deadline);
}

Status Client::PutDescription(const std::string& name, ByteSpan bytes, std::chrono::milliseconds ttl,
                              Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  return StoreDescription(session_->context(), name, bytes, ttl, deadline);
}

Result<std::vector<Bytes>> Client::GetDescriptions(const std::string& name, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  return LoadDescriptions(session_->context(), name, deadline);
}

std::future<Status> Client::PutObject(const ObjectName& name, ByteSpan bytes, Deadline deadline,
                                      std::chrono::milliseconds ttl) {
  return session_->PutObject(name, bytes, ttl, deadline);
}

std::future<Result<Bytes>> Client::GetObject(const ObjectName& name, Deadline deadline) {
  return session_->GetObject(name, deadline);
}

Result<Explanation> Client::Explain(Prompt prompt, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  const Result<PromptKeys> keys = session_->KeysOf(std::move(prompt));
  KVTRIE_RETURN_IF_ERROR(keys.status());
  return ExplainPrompt(session_->context(), *keys, deadline);
}

Result<Nearness> Client::Nearest(NearestRequest request, Deadline deadline) {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  const Result<PromptKeys> keys = session_->KeysOf(std::exchange(request.prompt, {}));
  KVTRIE_RETURN_IF_ERROR(keys.status());
  return near::FindNearest(session_->context(), *keys, request, deadline);
}

Status Client::UseProfile(const std::filesystem::path& path) {
  if (!session_->options().on_published) return Invalid("only a client with on_published can be given another profile");
  if (path.empty()) return session_->writer_codec().Use(std::nullopt);
  Result<ProfileFile> file = ReadProfile(path);
  return file.ok() ? session_->writer_codec().Use(*std::move(file)) : file.status();
}

Status Client::OpenGpu(int ordinal) { return session_->device().Open(ordinal).status(); }

Result<Bytes> Client::NewTeamId() {
  const Result<const GpuLibrary*> library = LoadGpuLibraryWithNccl();
  return library.ok() ? (*library)->new_team_id() : library.status();
}

Status Client::JoinTeam(int ordinal, ByteSpan team_id, Deadline deadline) {
  const Result<const GpuLibrary*> library = LoadGpuLibraryWithNccl();
  KVTRIE_RETURN_IF_ERROR(library.status());
  KVTRIE_RETURN_IF_ERROR(OpenGpu(ordinal));
  const Rank& rank = session_->options().rank;
  Result<std::shared_ptr<Collective>> collective =
      (*library)->connect(team_id, ordinal, rank.tensor_rank, rank.tensor_width, deadline);
  return collective.ok() ? JoinTeam(ordinal, *std::move(collective), deadline) : collective.status();
}

Status Client::JoinTeam(int ordinal, std::shared_ptr<Collective> collective, Deadline deadline) {
  const ClientOptions& options = session_->options();
  if (!collective || collective->rank() != options.rank.tensor_rank || collective->width() != options.rank.tensor_width)
    return Invalid("the collective is not that of rank ", options.rank.tensor_rank, " of ", options.rank.tensor_width);
  return session_->device().Join(ordinal, std::move(collective), deadline, options.team_timeout);
}

Status Client::Step(void* stream) { return ForkedAfterFirstCall() ? NoteCall() : session_->device().Step(stream); }

void Client::ReportUsage(const PromptUsage& usage) {
  if (NoteCall().ok()) session_->reporter().ReportUsage(usage, *session_->context().router);
}

std::string Client::model_id() const { return ModelId(session_->context().label); }

const prometheus::Registry& Client::metrics() const { return session_->metrics(); }

}  // namespace kvtrie
