#include "common/transport/ucx/ucx_pipe.h"

#include <sys/resource.h>

#include <atomic>
#include <deque>
#include <exception>
#include <utility>

#include "common/transport/ucx/worker.h"

namespace kvtrie {
namespace {

// Except over TCP, a larger body waits at its sender until the receiver asks for it. With RDMA the adapter then moves
// it. TCP has no such thing, and would only add a round trip.
constexpr size_t kEagerBytes = 4096;

// UCX hands over all that one read has brought. What comes before it is wanted is copied, up to these bounds.
constexpr size_t kMaxEarlyBytes = 4 * kMaxBodyBytes;
constexpr size_t kMaxEarlyMessages = 1 << 16;

// Pipes may take half of the process's descriptors, which leaves the rest to gRPC and the disk.
constexpr rlim_t kDescriptorsPerPipe = 12;
std::atomic<rlim_t> open_ucx_pipes = 0;

class UcxPipe final : public Pipe {
 public:
  explicit UcxPipe(UcxContext context) : context_(context), ucp_(context.ucp), worker_(context) { ++open_ucx_pipes; }

  ~UcxPipe() override {
    --open_ucx_pipes;
    closing_ = true;
    for (const Early& message : early_) {
      if (message.offer != nullptr) ucp_->am_data_release(worker_.handle(), message.offer);
    }
    worker_.Disconnect();
    if (registration_ != nullptr) ucp_->mem_unmap(context_.handle, registration_);
  }

  Status Start() {
    const auto arrive = [](void* self, const void* head, size_t head_size, void* body, size_t body_size,
                           const ucp_am_recv_param_t* params) {
      auto& pipe = *static_cast<UcxPipe*>(self);
      try {
        return pipe.Arrive({static_cast<const uint8_t*>(head), head_size}, body, body_size,
                           (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
      } catch (...) {
        pipe.thrown_ = std::current_exception();
        return pipe.Refuse("a message could not be handled");
      }
    };
    return worker_.Start({.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                        UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                          .id = 0,
                          .flags = UCP_AM_FLAG_WHOLE_MSG,
                          .cb = arrive,
                          .arg = this});
  }

  UcxWorker& worker() { return worker_; }

  Status Send(ByteSpan head, ByteSpan body, const Wait& wait) override {
    if (worker_.endpoint() == nullptr) return {Code::kUnavailable, "the connection is closed"};
    const bool offer = rendezvous_ && body.size() > kEagerBytes;
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = offer ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER};
    return worker_.Complete(
        ucp_->am_send_nbx(worker_.endpoint(), 0, head.data(), head.size(), body.data(), body.size(), &params), wait);
  }

  Status Receive(const Handler& handler, const Wait& wait) override {
    for (wanted_ = true; wanted_;) {
      if (!early_.empty()) {
        KVTRIE_RETURN_IF_ERROR(DeliverEarly(handler, wait));
        continue;
      }
      handler_ = &handler;
      const Status status = worker_.Await([this] { return !wanted_ || !early_.empty(); }, wait);
      handler_ = nullptr;
      if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
      KVTRIE_RETURN_IF_ERROR(status);
    }
    if (lane_.empty()) {
      lane_ = worker_.Lane();
      rendezvous_ = lane_ != "tcp";
    }
    return {};
  }

  bool Quiet() override { return worker_.Poll() && early_.empty(); }
  [[nodiscard]] std::string lane() const override { return lane_; }

 private:
  struct Early {
    Bytes head;
    Bytes body;
    void* offer = nullptr;  // UCX's handle on a body that is still at the sender.
    size_t size = 0;
  };

  ucs_status_t Arrive(ByteSpan head, void* data, size_t size, bool offered) {
    if (closing_) return UCS_OK;
    if (head.size() > kMaxHeadBytes || size > kMaxBodyBytes || (offered && !rendezvous_)) {
      return Refuse("a message is too large, or of a kind that this connection does not carry");
    }
    const ByteSpan body = {static_cast<const uint8_t*>(data), offered ? 0 : size};
    if (!offered && handler_ != nullptr && wanted_ && early_.empty()) {
      wanted_ = (*handler_)(head, body);
      return UCS_OK;
    }
    if (early_bytes_ + body.size() > kMaxEarlyBytes || early_.size() == kMaxEarlyMessages) {
      return Refuse("the other end sends out of turn");
    }
    early_bytes_ += body.size();
    early_.push_back({{head.begin(), head.end()}, {body.begin(), body.end()}, offered ? data : nullptr, size});
    return offered ? UCS_INPROGRESS : UCS_OK;
  }

  // Nothing after a lost message may be delivered.
  ucs_status_t Refuse(const char* reason) {
    closing_ = true;
    worker_.Fail(Damaged(reason));
    return UCS_OK;
  }

  Status DeliverEarly(const Handler& handler, const Wait& wait) {
    if (early_.front().offer != nullptr) KVTRIE_RETURN_IF_ERROR(PrepareLanding());
    const Early message = std::move(early_.front());
    early_.pop_front();
    early_bytes_ -= message.body.size();
    ByteSpan body = message.body;
    if (message.offer != nullptr) {
      const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = registration_};
      KVTRIE_RETURN_IF_ERROR(worker_.Complete(
          ucp_->am_recv_data_nbx(worker_.handle(), message.offer, landing_.data(), message.size, &params), wait));
      body = ByteSpan(landing_).first(message.size);
    }
    wanted_ = handler(message.head, body);
    return {};
  }

  Status PrepareLanding() {
    if (!worker_.Poll()) return {Code::kUnavailable, "the connection is closed"};
    if (registration_ != nullptr) return {};
    landing_.resize(kMaxBodyBytes);
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                         .address = landing_.data(),
                                         .length = landing_.size()};
    return ucp_->Check(ucp_->mem_map(context_.handle, &params, &registration_), "register memory");
  }

  UcxContext context_;
  const Ucp* ucp_;
  std::string lane_;
  bool rendezvous_ = false;
  const Handler* handler_ = nullptr;
  bool wanted_ = false;
  bool closing_ = false;
  std::exception_ptr thrown_;  // It must not unwind through UCX, so Receive throws it again.
  std::deque<Early> early_;
  size_t early_bytes_ = 0;
  Bytes landing_;  // The only memory that a peer's adapter ever fills.
  ucp_mem_h registration_ = nullptr;
  UcxWorker worker_;  // Last, since it calls back until it is gone.
};

Result<std::unique_ptr<UcxPipe>> StartUcxPipe(const Ip& own, const UcxOptions& options, bool is_node) {
  if (rlimit files{};
      getrlimit(RLIMIT_NOFILE, &files) == 0 && open_ucx_pipes >= files.rlim_cur / 2 / kDescriptorsPerPipe) {
    return Error(Code::kExhausted, "the limit of ", files.rlim_cur, " open files allows no more UCX connections");
  }
  const Result<UcxContext> context = UcxContextFor(own, options, is_node);
  KVTRIE_RETURN_IF_ERROR(context.status());
  auto pipe = std::make_unique<UcxPipe>(*context);
  KVTRIE_RETURN_IF_ERROR(pipe->Start());
  return pipe;
}

}  // namespace

Result<UcxOffer> OfferUcxPipe(const Ip& own, const UcxOptions& options) {
  Result<std::unique_ptr<UcxPipe>> pipe = StartUcxPipe(own, options, true);
  KVTRIE_RETURN_IF_ERROR(pipe.status());
  const Result<uint16_t> port = (*pipe)->worker().Listen(own);
  KVTRIE_RETURN_IF_ERROR(port.status());
  return UcxOffer{*std::move(pipe), *port};
}

Result<std::unique_ptr<Pipe>> JoinUcxPipe(const Ip& node, uint16_t port, const UcxOptions& options) {
  const Result<Ip> own = node.Source();
  KVTRIE_RETURN_IF_ERROR(own.status());
  Result<std::unique_ptr<UcxPipe>> pipe = StartUcxPipe(*own, options, false);
  KVTRIE_RETURN_IF_ERROR(pipe.status());
  KVTRIE_RETURN_IF_ERROR((*pipe)->worker().Connect(node, port));
  return std::unique_ptr<Pipe>(*std::move(pipe));
}

}  // namespace kvtrie
