// Each node holds the key /kvtrie/CLUSTER/nodes/HOST:PORT under a lease of its own.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/base/bytes.h"
#include "common/rpc/channel.h"
#include "etcd/kv.pb.h"
#include "etcd/lease.pb.h"
#include "services/cluster/membership.h"

namespace kvtrie {
namespace {

namespace etcd = etcdserverpb;

// Escaped, so that no cluster's keys lie among another's.
std::string NodesPrefix(std::string_view cluster) {
  std::string prefix = "/kvtrie/";
  for (const char& letter : cluster) {
    prefix += letter == '/' || letter == '%' ? '%' + Hex(AsBytes({&letter, 1})) : std::string(1, letter);
  }
  return prefix + "/nodes/";
}

class EtcdMembership final : public Membership {
 public:
  explicit EtcdMembership(EtcdRegistration registration)
      : prefix_(NodesPrefix(registration.cluster)),
        self_(std::move(registration.self)),
        lease_seconds_(std::chrono::ceil<std::chrono::seconds>(registration.lease).count()),
        revoke_timeout_(registration.revoke_timeout) {
    endpoints_.reserve(registration.endpoints.size());
    for (Address& endpoint : registration.endpoints) {
      endpoints_.push_back(std::make_shared<Channel>(std::move(endpoint), loop_));
    }
  }

  ~EtcdMembership() override {
    if (lease_ == 0) return;
    etcd::LeaseRevokeRequest revoke;
    revoke.set_id(lease_);
    try {
      static_cast<void>(Call<etcd::LeaseRevokeResponse>(revoke, After(revoke_timeout_)));
    } catch (const std::exception& error) {
      spdlog::warn("the lease in etcd is left to run out: {}", error.what());
    }
  }

  Result<std::vector<Address>> Refresh(Deadline deadline) override {
    KVTRIE_RETURN_IF_ERROR(HoldLease(deadline));
    etcd::RangeRequest range;
    range.set_key(prefix_);
    range.set_range_end(prefix_);
    ++range.mutable_range_end()->back();
    const Result<etcd::RangeResponse> listed = Call<etcd::RangeResponse>(range, deadline);
    KVTRIE_RETURN_IF_ERROR(listed.status());

    etcd::PutRequest put;
    put.set_key(prefix_ + self_.ToString());
    put.set_lease(lease_);
    std::vector<Address> nodes = {self_};
    bool registered = false;
    for (const etcd::RangeResponse::KeyValue& pair : listed->kvs()) {
      if (pair.key() == put.key()) {
        registered = pair.lease() == lease_;  // If not, an earlier process at this address left it.
      } else if (pair.key().starts_with(prefix_)) {
        Result<Address> node = ParseAddress(std::string_view(pair.key()).substr(prefix_.size()));
        if (node.ok()) nodes.push_back(*std::move(node));
      }
    }
    if (!registered) KVTRIE_RETURN_IF_ERROR(Call<etcd::PutResponse>(put, deadline).status());
    return nodes;
  }

 private:
  Status HoldLease(Deadline deadline) {
    if (lease_ != 0) {
      etcd::LeaseKeepAliveRequest renew;
      renew.set_id(lease_);
      const Result<etcd::LeaseKeepAliveResponse> renewed = Call<etcd::LeaseKeepAliveResponse>(renew, deadline);
      if (!renewed.ok() || renewed->seconds() > 0) return renewed.status();
      lease_ = 0;
    }
    etcd::LeaseGrantRequest grant;
    grant.set_seconds(lease_seconds_);
    const Result<etcd::LeaseGrantResponse> granted = Call<etcd::LeaseGrantResponse>(grant, deadline);
    if (granted.ok()) lease_ = granted->id();
    return granted.status();
  }

  // It stays with an endpoint until that fails. One that is silent uses up this call's time, and the next call starts
  // with the one after it.
  template <typename Response>
  Result<Response> Call(const google::protobuf::Message& request, Deadline deadline) {
    Status failure = Invalid("no endpoint was given");
    for (size_t tried = 0; tried < endpoints_.size(); ++tried) {
      Result<Response> response = endpoints_[current_]->Ask<Response>(request, deadline).get();
      if (response.ok()) return response;
      failure = response.status();
      current_ = (current_ + 1) % endpoints_.size();
      if (failure.code() == Code::kDeadlineExceeded || Passed(deadline)) break;
    }
    return Error(failure.code(), "etcd: ", failure.message());
  }

  const std::string prefix_;
  const Address self_;
  const int64_t lease_seconds_;
  const Clock::duration revoke_timeout_;
  RpcLoop loop_;
  std::vector<std::shared_ptr<Channel>> endpoints_;
  size_t current_ = 0;
  int64_t lease_ = 0;  // None.
};

}  // namespace

std::unique_ptr<Membership> MakeEtcdMembership(EtcdRegistration registration) {
  return std::make_unique<EtcdMembership>(std::move(registration));
}

}  // namespace kvtrie
