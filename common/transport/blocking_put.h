#pragma once

#include "common/transport/transport.h"

namespace kvtrie {

// A put stream for a caller that has a thread of its own.
class BlockingPut {
 public:
  // It ends with kDeadlineExceeded if the node takes no bytes, or gives no answer, for `timeout`.
  BlockingPut(Transport& transport, Deadline deadline, Clock::duration timeout, bool hand_off = false)
      : options_{.deadline = deadline, .hand_off = hand_off, .changed = std::make_shared<Signal>()},
        timeout_(timeout),
        stream_(SyncWait(transport.BeginPut(options_))) {}

  // Returns once the message has left. False if the stream has ended; Finish then says why.
  bool Send(v1::PutRequest header, SharedBytes frame) {
    if (ending_) return false;
    frame.Keep();
    stream_->Send(std::move(header), std::move(frame));
    Await(false);
    return !ending_;
  }

  Result<v1::PutResponse> Finish() {
    if (!ending_) {
      stream_->Close();
      Await(true);
    }
    return ending_.value_or(v1::PutResponse());
  }

 private:
  void Await(bool to_end) {
    for (PutStream::Progress now = stream_->progress(); !(ending_ = now.ending); now = stream_->progress()) {
      if (!to_end && now.backlog == 0) return;
      if (!SyncWait(Changes())) {
        ending_ = Error(Code::kDeadlineExceeded, "the node has stopped answering");
        break;
      }
    }
    stream_.reset();
  }

  Task<bool> Changes() {
    const bool changed = co_await options_.changed->Wait(std::min(options_.deadline, After(timeout_)));
    co_return changed;
  }

  const PutOptions options_;
  const Clock::duration timeout_;
  std::unique_ptr<PutStream> stream_;
  std::optional<Result<v1::PutResponse>> ending_;
};

}  // namespace kvtrie
