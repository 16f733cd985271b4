#include "client/lookup/explain.h"

#include <algorithm>
#include <cmath>
#include <future>

#include "client/lookup/lookup.h"
#include "common/keys/model_label.h"
#include "common/keys/state_key.h"

namespace kvtrie {
namespace {

// What all nodes together know of the place where a hit ends.
struct Testimony {
  v1::Fate fate = v1::FATE_UNKNOWN;
  double seconds_ago = 0;
  bool knows_root = false;
  bool goes_on = false;  // In some other prompt.
  std::vector<v1::Model> models;
  Status silence;  // Of any node.
  bool any_answered = false;

  void Add(const v1::ExplainResponse& answer) {
    any_answered = true;
    // A write that is still arriving has no age, so it wins.
    if (answer.fate() != v1::FATE_UNKNOWN && (fate == v1::FATE_UNKNOWN || answer.seconds_ago() < seconds_ago)) {
      fate = answer.fate();
      seconds_ago = answer.seconds_ago();
    }
    knows_root = knows_root || answer.knows_root();
    goes_on = goes_on || answer.branches() > 0;
    // The descriptions of servers have a label without fields.
    std::ranges::copy_if(answer.models(), std::back_inserter(models), &v1::Model::fields_size);
  }
};

v1::ExplainRequest AskingAfter(const KeyChain& keys, uint32_t hit) {
  const uint32_t full = hit / kLinkTokens * kLinkTokens;
  v1::ExplainRequest request;
  request.set_root(std::string(AsText(keys.At(0))));
  request.set_last_hit(std::string(AsText(keys.At(full))));
  for (uint32_t end = hit + 1; end <= std::min(full + kLinkTokens, keys.size()); ++end) {
    request.mutable_next()->append(AsText(keys.At(end)));
  }
  return request;
}

// Every node is asked, since other roots and other branches are placed elsewhere.
Testimony Canvass(Router& router, const v1::ExplainRequest& request, Deadline deadline) {
  const std::shared_ptr<const Topology> topology = router.topology();
  const Deadline until = std::min(deadline, After(router.lookup_timeout()));
  std::vector<std::future<Result<v1::ExplainResponse>>> answers;
  answers.reserve(topology->links.size());
  for (const SharedNode& node : topology->links) {
    answers.push_back(node->channel().Ask<v1::ExplainResponse>(request, until));
  }
  Testimony testimony;
  for (auto& pending : answers) {
    const Result<v1::ExplainResponse> answer = pending.get();
    if (answer.ok()) testimony.Add(*answer);
    if (!answer.ok()) testimony.silence = answer.status();
  }
  return testimony;
}

template <typename... Pieces>
Explanation Because(MissCause cause, const Pieces&... pieces) {
  return {.cause = cause, .text = Concat(pieces...)};
}

std::optional<Explanation> FateOf(const Testimony& testimony) {
  const std::string ago = Concat(' ', std::llround(testimony.seconds_ago), " s ago");
  switch (testimony.fate) {
    case v1::FATE_ARRIVING:
      return Because(MissCause::kLate, "What follows is still being written.");
    case v1::FATE_ABANDONED:
      return Because(MissCause::kAbandoned, "The write of what follows was cut off or refused", ago, '.');
    case v1::FATE_EVICTED:
      return Because(MissCause::kEvicted, "What follows was evicted", ago, ", to make room.");
    case v1::FATE_EXPIRED:
      return Because(MissCause::kExpired, "What follows outlived its time to live", ago, '.');
    case v1::FATE_DROPPED:
      return Because(MissCause::kDropped, "What follows was dropped", ago, ", by `kvtrie drop` or a hint.");
    case v1::FATE_DAMAGED:
      return Because(MissCause::kDamaged, "What follows was found damaged", ago, ". The next put stores it anew.");
    default:
      return std::nullopt;
  }
}

// The stored model that is most like ours without being it, and how it differs. No fields if there is none.
Explanation NearestOther(const v1::Model& ours, std::span<const v1::Model> stored) {
  Explanation nearest = {.cause = MissCause::kRoot};
  for (const v1::Model& theirs : stored) {
    Explanation other = Because(MissCause::kRoot, "The nearest stored model, ", ModelId(theirs));
    if (!theirs.name().empty()) other.text += " (" + theirs.name() + ')';
    for (const v1::Model::Field& field : ours.fields()) {
      const std::string value = FieldOf(theirs, field.name());
      if (value == field.value()) continue;
      other.text += Concat(other.fields.empty() ? ", differs in " : " and in ", field.name(), " (", value, " there, ",
                           field.value(), " here)");
      other.fields.push_back(field.name());
    }
    other.text += '.';
    const auto distance = [](const Explanation& one) {
      return std::tuple(one.fields.empty(), std::ranges::count(one.fields, "weights"), one.fields.size());
    };
    if (distance(other) < distance(nearest)) nearest = std::move(other);
  }
  return nearest;
}

// The writer may have meant the same model, and chosen another quality or dtype.
Explanation WithKin(Explanation explanation, const v1::Model& ours, const Testimony& testimony) {
  const Explanation kin = NearestOther(ours, testimony.models);
  if (!kin.fields.empty() && std::ranges::count(kin.fields, "weights") == 0) explanation.text += ' ' + kin.text;
  return explanation;
}

Explanation ExplainUnknownRoot(const v1::Model& ours, const Testimony& testimony) {
  if (testimony.models.empty()) return Because(MissCause::kNeverStored, "The cluster holds nothing of any model.");
  if (std::ranges::count(testimony.models, ModelId(ours), ModelId) > 0) {
    return WithKin(Because(MissCause::kSalt, "This model has prompts stored, but none under this salt and adapter."),
                   ours, testimony);
  }
  Explanation nearest = NearestOther(ours, testimony.models);
  nearest.text.insert(0, "Nothing is stored under this root. ");
  return nearest;
}

Explanation ExplainRows(const v1::Model& ours, const KeyChain& keys, const BlockLocations& locations,
                        const Testimony& testimony) {
  const uint32_t hit = locations.prefix;
  if (hit == 0 && !testimony.knows_root) return ExplainUnknownRoot(ours, testimony);
  // Only the node that matched the placement range knows of a segment that goes on through the end of the hit.
  const auto parts_here = [hit](const PlacementRange& placement) {
    return placement.range.end == hit && placement.branches > 0;
  };
  if (hit % kLinkTokens != 0 || !(testimony.goes_on || std::ranges::any_of(locations.placements, parts_here))) {
    return Because(MissCause::kNeverStored,
                   "A stored prompt ends there. The rest was never stored, or went too long ago to tell.");
  }
  const uint32_t end = std::min(hit + kLinkTokens, keys.size());
  Explanation parted =
      Because(MissCause::kTokens, "Stored prompts part from this one in tokens ", hit, " to ", end - 1,
              end % kLinkTokens == 0 ? "" : ", or go on past its end, which lies between two links", '.');
  return hit == 0 ? WithKin(std::move(parted), ours, testimony) : parted;
}

Explanation ExplainMiss(const PipelineContext& context, const PromptKeys& keys, const Findings& found,
                        Deadline deadline) {
  if (const Status& error = found.routes->error; !error.ok()) {
    return Because(MissCause::kUnreachable, "No node that would hold what follows has answered: ", error.message());
  }
  const bool lacks_rows = found.longest() == found.full_rows;
  v1::ExplainRequest request = AskingAfter(keys.full, found.longest());
  if (!lacks_rows && keys.windowed && found.longest() == found.windowed_rows && found.windowed_rows > 0) {
    request = AskingAfter(*keys.windowed, found.windowed_rows);
  } else if (!lacks_rows) {
    request = AskingAfter(StateKey(keys.full, context.state_format, found.full_rows), 0);
  }
  const Testimony testimony = Canvass(*context.router, request, deadline);
  if (!testimony.any_answered)
    return Because(MissCause::kUnreachable, "No node has said why: ", testimony.silence.message());
  v1::Model label = context.label;
  if (!keys.weights_label.empty()) SetField(label, "weights", keys.weights_label);
  std::optional<Explanation> explanation = FateOf(testimony);
  if (!explanation && lacks_rows) explanation = ExplainRows(label, keys.full, found.routes->full, testimony);
  if (!explanation) {
    explanation = WithKin(Because(MissCause::kState, "The windowed or recurrent layers have no state stored after ",
                                  found.full_rows, " tokens: they resume only where a stored prompt ended."),
                          label, testimony);
  }
  if (!testimony.silence.ok()) explanation->text += " Not every node has answered: " + testimony.silence.message();
  return *std::move(explanation);
}

}  // namespace

Explanation ExplainPrompt(const PipelineContext& context, const PromptKeys& keys, Deadline deadline) {
  const Findings found = SyncWait(Find(context, keys, {.purpose = v1::LookupRequest::PURPOSE_PEEK}, deadline));
  Explanation explanation =
      found.longest() < keys.full.size()
          ? ExplainMiss(context, keys, found, deadline)
          : Because(MissCause::kNone, "A read that missed came before the write had ended, or ran out of time.");
  explanation.tokens = found.longest();
  // Much of it came from nodes and other writers.
  explanation.text =
      Printable(Concat(explanation.tokens, " of ", keys.full.size(), " tokens are stored. ", explanation.text));
  return explanation;
}

}  // namespace kvtrie
