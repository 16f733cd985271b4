#pragma once

#include "services/storage/tier.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

// With their sizes.
inline std::map<BlobKey, uint64_t> AllBlobsOf(Tier& tier) {
  std::map<BlobKey, uint64_t> all;
  for (auto some = Must(tier.List(kNoEntry)); !some.empty(); some = Must(tier.List(some.rbegin()->first + 1))) {
    for (const auto& [entry, listed] : some) {
      for (const auto& [index, size] : listed.sizes) all[{entry, index}] = size;
    }
  }
  return all;
}

}  // namespace kvtrie::test
