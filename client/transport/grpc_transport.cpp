#include "client/transport/grpc_transport.h"

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "common/net/wire.h"
#include "kvtrie/v1/cache.grpc.pb.h"

namespace kvtrie {
namespace {

using Stub = v1::CacheService::Stub;

// The channel to one node.
class Connection {
 public:
  explicit Connection(const Address& node) : target_("dns:///" + node.ToString()) {}

  std::shared_ptr<Stub> Get() {
    const std::scoped_lock lock(mutex_);
    if (!stub_) {
      grpc::ChannelArguments arguments;
      arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
      arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
      arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // They would keep a copy of every frame sent.
      arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
      stub_ =
          v1::CacheService::NewStub(grpc::CreateCustomChannel(target_, grpc::InsecureChannelCredentials(), arguments));
    }
    return stub_;
  }

  // A channel that has failed refuses calls for a growing while, even when the node is back. A new one does not.
  void Discard(const std::shared_ptr<Stub>& failed) {
    const std::scoped_lock lock(mutex_);
    if (stub_ == failed) stub_.reset();
  }

 private:
  const std::string target_;
  std::mutex mutex_;
  std::shared_ptr<Stub> stub_;
};

class Call {
 public:
  Call(Connection& connection, Deadline deadline) : connection_(&connection), stub_(connection.Get()) {
    context_.set_deadline(ToWire(deadline));
  }

  [[nodiscard]] Stub& stub() const { return *stub_; }
  grpc::ClientContext* context() { return &context_; }

  // A connection whose host has vanished gives no error for many minutes, only silence.
  Status End(const grpc::Status& status) {
    const bool silent = status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED && Passed(suspect_after_);
    if (silent || status.error_code() == grpc::StatusCode::UNAVAILABLE) connection_->Discard(stub_);
    return FromWire(status);
  }

  // Passes each message to `accept` until the stream ends or that fails.
  template <typename Message, typename Accept>
  Status ReadAll(const std::unique_ptr<grpc::ClientReader<Message>>& reader, const Accept& accept) {
    Status accepted;
    for (Message message; accepted.ok() && reader->Read(&message);) accepted = accept(message);
    if (accepted.ok()) return End(reader->Finish());
    context_.TryCancel();
    reader->Finish();
    return accepted;
  }

 private:
  Connection* connection_;
  std::shared_ptr<Stub> stub_;
  Deadline suspect_after_ = After(std::chrono::seconds(1));  // A shorter deadline may be the caller's own haste.
  grpc::ClientContext context_;                              // Destroying it cancels a call that is still open.
};

class GrpcPutStream final : public PutStream {
 public:
  GrpcPutStream(Connection& connection, Deadline deadline)
      : call_(connection, deadline), writer_(call_.stub().Put(call_.context(), &response_)) {}

  bool Send(const SegmentKey* opens, const Part& part, ByteSpan frame) override {
    if (opens != nullptr) ToWire(*opens, *message_.mutable_segment());
    ToWire(part, *message_.mutable_frame()->mutable_part());
    message_.mutable_frame()->set_size(frame.size());
    return WritePieces(frame, message_, *writer_);
  }

  Result<uint32_t> Finish() override {
    writer_->WritesDone();
    KVTRIE_RETURN_IF_ERROR(call_.End(writer_->Finish()));
    return response_.conflicts();
  }

 private:
  Call call_;
  v1::PutRequest message_;
  v1::PutResponse response_;
  std::unique_ptr<grpc::ClientWriter<v1::PutRequest>> writer_;
};

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(const Address& node) : connection_(node) {}

  Result<LookupReply> Lookup(std::span<const BlockPath> paths, const std::optional<Digest>& profile,
                             Deadline deadline) override {
    v1::LookupRequest request;
    for (const BlockPath& path : paths) ToWire(path, *request.add_blocks());
    if (profile) request.set_profile(std::string(AsText(*profile)));
    v1::LookupResponse response;
    const auto ask = [&] {
      Call call(connection_, deadline);
      return call.End(call.stub().Lookup(call.context(), request, &response));
    };
    // Every operation starts here, so this is where a connection to a node that has since restarted shows.
    Status status = ask();
    if (status.code() == Code::kUnavailable) status = ask();
    KVTRIE_RETURN_IF_ERROR(status);

    LookupReply reply = {.has_profile = response.has_profile()};
    for (const v1::BlockMatch& block : response.blocks()) {
      Result<BlockMatch> match = FromWire(block);
      if (match.ok()) reply.blocks.push_back(*std::move(match));
    }
    if (reply.blocks.size() != paths.size()) return Damaged("the node's answer does not fit the lookup");
    return reply;
  }

  Status Fetch(std::span<const BlockPath> paths, const FrameSink& sink, Deadline deadline) override {
    v1::FetchRequest request;
    for (const BlockPath& path : paths) ToWire(path, *request.add_blocks());
    FetchedFrame frame;
    uint64_t missing = 0;
    Call call(connection_, deadline);
    return call.ReadAll(call.stub().Fetch(call.context(), request), [&](const v1::FetchResponse& message) {
      if (missing == 0) {
        missing = message.frame_size();
        if (missing == 0 || missing > kMaxFrameBytes)
          return Damaged("the node announced a frame of ", missing, " bytes");
        frame = {message.segment_id(), message.matched_end(), {}};
        frame.bytes.reserve(missing);
      }
      if (message.data().size() > missing) return Damaged("the node sent more of a frame than it announced");
      AppendBytes(frame.bytes, AsBytes(message.data()));
      missing -= message.data().size();
      return missing == 0 ? sink(std::move(frame)) : Status();
    });
  }

  std::unique_ptr<PutStream> BeginPut(Deadline deadline) override {
    return std::make_unique<GrpcPutStream>(connection_, deadline);
  }

  Status ReportDamage(uint64_t segment_id, Deadline deadline) override {
    v1::ReportDamageRequest request;
    request.set_segment_id(segment_id);
    v1::ReportDamageResponse response;
    Call call(connection_, deadline);
    return call.End(call.stub().ReportDamage(call.context(), request, &response));
  }

  Status PutProfile(const Digest& hash, ByteSpan bytes, Deadline deadline) override {
    v1::PutProfileRequest message;
    message.set_profile(std::string(AsText(hash)));
    message.set_size(bytes.size());
    v1::PutProfileResponse response;
    Call call(connection_, deadline);
    const auto writer = call.stub().PutProfile(call.context(), &response);
    if (WritePieces(bytes, message, *writer)) writer->WritesDone();
    return call.End(writer->Finish());
  }

  Status FetchProfile(const Digest& hash, Bytes& bytes, Deadline deadline) override {
    bytes.resize(bytes.size() / kPieceBytes * kPieceBytes);
    v1::FetchProfileRequest request;
    request.set_profile(std::string(AsText(hash)));
    request.set_offset(bytes.size());
    Call call(connection_, deadline);
    return call.ReadAll(
        call.stub().FetchProfile(call.context(), request), [&bytes](const v1::FetchProfileResponse& message) {
          if (message.size() > kMaxProfileBytes || bytes.size() + message.data().size() > message.size()) {
            return Damaged("the node sent a profile of an impossible size");
          }
          bytes.reserve(message.size());
          AppendBytes(bytes, AsBytes(message.data()));
          return Status();
        });
  }

 private:
  Connection connection_;
};

}  // namespace

std::unique_ptr<Transport> MakeGrpcTransport(const Address& node) { return std::make_unique<GrpcTransport>(node); }

}  // namespace kvtrie
