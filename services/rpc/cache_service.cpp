#include "services/rpc/cache_service.h"

#include <algorithm>
#include <numeric>

#include "common/net/wire.h"
#include "services/rpc/uploads.h"

namespace kvtrie {
namespace {

// The longest that a call may hold one of the node's threads.
constexpr auto kLongestCall = std::chrono::hours(1);

// Nodes do not authenticate yet, so every caller is the same tenant.
Caller CallerOf(const grpc::ServerContext& context) {
  const auto patience = context.deadline() - std::chrono::system_clock::now();
  return {"default", After(std::min<Clock::duration>(patience, kLongestCall))};
}

Result<std::vector<BlockPath>> PathsFromWire(const google::protobuf::RepeatedPtrField<v1::BlockPath>& blocks) {
  if (static_cast<size_t>(blocks.size()) > kMaxLookupBlocks) {
    return Invalid("a request of ", blocks.size(), " blocks is past the limit of ", kMaxLookupBlocks);
  }
  std::vector<BlockPath> paths;
  for (const v1::BlockPath& block : blocks) {
    Result<BlockPath> path = FromWire(block);
    KVTRIE_RETURN_IF_ERROR(path.status());
    paths.push_back(*std::move(path));
  }
  return paths;
}

Status ReaderLeft() { return Error(Code::kUnavailable, "the reader went away"); }

}  // namespace

grpc::Status CacheService::Lookup(grpc::ServerContext* context, const v1::LookupRequest* request,
                                  v1::LookupResponse* response) {
  const Caller caller = CallerOf(*context);
  const Result<std::vector<BlockPath>> paths = PathsFromWire(request->blocks());
  if (!paths.ok()) return ToWire(paths.status());
  if (!request->profile().empty()) {
    const Result<Digest> hash = DigestFromWire(request->profile());
    if (!hash.ok()) return ToWire(hash.status());
    response->set_has_profile(store_->FindProfile(caller, *hash).has_value());
  }
  const std::vector<BlockMatch> matches = store_->Lookup(caller, *paths);
  for (size_t index = 0; index < matches.size(); ++index) {
    ToWire(matches[index], *response->add_blocks());
    Count(metrics_->lookup_tokens, (*paths)[index].range.size());
    Count(metrics_->matched_tokens, matches[index].end - (*paths)[index].range.begin);
  }
  return grpc::Status::OK;
}

grpc::Status CacheService::Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                               v1::PutResponse* response) {
  SegmentUpload upload(*store_, CallerOf(*context));
  for (v1::PutRequest message; reader->Read(&message);) {
    Count(metrics_->received_bytes, message.data().size());
    if (const Status status = upload.Accept(message); !status.ok()) return ToWire(status);
  }
  response->set_conflicts(upload.conflicts());
  return ToWire(upload.Finish());
}

grpc::Status CacheService::Fetch(grpc::ServerContext* context, const v1::FetchRequest* request,
                                 grpc::ServerWriter<v1::FetchResponse>* writer) {
  const Caller caller = CallerOf(*context);
  const Result<std::vector<BlockPath>> paths = PathsFromWire(request->blocks());
  if (!paths.ok()) return ToWire(paths.status());
  for (const PrefixTrie::Step& step : store_->Resolve(caller, *paths)) {
    if (const Status status = SendSegment(caller, step, *writer); !status.ok()) return ToWire(status);
  }
  return grpc::Status::OK;
}

Status CacheService::SendSegment(const Caller& caller, PrefixTrie::Step step,
                                 grpc::ServerWriter<v1::FetchResponse>& writer) {
  const std::optional<Entry> segment = store_->Find(caller, step.segment);
  if (!segment) return Error(Code::kNotFound, "a segment was evicted during the fetch");
  v1::FetchResponse message;
  for (uint32_t index = 0; index < segment->blob_sizes.size(); ++index) {
    const Result<SharedBlob> frame = store_->Read(caller, *segment, index);
    KVTRIE_RETURN_IF_ERROR(frame.status());
    message.set_segment_id(step.segment);
    message.set_matched_end(step.end);
    message.set_frame_size((*frame)->bytes().size());
    if (!WritePieces((*frame)->bytes(), message, writer)) return ReaderLeft();
    Count(metrics_->sent_bytes, (*frame)->bytes().size());
  }
  return {};
}

grpc::Status CacheService::ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                                        v1::ReportDamageResponse* /*response*/) {
  store_->DropDamaged(CallerOf(*context), request->segment_id(), "a reader reported it as damaged");
  return grpc::Status::OK;
}

grpc::Status CacheService::PutProfile(grpc::ServerContext* context, grpc::ServerReader<v1::PutProfileRequest>* reader,
                                      v1::PutProfileResponse* /*response*/) {
  ProfileUpload upload(*store_, CallerOf(*context));
  for (v1::PutProfileRequest message; reader->Read(&message);) {
    if (const Status status = upload.Accept(message); !status.ok()) return ToWire(status);
  }
  return ToWire(upload.Finish());
}

grpc::Status CacheService::FetchProfile(grpc::ServerContext* context, const v1::FetchProfileRequest* request,
                                        grpc::ServerWriter<v1::FetchProfileResponse>* writer) {
  const Caller caller = CallerOf(*context);
  const Result<Digest> hash = DigestFromWire(request->profile());
  if (!hash.ok()) return ToWire(hash.status());
  const std::optional<Entry> profile = store_->FindProfile(caller, *hash);
  if (!profile) return ToWire(Error(Code::kNotFound, "the node does not have profile ", Hex(*hash)));
  const uint64_t size = std::accumulate(profile->blob_sizes.begin(), profile->blob_sizes.end(), uint64_t{0});
  if (request->offset() % kPieceBytes != 0 || request->offset() > size) {
    return ToWire(Invalid("a profile resumes at a multiple of ", kPieceBytes, " bytes inside it"));
  }
  v1::FetchProfileResponse message;
  for (auto index = static_cast<uint32_t>(request->offset() / kPieceBytes); index < profile->blob_sizes.size();
       ++index) {
    const Result<SharedBlob> piece = store_->Read(caller, *profile, index);
    if (!piece.ok()) return ToWire(piece.status());
    message.set_size(size);
    if (!WritePieces((*piece)->bytes(), message, *writer)) return ToWire(ReaderLeft());
  }
  return grpc::Status::OK;
}

}  // namespace kvtrie
