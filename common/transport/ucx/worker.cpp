#include "common/transport/ucx/worker.h"

#include <sched.h>
#include <sys/mman.h>

#include "common/base/descriptor.h"

namespace kvtrie {

UcxWorker::~UcxWorker() {
  if (worker_ != nullptr) {
    Disconnect();
    ucp_->worker_destroy(worker_);
  }
  if (registration_ != nullptr) ucp_->mem_unmap(context_.handle, registration_);
}

Status UcxWorker::Start() {
  const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_create(context_.handle, &params, &worker_), "create a worker"));
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_get_efd(worker_, &events_), "wait for events"));
  const auto arrive = [](void* self, const void* /*head*/, size_t /*head_size*/, void* handle, size_t size,
                         const ucp_am_recv_param_t* how) {
    return static_cast<UcxWorker*>(self)->Arrive({handle, size}, (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
  };
  const ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                        UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                        UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                          .id = 0,
                                          .flags = UCP_AM_FLAG_WHOLE_MSG,
                                          .cb = arrive,
                                          .arg = this};
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_set_am_recv_handler(worker_, &handler), "receive messages"));
  ucp_address_t* address = nullptr;
  size_t size = 0;
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->worker_get_address(worker_, &address, &size), "tell its address"));
  address_.assign(reinterpret_cast<const char*>(address), size);
  ucp_->worker_release_address(worker_, address);
  return Register();
}

// A mapping of its own, so that the key covers no page with anything else in it.
Status UcxWorker::Register() {
  void* const mapped = mmap(nullptr, shape_.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return SystemError("allocate a ring");
  memory_ = {{static_cast<uint8_t*>(mapped), shape_.bytes()},
             {mapped, [bytes = shape_.bytes()](void* own) { munmap(own, bytes); }}};
  const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = mapped,
                                       .length = shape_.bytes()};
  return ucp_->Check(ucp_->mem_map(context_.handle, &params, &registration_), "register memory (see `ulimit -l`)");
}

Status UcxWorker::Connect(const std::string& peer) {
  const auto fail = [](void* argument, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto& self = *static_cast<UcxWorker*>(argument);
    self.Fail(self.ucp_->Check(status, "reach the other end"));
  };
  const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = reinterpret_cast<const ucp_address_t*>(peer.data()),
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {fail, this}};
  ucp_ep_h endpoint = nullptr;
  KVTRIE_RETURN_IF_ERROR(ucp_->Check(ucp_->ep_create(worker_, &params, &endpoint), "connect"));
  endpoint_ = endpoint;
  return {};
}

void UcxWorker::Disconnect() {
  Fail({Code::kUnavailable, "the connection is closed"});
  for (const Offer& offer : std::exchange(offers_, {})) ucp_->am_data_release(worker_, offer.handle);
  if (endpoint_ == nullptr) return;
  // A forced close does not involve the peer.
  const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t closing = ucp_->ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
  if (UCS_PTR_IS_PTR(closing)) {
    while (ucp_->request_check_status(closing) == UCS_INPROGRESS) {
      if (!Progress()) sched_yield();
    }
    ucp_->request_free(closing);
  }
  // An endpoint that had failed closes at once, and cancels its requests in later rounds.
  for (int round = 0; round < 16; ++round) Progress();
}

ucs_status_t UcxWorker::Arrive(Offer offer, bool by_rendezvous) {
  if (!by_rendezvous || offer.size == 0 || offers_.size() == RingShape::kSlots)
    Fail(Damaged("the other end sends what its ring cannot hold"));
  if (!status_.ok()) return UCS_OK;
  offers_.push_back(offer);
  return UCS_INPROGRESS;
}

void* UcxWorker::Send(ByteSpan bytes) {
  if (!status_.ok()) return nullptr;
  const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMH,
                                      .flags = UCP_AM_SEND_FLAG_RNDV,
                                      .memh = registration_};
  return Track(ucp_->am_send_nbx(endpoint_, 0, nullptr, 0, bytes.data(), bytes.size(), &params));
}

void* UcxWorker::Receive(std::span<uint8_t> into, size_t& size) {
  const Offer offer = offers_.front();
  if (offer.size > into.size()) Fail(Damaged("a message overruns its slot"));
  if (!status_.ok()) return nullptr;
  offers_.pop_front();
  size = offer.size;
  const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = registration_};
  return Track(ucp_->am_recv_data_nbx(worker_, offer.handle, into.data(), size, &params));
}

void* UcxWorker::Track(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_PTR(request)) return request;
  Fail(ucp_->Check(UCS_PTR_STATUS(request), "move a message"));
  return nullptr;
}

Result<bool> UcxWorker::IsDone(void* request) {
  const ucs_status_t state = request == nullptr ? UCS_OK : ucp_->request_check_status(request);
  if (state != UCS_INPROGRESS) Fail(ucp_->Check(state, "move a message"));
  KVTRIE_RETURN_IF_ERROR(status_);
  return state == UCS_OK;
}

void UcxWorker::Free(void* request) const {
  if (request != nullptr) ucp_->request_free(request);
}

bool UcxWorker::Arm() {
  const ucs_status_t armed = ucp_->worker_arm(worker_);
  if (armed != UCS_ERR_BUSY) Fail(ucp_->Check(armed, "wait for events"));
  return armed != UCS_ERR_BUSY;
}

void UcxWorker::Fail(const Status& failure) {
  if (status_.ok()) status_ = failure;
}

// From a line like "lane[1]:  0:rc_verbs/rxe0:1.0 md[0] -> md[0]/ib am am_bw#0".
std::string UcxWorker::Transport() const {
  std::istringstream lines(Printed([this](FILE* out) { ucp_->ep_print_info(endpoint_, out); }));
  for (std::string line; std::getline(lines, line);) {
    if (line.find("lane[") == std::string::npos || (line + ' ').find(" am ") == std::string::npos) continue;
    const size_t end = line.find('/');
    const size_t begin = line.rfind(':', end) + 1;
    return line.substr(begin, end - begin);
  }
  return "ucx";
}

}  // namespace kvtrie
