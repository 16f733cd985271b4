#include "client/extensions/near_duplicates/nearest.h"

#include <cmath>
#include <map>
#include <set>

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/candidates.h"
#include "client/extensions/near_duplicates/gather.h"
#include "client/lookup/lookup.h"
#include "common/rpc/wire.h"

namespace kvtrie::near {
namespace {

Status CheckNearest(const NearestRequest& request, uint32_t tokens) {
  if (request.count == 0 || request.count > NearestRequest::kMaxCount)
    return Invalid("the count of neighbours is from 1 to ", NearestRequest::kMaxCount, ", not ", request.count);
  if (!request.surprisals.empty() && request.surprisals.size() != tokens)
    return Invalid("the prompt has ", tokens, " tokens, but there are ", request.surprisals.size(), " probabilities");
  if (!std::ranges::all_of(request.surprisals, [](float bits) { return std::isfinite(bits) && bits >= 0; }))
    return Invalid("the probability of each token must be above 0 and at most 1");
  return {};
}

// The full links before `longest` from which a branch goes on beside the prompt's own, deepest first. A node says that
// only where a path stops matching, so each link is asked about with a next one that no prompt has.
std::vector<uint32_t> ForksBefore(const PipelineContext& context, const KeyChain& keys, const BlockLocations& locations,
                                  uint32_t longest, Deadline deadline, Status& error) {
  std::vector<BlockPath> paths;
  for (size_t left = locations.placements.size(); left > 0 && paths.size() < kMaxPaths; --left) {
    const PlacementRange& placement = locations.placements[left - 1];
    for (uint32_t end = placement.range.end / kLinkTokens * kLinkTokens; end > placement.range.begin;
         end -= kLinkTokens) {
      if (end < longest && end % kBlockTokens != 0) paths.push_back(placement.PathTo(keys, end).CutAt(end + 1, {}));
    }
  }
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context.router, paths, Peek(), deadline));
  std::vector<uint32_t> forks;
  for (size_t index = 0; index < paths.size(); ++index) {
    const uint32_t end = paths[index].range.end - 1;
    if (error.ok()) error = fanout.ErrorAt(index);
    const auto sees_fork = [&](const LookupFanout::ReplicaResult& replica_result) {
      const BlockMatch* match = fanout.MatchOf(replica_result);
      return match != nullptr && match->end == end && match->branches > 1;
    };
    if (std::ranges::any_of(fanout.ReplicaResultsOf(index), sees_fork)) forks.push_back(end);
  }
  return forks;
}

// A stored segment that is not the prompt's own.
struct Piece {
  Link parent{};
  BlockPath path;
  std::vector<SharedRun> runs;
};

// By their last links.
std::map<Link, Piece> FindPieces(const PipelineContext& context, const KeyChain& keys, const Information& information,
                                 Deadline deadline, Status& error) {
  std::map<Link, Piece> pieces;
  std::map<Link, double> most_bits;
  for (uint32_t begin = 0; begin < keys.size() && error.code() != Code::kDeadlineExceeded; begin += kSearchTokens) {
    const TokenRange range = {begin, std::min(begin + kSearchTokens, keys.size())};
    Candidates candidates = FindCandidates(context, keys, range, information, deadline);
    if (!candidates.error.ok()) error = candidates.error;
    for (Candidate& candidate : candidates.found) {
      const SimilarityRecord& record = candidate.record;
      if (record.range().end <= keys.size() && keys.At(record.range().end) == record.last) continue;
      if (pieces.contains(record.last) && most_bits[record.last] >= candidate.shared.bits) continue;
      most_bits[record.last] = candidate.shared.bits;
      pieces[record.last] = {record.parent, *PathOf(record.address), std::move(candidate.shared.runs)};
    }
  }

  std::vector<BlockPath> paths;
  paths.reserve(pieces.size());
  for (const auto& [last, piece] : pieces) paths.push_back(piece.path);
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context.router, paths, Peek(), deadline));
  auto piece = pieces.begin();
  for (size_t index = 0; index < paths.size(); ++index) {
    const Status presence = PresenceOf(fanout.PlacementRangeAt(index, paths[index]), paths[index]);
    if (error.ok() && !IsGone(presence)) error = presence;
    piece = presence.ok() ? std::next(piece) : pieces.erase(piece);
  }
  return pieces;
}

// In the prompt's order, with each of its tokens once, and with the runs that a segment's end has cut joined again.
std::vector<SharedRun> Joined(std::vector<SharedRun> runs) {
  std::ranges::sort(runs, {}, [](const SharedRun& run) { return std::pair(run.own, -int64_t{run.length}); });
  std::vector<SharedRun> joined;
  for (SharedRun run : runs) {
    const uint32_t covered = joined.empty() ? 0 : joined.back().range().end;
    if (run.range().end <= covered) continue;
    const uint32_t skipped = std::max(covered, run.own) - run.own;
    run = {run.own + skipped, run.stored + skipped, run.length - skipped};
    if (!joined.empty() && run.own == covered && run.stored == joined.back().stored + joined.back().length) {
      joined.back().length += run.length;
    } else {
      joined.push_back(run);
    }
  }
  return joined;
}

// One for each piece that no other continues, with all those before it.
std::vector<Neighbour> Chain(const std::map<Link, Piece>& pieces, const Information& information) {
  std::set<Link> continued;
  for (const auto& [last, piece] : pieces) continued.insert(piece.parent);
  std::vector<Neighbour> neighbours;
  for (auto tail = pieces.begin(); tail != pieces.end(); ++tail) {
    if (continued.contains(tail->first)) continue;
    std::vector<SharedRun> runs;
    // Similarity records are the writers' word, so they might form a ring.
    auto piece = tail;
    for (size_t left = pieces.size(); left > 0 && piece != pieces.end(); --left) {
      runs.insert(runs.end(), piece->second.runs.begin(), piece->second.runs.end());
      piece = pieces.find(piece->second.parent);
    }
    neighbours.push_back(information.Weigh(Joined(std::move(runs))));
  }
  std::ranges::stable_sort(neighbours, std::greater(), &Neighbour::bits);
  return neighbours;
}

}  // namespace

Result<Nearness> FindNearest(const PipelineContext& context, const PromptKeys& keys, const NearestRequest& request,
                             Deadline deadline) {
  const KeyChain& full = keys.full;
  KVTRIE_RETURN_IF_ERROR(CheckNearest(request, full.size()));
  const Information information = request.surprisals.empty() ? Information::Estimate(full.tokens(), {0, full.size()})
                                                             : Information(request.surprisals, 0);
  const Findings found = SyncWait(Find(context, keys, Peek(), deadline));
  Nearness nearness = {.bits = information.Of({0, full.size()}), .trouble = found.routes->error};

  const bool by_window = context.geometry->full_layers() == 0 && keys.windowed;
  const KeyChain& rows = by_window ? *keys.windowed : full;
  if (const uint32_t longest = found.longest(); longest > 0) {
    std::vector<uint32_t> lengths = ForksBefore(context, rows, by_window ? found.routes->windowed : found.routes->full,
                                                longest, deadline, nearness.trouble);
    lengths.insert(lengths.begin(), longest);
    for (const uint32_t length : lengths) nearness.prefixes.push_back(information.Weigh({{0, 0, length}}));
  }
  nearness.near_duplicates = Chain(FindPieces(context, rows, information, deadline, nearness.trouble), information);
  for (std::vector<Neighbour>* list : {&nearness.prefixes, &nearness.near_duplicates})
    list->resize(std::min<size_t>(list->size(), request.count));
  return nearness;
}

}  // namespace kvtrie::near
