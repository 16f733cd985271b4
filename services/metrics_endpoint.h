#pragma once

#include <prometheus/exposer.h>

#include "common/rpc/address.h"

namespace kvtrie {

// Serves `series` at /metrics, for as long as both live.
inline Result<std::unique_ptr<prometheus::Exposer>> ExposeMetrics(
    const std::string& listen, const std::weak_ptr<prometheus::Collectable>& series) {
  const Result<Address> address = ParseAddress(listen);
  if (!address.ok()) return Invalid("--metrics-listen: ", address.status().message());
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address->ToString());
    exposer->RegisterCollectable(series);
    return exposer;
  } catch (const std::exception& error) {
    return Invalid("cannot serve metrics on ", address->ToString(), ": ", error.what());
  }
}

}  // namespace kvtrie
