#pragma once

#include <thread>

#include "services/cluster/membership_view.h"

namespace kvtrie {

// Has all nodes evict by one model. At even intervals, each node asks the same few members what they have learned,
// and follows the mean.
class ModelMerger {
 public:
  ModelMerger(CacheStore& store, MembershipView& membership_view);

  static v1::LearnedResponse Answer(CacheStore& store, const v1::LearnedRequest& request);

 private:
  void Run(const std::stop_token& stop);
  void Merge(const v1::LearnedRequest& request, const std::stop_token& stop);

  CacheStore* store_;
  MembershipView* membership_view_;
  std::jthread thread_;
};

}  // namespace kvtrie
