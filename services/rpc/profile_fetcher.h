#pragma once

#include <thread>

#include "services/cluster/membership_view.h"

namespace kvtrie {

// Fetches from the other nodes the published profiles that this one lacks, so that every node has them all.
class ProfileFetcher {
 public:
  ProfileFetcher(CacheStore& store, MembershipView& membership_view);

 private:
  void Run(const std::stop_token& stop);
  Status Fetch(const Publications::ProfileOfTenant& wanted, const std::stop_token& stop);

  CacheStore* store_;
  MembershipView* membership_view_;
  std::jthread thread_;
};

}  // namespace kvtrie
