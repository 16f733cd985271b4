#pragma once

#include "kvtrie/v1/cache.grpc.pb.h"
#include "services/auth/authenticator.h"
#include "services/cluster/rebalancer.h"
#include "services/rpc/grpc_transfers.h"

namespace kvtrie {

// The methods that every request calls are asynchronous. The rare ones block.
using CacheMethods = v1::CacheService::WithAsyncMethod_Lookup<v1::CacheService::WithAsyncMethod_Release<
    v1::CacheService::WithAsyncMethod_Repair<v1::CacheService::WithAsyncMethod_Put<
        v1::CacheService::WithAsyncMethod_Fetch<v1::CacheService::WithAsyncMethod_ReportUsage<
            v1::CacheService::WithAsyncMethod_Restamp<v1::CacheService::Service>>>>>>>;

// The handlers of proto/kvtrie/v1/cache.proto.
class CacheService final : public CacheMethods {
 public:
  CacheService(Authenticator& authenticator, CacheStore& store, DataPlane& data, Rebalancer& rebalancer)
      : authenticator_(&authenticator), store_(&store), data_(&data), rebalancer_(&rebalancer) {}

  // Once the server has started.
  void Serve(AsyncCalls& calls, Workers& workers);

  grpc::Status ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                            v1::ReportDamageResponse* response) override;
  grpc::Status Explain(grpc::ServerContext* context, const v1::ExplainRequest* request,
                       v1::ExplainResponse* response) override;
  grpc::Status PutProfile(grpc::ServerContext* context, grpc::ServerReader<v1::PutProfileRequest>* reader,
                          v1::PutProfileResponse* response) override;
  grpc::Status FetchProfile(grpc::ServerContext* context, const v1::FetchProfileRequest* request,
                            grpc::ServerWriter<v1::FetchProfileResponse>* writer) override;

 private:
  Status SendProfile(const Caller& caller, const v1::FetchProfileRequest& request,
                     grpc::ServerWriter<v1::FetchProfileResponse>& writer);

  Authenticator* authenticator_;
  CacheStore* store_;
  DataPlane* data_;
  Rebalancer* rebalancer_;
};

}  // namespace kvtrie
