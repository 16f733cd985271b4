// gRPC calls that hold no thread. With gRPC's blocking server, each call under way has one.
#pragma once

#include <grpcpp/grpcpp.h>
#include <grpcpp/support/async_stream.h>

#include "common/rpc/completion.h"
#include "services/rpc/grpc_caller.h"
#include "services/rpc/workers.h"

namespace kvtrie {

// What one call owns. `Stream` is one of gRPC's asynchronous readers or writers.
template <typename Request, typename Stream>
struct AsyncCall {
  std::shared_ptr<void> hold;
  grpc::ServerContext context;
  Request request;
  Stream stream{&context};
};

class AsyncCalls {
 public:
  AsyncCalls(std::unique_ptr<grpc::ServerCompletionQueue> queue, Authenticator& authenticator)
      : queue_(std::move(queue)), authenticator_(&authenticator) {
    for (size_t count = 0; count < Workers::Count(); ++count)
      threads_.emplace_back([this] { RunCompletions(*queue_); });
  }
  AsyncCalls(const AsyncCalls&) = delete;
  AsyncCalls& operator=(const AsyncCalls&) = delete;

  // Once the server has been shut down.
  void Stop() {
    calls_.Wait();
    queue_->Shutdown();
    threads_.clear();
  }

  ~AsyncCalls() = default;

  // `request` asks gRPC for the method's next call. `handle` gets each on one of the queue's threads.
  template <typename Call, typename Request, typename Handle>
  void Serve(const Request& request, const Handle& handle) {
    for (size_t count = 0; count < threads_.size(); ++count) Expect<Call>(request, handle);
  }

  template <typename Request, typename Response>
  struct Unary {
    std::function<Rights(const Request&)> rights;
    std::function<Status(const Caller&, const CallerCredentials&, const Request&, Response&)> handle;
    std::function<bool(const Request&)> may_block;  // Empty for never.
  };

  // `method` is the service's RequestNAME.
  template <typename Request, typename Response, typename Service, typename Method>
  void ServeUnary(Service& service, Method method, Unary<Request, Response> unary) {
    using Call = AsyncCall<Request, grpc::ServerAsyncResponseWriter<Response>>;
    const auto shared = std::make_shared<const Unary<Request, Response>>(std::move(unary));
    const auto request = [&service, method](Call& call, grpc::ServerCompletionQueue* queue, void* tag) {
      (service.*method)(&call.context, &call.request, &call.stream, queue, queue, tag);
    };
    Serve<Call>(request, [this, shared](const std::shared_ptr<Call>& call) {
      if (shared->may_block && shared->may_block(call->request)) {
        waiting_threads_.Enqueue([this, shared, call] { Answer(*shared, call); }, ThreadPool::Urgency::kUsual);
      } else {
        Answer(*shared, call);
      }
    });
  }

 private:
  static constexpr size_t kWaitingThreads = 8;

  template <typename Call, typename Request, typename Handle>
  // NOLINTNEXTLINE(misc-no-recursion): it returns before the next begins.
  void Expect(const Request& request, const Handle& handle) {
    const auto call = std::make_shared<Call>();
    call->hold = calls_.Hold();
    request(*call, queue_.get(), TagOf([this, call, request, handle](bool ok) {
      if (!ok) return;
      Expect<Call>(request, handle);
      handle(call);
    }));
  }

  template <typename Request, typename Response, typename Call>
  void Answer(const Unary<Request, Response>& unary, const std::shared_ptr<Call>& call) {
    Response response;
    Status status;
    try {
      const CallerCredentials presented = CallerCredentialsOf(*authenticator_, call->context);
      const Result<Caller> caller =
          authenticator_->Admit(presented, unary.rights(call->request), DeadlineOf(call->context));
      status = caller.ok() ? unary.handle(*caller, presented, call->request, response) : caller.status();
    } catch (const std::exception& error) {
      status = Error(Code::kExhausted, error.what());
    }
    call->stream.Finish(response, ToWire(status), TagOf([call](bool /*ok*/) {}));
  }

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Authenticator* authenticator_;
  TaskGroup calls_;
  ThreadPool waiting_threads_{kWaitingThreads};
  std::vector<std::jthread> threads_;
};

}  // namespace kvtrie
