// Learned, as nodes exchange it and a data folder keeps it.
#pragma once

#include <optional>

#include "kvtrie/v1/cluster.pb.h"
#include "services/eviction/learned.h"

namespace kvtrie {

void ToWire(const Learned& learned, v1::EvictionModel& wire);

// Empty if it has other traits than this release, or a number that no policy could have learned.
std::optional<Learned> FromWire(const v1::EvictionModel& wire);

}  // namespace kvtrie
