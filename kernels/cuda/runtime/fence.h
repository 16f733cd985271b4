#pragma once

#include <memory>

#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

// As Accelerator::Mark.
Result<std::shared_ptr<const Fence>> MarkStream(int ordinal, void* stream);

}  // namespace kvtrie::cuda
