#pragma once

#include <future>
#include <list>
#include <mutex>
#include <stop_token>

#include "common/transport/shm/shared_pipe.h"
#include "common/transport/ucx/ucx_pipe.h"
#include "kvtrie/v1/direct.grpc.pb.h"
#include "services/auth/authenticator.h"
#include "services/rpc/data_plane.h"
#include "services/settings.h"

namespace kvtrie {

// Gives out tickets, and serves each one's connection on a thread of its own.
class DirectService final : public v1::DirectService::Service {
 public:
  // UCX will listen on no other address than `host` stands for.
  static Result<std::unique_ptr<DirectService>> Make(const NodeSettings& settings, const std::string& host,
                                                     Authenticator& authenticator, DataPlane& data,
                                                     NodeMetrics& metrics);

  DirectService(const DirectService&) = delete;
  DirectService& operator=(const DirectService&) = delete;
  ~DirectService() override;

  // Ends the idle connections. The calls under way have until `grace`, which the destructor waits for.
  void Close(Deadline grace);

  grpc::Status Ticket(grpc::ServerContext* context, const v1::TicketRequest* request,
                      v1::TicketResponse* response) override;

 private:
  struct Session {
    std::string tenant;
    std::future<void> ending;
  };

  DirectService(const NodeSettings& settings, std::vector<Ip> own, Authenticator& authenticator, DataPlane& data,
                NodeMetrics& metrics);

  Status Issue(const Caller& caller, CallerCredentials presented, const v1::TicketRequest& request,
               v1::TicketResponse& ticket);
  [[nodiscard]] bool SharesMemoryWith(const v1::TicketRequest& request) const;
  Result<std::unique_ptr<Pipe>> Offer(const v1::TicketRequest& request, const Secret& secret,
                                      v1::TicketResponse& ticket) const;

  const size_t most_;
  const Clock::duration writer_timeout_;
  const UcxOptions ucx_;
  const std::vector<Ip> own_;
  const uint64_t memory_domain_ = MemoryDomain();
  Authenticator* authenticator_;
  DataPlane* data_;
  NodeMetrics* metrics_;
  std::stop_source closing_;
  std::stop_source closed_;
  Deadline grace_;

  std::mutex mutex_;
  std::list<Session> sessions_;
};

}  // namespace kvtrie
