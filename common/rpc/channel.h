// Unary gRPC calls that do not hold up their caller.
#pragma once

#include <google/protobuf/message.h>

#include <functional>
#include <future>
#include <memory>

#include "common/base/deadline.h"
#include "common/base/mutex.h"
#include "common/rpc/address.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace kvtrie {

class Keyring;

// The thread on which calls end. It starts with the first call. Any thread may call.
class RpcLoop {
 public:
  RpcLoop();
  RpcLoop(const RpcLoop&) = delete;
  RpcLoop& operator=(const RpcLoop&) = delete;
  ~RpcLoop();

  // Cancels the calls under way and waits for their callbacks. What `Channel::Tell` began first gets up to a second to
  // arrive. Later calls fail at once.
  void Stop();

 private:
  friend class Channel;
  class Queue;

  std::unique_ptr<Queue> queue_;
};

// The connection to one node. It connects at the first call, and again at the first call after a failure, so the node
// need not be up yet. Any thread may call.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // A call's use of the connection.
  struct Line {
    std::shared_ptr<grpc::Channel> channel;
    bool reused = false;  // If so, a failure may only mean that the node has restarted since.
    Deadline suspect_after;
    std::string token;
    std::string tenant;

    void Prepare(grpc::ClientContext& call, Deadline deadline) const;

    // Whether a new connection, with the credentials as they are now, may fare better.
    [[nodiscard]] bool WasStale(const grpc::Status& ending) const;
  };

  // It must be owned by a shared_ptr, and may not be used once the loop is gone. Without a keyring it is plain text.
  Channel(Address node, RpcLoop& loop, std::shared_ptr<Keyring> keyring = nullptr)
      : node_(std::move(node)), loop_(&loop), keyring_(std::move(keyring)) {}

  [[nodiscard]] const Address& node() const { return node_; }

  [[nodiscard]] bool encrypts() const { return keyring_ != nullptr; }

  // The same connection, for a node that moves this tenant's blocks.
  [[nodiscard]] std::shared_ptr<Channel> ActingFor(std::string tenant) const;

  // Calls the method that the request is named after, which must be safe to repeat. `done` must not block.
  template <typename Response>
  void Start(const google::protobuf::Message& request, Deadline deadline, std::function<void(Result<Response>)> done) {
    const auto response = std::make_shared<Response>();
    Start(request, *response, deadline, [response, done = std::move(done)](const Status& status) {
      done(status.ok() ? Result<Response>(std::move(*response)) : status);
    });
  }

  template <typename Response>
  std::future<Result<Response>> Ask(const google::protobuf::Message& request, Deadline deadline) {
    const auto answer = std::make_shared<std::promise<Result<Response>>>();
    Start<Response>(request, deadline, [answer](Result<Response> response) { answer->set_value(std::move(response)); });
    return answer->get_future();
  }

  // Nobody waits for the answer, so the caller may close right after.
  template <typename Response>
  void Tell(const google::protobuf::Message& request, Deadline deadline) {
    const auto response = std::make_shared<Response>();
    Start(request, *response, deadline, [response](const Status& /*status*/) {}, OnStop::kLinger);
  }

  // For streams, which make their own calls.
  Line Open();
  Status Close(const Line& line, const grpc::Status& status);

  // Has later calls take a new connection.
  void Abandon(const Line& line);

 private:
  struct NodeRequest;

  enum class OnStop : uint8_t { kCancel, kLinger };

  struct Wiring {
    Mutex mutex;
    std::shared_ptr<grpc::Channel> channel KVTRIE_GUARDED_BY(mutex);
    std::string token KVTRIE_GUARDED_BY(mutex);
  };

  void Send(const std::shared_ptr<NodeRequest>& node_request, bool may_repeat);
  void Start(const google::protobuf::Message& request, google::protobuf::Message& response, Deadline deadline,
             std::function<void(const Status&)> done, OnStop on_stop = OnStop::kCancel);

  const Address node_;
  RpcLoop* loop_;
  std::shared_ptr<Keyring> keyring_;
  std::string tenant_;
  std::shared_ptr<Wiring> wiring_ = std::make_shared<Wiring>();
};

}  // namespace kvtrie
