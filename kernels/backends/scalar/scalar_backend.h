#pragma once

#include "kernels/backends/backend.h"

namespace kvtrie {

// The slow and plain back end that defines the formats, and that the others are tested against.
const Backend& ScalarBackend();

}  // namespace kvtrie
