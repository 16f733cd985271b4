#include "client/api/pins.h"

#include "client/lookup/lookup.h"

namespace kvtrie {
namespace {

uint64_t PinOf(const PromptKeys& keys) { return LinkHash()(keys.full.At(keys.full.size())); }

// Every node is told, since a pin moves with its segments. Returns the highest shared end.
Result<uint32_t> ReleaseEverywhere(Router& router, const v1::ReleaseRequest& request, Deadline deadline) {
  const std::shared_ptr<const Topology> topology = router.topology();
  std::vector<std::future<Result<v1::ReleaseResponse>>> answers;
  answers.reserve(topology->links.size());
  const Deadline until = std::min(deadline, After(router.lookup_timeout()));
  for (const SharedNode& node : topology->links)
    answers.push_back(node->channel().Ask<v1::ReleaseResponse>(request, until));
  Status first_failure;
  uint32_t shared_end = 0;
  for (auto& pending : answers) {
    const Result<v1::ReleaseResponse> answer = pending.get();
    if (answer.ok()) shared_end = std::max(shared_end, answer->shared_end());
    if (first_failure.ok()) first_failure = answer.status();
  }
  KVTRIE_RETURN_IF_ERROR(first_failure);
  return shared_end;
}

}  // namespace

Outcome PinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline) {
  return HoldPrompt(context, keys, {.name = PinOf(keys)}, deadline);
}

Outcome UnpinPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline) {
  Outcome outcome = {.reason = SyncWait(LookupFanout::Greet(*context.router, deadline))};
  if (!outcome.reason.ok()) return outcome;
  outcome.tokens = SyncWait(Find(context, keys, {.purpose = v1::LookupRequest::PURPOSE_PEEK}, deadline)).longest();
  outcome.reason = EndHoldOnNodes(context, PinOf(keys), HoldEnd::kUnpin, deadline);
  return outcome;
}

Outcome HoldPrompt(const PipelineContext& context, const PromptKeys& keys, const HoldTerms& terms, Deadline deadline) {
  LookupOptions options = {.purpose = v1::LookupRequest::PURPOSE_PIN, .pin = terms.name};
  v1::Retention retention;
  if (terms.duration.count() > 0) {
    retention.set_name(terms.name);
    retention.set_milliseconds(static_cast<uint64_t>(terms.duration.count()));
    retention.set_own_from(terms.own_from);
    options.retention = &retention;
  }
  // The bases of near-duplicates are other prompts, of which a retention must own nothing.
  const auto claim = options.retention != nullptr ? Claim : ClaimWithExtensions;
  const Findings found = SyncWait(claim(context, keys, options, deadline));
  const Status& failure = found.routes->any_failure;
  return {.tokens = found.longest(),
          .reason = failure.ok() ? ReasonForPrefix(found.longest(), keys.full, found.routes->error) : failure};
}

Status EndHoldOnNodes(const PipelineContext& context, uint64_t name, HoldEnd end, Deadline deadline) {
  Router& router = *context.router;
  KVTRIE_RETURN_IF_ERROR(SyncWait(LookupFanout::Greet(router, deadline)));
  // Any lookup brings the list of members up to date.
  Link anywhere{};
  std::ranges::copy(BytesOf(std::span(&name, 1)), anywhere.begin());
  const std::array paths = {BlockPath{{0, 0}, anywhere, anywhere}};
  SyncWait(LookupFanout::Take(router, paths, {.purpose = v1::LookupRequest::PURPOSE_PEEK}, deadline));

  v1::ReleaseRequest request;
  if (end == HoldEnd::kUnpin) {
    request.add_pins(name);
    return ReleaseEverywhere(router, request, deadline).status();
  }
  v1::RetentionEnd& ending = *request.mutable_retention();
  ending.set_name(name);
  Result<uint32_t> shared_end = 0U;
  if (end == HoldEnd::kInvalidate) {
    ending.set_step(v1::RetentionEnd::STEP_ASK);
    shared_end = ReleaseEverywhere(router, request, deadline);
  }
  // A node that has not answered may know of a prompt that shares it all.
  const bool removes = end == HoldEnd::kInvalidate && shared_end.ok();
  ending.set_step(removes ? v1::RetentionEnd::STEP_INVALIDATE : v1::RetentionEnd::STEP_RELEASE);
  if (removes) ending.set_shared_end(*shared_end);
  KVTRIE_RETURN_IF_ERROR(ReleaseEverywhere(router, request, deadline).status());
  return shared_end.status();
}

}  // namespace kvtrie
