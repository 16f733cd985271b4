#include "services/rpc/cache_service.h"

#include "common/rpc/wire.h"
#include "services/rpc/grpc_caller.h"

namespace kvtrie {
namespace {

std::span<const uint64_t> IdsOf(const google::protobuf::RepeatedField<uint64_t>& ids) {
  return {ids.data(), static_cast<size_t>(ids.size())};
}

// A lookup that changes nothing also tells a writer what the node has. With no paths, it tells only of the cluster and
// of a profile.
Rights RightsFor(const v1::LookupRequest& request) {
  if (request.pins_size() > 0 || request.has_retention()) return kMayWrite;
  if (request.purpose() == v1::LookupRequest::PURPOSE_PEEK)
    return request.paths().bounds().empty() ? kAllRights : kMayRead | kMayWrite;
  return request.purpose() == v1::LookupRequest::PURPOSE_READ ? kMayRead : kMayWrite;
}

}  // namespace

void CacheService::Serve(AsyncCalls& calls, Workers& workers) {
  calls.ServeUnary<v1::LookupRequest, v1::LookupResponse>(
      *this, &CacheService::RequestLookup,
      {.rights = RightsFor,
       .handle = [this](const Caller& caller, const auto& /*presented*/, const auto& request,
                        auto& response) { return data_->Lookup(caller, request, response); },
       .may_block = [this](const auto& request) { return data_->MayBlock(request); }});
  calls.ServeUnary<v1::ReleaseRequest, v1::ReleaseResponse>(
      *this, &CacheService::RequestRelease,
      {.rights =
           [](const auto& request) {
             return request.pins_size() > 0 || request.has_retention() ? kMayWrite : kMayRead | kMayWrite;
           },
       .handle =
           [this](const Caller& caller, const auto& /*presented*/, const auto& request, auto& response) {
             if (request.has_retention()) response = store_->EndRetention(caller, request.retention());
             return store_->Release(caller, IdsOf(request.leases()), IdsOf(request.pins()));
           },
       .may_block =
           [this](const auto& request) {
             return request.has_retention() || (request.pins_size() > 0 && store_->loading());
           }});
  calls.ServeUnary<v1::RestampRequest, v1::RestampResponse>(
      *this, &CacheService::RequestRestamp,
      {.rights = [](const auto& /*request*/) { return kMayRead | kMayWrite; },
       .handle =
           [this](const Caller& caller, const auto& /*presented*/, const auto& request, auto& /*response*/) {
             if (std::cmp_greater(request.stamps_size(), kMaxPaths))
               return Invalid("a request is past the limit of ", kMaxPaths, " stamps");
             store_->Restamp(caller, request);
             return Status();
           }});
  calls.ServeUnary<v1::RepairRequest, v1::RepairResponse>(
      *this, &CacheService::RequestRepair,
      {.rights = [](const auto& /*request*/) { return kMayRead | kMayWrite; },
       .handle =
           [this](const Caller& caller, const auto& /*presented*/, const auto& request, auto& /*response*/) {
             const Result<std::vector<BlockPath>> paths = FromWire(request.paths());
             if (paths.ok()) rebalancer_->Repair(store_->PlacementRangesOf(caller, *paths));
             return paths.status();
           }});
  calls.ServeUnary<v1::ReportUsageRequest, v1::ReportUsageResponse>(
      *this, &CacheService::RequestReportUsage,
      {.rights = [](const auto& /*request*/) { return kMayRead | kMayWrite; },
       .handle = [this](const Caller& caller, const auto& /*presented*/, const auto& request,
                        auto& /*response*/) { return data_->ReportUsage(caller, request); }});
  calls.Serve<GrpcPutCall>([this](GrpcPutCall& call, grpc::ServerCompletionQueue* queue,
                                  void* tag) { RequestPut(&call.context, &call.stream, queue, queue, tag); },
                           [this, &workers](const auto& call) {
                             workers.tasks().Spawn(workers.Next(), ServeGrpcPut(*authenticator_, *data_, call));
                           });
  calls.Serve<GrpcFetchCall>(
      [this](GrpcFetchCall& call, grpc::ServerCompletionQueue* queue, void* tag) {
        RequestFetch(&call.context, &call.request, &call.stream, queue, queue, tag);
      },
      [this, &workers](const auto& call) {
        workers.tasks().Spawn(workers.Next(), ServeGrpcFetch(*authenticator_, *data_, call));
      });
}

grpc::Status CacheService::ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                                        v1::ReportDamageResponse* /*response*/) {
  return ServeIf(*authenticator_, *context, kMayRead, [&](const Caller& caller) {
    const Result<Admission::Slot> slot =
        data_->admission().Enter(caller, Admission::Kind::kGrpcThread, Admission::kThreadBytes);
    KVTRIE_RETURN_IF_ERROR(slot.status());
    if (!request->orphaned()) store_->DropIfDamaged(caller, request->segment_id());
    if ((request->orphaned() || request->undecodable()) && caller.HasAny(kMayWrite))
      store_->Evict(caller, request->segment_id());
    return Status();
  });
}

grpc::Status CacheService::Explain(grpc::ServerContext* context, const v1::ExplainRequest* request,
                                   v1::ExplainResponse* response) {
  return ServeIf(*authenticator_, *context, kMayRead, [&](const Caller& caller) {
    const Result<Link> root = LinkFromWire(request->root());
    const Result<Link> last_hit = LinkFromWire(request->last_hit());
    const size_t size = request->next().size();
    if (!root.ok() || !last_hit.ok() || size % sizeof(Link) != 0 || size > kLinkTokens * sizeof(Link)) {
      return Invalid("an explanation needs a root, a last hit and up to ", kLinkTokens, " next links");
    }
    const auto next = FieldReader(AsBytes(request->next())).ReadArray<Link>(static_cast<uint32_t>(size / sizeof(Link)));
    *response = store_->Explain(caller, *root, *last_hit, next);
    return Status();
  });
}

grpc::Status CacheService::PutProfile(grpc::ServerContext* context, grpc::ServerReader<v1::PutProfileRequest>* reader,
                                      v1::PutProfileResponse* /*response*/) {
  return ServeIf(*authenticator_, *context, kMayWrite | kMayAdminister, [&](const Caller& caller) {
    const Result<Admission::Slot> slot =
        data_->admission().Enter(caller, Admission::Kind::kGrpcThread, Admission::kThreadBytes);
    KVTRIE_RETURN_IF_ERROR(slot.status());
    ProfileUpload upload(*store_, caller);
    for (v1::PutProfileRequest message; reader->Read(&message);) KVTRIE_RETURN_IF_ERROR(upload.Accept(message));
    return upload.Finish();
  });
}

grpc::Status CacheService::FetchProfile(grpc::ServerContext* context, const v1::FetchProfileRequest* request,
                                        grpc::ServerWriter<v1::FetchProfileResponse>* writer) {
  return ServeIf(*authenticator_, *context, kMayRead | kMayWrite,
                 [&](const Caller& caller) { return SendProfile(caller, *request, *writer); });
}

Status CacheService::SendProfile(const Caller& caller, const v1::FetchProfileRequest& request,
                                 grpc::ServerWriter<v1::FetchProfileResponse>& writer) {
  const Result<Admission::Slot> slot =
      data_->admission().Enter(caller, Admission::Kind::kGrpcThread, Admission::kThreadBytes);
  KVTRIE_RETURN_IF_ERROR(slot.status());
  const Result<Digest> hash = DigestFromWire(request.profile());
  KVTRIE_RETURN_IF_ERROR(hash.status());
  const std::optional<StoredEntry> profile = store_->FindProfile(caller, *hash);
  if (!profile) return Error(Code::kNotFound, "the node does not have profile ", Hex(*hash));
  const uint64_t size = profile->record.bytes();
  if (request.offset() % kPieceBytes != 0 || request.offset() > size) {
    return Invalid("a profile resumes at a multiple of ", kPieceBytes, " bytes inside it");
  }
  v1::FetchProfileResponse message;
  for (const StoredBlob& blob : std::span(profile->record.blobs).subspan(request.offset() / kPieceBytes)) {
    const Result<SharedBlob> piece = store_->Read(caller, profile->id, blob);
    KVTRIE_RETURN_IF_ERROR(piece.status());
    message.set_size(size);
    if (!WritePieces((*piece)->bytes(), message, writer)) return Error(Code::kUnavailable, "the reader went away");
  }
  return {};
}

}  // namespace kvtrie
