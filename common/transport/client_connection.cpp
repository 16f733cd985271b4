#include "common/transport/client_connection.h"

#include "common/buffer/buffer_pool.h"

namespace kvtrie {
namespace {

// Enough for 6 Gbit/s at a round trip of 20 ms.
constexpr uint32_t kDefaultWindowBytes = 16 * kMiB;

// How long a packet that has begun may take.
constexpr auto kPacketTimeout = std::chrono::seconds(60);

// What a label takes beside a PutRequest.
constexpr size_t kLabelBytes = 32;

}  // namespace

struct ClientConnection::Call {
  void Push(FetchedFrame frame) {
    const MutexLock lock(mutex);
    if (abandoned || (frame.bytes.span.empty() && !frames.empty())) return;
    frames.push_back(std::move(frame));
    awaited = false;
    outbox->changed->Notify();
  }

  void End(Result<v1::PutResponse> outcome) {
    const MutexLock lock(mutex);
    if (!ending) ending = std::move(outcome);
    outbox->changed->Notify();
  }

  // With no frame, it leaves the ending in `status` if there is one.
  std::optional<FetchedFrame> Pop(std::optional<Status>& status) {
    const MutexLock lock(mutex);
    std::optional<FetchedFrame> frame;
    if (!frames.empty()) {
      frame = std::move(frames.front());
      frames.pop_front();
    } else if (ending) {
      status = ending->status();
    }
    awaited = !frame && EventLoop::Current() != nullptr;
    return frame;
  }

  const std::shared_ptr<Outbox> outbox = std::make_shared<Outbox>();
  Deadline deadline;
  std::atomic<bool> awaited = false;  // A task on a loop would take the next frame at once.

  // The loop's own.
  bool begun = false;
  int64_t credit = 0;
  FetchedFrame partial;
  Transport::Staging staging;
  WritableBytes buffer;  // Of the frame that is arriving.
  size_t filled = 0;

  Mutex mutex;
  std::deque<FetchedFrame> frames KVTRIE_GUARDED_BY(mutex);
  std::optional<Result<v1::PutResponse>> ending KVTRIE_GUARDED_BY(mutex);
  bool abandoned KVTRIE_GUARDED_BY(mutex) = false;
};

// The caller's side of a call. Dropping it cancels the call, unless that has ended.
class ClientConnection::Handle {
 public:
  Handle(ClientConnection& connection, Deadline deadline) : connection_(connection.shared_from_this()) {
    call_->deadline = deadline;
    ++connection_->load_;
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  ~Handle() {
    {
      const MutexLock lock(call_->mutex);
      call_->abandoned = true;
      call_->frames.clear();
    }
    --connection_->load_;
    connection_->loop_->Dispatch([connection = connection_, call = call_] { connection->Forget(*call); });
  }

  void Send(v1::Label label, SharedBytes body) {
    connection_->loop_->Dispatch(
        [connection = connection_, call = call_, own = std::move(label), bytes = std::move(body)]() mutable {
          connection->Send(call, std::move(own), std::move(bytes));
        });
  }

  [[nodiscard]] Call& call() const { return *call_; }

  // Names the node. One that hangs up at the deadline is not unavailable.
  [[nodiscard]] Status Blame(const Status& failure) const {
    if (failure.code() == Code::kUnavailable && Passed(call_->deadline))
      return Error(Code::kDeadlineExceeded, connection_->node_, ": the deadline passed");
    return failure.ok() ? failure : Error(failure.code(), connection_->node_, ": ", failure.message());
  }

 private:
  const std::shared_ptr<ClientConnection> connection_;
  const std::shared_ptr<Call> call_ = std::make_shared<Call>();
};

class ClientConnection::Put final : public PutStream {
 public:
  Put(ClientConnection& connection, const PutOptions& options) : handle_(connection, options.deadline) {
    handle_.call().outbox->changed = options.changed;
    handle_.call().outbox->keeps_frames_together = true;
  }

  void Send(v1::PutRequest header, SharedBytes frame) override {
    v1::Label label = LabelOf(v1::Label::KIND_DATA);
    if (header.ByteSizeLong() <= kMaxLabelBytes - kLabelBytes) {
      *label.mutable_put() = std::move(header);
    } else {
      Queue(LabelOf(v1::Label::KIND_PUT), BodyOf(header));
      if (frame.span.empty()) return;
    }
    Queue(std::move(label), std::move(frame));
  }

  void Close() override { Queue(LabelOf(v1::Label::KIND_CLOSE), {}); }

  Progress progress() override {
    Call& call = handle_.call();
    const uint64_t written = call.outbox->written;
    const MutexLock lock(call.mutex);
    if (call.ending && !call.ending->ok()) return {written, 0, handle_.Blame(call.ending->status())};
    return {written, queued_ - written, call.ending};
  }

 private:
  void Queue(v1::Label label, SharedBytes body) {
    queued_ += body.span.size();
    handle_.Send(std::move(label), std::move(body));
  }

  Handle handle_;
  uint64_t queued_ = 0;
};

std::unique_ptr<PutStream> ClientConnection::BeginPut(const PutOptions& options) {
  return std::make_unique<Put>(*this, options);
}

Task<Status> ClientConnection::Fetch(const v1::FetchRequest& request, const Transport::FrameSink& sink,
                                     Deadline deadline, const std::stop_token& stop, bool& heard) {
  v1::FetchRequest own = request;
  if (own.window_bytes() == 0) own.set_window_bytes(kDefaultWindowBytes);
  Handle handle(*this, deadline);  // Before any wait, so that the next fetch finds this connection busy.
  co_await loop_->Enter();
  Call& call = handle.call();
  call.credit = own.window_bytes();
  call.staging = sink.staging;
  handle.Send(LabelOf(v1::Label::KIND_FETCH), BodyOf(own));
  const std::stop_callback wake(stop, [&call] { call.outbox->changed->Notify(); });
  for (uint64_t taken = 0;;) {
    if (stop.stop_requested()) co_return Error(Code::kUnavailable, "the fetch was stopped");
    std::optional<Status> ending;
    std::optional<FetchedFrame> frame = call.Pop(ending);
    if (ending) co_return handle.Blame(*ending);
    if (Passed(deadline)) co_return handle.Blame(Error(Code::kDeadlineExceeded, "the deadline passed"));
    if (!frame) {
      co_await call.outbox->changed->Wait(deadline);
      continue;
    }
    heard = true;
    taken += frame->bytes.span.size();
    if (taken >= own.window_bytes() / 4 && taken > 0) {
      v1::Label credit = LabelOf(v1::Label::KIND_CREDIT);
      credit.set_size(std::exchange(taken, 0));
      handle.Send(std::move(credit), {});
    }
    KVTRIE_CO_RETURN_IF_ERROR(co_await sink.take(*frame));
  }
}

void ClientConnection::Send(const std::shared_ptr<Call>& call, v1::Label label, SharedBytes body) {
  if (!std::exchange(call->begun, true)) {
    if (!connection_->status().ok()) call->End(connection_->status());
    if (connection_->status().ok()) calls_[call->outbox->call = ++last_call_] = call;
    label.set_microseconds(LabelOf(label.kind(), call->deadline).microseconds());
  }
  if (label.kind() == v1::Label::KIND_CREDIT) call->credit += static_cast<int64_t>(label.size());
  if (calls_.contains(call->outbox->call)) connection_->Send(call->outbox, std::move(label), std::move(body));
}

void ClientConnection::Forget(Call& call) {
  last_used_ = Clock::now();
  if (calls_.erase(call.outbox->call) > 0) {
    connection_->Drop(*call.outbox);
    connection_->Send(call.outbox, LabelOf(v1::Label::KIND_CANCEL));
  }
  if (retired_ && load_ == 0) connection_->Fail(Error(Code::kUnavailable, "the connection is closed"));
}

void ClientConnection::Retire() {
  retired_ = true;
  loop_->Post([self = shared_from_this()] {
    if (self->load_ == 0) self->connection_->Fail(Error(Code::kUnavailable, "the connection is closed"));
  });
}

Task<> ClientConnection::Run() {
  Status ending;
  try {
    ending = co_await Serve();
  } catch (const std::exception& error) {
    ending = Error(Code::kExhausted, "the client is out of memory: ", error.what());
  }
  retired_ = true;
  connection_->Close(ending);
  for (const auto& [number, call] : std::exchange(calls_, {})) call->End(connection_->status());
}

Task<Status> ClientConnection::Serve() {
  const Deadline too_old = After(kAgeLimit / 2);
  while (true) {
    const Result<Packet> packet = co_await connection_->Receive(After(kIdleLimit / 10));
    if (!retired_ && (Passed(too_old) || (load_ == 0 && Passed(last_used_ + kIdleLimit / 2)))) Retire();
    KVTRIE_CO_RETURN_IF_ERROR(connection_->status());
    if (!packet.ok()) continue;
    const auto found = calls_.find(packet->call);
    const std::shared_ptr<Call> call = found == calls_.end() ? nullptr : found->second;
    if (!call) {
      KVTRIE_CO_RETURN_IF_ERROR(co_await connection_->SkipBody(*packet, After(kPacketTimeout)));
    } else if (packet->label.kind() == v1::Label::KIND_END) {
      KVTRIE_CO_RETURN_IF_ERROR(co_await ReceiveEnd(*call, *packet));
    } else {
      KVTRIE_CO_RETURN_IF_ERROR(co_await ReceiveFrame(*call, *packet));
    }
  }
}

Task<Status> ClientConnection::ReceiveEnd(Call& call, const Packet& packet) {
  const Result<Bytes> body = co_await connection_->ReadBody(packet, After(kPacketTimeout));
  KVTRIE_CO_RETURN_IF_ERROR(body.status());
  v1::PutResponse response;
  Status status = EndingOf(packet.label, *body);
  if (status.ok() && !call.buffer.span.empty()) status = Damaged("the node ended a fetch inside a frame");
  if (status.ok()) status = ParseBody(*body, response);
  if (status.code() == Code::kUnauthenticated) refused_ = true;
  calls_.erase(packet.call);
  connection_->Drop(*call.outbox);
  call.End(status.ok() ? Result<v1::PutResponse>(response) : status);
  co_return Status();
}

Task<Status> ClientConnection::ReceiveFrame(Call& call, const Packet& packet) {
  if (packet.label.kind() != (call.buffer.span.empty() ? v1::Label::KIND_FRAME : v1::Label::KIND_DATA))
    co_return Damaged("a packet of kind ", packet.label.kind(), " is out of place");
  if (call.buffer.span.empty()) {
    const v1::FetchedFrame& header = packet.label.frame();
    if (header.size() > kMaxFrameBytes || (header.size() > 0 && call.credit <= 0))
      co_return Damaged("the node announced a frame of ", header.size(), " bytes, which it may not send");
    call.credit -= static_cast<int64_t>(header.size());
    call.partial = FetchedFrameOf(header);
    const ByteSpan in_ring = connection_->stream().Peek();
    if (header.size() > 0 && header.size() == packet.body_bytes && header.size() <= in_ring.size() && call.awaited) {
      const auto returned = std::make_shared<Signal>();
      call.partial.bytes.span = in_ring.first(header.size());
      call.partial.bytes.owner.reset(in_ring.data(), [returned](const uint8_t* /*same*/) { returned->Notify(); });
      call.partial.bytes.borrowed = true;
      if (call.staging.uploads)
        call.partial.bytes.upload =
            call.staging.memory->BeginUpload(call.partial.bytes.span, connection_->stream().mapping());
      call.Push(std::move(call.partial));
      co_await returned->Wait();
      connection_->stream().Consume(packet.body_bytes);
      co_return Status();
    }
    call.buffer = TakeFilledBuffer(header.size(), call.staging.memory.get());
    call.filled = 0;
  }
  if (packet.body_bytes > call.buffer.span.size() - call.filled)
    co_return Damaged("the node sent more of a frame than it announced");
  const std::span<uint8_t> into = call.buffer.span.subspan(call.filled, packet.body_bytes);
  KVTRIE_CO_RETURN_IF_ERROR(co_await connection_->ReadBody(into, After(kPacketTimeout)));
  call.filled += packet.body_bytes;
  if (call.filled == call.buffer.span.size()) {
    call.partial.bytes = std::exchange(call.buffer, {}).Share();
    call.Push(std::move(call.partial));
  }
  co_return Status();
}

}  // namespace kvtrie
