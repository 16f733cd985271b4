#include "common/transport/ucx/ucx_ring.h"

#include <deque>

#include "common/async/event_loop.h"
#include "common/transport/ucx/worker.h"

namespace kvtrie {
namespace {

class UcxRing final : public RingStream {
 public:
  UcxRing(std::unique_ptr<ByteStream> socket, std::shared_ptr<UcxWorker> worker, Side side)
      : RingStream(std::move(socket), worker->memory().span, worker->shape(), side), worker_(std::move(worker)) {}

  ~UcxRing() override {
    loop_->Unwatch(worker_->events());
    worker_->Disconnect();
    for (const Transfer& transfer : sends_) worker_->Free(transfer.request);
    for (const Transfer& transfer : receives_) worker_->Free(transfer.request);
  }

  Status Start() {
    ProgressSoon();
    return loop_->Watch(worker_->events(), [this] { Progress(); });
  }

  [[nodiscard]] std::string name() const override { return worker_->Transport(); }
  [[nodiscard]] SharedBytes mapping() const override { return worker_->memory().Share(); }

 protected:
  Result<bool> CanFill(uint32_t /*slot*/) override {
    if (sends_.size() < RingShape::kSlots) return true;
    Result<bool> done = worker_->IsDone(sends_.front().request);
    if (done.ok() && *done) Retire(sends_);
    return done;
  }

  Status Publish(uint32_t slot, size_t bytes) override {
    sends_.push_back({worker_->Send(Outgoing(slot).first(bytes)), bytes});
    ProgressSoon();
    return worker_->status();
  }

  Result<size_t> Arrived(uint32_t /*slot*/) override {
    KVTRIE_RETURN_IF_ERROR(worker_->status());
    if (receives_.empty()) return size_t{0};
    const Result<bool> done = worker_->IsDone(receives_.front().request);
    KVTRIE_RETURN_IF_ERROR(done.status());
    return *done ? receives_.front().bytes : 0;
  }

  void Release(uint32_t /*slot*/) override {
    Retire(receives_);
    ProgressSoon();
  }

 private:
  struct Transfer {
    void* request = nullptr;
    size_t bytes = 0;
  };

  void Retire(std::deque<Transfer>& transfers) {
    worker_->Free(transfers.front().request);
    transfers.pop_front();
  }

  // UCX may have work that it would not wake the loop for.
  void ProgressSoon() {
    if (std::exchange(*progress_posted_, true)) return;
    loop_->Post([this, alive = std::weak_ptr(progress_posted_)] {
      if (alive.expired()) return;
      *progress_posted_ = false;
      Progress();
    });
  }

  void Progress() {
    const bool moved = worker_->Progress();
    bool asked = false;
    for (; receives_.size() < RingShape::kSlots && worker_->has_offer(); asked = true) {
      Transfer& transfer = receives_.emplace_back();
      transfer.request = worker_->Receive(Incoming(next_receive_++), transfer.bytes);
    }
    // Some devices raise no event for what completed just before they were armed.
    if (worker_->status().ok() && (moved || asked || !worker_->Arm() || worker_->Progress())) ProgressSoon();
    Ready();
  }

  EventLoop* loop_ = EventLoop::Current();
  std::shared_ptr<UcxWorker> worker_;
  std::deque<Transfer> sends_;
  std::deque<Transfer> receives_;
  uint32_t next_receive_ = 0;
  std::shared_ptr<bool> progress_posted_ = std::make_shared<bool>(false);
};

}  // namespace

Result<std::shared_ptr<UcxEndpoint>> UcxEndpoint::Open(const UcxOptions& options, RingShape shape) {
  const Result<UcxContext> context = UcxContextFor(options);
  KVTRIE_RETURN_IF_ERROR(context.status());
  auto worker = std::make_shared<UcxWorker>(*context, shape);
  KVTRIE_RETURN_IF_ERROR(worker->Start());
  return std::shared_ptr<UcxEndpoint>(std::move(worker));
}

Result<std::unique_ptr<ByteStream>> MakeUcxRing(std::unique_ptr<ByteStream> socket,
                                                std::shared_ptr<UcxEndpoint> endpoint, Side side) {
  auto ring =
      std::make_unique<UcxRing>(std::move(socket), std::static_pointer_cast<UcxWorker>(std::move(endpoint)), side);
  KVTRIE_RETURN_IF_ERROR(ring->Start());
  return std::unique_ptr<ByteStream>(std::move(ring));
}

Status CheckRdma(const UcxOptions& options) {
  const auto one = UcxEndpoint::Open(options, RingShape::For(v1::TRAFFIC_READ));
  KVTRIE_RETURN_IF_ERROR(one.status());
  const auto other = UcxEndpoint::Open(options, RingShape::For(v1::TRAFFIC_READ));
  KVTRIE_RETURN_IF_ERROR(other.status());
  return (*one)->Connect((*other)->address());
}

}  // namespace kvtrie
