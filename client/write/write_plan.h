// Decides what a put sends, and to which nodes.
#pragma once

#include <vector>

#include "client/lookup/lookup.h"
#include "client/write/put_pipeline.h"

namespace kvtrie {

// All that it points to must outlive the segment writes that are planned for it.
struct PromptWrite {
  const FrameEncoder* encoder = nullptr;
  const PromptKeys* keys = nullptr;
  const PutRequest* request = nullptr;  // Valid, with its view numbered as the model is. Its prompt is not read.
  FrameSupply supply;
  std::span<const Part> parts;  // What it writes of each segment.
};

struct WritePlan {
  std::vector<SegmentWrite> segment_writes;
  Status unreachable;  // Set if the plan ends early, at a placement range whose owners are all gone.
};

// What the cluster lacks of the prompt, in the order of its tokens.
WritePlan PlanWrite(const PipelineContext& context, const PromptWrite& write, const Findings& found);

// Splits the blocks where the prompt would add one branch to very many.
std::vector<SegmentWrite> PlanSplitMarkers(const PromptKeys& keys, const Routes& routes);

}  // namespace kvtrie
