#include "common/transport/grpc/grpc_transport.h"

#include <grpcpp/grpcpp.h>

#include <deque>

#include "common/async/spawn.h"
#include "common/base/copy.h"
#include "common/buffer/buffer_pool.h"
#include "common/rpc/completion.h"
#include "common/rpc/wire.h"
#include "kvtrie/v1/cache.grpc.pb.h"

namespace kvtrie {
namespace {

// It never ends. While a socket takes no bytes gRPC does not end even a cancelled write, so no client could wait for a
// queue of its own to drain.
grpc::CompletionQueue* StreamQueue() {
  static grpc::CompletionQueue* const queue = [] {
    auto made = std::make_unique<grpc::CompletionQueue>();
    std::thread([own = made.get()] { RunCompletions(*own); }).detach();
    return made.release();
  }();
  return queue;
}

// Joins a fetch's pieces into frames.
class FrameJoiner {
 public:
  // The frame, once it is whole. It may take the message's bytes.
  Result<std::optional<FetchedFrame>> Accept(v1::FetchResponse& message, FrameMemory* memory) {
    const ByteSpan piece = AsBytes(message.data());
    if (!inside_frame()) {
      if (!message.has_frame()) return Damaged("the node sent bytes of a frame that it had not announced");
      frame_ = FetchedFrameOf(message.frame());
      const uint64_t size = message.frame().size();
      if (size > kMaxFrameBytes) return Damaged("the node announced a frame of ", size, " bytes");
      if (piece.size() == size) {
        const auto whole = std::make_shared<const std::string>(std::move(*message.mutable_data()));
        return Whole({AsBytes(*whole), whole});
      }
      missing_ = size;
      joined_ = TakeFilledBuffer(size, memory);
    }
    if (piece.size() > missing_) return Damaged("the node sent more of a frame than it announced");
    CopyBytes(piece, joined_.span.last(missing_).data());
    missing_ -= piece.size();
    return inside_frame() ? std::nullopt : Whole(std::exchange(joined_, {}).Share());
  }

  [[nodiscard]] bool inside_frame() const { return missing_ > 0; }

 private:
  std::optional<FetchedFrame> Whole(SharedBytes bytes) {
    frame_.bytes = std::move(bytes);
    return std::move(frame_);
  }

  FetchedFrame frame_;
  WritableBytes joined_;
  uint64_t missing_ = 0;
};

// One Put call: a task on an event loop writes what the stream's owner has queued.
class GrpcPut {
 public:
  GrpcPut(std::shared_ptr<Channel> channel, PutOptions options)
      : channel_(std::move(channel)), options_(std::move(options)) {}

  void Send(v1::PutRequest header, SharedBytes frame) {
    const MutexLock lock(mutex_);
    if (progress_.ending) return;
    progress_.backlog += 1 + frame.span.size();  // So that a message with no frame counts too.
    messages_.push_back({std::move(header), std::move(frame)});
    queued_.Notify();
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    queued_.Notify();
  }

  // A socket that has not taken the last write holds up every call on it.
  void Cancel() {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    messages_.clear();
    if (context_ && !progress_.ending) context_->TryCancel();
    if (!progress_.ending && Passed(writing_since_.value_or(Clock::now()) + kStallTime)) channel_->Abandon(line_);
    queued_.Notify();
  }

  PutStream::Progress progress() {
    const MutexLock lock(mutex_);
    return progress_;
  }

  static Task<> Run(std::shared_ptr<GrpcPut> self) {
    v1::PutResponse response;
    Status status = Error(Code::kExhausted, "the client is out of memory");
    try {
      status = co_await self->Attempt(response);
    } catch (const std::bad_alloc&) {
      self->Cancel();
    }
    const MutexLock lock(self->mutex_);
    self->messages_.clear();
    self->progress_.ending = status.ok() ? Result<v1::PutResponse>(response) : status;
    self->options_.changed->Notify();
  }

 private:
  static constexpr auto kStallTime = std::chrono::milliseconds(20);

  struct Message {
    v1::PutRequest header;
    SharedBytes frame;
  };

  enum class Step : uint8_t { kWait, kWrite, kClose, kCancel };

  // A first message that fails on a connection that was idle is sent again, since the node may have restarted.
  Task<Status> Attempt(v1::PutResponse& response) {
    v1::PutRequest message;
    Step step = co_await Next(message);
    for (bool may_repeat = true; step != Step::kCancel; may_repeat = false) {
      const Channel::Line line = channel_->Open();
      const std::shared_ptr<grpc::ClientContext> context = NewContext(line);
      const auto writer =
          v1::CacheService::Stub(line.channel).AsyncPut(context.get(), &response, StreamQueue(), nullptr);
      bool open = true;
      while (open && step == Step::kWrite) {
        open = co_await Complete([&](void* tag) { writer->Write(message, tag); });
        if (!open) break;
        may_repeat = false;
        NoteWritten();
        step = co_await Next(message);
      }
      if (open) co_await Complete([&](void* tag) { writer->WritesDone(tag); });
      grpc::Status ending;
      co_await Complete([&](void* tag) { writer->Finish(&ending, tag); });
      Status status = channel_->Close(line, ending);
      if (!may_repeat || !line.WasStale(ending)) co_return status;
    }
    co_return Error(Code::kUnavailable, "the put was given up");
  }

  std::shared_ptr<grpc::ClientContext> NewContext(const Channel::Line& line) {
    const MutexLock lock(mutex_);
    line_ = line;
    context_ = std::make_shared<grpc::ClientContext>();
    line.Prepare(*context_, options_.deadline);
    context_->set_initial_metadata_corked(true);  // It then leaves with the first message, and has no event of its own.
    if (cancelled_) context_->TryCancel();
    return context_;
  }

  Task<Step> Next(v1::PutRequest& message) {
    while (true) {
      const Step step = TakePiece(message);
      if (step != Step::kWait) co_return step;
      co_await queued_.Wait();
    }
  }

  // It copies under the lock, so that nothing of the owner's is read or kept after Cancel.
  Step TakePiece(v1::PutRequest& message) {
    const MutexLock lock(mutex_);
    if (cancelled_) return Step::kCancel;
    if (messages_.empty()) return closed_ ? Step::kClose : Step::kWait;
    auto& [header, frame] = messages_.front();
    const ByteSpan piece = frame.span.first(std::min(frame.span.size(), kPieceBytes));
    frame.span = frame.span.subspan(piece.size());
    message.Clear();
    message.MergeFrom(std::exchange(header, {}));
    message.mutable_data()->assign(AsText(piece));
    writing_bytes_ = piece.size() + (frame.span.empty() ? 1 : 0);
    writing_since_ = Clock::now();
    if (frame.span.empty()) messages_.pop_front();
    return Step::kWrite;
  }

  void NoteWritten() {
    const MutexLock lock(mutex_);
    progress_.written += writing_bytes_;
    progress_.backlog -= writing_bytes_;
    writing_since_.reset();
    options_.changed->Notify();
  }

  const std::shared_ptr<Channel> channel_;
  const PutOptions options_;
  Signal queued_;

  Mutex mutex_;
  std::deque<Message> messages_ KVTRIE_GUARDED_BY(mutex_);
  PutStream::Progress progress_ KVTRIE_GUARDED_BY(mutex_);
  bool closed_ KVTRIE_GUARDED_BY(mutex_) = false;
  bool cancelled_ KVTRIE_GUARDED_BY(mutex_) = false;
  uint64_t writing_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::optional<Clock::time_point> writing_since_ KVTRIE_GUARDED_BY(mutex_);
  Channel::Line line_ KVTRIE_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ClientContext> context_ KVTRIE_GUARDED_BY(mutex_);
};

class GrpcPutStream final : public PutStream {
 public:
  explicit GrpcPutStream(std::shared_ptr<GrpcPut> put) : put_(std::move(put)) {
    EventLoop* const own = EventLoop::Current();
    Spawn(own != nullptr ? *own : EventLoop::NextShared(), GrpcPut::Run(put_));
  }
  ~GrpcPutStream() override { put_->Cancel(); }

  void Send(v1::PutRequest header, SharedBytes frame) override { put_->Send(std::move(header), std::move(frame)); }
  void Close() override { put_->Close(); }
  Progress progress() override { return put_->progress(); }

 private:
  std::shared_ptr<GrpcPut> put_;
};

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  Task<Status> Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                     const std::stop_token& stop) override {
    for (bool may_repeat = true;; may_repeat = false) {
      const Channel::Line line = channel_->Open();
      grpc::ClientContext context;
      line.Prepare(context, deadline);
      const std::stop_callback cancel(stop, [&context] { context.TryCancel(); });
      const auto reader = v1::CacheService::Stub(line.channel).PrepareAsyncFetch(&context, request, StreamQueue());
      bool open = co_await Complete([&](void* tag) { reader->StartCall(tag); });

      FrameJoiner joiner;
      Status accepted;
      for (v1::FetchResponse message; open && accepted.ok();) {
        open = co_await Complete([&](void* tag) { reader->Read(&message, tag); });
        if (!open || stop.stop_requested()) break;
        may_repeat = false;
        accepted = co_await Deliver(joiner, message, sink);
      }
      if (accepted.ok() && stop.stop_requested()) accepted = Error(Code::kUnavailable, "the fetch was stopped");
      if (!accepted.ok()) context.TryCancel();
      grpc::Status ending;
      co_await Complete([&](void* tag) { reader->Finish(&ending, tag); });
      KVTRIE_CO_RETURN_IF_ERROR(accepted);
      Status status = channel_->Close(line, ending);
      if (status.ok() && joiner.inside_frame()) co_return Damaged("the node ended a fetch inside a frame");
      if (!may_repeat || !line.WasStale(ending)) co_return status;
    }
  }

  Task<std::unique_ptr<PutStream>> BeginPut(const PutOptions& options) override {
    co_return std::make_unique<GrpcPutStream>(std::make_shared<GrpcPut>(channel_, options));
  }

 private:
  static Task<Status> Deliver(FrameJoiner& joiner, v1::FetchResponse& message, const FrameSink& sink) {
    Result<std::optional<FetchedFrame>> joined = joiner.Accept(message, sink.staging.memory.get());
    KVTRIE_CO_RETURN_IF_ERROR(joined.status());
    std::optional<FetchedFrame>& frame = *joined;
    if (!frame) co_return Status();
    co_return co_await sink.take(*frame);
  }

  std::shared_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Transport> MakeGrpcTransport(std::shared_ptr<Channel> channel) {
  return std::make_unique<GrpcTransport>(std::move(channel));
}

}  // namespace kvtrie
