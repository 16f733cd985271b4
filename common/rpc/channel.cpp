#include "common/rpc/channel.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <tuple>
#include <unordered_set>

#include "common/base/fork.h"
#include "common/base/mutex.h"
#include "common/rpc/keyring.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

using Message = google::protobuf::Message;

constexpr auto kLinger = std::chrono::seconds(1);

// Each of our proto files has one service.
std::string MethodFor(const Message& request) {
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  const std::string name(type.name());
  return '/' + std::string(type.file()->service(0)->full_name()) + '/' + name.substr(0, name.rfind("Request"));
}

}  // namespace

struct UnaryCall {  // NOLINT(misc-use-internal-linkage): g++ then warns of Queue in a unity build.
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  grpc::ByteBuffer reply;
  grpc::Status status;
  std::function<void(UnaryCall&)> done;
  bool lingers = false;
};

class RpcLoop::Queue {
 public:
  void Start(const std::shared_ptr<grpc::Channel>& channel, const std::string& method, const grpc::ByteBuffer& request,
             std::unique_ptr<UnaryCall> call) {
    MutexLock lock(mutex_);
    if (stopped_) {
      lock.unlock();
      call->status = {grpc::StatusCode::CANCELLED, "the caller is closing"};
      call->done(*call);
      return;
    }
    if (!completions_) {
      completions_ = std::make_unique<grpc::CompletionQueue>();
      thread_ = std::thread([this, queue = completions_.get()] { Run(*queue); });
    }
    UnaryCall* started = *under_way_.insert(call.release()).first;
    started->reader =
        grpc::GenericStub(channel).PrepareUnaryCall(&started->context, method, request, completions_.get());
    started->reader->StartCall();
    started->reader->Finish(&started->reply, &started->status, started);
  }

  void Stop() {
    {
      const MutexLock lock(mutex_);
      if (std::exchange(stopped_, true) || !completions_) return;
      ended_.wait_until(mutex_, After(kLinger), [this]() KVTRIE_REQUIRES(mutex_) {
        return std::ranges::none_of(under_way_, &UnaryCall::lingers);
      });
      for (UnaryCall* call : under_way_) call->context.TryCancel();
      completions_->Shutdown();
    }
    thread_.join();
  }

 private:
  void Run(grpc::CompletionQueue& completions) {
    void* tag = nullptr;
    for (bool ok = false; completions.Next(&tag, &ok);) {
      const std::unique_ptr<UnaryCall> call(static_cast<UnaryCall*>(tag));
      {
        const MutexLock lock(mutex_);
        under_way_.erase(call.get());
      }
      if (call->lingers) ended_.notify_all();
      call->done(*call);
    }
  }

  Mutex mutex_;
  std::condition_variable_any ended_;
  std::unique_ptr<grpc::CompletionQueue> completions_ KVTRIE_GUARDED_BY(mutex_);
  std::unordered_set<UnaryCall*> under_way_ KVTRIE_GUARDED_BY(mutex_);
  bool stopped_ KVTRIE_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

RpcLoop::RpcLoop() : queue_(std::make_unique<Queue>()) {}

RpcLoop::~RpcLoop() { Stop(); }

void RpcLoop::Stop() { queue_->Stop(); }

// A request on its way, which may be sent twice.
struct Channel::NodeRequest {
  std::string method;
  grpc::ByteBuffer request;
  Message* response = nullptr;
  Deadline deadline;
  std::function<void(const Status&)> done;
  OnStop on_stop = OnStop::kCancel;
};

void Channel::Line::Prepare(grpc::ClientContext& call, Deadline deadline) const {
  call.set_deadline(ToWire(deadline));
  if (!token.empty()) call.AddMetadata(kTokenHeader, "Bearer " + token);
  if (!tenant.empty()) call.AddMetadata(kTenantHeader, tenant);
}

bool Channel::Line::WasStale(const grpc::Status& ending) const {
  const grpc::StatusCode code = ending.error_code();
  return reused && (code == grpc::StatusCode::UNAVAILABLE || code == grpc::StatusCode::UNAUTHENTICATED);
}

std::shared_ptr<Channel> Channel::ActingFor(std::string tenant) const {
  auto twin = std::make_shared<Channel>(*this);
  twin->tenant_ = std::move(tenant);
  return twin;
}

Channel::Line Channel::Open() {
  std::ignore = NoteCall();
  // A shorter deadline may be the caller's own haste.
  const Deadline suspect_after = After(std::chrono::seconds(1));
  const MutexLock lock(wiring_->mutex);
  if (wiring_->channel) return {wiring_->channel, true, suspect_after, wiring_->token, tenant_};
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // They would keep a copy of every frame sent.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // These set TCP_USER_TIMEOUT, which closes a socket that takes no bytes. Until then it holds up all of its calls.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 3'600'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
  if (keyring_) {
    const Keyring::Keys keys = keyring_->Current();
    security = grpc::SslCredentials({keys.ca, keys.key, keys.cert});
    wiring_->token = keys.token;
    const std::string& name = keyring_->credentials().tls_server_name;
    if (!name.empty()) arguments.SetSslTargetNameOverride(name);
  }
  wiring_->channel = grpc::CreateCustomChannel("dns:///" + node_.ToString(), security, arguments);
  return {wiring_->channel, false, suspect_after, wiring_->token, tenant_};
}

void Channel::Abandon(const Line& line) {
  const MutexLock lock(wiring_->mutex);
  if (wiring_->channel == line.channel) wiring_->channel.reset();
}

// A channel that has failed refuses calls for a growing while, even when the node is back. A new one does not. And a
// connection whose host has vanished gives no error for many minutes, only silence.
Status Channel::Close(const Line& line, const grpc::Status& status) {
  const bool silent = status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED && Passed(line.suspect_after);
  const bool unknown = status.error_code() == grpc::StatusCode::UNAUTHENTICATED;  // The files may have been renewed.
  if (silent || unknown || status.error_code() == grpc::StatusCode::UNAVAILABLE) Abandon(line);
  const Status ours = FromWire(status);
  return ours.ok() ? ours : Error(ours.code(), node_.ToString(), ": ", ours.message());
}

void Channel::Start(const Message& request, Message& response, Deadline deadline,
                    std::function<void(const Status&)> done, OnStop on_stop) {
  auto node_request =
      std::make_shared<NodeRequest>(NodeRequest{MethodFor(request), {}, &response, deadline, std::move(done), on_stop});
  grpc::Slice bytes(request.ByteSizeLong());
  request.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(bytes.begin()));
  node_request->request = grpc::ByteBuffer(&bytes, 1);
  Send(node_request, true);
}

void Channel::Send(const std::shared_ptr<NodeRequest>& node_request, bool may_repeat) {
  const Line line = Open();
  auto call = std::make_unique<UnaryCall>();
  line.Prepare(call->context, node_request->deadline);
  call->lingers = node_request->on_stop == OnStop::kLinger;
  call->done = [self = shared_from_this(), node_request, line, may_repeat](UnaryCall& ended) {
    if (ended.status.ok())
      ended.status = grpc::SerializationTraits<Message>::Deserialize(&ended.reply, node_request->response);
    const Status status = self->Close(line, ended.status);
    if (may_repeat && line.WasStale(ended.status)) {
      self->Send(node_request, false);
    } else {
      node_request->done(status);
    }
  };
  loop_->queue_->Start(line.channel, node_request->method, node_request->request, std::move(call));
}

}  // namespace kvtrie
