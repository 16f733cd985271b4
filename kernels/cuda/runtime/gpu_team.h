#pragma once

#include "kernels/cuda/runtime/resources.h"

namespace kvtrie::cuda {

struct TeamParts {
  std::shared_ptr<Collective> collective;
  std::unique_ptr<Lane> lane;  // Its own, so that a rank never keeps the others waiting for one.
  const AcceleratorOptions* rank = nullptr;
  Resources* resources = nullptr;
  Clock::duration timeout{};
};

// The ranks meet once, to learn the least memory that any has.
Result<std::unique_ptr<Team>> FormTeam(TeamParts parts, Deadline deadline);

}  // namespace kvtrie::cuda
