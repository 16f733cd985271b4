// Which back ends this CPU can run.
#pragma once

#include <string_view>
#include <vector>

#include "common/base/result.h"
#include "kernels/backends/backend.h"

namespace kvtrie {

// Fastest first. The last is always the scalar one.
std::vector<const Backend*> AvailableBackends();

// The back end of that name, or the fastest for an empty one.
Result<const Backend*> ChooseBackend(std::string_view name);

}  // namespace kvtrie
