#pragma once

#include <functional>
#include <string>

#include "common/transport/pipe.h"
#include "common/transport/ucx/context.h"

namespace kvtrie {

// A UCX worker with one endpoint. One thread calls at a time, and UCX calls back only inside those calls.
class UcxWorker {
 public:
  explicit UcxWorker(UcxContext context) : context_(context), ucp_(context.ucp) {}
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  ~UcxWorker();

  Status Start(const ucp_am_handler_param_t& handler);

  // Returns the port. The first to connect becomes the peer, and the listener then closes.
  Result<uint16_t> Listen(const Ip& own);
  Status Connect(const Ip& node, uint16_t port);

  // Moves messages until `done`. It fails if the connection does.
  Status Await(const std::function<bool()>& done, const Wait& wait);

  // Waits for what a UCX call returned. If that fails, it disconnects, so that UCX lets go of the call's memory.
  Status Complete(ucs_status_ptr_t request, const Wait& wait);

  // Moves what can be moved at once. False if the connection has failed.
  bool Poll();

  void Fail(Status failure);
  void Disconnect();

  // The transport that carries the messages, such as tcp or rc_mlx5.
  [[nodiscard]] std::string Lane() const;

  [[nodiscard]] ucp_worker_h handle() const { return worker_; }
  [[nodiscard]] ucp_ep_h endpoint() const { return endpoint_; }

 private:
  unsigned Progress();
  Status OpenEndpoint(ucp_ep_params_t params);
  void Sleep(const Wait& wait);

  UcxContext context_;
  const Ucp* ucp_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;
  ucp_listener_h listener_ = nullptr;
  ucp_conn_request_h knocking_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  Status failure_;
};

}  // namespace kvtrie
