#pragma once

#include "kvtrie/v1/cache.grpc.pb.h"
#include "services/store/cache_store.h"

namespace kvtrie {

// The handlers of proto/kvtrie/v1/cache.proto.
class CacheService final : public v1::CacheService::Service {
 public:
  CacheService(CacheStore& store, NodeMetrics& metrics) : store_(&store), metrics_(&metrics) {}

  grpc::Status Lookup(grpc::ServerContext* context, const v1::LookupRequest* request,
                      v1::LookupResponse* response) override;
  grpc::Status Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                   v1::PutResponse* response) override;
  grpc::Status Fetch(grpc::ServerContext* context, const v1::FetchRequest* request,
                     grpc::ServerWriter<v1::FetchResponse>* writer) override;
  grpc::Status ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                            v1::ReportDamageResponse* response) override;
  grpc::Status PutProfile(grpc::ServerContext* context, grpc::ServerReader<v1::PutProfileRequest>* reader,
                          v1::PutProfileResponse* response) override;
  grpc::Status FetchProfile(grpc::ServerContext* context, const v1::FetchProfileRequest* request,
                            grpc::ServerWriter<v1::FetchProfileResponse>* writer) override;

 private:
  Status SendSegment(const Caller& caller, PrefixTrie::Step step, grpc::ServerWriter<v1::FetchResponse>& writer);

  CacheStore* store_;
  NodeMetrics* metrics_;
};

}  // namespace kvtrie
