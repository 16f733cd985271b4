#pragma once

#include "kvtrie/v1/cluster.grpc.pb.h"
#include "services/auth/authenticator.h"
#include "services/cluster/membership_view.h"

namespace kvtrie {

// The handlers of proto/kvtrie/v1/cluster.proto.
class ClusterService final : public v1::ClusterService::Service {
 public:
  ClusterService(Authenticator& authenticator, CacheStore& store, MembershipView& membership_view, NodeMetrics& metrics,
                 bool has_disk)
      : authenticator_(&authenticator),
        store_(&store),
        membership_view_(&membership_view),
        metrics_(&metrics),
        has_disk_(has_disk) {}

  grpc::Status Probe(grpc::ServerContext* context, const v1::ProbeRequest* request,
                     v1::ProbeResponse* response) override;
  grpc::Status Learned(grpc::ServerContext* context, const v1::LearnedRequest* request,
                       v1::LearnedResponse* response) override;
  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportResponse* response) override;
  grpc::Status Drop(grpc::ServerContext* context, const v1::DropRequest* request, v1::DropResponse* response) override;
  grpc::Status Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override;
  grpc::Status Publish(grpc::ServerContext* context, const v1::PublishRequest* request,
                       v1::PublishResponse* response) override;
  grpc::Status ListProfiles(grpc::ServerContext* context, const v1::ListProfilesRequest* request,
                            v1::ListProfilesResponse* response) override;

 private:
  Status Describe(const Caller& caller, v1::ReportResponse& report);
  Status Confine(const Caller& caller, v1::Tombstone& tombstone);

  Authenticator* authenticator_;
  CacheStore* store_;
  MembershipView* membership_view_;
  NodeMetrics* metrics_;
  const bool has_disk_;
  const Clock::time_point started_ = Clock::now();
};

}  // namespace kvtrie
