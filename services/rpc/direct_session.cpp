#include "services/rpc/direct_session.h"

#include <pthread.h>

#include <algorithm>

#include "common/base/copy.h"

namespace kvtrie {

Status DirectSession::Run() {
  Status status = Welcome();
  if (status.ok()) pthread_setname_np(pthread_self(), "kvtrie-direct");
  while (status.ok() && !terms_.closing.stop_requested()) status = ServeCall();
  return status;
}

Status DirectSession::Welcome() {
  const Wait wait = {After(kTicketLife), terms_.closing};
  bool known = false;
  const auto check = [&](const v1::Label& label, ByteSpan body) {
    known = label.kind() == v1::Label::KIND_HELLO && std::ranges::equal(body, terms_.secret);
    return false;
  };
  KVTRIE_RETURN_IF_ERROR(connection_.Receive(check, wait));
  if (!known) return Invalid("the caller does not have the ticket");
  transfers_ = &terms_.metrics->direct_transfers.Add({{"lane", connection_.pipe().lane()}});
  return connection_.Send(LabelOf(v1::Label::KIND_END), ByteSpan(), wait);
}

// A whole put is one Receive, since UCX would have to copy what arrives between two.
Status DirectSession::ServeCall() {
  wait_ = {After(kIdleLimit), terms_.closing};
  fetch_.reset();
  put_closed_ = false;
  KVTRIE_RETURN_IF_ERROR(
      connection_.Receive([this](const v1::Label& label, ByteSpan body) { return Accept(label, body); }, wait_));
  transfers_->Increment();
  return fetch_ ? ServeFetch(*fetch_) : EndPut();
}

bool DirectSession::Accept(const v1::Label& label, ByteSpan body) {
  if (!upload_) {
    deadline_ = DeadlineOf(label);
    wait_ = {deadline_, terms_.closed};
    if (label.kind() == v1::Label::KIND_FETCH) {
      fetch_.emplace(body.begin(), body.end());
      return false;
    }
  }
  put_closed_ = label.kind() == v1::Label::KIND_CLOSE;
  if (!upload_) {
    const Result<Caller> caller = terms_.authenticator->Admit(terms_.presented, kMayWrite, deadline_);
    refusal_ = caller.status();
    if (!caller.ok()) return false;
    upload_ = data_->BeginPut(*caller);
  }
  refusal_ = put_closed_ ? Status() : Upload(label, body);
  const bool goes_on = !put_closed_ && refusal_.ok();
  const bool inside_frame = goes_on && !upload_->unfilled().empty();
  wait_.deadline = inside_frame ? std::min(deadline_, After(terms_.writer_timeout)) : deadline_;
  return goes_on;
}

Status DirectSession::Upload(const v1::Label& label, ByteSpan body) {
  if (label.kind() == v1::Label::KIND_DATA) {
    if (label.has_put()) KVTRIE_RETURN_IF_ERROR(upload_->Accept(label.put()));
    if (body.size() <= upload_->unfilled().size()) CopyPastCache(body, upload_->unfilled().data());
    return upload_->Filled(body.size());
  }
  if (label.kind() != v1::Label::KIND_PUT) return Invalid("a message of kind ", label.kind(), " is out of place");
  v1::PutRequest message;
  KVTRIE_RETURN_IF_ERROR(ParseBody(body, message));
  return upload_->Accept(message);
}

Status DirectSession::EndPut() {
  const Result<v1::PutResponse> response = refusal_.ok() ? upload_->Finish() : refusal_;
  upload_.reset();
  if (response.ok()) return connection_.Send(LabelOf(v1::Label::KIND_END), *response, wait_);
  KVTRIE_RETURN_IF_ERROR(connection_.SendFailure(response.status(), wait_));
  if (put_closed_) return {};
  return connection_.Receive([](const v1::Label& label, ByteSpan) { return label.kind() != v1::Label::KIND_CLOSE; },
                             wait_);
}

Status DirectSession::ServeFetch(ByteSpan body) {
  Status sent;
  v1::Label label = LabelOf(v1::Label::KIND_FRAME);
  const auto send = [&](const v1::FetchedFrame& header, const SharedBlob& frame) {
    *label.mutable_frame() = header;
    sent = wait_.Check();
    if (sent.ok()) sent = connection_.Send(label, frame ? frame->bytes() : ByteSpan(), wait_);
    return sent.ok();
  };
  v1::FetchRequest request;
  const Result<Caller> caller = terms_.authenticator->Admit(terms_.presented, kMayRead, deadline_);
  Status status = caller.ok() ? ParseBody(body, request) : caller.status();
  if (status.ok()) status = data_->Fetch(*caller, request, send);
  KVTRIE_RETURN_IF_ERROR(sent);
  return status.ok() ? connection_.Send(LabelOf(v1::Label::KIND_END), ByteSpan(), wait_)
                     : connection_.SendFailure(status, wait_);
}

}  // namespace kvtrie
