#include "client/extensions/near_duplicates/base_choice.h"

#include <map>

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/gather.h"
#include "kernels/format/residual.h"

namespace kvtrie::near {
namespace {

// The tokens of a range that still lack a base.
class Lack {
 public:
  explicit Lack(TokenRange range) : first_(range.begin), lacking_(range.size()) {}

  void Add(TokenRange range) { std::fill_n(lacking_.begin() + (range.begin - first_), range.size(), true); }

  // Takes the runs' tokens out, unless fewer than `fewest` of them are lacking.
  bool Fill(std::span<const SharedRun> runs, uint32_t fewest) {
    std::vector<uint32_t> filled;
    for (const SharedRun& run : runs) {
      for (uint32_t token = std::max(run.own, first_); token < run.range().end; ++token) {
        if (token - first_ < lacking_.size() && lacking_[token - first_]) filled.push_back(token - first_);
      }
    }
    if (filled.size() < fewest) return false;
    for (const uint32_t index : filled) lacking_[index] = false;
    return true;
  }

 private:
  uint32_t first_;
  std::vector<bool> lacking_;
};

// By address. A base that has been asked for and is of no use has no frames.
using Fetched = std::map<Bytes, std::vector<SharedBase>>;

std::vector<const Candidate*> Cover(std::span<const Candidate> candidates, Lack lack, const Fetched& fetched) {
  std::vector<const Candidate*> chosen;
  for (const Candidate& candidate : candidates) {
    const auto known = fetched.find(candidate.record.address);
    if (known != fetched.end() && known->second.empty()) continue;
    if (lack.Fill(candidate.shared.runs, kFewestSharedTokens)) chosen.push_back(&candidate);
  }
  return chosen;
}

// False if all had been asked for already.
bool FetchBases(const PipelineContext& context, std::span<const Candidate* const> chosen, size_t parts,
                Deadline deadline, Fetched& fetched) {
  Gathering gathering;
  std::vector<const SimilarityRecord*> records;
  for (const Candidate* candidate : chosen) {
    if (!fetched.try_emplace(candidate->record.address).second) continue;
    gathering.paths.push_back(*PathOf(candidate->record.address));
    records.push_back(&candidate->record);
  }
  gathering.take = [&](size_t path, ByteSpan frame) -> Result<bool> {
    const Result<SharedBase> base = OpenBase(frame);
    KVTRIE_RETURN_IF_ERROR(base.status());
    std::vector<SharedBase>& frames = fetched[records[path]->address];
    const auto same_part = [&base](const SharedBase& other) { return other->header.part == (*base)->header.part; };
    // The path also leads through the segments before it, and what it leads to may have been stored anew.
    if (*base && (*base)->header.range.begin == records[path]->begin &&
        (*base)->header.profile == records[path]->profile && std::ranges::none_of(frames, same_part)) {
      frames.push_back(*base);
    }
    return frames.size() == parts;
  };
  const Gathered gathered = Gather(context, gathering, deadline);
  Count(*context.counters->base_bytes, gathered.bytes);
  // The node has dropped such a segment, with its sound frames.
  for (size_t path = 0; path < records.size(); ++path) {
    if (gathered.statuses[path].code() == Code::kDamaged) fetched[records[path]->address].clear();
  }
  return !records.empty();
}

std::vector<residual::Stretch> StretchesOf(const Candidate& candidate, uint32_t end) {
  std::vector<residual::Stretch> stretches;
  auto described = candidate.record.ids.begin();
  for (const SharedRun& run : candidate.shared.runs) {
    if (run.own >= end) break;
    const auto first = candidate.record.ids.begin() + (run.stored - candidate.record.begin);
    stretches.push_back({{described, first}, {run.own, std::min(run.range().end, end)}});
    described = first + run.length;
  }
  return stretches;
}

}  // namespace

std::vector<Base> ChooseBases(const PipelineContext& context, std::span<SegmentWrite* const> segments,
                              Deadline deadline) {
  const SegmentWrite& first = *segments.front();
  const KeyChain& keys = *first.rows_of;
  const TokenRange range = {first.key.begin, segments.back()->key.range().end};
  Lack lack(range);
  for (const SegmentWrite* segment : segments) lack.Add(segment->key.range());

  Candidates candidates = FindCandidates(
      context, keys, range, Information::Estimate(keys.tokens(), SurroundingsOf(range, keys.size())), deadline);
  Count(*context.counters->base_bytes, candidates.bytes);
  std::erase_if(candidates.found, [&first](const Candidate& one) { return one.record.profile != first.key.profile; });

  Fetched fetched;
  std::vector<const Candidate*> chosen;
  do {
    chosen = Cover(candidates.found, lack, fetched);
  } while (FetchBases(context, chosen, first.pieces.size(), deadline, fetched));

  std::vector<Base> bases;
  bases.reserve(chosen.size());
  for (const Candidate* candidate : chosen) bases.push_back({*candidate, fetched[candidate->record.address]});
  return bases;
}

Referred Refer(std::span<const Base> bases, TokenRange range, const Part& part) {
  Referred referred;
  Lack lack(range);
  lack.Add(range);
  for (const auto& [candidate, frames] : bases) {
    const auto frame = std::ranges::find_if(frames, [&](const SharedBase& one) {
      return one->header.part == part && one->header.range == candidate.record.range();
    });
    if (frame == frames.end() || !lack.Fill(candidate.shared.runs, 1)) continue;
    referred.frames.push_back(*frame);
    referred.references.push_back(
        {BaseName{(*frame)->checksum, candidate.record.address}.Serialise(), StretchesOf(candidate, range.end)});
    referred.candidates.push_back(&candidate);
    if (referred.frames.size() == residual::kMaxBases) break;
  }
  return referred;
}

}  // namespace kvtrie::near
