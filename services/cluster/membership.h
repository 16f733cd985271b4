// Where a node learns the addresses of the others. It probes them itself to find out who is there.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/base/deadline.h"
#include "common/rpc/address.h"

namespace kvtrie {

// One thread calls it, a few times in each member timeout. Destroying it takes the node off the list, if it can.
class Membership {
 public:
  Membership() = default;
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  virtual ~Membership() = default;

  // Keeps this node listed, and returns every address once, its own included. After a failure the last list stands.
  virtual Result<std::vector<Address>> Refresh(Deadline deadline) = 0;
};

std::unique_ptr<Membership> MakeStaticMembership(std::vector<Address> nodes);

// Every address that the name has, with its port. A Kubernetes headless Service gives one for each pod.
std::unique_ptr<Membership> MakeDnsMembership(Address service);

struct EtcdRegistration {
  std::vector<Address> endpoints;
  std::string cluster;
  Address self;
  Clock::duration lease{};  // A node that has not refreshed for this long leaves the list.
  Clock::duration revoke_timeout = std::chrono::seconds(1);  // Past this, a node that stops leaves its lease to expire.
};

std::unique_ptr<Membership> MakeEtcdMembership(EtcdRegistration registration);

}  // namespace kvtrie
