#pragma once

#include <map>
#include <stop_token>

#include "common/transport/connection.h"
#include "common/transport/shm/shared_ring.h"
#include "common/transport/ucx/options.h"
#include "kvtrie/v1/direct.grpc.pb.h"
#include "services/rpc/async_calls.h"
#include "services/rpc/data_plane.h"
#include "services/settings.h"

namespace kvtrie {

// Gives out tickets, and opens the direct connection of whoever shows one.
class DirectService final : public v1::DirectService::AsyncService {
 public:
  // It fails if the settings ask for RDMA that cannot work.
  static Result<std::unique_ptr<DirectService>> Make(const NodeSettings& settings, Authenticator& authenticator,
                                                     DataPlane& data, Workers& workers, NodeMetrics& metrics);

  // Once the server has started.
  void Serve(AsyncCalls& calls);

  // Any thread may call.
  void Accept(Descriptor socket);

  // Ends the idle connections, and the others with their last call. Abort ends all at once.
  void Close() { closing_.request_stop(); }
  void Abort(Deadline grace);

 private:
  struct Pass {
    Caller caller;
    CallerCredentials presented;
    Secret secret{};
    Admission::Slot socket;
  };

  // What a connection holds for as long as it lasts.
  struct Opened {
    Pass pass;
    std::shared_ptr<Connection> connection;
    v1::Traffic traffic = v1::TRAFFIC_READ;
    std::shared_ptr<void> ring;
  };

  DirectService(const NodeSettings& settings, Authenticator& authenticator, DataPlane& data, Workers& workers,
                NodeMetrics& metrics);

  Status Issue(const Caller& caller, const CallerCredentials& presented, const v1::TicketRequest& request,
               v1::TicketResponse& ticket);
  Result<Pass> Redeem(ByteSpan preface);
  void ForgetExpired() KVTRIE_REQUIRES(mutex_);

  Task<> Run(Descriptor socket);
  Task<Status> Open(Descriptor socket, Opened& opened);
  Task<Status> Greet(Opened& opened);
  Result<std::shared_ptr<void>> AdmitRing(const Caller& caller, uint64_t bytes);

  const size_t most_rings_;
  const size_t most_sockets_;
  const bool encrypts_;
  const Clock::duration writer_timeout_;
  const UcxOptions ucx_;
  const uint64_t memory_domain_ = MemoryDomain();
  Authenticator* authenticator_;
  DataPlane* data_;
  Workers* workers_;
  NodeMetrics* metrics_;
  std::stop_source closing_;
  std::stop_source aborting_;
  TaskGroup connections_;
  ThreadPool ucx_threads_{2};
  std::atomic<size_t> sockets_ = 0;

  Mutex mutex_;
  std::map<Secret, Pass> tickets_ KVTRIE_GUARDED_BY(mutex_);  // By id.
  std::deque<std::pair<Deadline, Secret>> expiries_ KVTRIE_GUARDED_BY(mutex_);
  std::map<std::string, size_t> rings_of_ KVTRIE_GUARDED_BY(mutex_);
  size_t rings_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtrie
