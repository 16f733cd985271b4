#pragma once

#include "client/parallel/gpu_work.h"
#include "client/read/reader.h"

namespace kvtrie {

// Decodes in batches on the GPU, while the next frames arrive. A codec that the GPU cannot run decodes on the host.
// All must outlive the loaders.
LoaderMaker GpuLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination, GpuWork& work);

// The fetches at once that a read is worth: as many as can each fill a batch. One thread receives and checks less than
// a GPU decodes.
size_t StreamsToGpu(const PipelineContext& context, const RowRead& read);

}  // namespace kvtrie
