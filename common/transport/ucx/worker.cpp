#include "common/transport/ucx/worker.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <sstream>
#include <utility>

namespace kvtrie {

UcxWorker::~UcxWorker() {
  Disconnect();
  if (worker_ != nullptr) ucp_->worker_destroy(worker_);
}

Status UcxWorker::Start(const ucp_am_handler_param_t& handler) {
  const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_create(context_.handle, &params, &worker_), "create a worker"));
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_get_efd(worker_, &events_), "wait for events"));
  return ucp_->Check(ucp_->worker_set_am_recv_handler(worker_, &handler), "receive messages");
}

Result<uint16_t> UcxWorker::Listen(const Ip& own) {
  const auto knock = [](ucp_conn_request_h request, void* argument) {
    auto& self = *static_cast<UcxWorker*>(argument);
    if (self.knocking_ == nullptr && self.endpoint_ == nullptr) {
      self.knocking_ = request;
    } else {
      self.ucp_->listener_reject(self.listener_, request);
    }
  };
  const sockaddr_storage address = own.WithPort(0);
  const ucp_listener_params_t params = {
      .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
      .sockaddr = {reinterpret_cast<const sockaddr*>(&address), own.socket_bytes()},
      .conn_handler = {knock, this}};
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->listener_create(worker_, &params, &listener_), "listen on " + own.text()));
  ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->listener_query(listener_, &bound), "tell its port"));
  return PortOf(bound.sockaddr);
}

Status UcxWorker::Connect(const Ip& node, uint16_t port) {
  const sockaddr_storage address = node.WithPort(port);
  return OpenEndpoint({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                       .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                       .sockaddr = {reinterpret_cast<const sockaddr*>(&address), node.socket_bytes()}});
}

Status UcxWorker::OpenEndpoint(ucp_ep_params_t params) {
  const auto fail = [](void* argument, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto& self = *static_cast<UcxWorker*>(argument);
    self.Fail(self.ucp_->Check(status, "reach the other end"));
  };
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {fail, this};
  ucp_ep_h endpoint = nullptr;
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->ep_create(worker_, &params, &endpoint), "connect"));
  endpoint_ = endpoint;
  return {};
}

unsigned UcxWorker::Progress() {
  const unsigned events = ucp_->worker_progress(worker_);
  if (knocking_ == nullptr) return events;
  Fail(
      OpenEndpoint({.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = std::exchange(knocking_, nullptr)}));
  ucp_->listener_destroy(std::exchange(listener_, nullptr));
  return 1;
}

bool UcxWorker::Poll() {
  // A closed socket takes a few rounds to reach the endpoint.
  for (int round = 0; round < 4 && failure_.ok() && Progress() != 0; ++round) {
  }
  return failure_.ok();
}

Status UcxWorker::Await(const std::function<bool()>& done, const Wait& wait) {
  for (Deadline sleep_at = After(kPollTime); !done();) {
    KVTRIE_RETURN_IF_ERROR(failure_);
    const bool moved = Progress() != 0;
    if (done()) break;
    KVTRIE_RETURN_IF_ERROR(wait.Check());
    if (moved) {
      sleep_at = After(kPollTime);
    } else if (Passed(sleep_at) || !YieldBetweenPolls()) {
      Sleep(wait);
    }
  }
  return {};
}

void UcxWorker::Sleep(const Wait& wait) {
  const std::stop_callback wake(wait.stop, [this] { ucp_->worker_signal(worker_); });
  const ucs_status_t armed = ucp_->worker_arm(worker_);
  if (armed == UCS_ERR_BUSY) {
    YieldBetweenPolls();
    return;
  }
  Fail(ucp_->Check(armed, "wait for events"));
  if (!failure_.ok() || wait.stop.stop_requested()) return;
  const std::chrono::nanoseconds left =
      std::clamp<Clock::duration>(wait.deadline - Clock::now(), {}, std::chrono::milliseconds(999));
  const timespec timeout = {.tv_sec = 0, .tv_nsec = left.count()};
  pollfd events = {.fd = events_, .events = POLLIN};
  ppoll(&events, 1, &timeout, nullptr);
}

Status UcxWorker::Complete(ucs_status_ptr_t request, const Wait& wait) {
  if (!UCS_PTR_IS_PTR(request)) return ucp_->Check(UCS_PTR_STATUS(request), "move a message");
  Status status = Await([&] { return ucp_->request_check_status(request) != UCS_INPROGRESS; }, wait);
  if (status.ok()) status = ucp_->Check(ucp_->request_check_status(request), "move a message");
  if (!status.ok()) Disconnect();
  ucp_->request_free(request);
  return status;
}

void UcxWorker::Fail(Status failure) {
  if (failure_.ok()) failure_ = std::move(failure);
}

void UcxWorker::Disconnect() {
  Fail({Code::kUnavailable, "the connection is closed"});
  if (listener_ != nullptr) ucp_->listener_destroy(std::exchange(listener_, nullptr));
  if (endpoint_ == nullptr) return;
  // A forced close does not involve the peer.
  const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t closing = ucp_->ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
  if (UCS_PTR_IS_PTR(closing)) {
    while (ucp_->request_check_status(closing) == UCS_INPROGRESS) {
      if (ucp_->worker_progress(worker_) == 0) sched_yield();
    }
    ucp_->request_free(closing);
  }
  // An endpoint that had failed closes at once, and cancels its requests in later rounds.
  for (int round = 0; round < 16; ++round) ucp_->worker_progress(worker_);
}

// UCX 1.13 tells it only in a description, on a line like "lane[1]:  0:tcp/lo.0 md[0] -> md[0]/tcp am am_bw#0".
std::string UcxWorker::Lane() const {
  std::array<char, 8192> description{};
  if (FILE* const stream = fmemopen(description.data(), description.size() - 1, "w"); stream != nullptr) {
    if (endpoint_ != nullptr) ucp_->ep_print_info(endpoint_, stream);
    static_cast<void>(std::fclose(stream));
  }
  std::istringstream lines(description.data());
  for (std::string line; std::getline(lines, line);) {
    if (line.find("lane[") == std::string::npos || (line + ' ').find(" am ") == std::string::npos) continue;
    const size_t end = line.find('/');
    const size_t begin = line.rfind(':', end) + 1;
    return line.substr(begin, end - begin);
  }
  return "unknown";
}

}  // namespace kvtrie
