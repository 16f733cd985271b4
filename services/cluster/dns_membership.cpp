#include <future>
#include <set>
#include <thread>

#include "common/rpc/ip.h"
#include "services/cluster/membership.h"

namespace kvtrie {
namespace {

Result<std::vector<Address>> ResolveService(const Address& service) {
  const Result<std::vector<Ip>> ips = Ip::Resolve(service.host);
  KVTRIE_RETURN_IF_ERROR(ips.status());
  std::set<std::string> hosts;
  for (const Ip& ip : *ips) hosts.insert(ip.is_v6() ? Concat('[', ip.text(), ']') : ip.text());
  std::vector<Address> addresses;
  addresses.reserve(hosts.size());
  for (const std::string& each : hosts) addresses.push_back({each, service.port});
  return addresses;
}

class DnsMembership final : public Membership {
 public:
  explicit DnsMembership(Address service) : service_(std::move(service)) {}

  // getaddrinfo has no deadline and cannot be cancelled, so it gets a thread that nothing joins. There is never more
  // than one: a late answer goes to the next call.
  Result<std::vector<Address>> Refresh(Deadline deadline) override {
    if (!answer_.valid()) {
      std::packaged_task<Result<std::vector<Address>>(const Address&)> query(ResolveService);
      answer_ = query.get_future();
      std::thread(std::move(query), service_).detach();
    }
    if (answer_.wait_until(deadline) != std::future_status::ready) {
      return Error(Code::kDeadlineExceeded, "the resolver has not answered for ", service_.host);
    }
    return answer_.get();
  }

 private:
  Address service_;
  std::future<Result<std::vector<Address>>> answer_;
};

}  // namespace

std::unique_ptr<Membership> MakeDnsMembership(Address service) {
  return std::make_unique<DnsMembership>(std::move(service));
}

}  // namespace kvtrie
