#include "services/rpc/direct_service.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "services/rpc/direct_session.h"
#include "services/rpc/grpc_caller.h"

namespace kvtrie {

Result<std::unique_ptr<DirectService>> DirectService::Make(const NodeSettings& settings, const std::string& host,
                                                           Authenticator& authenticator, DataPlane& data,
                                                           NodeMetrics& metrics) {
  // If the host does not resolve, gRPC's failure to listen says so.
  Result<std::vector<Ip>> own = Ip::Resolve(host);
  std::unique_ptr<DirectService> service(
      new DirectService(settings, own.ok() ? *std::move(own) : std::vector<Ip>(), authenticator, data, metrics));
  // Settings for RDMA that cannot work should stop the node, not slow its clients.
  if (!settings.ucx_transports.empty() && !service->own_.empty()) {
    const Ip& first = service->own_.front();
    const Status usable = OfferUcxPipe(first.is_wildcard() ? *Ip::Parse("127.0.0.1") : first, service->ucx_).status();
    if (!usable.ok()) return Invalid("--ucx-transports and --ucx-devices cannot be used: ", usable.message());
    spdlog::warn("whoever reaches UCX's ports can write to the memory of this node and of its UCX clients");
  }
  return service;
}

DirectService::DirectService(const NodeSettings& settings, std::vector<Ip> own, Authenticator& authenticator,
                             DataPlane& data, NodeMetrics& metrics)
    : most_(settings.direct_connections),
      writer_timeout_(settings.writer_timeout),
      ucx_{settings.ucx_transports, settings.ucx_devices},
      own_(std::move(own)),
      authenticator_(&authenticator),
      data_(&data),
      metrics_(&metrics) {}

DirectService::~DirectService() {
  closing_.request_stop();
  for (const Session& session : sessions_) session.ending.wait_until(grace_);
  closed_.request_stop();
  sessions_.clear();
}

void DirectService::Close(Deadline grace) {
  grace_ = grace;
  closing_.request_stop();
}

grpc::Status DirectService::Ticket(grpc::ServerContext* context, const v1::TicketRequest* request,
                                   v1::TicketResponse* response) {
  return ServeIf(*authenticator_, *context, kMayRead | kMayWrite, [&](const Caller& caller) {
    return Issue(caller, CallerCredentialsOf(*authenticator_, *context), *request, *response);
  });
}

Status DirectService::Issue(const Caller& caller, CallerCredentials presented, const v1::TicketRequest& request,
                            v1::TicketResponse& ticket) {
  KVTRIE_RETURN_IF_ERROR(CheckGreeting(request.greeting(), request.greeting().cluster()));
  if (!SharesMemoryWith(request) && request.ip().empty()) return {};
  Secret secret{};
  if (getentropy(secret.data(), secret.size()) != 0) return Error(Code::kNotFound, "the node has no random numbers");
  ticket.set_secret(std::string(AsText(secret)));

  const std::scoped_lock lock(mutex_);
  if (closing_.stop_requested()) return Error(Code::kUnavailable, "the node is stopping");
  sessions_.remove_if(
      [](const Session& one) { return one.ending.wait_until(Deadline()) == std::future_status::ready; });
  const auto own = static_cast<size_t>(std::ranges::count(sessions_, caller.tenant, &Session::tenant));
  if (!caller.MayTake(own, sessions_.size(), most_)) {
    return Error(Code::kNotFound, "the node is at ", sessions_.size() < most_ ? "this tenant's part of " : "",
                 "its limit of ", most_, " direct connections");
  }
  Result<std::unique_ptr<Pipe>> pipe = Offer(request, secret, ticket);
  if (!pipe.ok()) return {Code::kNotFound, pipe.status().message()};
  DirectSession::Terms terms = {authenticator_,       std::move(presented), secret, writer_timeout_, metrics_,
                                closing_.get_token(), closed_.get_token()};
  sessions_.emplace_back(caller.tenant, std::async(std::launch::async, [this, pipe = *std::move(pipe),
                                                                        terms = std::move(terms)]() mutable {
                           metrics_->direct_connections.Increment();
                           try {
                             const Status ending = DirectSession(*data_, std::move(pipe), std::move(terms)).Run();
                             spdlog::debug("a direct connection ended: {}", ending.message());
                           } catch (const std::exception& error) {
                             spdlog::error("a direct connection failed: {}", error.what());
                           }
                           metrics_->direct_connections.Decrement();
                         }));
  return {};
}

bool DirectService::SharesMemoryWith(const v1::TicketRequest& request) const {
  return memory_domain_ != 0 && request.memory_domain() == memory_domain_;
}

Result<std::unique_ptr<Pipe>> DirectService::Offer(const v1::TicketRequest& request, const Secret& secret,
                                                   v1::TicketResponse& ticket) const {
  if (SharesMemoryWith(request)) {
    Result<SharedOffer> offer = OfferSharedPipe(secret);
    KVTRIE_RETURN_IF_ERROR(offer.status());
    ticket.set_segment(offer->segment);
    return std::move(offer->pipe);
  }
  if (ucx_.transports.empty()) return Error(Code::kNotFound, "the node has no --ucx-transports");
  const Result<Ip> ip = Ip::Parse(request.ip());
  KVTRIE_RETURN_IF_ERROR(ip.status());
  if (std::ranges::none_of(own_, [&ip](const Ip& own) { return own.is_wildcard() || own == *ip; })) {
    return Error(Code::kNotFound, "the node does not listen on ", ip->text());
  }
  Result<UcxOffer> offer = OfferUcxPipe(*ip, ucx_);
  KVTRIE_RETURN_IF_ERROR(offer.status());
  ticket.mutable_ucx()->set_port(offer->port);
  ticket.mutable_ucx()->set_transports(ucx_.transports);
  ticket.mutable_ucx()->set_devices(ucx_.devices);
  return std::move(offer->pipe);
}

}  // namespace kvtrie
