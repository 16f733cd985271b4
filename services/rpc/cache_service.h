#pragma once

#include "kvtrie/v1/cache.grpc.pb.h"
#include "services/auth/authenticator.h"
#include "services/cluster/rebalancer.h"
#include "services/rpc/data_plane.h"

namespace kvtrie {

// The handlers of proto/kvtrie/v1/cache.proto.
class CacheService final : public v1::CacheService::Service {
 public:
  CacheService(Authenticator& authenticator, CacheStore& store, DataPlane& data, Rebalancer& rebalancer)
      : authenticator_(&authenticator), store_(&store), data_(&data), rebalancer_(&rebalancer) {}

  grpc::Status Lookup(grpc::ServerContext* context, const v1::LookupRequest* request,
                      v1::LookupResponse* response) override;
  grpc::Status Release(grpc::ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse* response) override;
  grpc::Status Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                   v1::PutResponse* response) override;
  grpc::Status Fetch(grpc::ServerContext* context, const v1::FetchRequest* request,
                     grpc::ServerWriter<v1::FetchResponse>* writer) override;
  grpc::Status ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                            v1::ReportDamageResponse* response) override;
  grpc::Status Repair(grpc::ServerContext* context, const v1::RepairRequest* request,
                      v1::RepairResponse* response) override;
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
