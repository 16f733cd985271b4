// How the operator's commands reach a cluster through one address.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/rpc/channel.h"
#include "common/rpc/keyring.h"
#include "kvtrie/v1/cluster.pb.h"

namespace kvtrie {

struct ClusterContact {
  std::string address;
  std::chrono::milliseconds timeout = std::chrono::seconds(5);  // For each answer.
  Credentials credentials;
};

// A node as an inspection found it.
struct InspectedNode {
  std::string address;
  std::optional<v1::Member> member;  // Empty for an address that is listed, but is not in the view.
  Result<v1::ReportResponse> report;
};

struct Inspection {
  v1::ReportResponse first;  // Of the node that was asked first, whose view decides who else is.
  std::vector<InspectedNode> nodes;
};

// Zero for a series that the node's release does not have.
double SeriesOf(const v1::ReportResponse& report, const std::string& name);

// Whether any member takes blocks. If none does, a node counts as settled though its blocks have gone nowhere.
bool AnyMemberTakesBlocks(const v1::ReportResponse& report);

class Inspector {
 public:
  explicit Inspector(ClusterContact contact) : contact_(std::move(contact)) {}

  // It fails only if the contact does not answer.
  Result<Inspection> AskAll();

  Result<v1::ReportResponse> AskContact();

  // Adds our greeting to the request. It waits for the contact's timeout, or for `wait` if that is longer.
  template <typename Response, typename Request>
  std::future<Result<Response>> Ask(const std::string& address, Request request, std::chrono::milliseconds wait = {}) {
    *request.mutable_greeting() = Greeting();
    const Result<std::shared_ptr<Channel>> channel = ChannelTo(address);
    if (channel.ok()) return (*channel)->Ask<Response>(request, After(std::max(contact_.timeout, wait)));
    std::promise<Result<Response>> refusal;
    refusal.set_value(channel.status());
    return refusal.get_future();
  }

 private:
  [[nodiscard]] v1::Greeting Greeting() const;
  Result<std::shared_ptr<Channel>> ChannelTo(const std::string& address);

  ClusterContact contact_;
  std::string cluster_;  // The contact's, once known. Another cluster may have taken over a member's address.
  RpcLoop loop_;
  Result<std::shared_ptr<Keyring>> keyring_ = Keyring::Open(contact_.credentials);
  std::map<std::string, std::shared_ptr<Channel>> channels_;
};

}  // namespace kvtrie
