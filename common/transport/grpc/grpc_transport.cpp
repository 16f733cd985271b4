#include "common/transport/grpc/grpc_transport.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "common/rpc/wire.h"
#include "kvtrie/v1/cache.grpc.pb.h"

namespace kvtrie {
namespace {

// Joins a fetch's pieces into frames.
class FrameJoiner {
 public:
  explicit FrameJoiner(const Transport::FrameSink& sink) : sink_(&sink) {}

  Status Accept(const v1::FetchResponse& message) {
    const ByteSpan piece = AsBytes(message.data());
    if (!inside_frame()) {
      if (!message.has_frame()) return Damaged("the node sent bytes of a frame that it had not announced");
      header_ = message.frame();
      if (header_.size() > kMaxFrameBytes) return Damaged("the node announced a frame of ", header_.size(), " bytes");
      if (piece.size() == header_.size()) return Deliver(piece);
      missing_ = header_.size();
      joined_.clear();
      joined_.reserve(missing_);
    }
    if (piece.size() > missing_) return Damaged("the node sent more of a frame than it announced");
    AppendBytes(joined_, piece);
    missing_ -= piece.size();
    return inside_frame() ? Status() : Deliver(joined_);
  }

  [[nodiscard]] bool inside_frame() const { return missing_ > 0; }
  [[nodiscard]] bool delivered() const { return delivered_; }

 private:
  Status Deliver(ByteSpan bytes) {
    delivered_ = true;
    return (*sink_)({header_.path(), header_.segment_id(), header_.matched_end(), bytes});
  }

  const Transport::FrameSink* sink_;
  v1::FetchedFrame header_;
  Bytes joined_;
  uint64_t missing_ = 0;
  bool delivered_ = false;
};

// One Put call. It has a queue of its own, because the blocking API cannot give up before the call's deadline.
//
// While a socket takes no more bytes, gRPC does not end even a cancelled write. So nothing here waits for one: it has
// its own copy of the message, and is left to a thread until the channel's timeout closes the socket.
class PutCall {
 public:
  PutCall(Channel& channel, Deadline deadline, Clock::duration timeout)
      : channel_(&channel), deadline_(deadline), timeout_(timeout) {
    call_->line = channel.Open();
    call_->line.Prepare(call_->context, deadline);
    // It then leaves with the first message, and has no event of its own.
    call_->context.set_initial_metadata_corked(true);
    call_->writer = v1::CacheService::Stub(call_->line.channel)
                        .AsyncPut(&call_->context, &call_->response, &call_->events, nullptr);
  }
  PutCall(const PutCall&) = delete;
  PutCall& operator=(const PutCall&) = delete;

  ~PutCall() {
    if (!ending_) call_->context.TryCancel();
    call_->events.Shutdown();
    if (call_->Drain(After(kCancelTime))) return;
    channel_->Abandon(call_->line);
    std::thread([call = std::move(call_)] {
      while (!call->Drain(Deadline::max())) {
      }
    }).detach();
  }

  bool Write(const v1::PutRequest& message) {
    if (closed_) return false;
    call_->writer->Write(message, this);
    closed_ = !Await();
    return !closed_;
  }

  void Close() {
    if (std::exchange(closed_, true)) return;
    call_->writer->WritesDone(this);
    closing_ = true;
  }

  Result<v1::PutResponse> Finish() {
    if (!ending_) {
      Close();
      if (closing_) Await();
      if (!stalled_) {
        call_->writer->Finish(&call_->status, this);
        Await();
      }
      const grpc::Status stall = {grpc::StatusCode::DEADLINE_EXCEEDED, "the node has stopped answering"};
      ending_ = channel_->Close(call_->line, stalled_ ? stall : call_->status);
    }
    if (!ending_->ok()) return *ending_;
    return call_->response;
  }

  [[nodiscard]] bool reused() const { return call_->line.reused; }

 private:
  static constexpr auto kCancelTime = std::chrono::milliseconds(20);

  // All that gRPC may touch until the last event.
  struct Call {
    Channel::Line line;
    grpc::CompletionQueue events;
    grpc::ClientContext context;
    v1::PutResponse response;
    grpc::Status status;
    std::unique_ptr<grpc::ClientAsyncWriter<v1::PutRequest>> writer;

    bool Drain(Deadline until) {
      void* tag = nullptr;
      for (bool ok = false;;) {
        const auto next = events.AsyncNext(&tag, &ok, ToWire(until));
        if (next != grpc::CompletionQueue::GOT_EVENT) return next == grpc::CompletionQueue::SHUTDOWN;
      }
    }
  };

  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    const Deadline now = Clock::now();
    const Deadline until = now + std::min<Clock::duration>(timeout_, deadline_ - now + kCancelTime);
    if (call_->events.AsyncNext(&tag, &ok, ToWire(until)) == grpc::CompletionQueue::GOT_EVENT) return ok;
    stalled_ = true;
    call_->context.TryCancel();
    return false;
  }

  Channel* channel_;
  Deadline deadline_;
  Clock::duration timeout_;
  std::unique_ptr<Call> call_ = std::make_unique<Call>();
  bool closed_ = false;
  bool closing_ = false;  // The event of WritesDone is still to come.
  bool stalled_ = false;
  std::optional<Status> ending_;
};

class GrpcPutStream final : public PutStream {
 public:
  GrpcPutStream(std::shared_ptr<Channel> channel, Deadline deadline, Clock::duration timeout)
      : channel_(std::move(channel)),
        deadline_(deadline),
        timeout_(timeout),
        call_(std::make_unique<PutCall>(*channel_, deadline_, timeout_)) {}

  bool Send(const v1::PutRequest& header, ByteSpan frame) override {
    const bool first = !std::exchange(begun_, true);
    if (Write(header, frame)) return true;
    if (!first || !call_->reused() || call_->Finish().status().code() != Code::kUnavailable) return false;
    call_ = std::make_unique<PutCall>(*channel_, deadline_, timeout_);
    return Write(header, frame);
  }

  void Close() override { call_->Close(); }
  Result<v1::PutResponse> Finish() override { return call_->Finish(); }

 private:
  bool Write(const v1::PutRequest& header, ByteSpan frame) {
    message_ = header;
    return WritePieces(frame, message_, *call_);
  }

  std::shared_ptr<Channel> channel_;
  Deadline deadline_;
  Clock::duration timeout_;
  std::unique_ptr<PutCall> call_;
  v1::PutRequest message_;
  bool begun_ = false;
};

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  Status Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
               const std::stop_token& stop) override {
    for (bool may_repeat = true;; may_repeat = false) {
      const Channel::Line line = channel_->Open();
      grpc::ClientContext context;
      line.Prepare(context, deadline);
      const std::stop_callback cancel(stop, [&context] { context.TryCancel(); });
      const auto reader = v1::CacheService::Stub(line.channel).Fetch(&context, request);

      FrameJoiner joiner(sink);
      Status accepted;
      for (v1::FetchResponse message; accepted.ok() && reader->Read(&message) && !stop.stop_requested();) {
        accepted = joiner.Accept(message);
      }
      if (!accepted.ok() || stop.stop_requested()) {
        context.TryCancel();
        reader->Finish();
        return accepted.ok() ? Error(Code::kUnavailable, "the fetch was stopped") : accepted;
      }
      const grpc::Status ending = reader->Finish();
      Status status = channel_->Close(line, ending);
      if (status.ok() && joiner.inside_frame()) return Damaged("the node ended a fetch inside a frame");
      if (!may_repeat || !line.WasStale(ending) || joiner.delivered()) return status;
    }
  }

  std::unique_ptr<PutStream> BeginPut(Deadline deadline, Clock::duration timeout) override {
    return std::make_unique<GrpcPutStream>(channel_, deadline, timeout);
  }

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Transport> MakeGrpcTransport(std::shared_ptr<Channel> channel) {
  return std::make_unique<GrpcTransport>(std::move(channel));
}

}  // namespace kvtrie
