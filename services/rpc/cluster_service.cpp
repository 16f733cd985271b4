#include "services/rpc/cluster_service.h"

#include <cmath>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "services/cluster/model_merger.h"
#include "services/rpc/grpc_caller.h"

namespace kvtrie {
namespace {

// Every later drop or publication gets a later time, which must not overflow.
Status CheckTime(uint64_t unix_microseconds, std::string_view of_what) {
  const std::chrono::microseconds latest = (WallNow() + std::chrono::days(1)).time_since_epoch();
  if (std::cmp_greater(unix_microseconds, latest.count())) return Invalid(of_what, "'s time is over a day ahead");
  return {};
}

}  // namespace

grpc::Status ClusterService::Probe(grpc::ServerContext* context, const v1::ProbeRequest* request,
                                   v1::ProbeResponse* response) {
  return ServeIf(*authenticator_, *context, kIsNode, [&](const Caller& /*caller*/) {
    Result<v1::Presence> presence = membership_view_->Answer(request->presence());
    if (presence.ok()) *response->mutable_presence() = *presence;
    return presence.status();
  });
}

grpc::Status ClusterService::Learned(grpc::ServerContext* context, const v1::LearnedRequest* request,
                                     v1::LearnedResponse* response) {
  return ServeIf(*authenticator_, *context, kIsNode, [&](const Caller& /*caller*/) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    *response = ModelMerger::Answer(*store_, *request);
    return Status();
  });
}

grpc::Status ClusterService::Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                                    v1::ReportResponse* response) {
  return ServeIf(*authenticator_, *context, kAllRights, [&](const Caller& caller) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    return Describe(caller, *response);
  });
}

Status ClusterService::Describe(const Caller& caller, v1::ReportResponse& report) {
  KVTRIE_RETURN_IF_ERROR(membership_view_->ViewFor(0, caller.deadline).status());
  membership_view_->Describe(report);
  for (const ModelUse& use : store_->Models()) {
    if (use.tenant != caller.tenant && !caller.HasAny(kMayOperate)) continue;
    v1::ReportResponse::ModelUse& added = *report.add_models();
    added.set_tenant(use.tenant);
    added.set_id(use.label->id);
    *added.mutable_model() = use.label->model;
    added.set_segments(use.segments);
    added.set_tokens(use.tokens);
    added.set_bytes(use.bytes);
  }
  for (const prometheus::MetricFamily& family : metrics_->registry.Collect()) {
    for (const prometheus::ClientMetric& metric : family.metric) {
      const double value = family.type == prometheus::MetricType::Counter ? metric.counter.value : metric.gauge.value;
      if (metric.label.empty() && family.type != prometheus::MetricType::Histogram && std::isfinite(value)) {
        (*report.mutable_series())[family.name] = value;
      }
    }
  }
  report.set_has_disk(has_disk_);
  report.set_uptime_seconds(SecondsSince(started_));
  return {};
}

grpc::Status ClusterService::Drop(grpc::ServerContext* context, const v1::DropRequest* request,
                                  v1::DropResponse* response) {
  return ServeIf(*authenticator_, *context, kMayAdminister | kMayOperate, [&](const Caller& caller) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    v1::Tombstone& tombstone = *response->mutable_tombstone() = request->tombstone();
    KVTRIE_RETURN_IF_ERROR(Tombstones::Check(tombstone));
    if (!caller.HasAny(kMayOperate)) KVTRIE_RETURN_IF_ERROR(Confine(caller, tombstone));
    store_->Drop(tombstone);
    Status wiped = store_->Wipe(caller.deadline);
    response->set_entries(store_->RemovedBy(tombstone));
    return wiped;
  });
}

Status ClusterService::Confine(const Caller& caller, v1::Tombstone& tombstone) {
  if (tombstone.tenant().empty()) tombstone.set_tenant(caller.tenant);
  if (tombstone.tenant() != caller.tenant) return authenticator_->Deny(caller, "drop what another tenant has");
  return CheckTime(tombstone.unix_microseconds(), "a drop");
}

grpc::Status ClusterService::Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                                   v1::DrainResponse* /*response*/) {
  return ServeIf(*authenticator_, *context, kMayOperate, [&](const Caller& /*caller*/) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    return membership_view_->SetDraining(request->draining());
  });
}

grpc::Status ClusterService::Publish(grpc::ServerContext* context, const v1::PublishRequest* request,
                                     v1::PublishResponse* response) {
  return ServeIf(*authenticator_, *context, kMayAdminister, [&](const Caller& caller) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    if (!request->has_publication()) return Status();
    v1::Publication publication = request->publication();
    publication.set_tenant(caller.tenant);
    KVTRIE_RETURN_IF_ERROR(CheckTime(publication.unix_microseconds(), "a publication"));
    KVTRIE_RETURN_IF_ERROR(membership_view_->AwaitFirstRound(caller.deadline));
    const Result<v1::Publication> published = store_->Publish(std::move(publication));
    if (published.ok()) *response->mutable_publication() = *published;
    return published.status();
  });
}

grpc::Status ClusterService::ListProfiles(grpc::ServerContext* context, const v1::ListProfilesRequest* request,
                                          v1::ListProfilesResponse* response) {
  return ServeIf(*authenticator_, *context, kAllRights, [&](const Caller& caller) {
    KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
    KVTRIE_RETURN_IF_ERROR(membership_view_->AwaitFirstRound(caller.deadline));
    *response->mutable_publications() = store_->publications(caller.tenant, request->checkpoint());
    return Status();
  });
}

}  // namespace kvtrie
