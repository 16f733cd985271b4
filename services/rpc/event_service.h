#pragma once

#include "common/cluster/greeting.h"
#include "kvtrie/v1/events.grpc.pb.h"
#include "services/cluster/membership_view.h"
#include "services/rpc/grpc_caller.h"

namespace kvtrie {

// The handler of proto/kvtrie/v1/events.proto.
class EventService final : public v1::EventService::Service {
 public:
  EventService(Authenticator& authenticator, CacheStore& store, MembershipView& membership_view)
      : authenticator_(&authenticator), store_(&store), membership_view_(&membership_view) {}

  grpc::Status Poll(grpc::ServerContext* context, const v1::PollRequest* request, v1::PollResponse* response) override {
    return ServeIf(*authenticator_, *context, kMayRead, [&](const Caller& caller) {
      KVTRIE_RETURN_IF_ERROR(CheckGreeting(request->greeting(), membership_view_->cluster()));
      if (request->model().empty()) return Invalid("a subscriber must name a model");
      KVTRIE_RETURN_IF_ERROR(membership_view_->AwaitFirstRound(caller.deadline));
      store_->ReadEvents(caller, *request, *response);
      return Status();
    });
  }

 private:
  Authenticator* authenticator_;
  CacheStore* store_;
  MembershipView* membership_view_;
};

}  // namespace kvtrie
