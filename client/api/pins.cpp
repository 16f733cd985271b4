#include "client/api/pins.h"

#include "client/lookup/lookup.h"

namespace kvtrie {
namespace {

uint64_t PinOf(const PromptKeys& keys) { return LinkHash()(keys.full.At(keys.full.size())); }

}  // namespace

Outcome PinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline) {
  const Findings found = SyncWait(
      ClaimWithExtensions(context, keys, {.purpose = v1::LookupRequest::PURPOSE_PIN, .pin = PinOf(keys)}, deadline));
  const Status& failure = found.routes->any_failure;
  return {.tokens = found.longest(),
          .reason = failure.ok() ? ReasonForPrefix(found.longest(), keys.full, found.routes->error) : failure};
}

// Every node is told, since a pin moves with its segments.
Outcome UnpinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline) {
  Outcome outcome = {.reason = SyncWait(LookupFanout::Greet(*context.router, deadline))};
  if (!outcome.reason.ok()) return outcome;
  // It brings the list of members up to date.
  outcome.tokens = SyncWait(Find(context, keys, {.purpose = v1::LookupRequest::PURPOSE_PEEK}, deadline)).longest();

  v1::ReleaseRequest request;
  request.add_pins(PinOf(keys));
  const std::shared_ptr<const Topology> topology = context.router->topology();
  std::vector<std::future<Result<v1::ReleaseResponse>>> answers;
  answers.reserve(topology->links.size());
  const Deadline until = std::min(deadline, After(context.router->lookup_timeout()));
  for (const SharedNode& node : topology->links)
    answers.push_back(node->channel().Ask<v1::ReleaseResponse>(request, until));
  for (auto& answer : answers) {
    if (const Status status = answer.get().status(); outcome.reason.ok()) outcome.reason = status;
  }
  return outcome;
}

}  // namespace kvtrie
