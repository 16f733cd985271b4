#pragma once

#include <utility>
#include <vector>

#include "client/lookup/node_client.h"
#include "common/base/fork.h"
#include "common/base/mutex.h"

namespace kvtrie {

// The leases of one lookup, which end with it. Any thread may call.
class LeaseSet {
 public:
  LeaseSet() = default;
  LeaseSet(const LeaseSet&) = delete;
  LeaseSet& operator=(const LeaseSet&) = delete;

  ~LeaseSet() {
    if (ForkedAfterFirstCall()) return;
    for (const auto& [node, lease] : leases_) {
      v1::ReleaseRequest request;
      request.add_leases(lease);
      node->Tell<v1::ReleaseResponse>(request);
    }
  }

  void Add(const SharedNode& node, uint64_t lease) {
    const MutexLock lock(mutex_);
    leases_.emplace_back(node, lease);
  }

 private:
  Mutex mutex_;
  std::vector<std::pair<SharedNode, uint64_t>> leases_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
