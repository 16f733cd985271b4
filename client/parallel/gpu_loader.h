#pragma once

#include "client/parallel/gpu_work.h"
#include "client/read/loader.h"

namespace kvtrie {

// Decodes in batches on the GPU, while the next frames arrive. A codec that the GPU cannot run decodes on the host.
// All must outlive the loaders.
LoaderMaker GpuLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work);

}  // namespace kvtrie
