#include "services/rpc/grpc_transfers.h"

namespace kvtrie {
namespace {

Task<bool> ReadNext(GrpcPutCall& call) {
  return Complete([&call](void* tag) { call.stream.Read(&call.request, tag); });
}

Task<Result<v1::PutResponse>> ReceivePut(const Caller& caller, DataPlane& data, GrpcPutCall& call) {
  // It takes memory before it has said what it is.
  Result<Admission::Slot> silent = data.admission().Enter(caller, Admission::Kind::kHandOff);
  KVTRIE_CO_RETURN_IF_ERROR(silent.status());
  const std::unique_ptr<SegmentUpload> upload = data.BeginPut(caller);
  bool more = co_await ReadNext(call);
  silent->reset();
  if (!more) co_return Invalid("the stream has no message that parses");
  while (more) {
    KVTRIE_CO_RETURN_IF_ERROR(co_await upload->Accept(call.request));
    v1::PutRequest().Swap(&call.request);  // A hand-off that waits for its next layer then holds no memory.
    more = co_await ReadNext(call);
  }
  co_return upload->Finish();
}

// gRPC keeps a copy of each piece until the reader has taken it.
Task<bool> WriteFrame(const Caller& caller, DataPlane& data, GrpcFetchCall& call, const v1::FetchedFrame& header,
                      ByteSpan bytes) {
  bool open = true;
  for (bool first = true; open && (first || !bytes.empty());) {
    const ByteSpan piece = bytes.first(std::min(bytes.size(), kPieceBytes));
    const Result<Admission::Slot> slot =
        data.admission().Enter(caller, Admission::Kind::kGrpcMessage, piece.size() + 1);
    if (!slot.ok()) {
      co_await Sleep(std::chrono::milliseconds(5));
      open = !Passed(caller.deadline);
      continue;
    }
    open = co_await Complete([&](void* tag) {
      v1::FetchResponse message;
      if (first) *message.mutable_frame() = header;
      message.mutable_data()->assign(AsText(piece));
      call.stream.Write(message, tag);
    });
    bytes = bytes.subspan(piece.size());
    first = false;
  }
  co_return open;
}

Result<Caller> CallerOf(Authenticator& authenticator, const grpc::ServerContext& context, Rights wanted) {
  return authenticator.Admit(CallerCredentialsOf(authenticator, context), wanted, DeadlineOf(context));
}

}  // namespace

Task<> ServeGrpcPut(Authenticator& authenticator, DataPlane& data, std::shared_ptr<GrpcPutCall> call) {
  const Result<Caller> caller = CallerOf(authenticator, call->context, kMayWrite);
  Result<v1::PutResponse> response = caller.status();
  if (caller.ok()) response = co_await ReceivePut(*caller, data, *call);
  co_await Complete([&](void* tag) {
    call->stream.Finish(response.ok() ? *response : v1::PutResponse(), ToWire(response.status()), tag);
  });
}

Task<> ServeGrpcFetch(Authenticator& authenticator, DataPlane& data, std::shared_ptr<GrpcFetchCall> call) {
  const Result<Caller> caller = CallerOf(authenticator, call->context, kMayRead);
  const DataPlane::FrameWriter write = [&](const v1::FetchedFrame& header, const SharedBlob& frame) {
    return WriteFrame(*caller, data, *call, header, frame ? frame->bytes() : ByteSpan());
  };
  Status status = caller.status();
  if (caller.ok()) status = co_await data.Fetch(*caller, call->request, write);
  co_await Complete([&](void* tag) { call->stream.Finish(ToWire(status), tag); });
}

}  // namespace kvtrie
