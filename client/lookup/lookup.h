// Asks the cluster what it holds of some prompts, over all their cache groups.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/lookup/block_locations.h"
#include "client/lookup/fanout.h"
#include "client/types/requests.h"

namespace kvtrie {

// Which nodes hold what a lookup found.
struct Routes {
  BlockLocations full;
  BlockLocations windowed;
  std::map<uint32_t, PlacementRange> states;  // By length. That of the whole prompt is here even if it is not stored.
  bool arriving = false;                      // Hand-offs have counted as stored.
  Status error;                               // Set if nodes that did not answer may hold more.
  Status any_failure;                         // Of any node that was asked.
  std::shared_ptr<LeaseSet> leases;
};

// One for each prompt.
Task<std::vector<Findings>> Find(const PipelineContext& context, std::span<const PromptKeys* const> prompts,
                                 const LookupOptions& lookup_options, Deadline deadline);

Task<Findings> Find(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                    Deadline deadline);

// For a writer or a pin. It also tells the nodes which of their short links were this prompt's, so that the options
// apply to those segments too.
Task<Findings> Claim(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& lookup_options,
                     Deadline deadline);

// The same, and then the extensions have their say.
Task<Findings> ClaimWithExtensions(const PipelineContext& context, const PromptKeys& keys,
                                   const LookupOptions& lookup_options, Deadline deadline);

// Whether findings for this prompt, or for a longer one, say where to fetch it.
bool LeadsTo(const Findings& found, const PromptKeys& keys);

// Why a hit is short of its prompt, if it is.
Status ReasonForPrefix(uint32_t prefix, const KeyChain& keys, const Status& error = {});

}  // namespace kvtrie
