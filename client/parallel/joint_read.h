#pragma once

#include "client/parallel/gpu_work.h"
#include "client/read/reader.h"

namespace kvtrie {

// Whether every rank would otherwise fetch the same frames.
bool ReadsJointly(const PipelineContext& context, const GpuWork& work);

// As ReadRows, but it blocks. Each rank fetches every so many blocks. At a step the ranks gather those frames on their
// GPUs, each decodes its own heads, and all end at the same token.
Outcome ReadRowsJointly(const PipelineContext& context, const RowRead& read, const KvView& destination, GpuWork& work,
                        Deadline deadline);

}  // namespace kvtrie
