#pragma once

#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

// As Accelerator::Check, for a valid view of the rank's own layers and heads, or of the first of those layers.
Status CheckView(const KvView& view, const AcceleratorOptions& rank);

}  // namespace kvtrie::cuda
