// The definition of TurboOps. The SIMD back end leaves it vectors that are too short.
#pragma once

#include "kernels/backends/turbo_ops.h"

namespace kvtrie::scalar {

const TurboOps& ReferenceTurboOps();

}  // namespace kvtrie::scalar
