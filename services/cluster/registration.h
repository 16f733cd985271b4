// Turns an operator's settings into a node's place in a cluster.
#pragma once

#include <memory>
#include <string>

#include "services/cluster/membership.h"
#include "services/settings.h"

namespace kvtrie {

struct Registration {
  std::unique_ptr<Membership> membership;
  std::string address;  // Empty if the node has to find itself by probing.
};

// Fails for settings that make no cluster. It needs nothing to be running.
Status CheckClusterSettings(const NodeSettings& settings);

// The settings must have passed, and must not be those of a node that is alone. `port` is the one that it got.
Registration Register(const NodeSettings& settings, uint16_t port);

}  // namespace kvtrie
