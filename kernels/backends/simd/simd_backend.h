#pragma once

#include <vector>

#include "kernels/backends/backend.h"

namespace kvtrie {

// One back end for each instruction set that this CPU has, widest first.
std::vector<const Backend*> SimdBackends();

}  // namespace kvtrie
