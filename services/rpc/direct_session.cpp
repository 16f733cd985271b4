#include "services/rpc/direct_session.h"

#include "common/buffer/buffer_pool.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// A fetch runs ahead of its socket by this much, so that small frames share a write.
constexpr uint64_t kMostUnwrittenBytes = uint64_t{256} * 1024;

Admission::Kind KindOf(v1::Traffic traffic) {
  if (traffic == v1::TRAFFIC_READ) return Admission::Kind::kRead;
  return traffic == v1::TRAFFIC_WRITE ? Admission::Kind::kWrite : Admission::Kind::kHandOff;
}

}  // namespace

DirectSession::DirectSession(DataPlane& data, std::shared_ptr<Connection> connection, Terms terms, v1::Traffic traffic)
    : data_(&data),
      connection_(std::move(connection)),
      terms_(std::move(terms)),
      kind_(KindOf(traffic)),
      transfers_(&terms_.metrics->direct_transfers.Add({{"lane", connection_->stream().name()}})) {}

Task<Status> DirectSession::Run() {
  const std::stop_callback wake(terms_.closing, [loop = EventLoop::Current(), weak = std::weak_ptr(connection_)] {
    loop->Post([weak] {
      if (const auto held = weak.lock()) held->Interrupt();
    });
  });
  Status ending;
  try {
    ending = co_await Serve();
  } catch (const std::bad_alloc& error) {
    ending = Error(Code::kExhausted, error.what());
  }
  while (!calls_.empty()) Cancel(SharedCall(calls_.begin()->second));
  co_return ending;
}

Task<Status> DirectSession::Serve() {
  for (Deadline idle_at = After(kIdleLimit);;) {
    while (!dues_.empty() && Passed(dues_.begin()->first)) {
      End(SharedCall(calls_.at(dues_.begin()->second)),
          Error(Code::kDeadlineExceeded, "the deadline passed, or the writer stalled inside a frame"));
    }
    if (!calls_.empty()) idle_at = After(kIdleLimit);
    if (calls_.empty() && (terms_.closing.stop_requested() || Passed(idle_at))) {
      connection_->Write();  // The last answers.
      co_return Error(Code::kUnavailable, "the connection is idle");
    }
    const Result<Packet> packet =
        co_await connection_->Receive(dues_.empty() ? idle_at : std::min(idle_at, dues_.begin()->first));
    KVTRIE_CO_RETURN_IF_ERROR(connection_->status());
    if (packet.ok()) KVTRIE_CO_RETURN_IF_ERROR(co_await Handle(*packet));
  }
}

Task<Status> DirectSession::Handle(const Packet& packet) {
  const bool is_first = packet.label.microseconds() > 0;
  const auto known = calls_.find(packet.call);
  SharedCall call = known == calls_.end() ? nullptr : known->second;
  if (is_first && call) co_return Invalid("a call began twice");
  Status status;
  if (is_first) {
    call = calls_[packet.call] = std::make_shared<Call>();
    status = Begin(*call, packet);
  }
  bool unread = true;
  if (call && status.ok()) {
    if (packet.label.kind() == v1::Label::KIND_CANCEL) {
      Cancel(call);
    } else if (call->upload && packet.label.kind() == v1::Label::KIND_CLOSE) {
      End(call, call->upload->Finish());
    } else if (call->upload) {
      status = co_await Upload(*call, packet, is_first, unread);
    } else if (is_first) {
      status = co_await ReadMessage(*call, packet, call->request, unread);
      call->credit = call->request.window_bytes();
      if (status.ok()) terms_.fetches->Spawn(*EventLoop::Current(), Fetch(shared_from_this(), call));
    } else {
      call->credit =
          std::min(call->credit + static_cast<int64_t>(std::min(packet.label.size(), 4 * kGiB)), INT64_MAX / 2);
      call->outbox->changed->Notify();
    }
  }
  if (!status.ok()) End(call, status);
  if (unread && packet.body_bytes > 0) co_return co_await connection_->SkipBody(packet, After(terms_.writer_timeout));
  co_return connection_->status();
}

Status DirectSession::Begin(Call& call, const Packet& packet) {
  call.outbox->call = packet.call;
  transfers_->Increment();
  if (Passed(too_old_)) return Error(Code::kUnauthenticated, "the connection is too old for new calls");
  const bool reads = packet.label.kind() == v1::Label::KIND_FETCH;
  const Result<Caller> caller =
      terms_.authenticator->Admit(terms_.presented, reads ? kMayRead : kMayWrite, DeadlineOf(packet.label));
  KVTRIE_RETURN_IF_ERROR(caller.status());
  call.caller = *caller;
  if (!reads) call.upload = data_->BeginPut(*caller);
  return {};
}

Task<Status> DirectSession::Upload(Call& call, const Packet& packet, bool is_first, bool& unread) {
  SegmentUpload& upload = *call.upload;
  if (packet.label.kind() == v1::Label::KIND_PUT) {
    v1::PutRequest message;
    KVTRIE_CO_RETURN_IF_ERROR(co_await ReadMessage(call, packet, message, unread));
    KVTRIE_CO_RETURN_IF_ERROR(co_await upload.Accept(message));
  } else if (packet.label.kind() == v1::Label::KIND_DATA) {
    if (packet.label.has_put() || is_first) KVTRIE_CO_RETURN_IF_ERROR(co_await upload.Accept(packet.label.put()));
    if (packet.body_bytes <= upload.unfilled().size()) {
      unread = false;
      KVTRIE_CO_RETURN_IF_ERROR(
          co_await connection_->ReadBody(upload.unfilled().first(packet.body_bytes), After(terms_.writer_timeout)));
    }
    KVTRIE_CO_RETURN_IF_ERROR(upload.Filled(packet.body_bytes));
  } else {
    co_return Invalid("a packet of kind ", packet.label.kind(), " is out of place");
  }
  const Deadline deadline = call.caller.deadline;
  SetDue(call, upload.unfilled().empty() ? deadline : std::min(deadline, After(terms_.writer_timeout)));
  co_return Status();
}

Task<Status> DirectSession::ReadMessage(Call& call, const Packet& packet, google::protobuf::Message& message,
                                        bool& unread) {
  const Result<Admission::Slot> slot = data_->admission().Enter(call.caller, kind_, packet.body_bytes + 1);
  KVTRIE_CO_RETURN_IF_ERROR(slot.status());
  unread = false;
  const Result<Bytes> body = co_await connection_->ReadBody(packet, After(terms_.writer_timeout));
  KVTRIE_CO_RETURN_IF_ERROR(body.status());
  co_return ParseBody(*body, message);
}

Task<> DirectSession::Fetch(std::shared_ptr<DirectSession> self, SharedCall call) {
  const DataPlane::FrameWriter write = [&](const v1::FetchedFrame& header, const SharedBlob& frame) {
    return self->WriteFrame(*call, header, frame);
  };
  Status status;
  try {
    status = co_await self->data_->Fetch(call->caller, call->request, write);
  } catch (const std::exception& error) {
    status = Error(Code::kExhausted, error.what());
  }
  if (!call->cancelled) self->End(call, status.ok() ? Result<v1::PutResponse>(v1::PutResponse()) : status);
  if (self->terms_.closing.stop_requested()) self->connection_->Interrupt();
}

Task<bool> DirectSession::WriteFrame(Call& call, const v1::FetchedFrame& header, const SharedBlob& frame) {
  const auto going = [&] { return !call.cancelled && !Passed(call.caller.deadline); };
  while (frame && call.credit <= 0 && going()) co_await call.outbox->changed->Wait(call.caller.deadline);
  if (!going()) co_return false;
  v1::Label label = LabelOf(v1::Label::KIND_FRAME);
  *label.mutable_frame() = header;
  call.credit -= static_cast<int64_t>(header.size());
  call.queued += header.size();
  connection_->Send(call.outbox, std::move(label), {frame ? frame->bytes() : ByteSpan(), frame});
  if (header.size() > kMostUnwrittenBytes) co_await EventLoop::Yield();
  while (call.queued - call.outbox->written > kMostUnwrittenBytes && going())
    co_await call.outbox->changed->Wait(call.caller.deadline);
  // A reader that has frozen would keep the blob for as long as its connection lasts.
  if (call.queued > call.outbox->written && !going() && Passed(connection_->last_written() + std::chrono::seconds(1)))
    connection_->Fail(Error(Code::kUnavailable, "the other end reads nothing"));
  co_return !call.cancelled;
}

void DirectSession::SetDue(Call& call, Deadline due) {
  if (due == call.due) return;
  dues_.erase({call.due, call.outbox->call});
  dues_.emplace(call.due = due, call.outbox->call);
}

// The upload goes first, so that whoever hears of the end finds its room given back.
void DirectSession::End(const SharedCall& call, const Result<v1::PutResponse>& outcome) {
  call->upload.reset();
  dues_.erase({call->due, call->outbox->call});
  calls_.erase(call->outbox->call);
  v1::Label label = LabelOf(v1::Label::KIND_END);
  label.set_code(ToWire(outcome.status()).error_code());
  const std::string reason = outcome.status().message();
  connection_->Send(call->outbox, std::move(label),
                    outcome.ok() ? BodyOf(*outcome) : ShareBuffer(Bytes(reason.begin(), reason.end())));
}

void DirectSession::Cancel(const SharedCall& call) {
  call->cancelled = true;
  call->upload.reset();
  dues_.erase({call->due, call->outbox->call});
  calls_.erase(call->outbox->call);
  connection_->Drop(*call->outbox);
  call->outbox->changed->Notify();
}

}  // namespace kvtrie
