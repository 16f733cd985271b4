#pragma once

#include "client/read/layer_progress.h"
#include "client/read/reader.h"

namespace kvtrie {

// As ReadRows, but with a fetch for each run of layers, which it then releases. `loaders_into` takes the place of the
// read's own loaders, and the view that it is given outlives them.
Task<Outcome> ReadRowsLayerwise(const PipelineContext& context, RowRead read, const KvView& destination,
                                std::function<LoaderMaker(const KvView&)> loaders_into, LayerProgress& progress,
                                Deadline deadline);

}  // namespace kvtrie
