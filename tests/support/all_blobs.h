#pragma once

#include "services/storage/tier.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

// With their sizes.
inline std::map<BlobKey, uint64_t> AllBlobsOf(const Tier& tier) {
  std::map<BlobKey, uint64_t> all;
  for (auto some = Must(tier.List(kNoEntry)); !some.empty(); some = Must(tier.List(all.rbegin()->first.entry + 1)))
    all.merge(some);
  return all;
}

}  // namespace kvtrie::test
