#pragma once

#include "kvtrie/v1/cluster.grpc.pb.h"
#include "services/auth/gate.h"
#include "services/cluster/roster.h"

namespace kvtrie {

// The handlers of proto/kvtrie/v1/cluster.proto.
class ClusterService final : public v1::ClusterService::Service {
 public:
  ClusterService(Gate& gate, CacheStore& store, Roster& roster, NodeMetrics& metrics, bool has_disk)
      : gate_(&gate), store_(&store), roster_(&roster), metrics_(&metrics), has_disk_(has_disk) {}

  grpc::Status Probe(grpc::ServerContext* context, const v1::ProbeRequest* request,
                     v1::ProbeResponse* response) override;
  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportResponse* response) override;
  grpc::Status Drop(grpc::ServerContext* context, const v1::DropRequest* request, v1::DropResponse* response) override;
  grpc::Status Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override;

 private:
  Status Describe(const Caller& caller, v1::ReportResponse& report);
  Status Confine(const Caller& caller, v1::Tombstone& tombstone);

  Gate* gate_;
  CacheStore* store_;
  Roster* roster_;
  NodeMetrics* metrics_;
  const bool has_disk_;
  const Clock::time_point started_ = Clock::now();
};

}  // namespace kvtrie
