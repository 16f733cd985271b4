#include "common/transport/direct_transport.h"

#include "common/transport/connection_pool.h"
#include "common/transport/grpc/grpc_transport.h"

namespace kvtrie {
namespace {

v1::Traffic TrafficOf(const PutOptions& options) { return options.hand_off ? v1::TRAFFIC_HAND_OFF : v1::TRAFFIC_WRITE; }

class DirectTransport final : public Transport {
 public:
  DirectTransport(const std::shared_ptr<Channel>& channel, DirectOptions options)
      : pool_(std::make_shared<ConnectionPool>(channel, std::move(options))), grpc_(MakeGrpcTransport(channel)) {}

  ~DirectTransport() override { pool_->Close(); }

  Task<Status> Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                     const std::stop_token& stop) override {
    const std::shared_ptr<ClientConnection> connection =
        co_await pool_->Take(v1::TRAFFIC_READ, Halfway(deadline), stop);
    if (connection) {
      bool heard = false;
      Status status = co_await connection->Fetch(request, sink, deadline, stop, heard);
      // The node may have restarted, or the credentials that got the connection may have been replaced.
      const bool stale = status.code() == Code::kUnavailable || status.code() == Code::kUnauthenticated;
      if (heard || !stale || stop.stop_requested()) co_return status;
    }
    co_return co_await grpc_->Fetch(request, sink, deadline, stop);
  }

  void PreparePut(const PutOptions& options) override { pool_->Prepare(TrafficOf(options)); }

  Task<std::unique_ptr<PutStream>> BeginPut(const PutOptions& options) override {
    const std::stop_token never;
    const Deadline give_up = std::min(options.connect_by, Halfway(options.deadline));
    const std::shared_ptr<ClientConnection> connection = co_await pool_->Take(TrafficOf(options), give_up, never);
    if (!connection) co_return co_await grpc_->BeginPut(options);
    std::unique_ptr<PutStream> stream = connection->BeginPut(options);
    co_await connection->loop().Enter();  // Frames that are made there leave while they are in the CPU's cache.
    co_return stream;
  }

 private:
  static Deadline Halfway(Deadline deadline) { return After((deadline - Clock::now()) / 2); }

  std::shared_ptr<ConnectionPool> pool_;
  std::unique_ptr<Transport> grpc_;
};

}  // namespace

std::unique_ptr<Transport> MakeDirectTransport(const std::shared_ptr<Channel>& channel, DirectOptions options) {
  return std::make_unique<DirectTransport>(channel, std::move(options));
}

}  // namespace kvtrie
