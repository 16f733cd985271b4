#pragma once

#include <deque>

#include "common/transport/ucx/context.h"
#include "common/transport/ucx/ucx_ring.h"

namespace kvtrie {

// A UCX worker with one endpoint and one registered ring. One thread calls at a time, and UCX calls back only inside
// those calls.
class UcxWorker final : public UcxEndpoint {
 public:
  UcxWorker(UcxContext context, RingShape shape) : context_(context), ucp_(context.ucp), shape_(shape) {}
  ~UcxWorker() override;

  Status Start();
  [[nodiscard]] std::string address() const override { return address_; }
  Status Connect(const std::string& peer) override;

  // Afterwards no request is under way.
  void Disconnect();

  // Each gives a request, or null for one that has ended. The bytes must lie in memory().
  void* Send(ByteSpan bytes);
  void* Receive(std::span<uint8_t> into, size_t& size);  // Of the oldest message that the peer offers.
  [[nodiscard]] bool has_offer() const { return !offers_.empty() && status_.ok(); }
  Result<bool> IsDone(void* request);
  void Free(void* request) const;

  // Whether anything happened.
  bool Progress() { return ucp_->worker_progress(worker_) != 0; }

  // Has the next event show on events(). False if one is waiting already.
  bool Arm();

  // UCX's name for what carries the messages, such as rc_mlx5.
  [[nodiscard]] std::string Transport() const;

  [[nodiscard]] const Status& status() const { return status_; }
  [[nodiscard]] int events() const { return events_; }
  [[nodiscard]] WritableBytes memory() const { return memory_; }
  [[nodiscard]] RingShape shape() const { return shape_; }

 private:
  // A message that is still at its sender.
  struct Offer {
    void* handle = nullptr;
    size_t size = 0;
  };

  Status Register();
  ucs_status_t Arrive(Offer offer, bool by_rendezvous);
  void* Track(ucs_status_ptr_t request);
  void Fail(const Status& failure);

  UcxContext context_;
  const Ucp* ucp_;
  const RingShape shape_;
  WritableBytes memory_;
  ucp_mem_h registration_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  std::string address_;
  int events_ = -1;
  ucp_ep_h endpoint_ = nullptr;
  std::deque<Offer> offers_;
  Status status_;
};

}  // namespace kvtrie
