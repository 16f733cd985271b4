#pragma once

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/lookup/block_locations.h"
#include "client/read/loader.h"
#include "client/types/requests.h"

namespace kvtrie {

struct RowRead {
  CacheGroup cache_group;
  const BlockLocations* locations = nullptr;
  TokenRange range;  // From a block boundary, and inside the block locations's prefix.
  LoaderMaker make_loader;
  size_t streams = 1;                   // As in FetchJob.
  std::shared_ptr<FrameMemory> memory;  // For loaders that decode on a GPU.
  bool arriving = false;
  bool jointly = false;  // It takes all heads of only this rank's turn of the blocks, and counts the others as loaded.
  std::stop_token stop;
  std::optional<Part> only;  // Of the client's share, in the cache group. Frames that hold more are loaded whole.
  std::function<void(const Part&)>
      on_frame;  // Unless it is empty, it hears of each frame that is loaded, on any thread.
};

// Fetches rows for a loader, which decodes frames while the next ones arrive. It trusts the nodes for nothing: a token
// counts only once verified frames have covered all of the client's layers and heads. The outcome's tokens are the end
// of what was loaded, which may be up to a link past the range.
Task<Outcome> ReadRows(const PipelineContext& context, const RowRead& read, Deadline deadline);

}  // namespace kvtrie
