#pragma once

#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

// As Accelerator::Check.
Status CheckView(const KvView& view, const AcceleratorOptions& rank);

}  // namespace kvtrie::cuda
