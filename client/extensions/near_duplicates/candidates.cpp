#include "client/extensions/near_duplicates/candidates.h"

#include <map>

#include "client/extensions/near_duplicates/alignment.h"
#include "client/extensions/near_duplicates/gather.h"

namespace kvtrie::near {
namespace {

// A segment that has one of the range's tokens may have its MinHash keys this far away.
constexpr uint32_t kSoughtAround = kBlockTokens;

// And the rest of its text this far from a MinHash key, with room for insertions.
constexpr uint32_t kAlignedAround = kBlockTokens * 3 / 2;

constexpr size_t kNewestPerMinHash = 16;
constexpr size_t kSimilarityRecordsPerBlock = 6;

TokenRange Widened(TokenRange range, uint32_t by, uint32_t most) {
  return {range.begin - std::min(range.begin, by), std::min(range.end + by, most)};
}

// A similarity record that MinHash keys near one place of the prompt lead to.
struct Lead {
  Link name{};
  uint32_t place = 0;
  size_t age = 0;  // Its place in the first listing.
  std::vector<BlockPath> notes;
};

std::vector<Lead> LeadsIn(const LookupFanout& fanout, std::span<const MinHashKey> min_hashes) {
  std::vector<Lead> leads;
  std::map<Link, size_t> latest;
  for (size_t index = 0; index < min_hashes.size(); ++index) {
    const auto [place, key] = min_hashes[index];
    for (const LookupFanout::ReplicaResult& replica_result : fanout.ReplicaResultsOf(index)) {
      const BlockMatch* match = fanout.MatchOf(replica_result);
      for (size_t age = 0; match != nullptr && age < std::min(match->short_links.size(), kNewestPerMinHash); ++age) {
        const Link& name = match->short_links[age].link;
        const auto [known, is_new] = latest.try_emplace(name);
        if (is_new || place > leads[known->second].place + kAlignedAround) {
          known->second = leads.size();
          leads.push_back({name, place, age, {SimilarityRecordPath(name)}});
        }
        std::vector<BlockPath>& notes = leads[known->second].notes;
        if (std::ranges::find(notes, key, &BlockPath::placement_key) == notes.end())
          notes.push_back(MinHashPath(key, name));
      }
    }
  }
  return leads;
}

// In each block, those with the most MinHash keys, and of those the newest.
void KeepLikeliest(std::vector<Lead>& leads) {
  std::ranges::stable_sort(leads, {}, [](const Lead& lead) { return std::pair(-std::ssize(lead.notes), lead.age); });
  std::map<uint32_t, size_t> kept;
  std::vector<Lead> likeliest;
  for (Lead& lead : leads) {
    if (kept[lead.place / kBlockTokens]++ < kSimilarityRecordsPerBlock) likeliest.push_back(std::move(lead));
  }
  leads = std::move(likeliest);
}

}  // namespace

TokenRange SurroundingsOf(TokenRange range, uint32_t prompt_tokens) {
  return Widened(range, kSoughtAround + kMinHashReach + kAlignedAround, prompt_tokens);
}

Candidates FindCandidates(const PipelineContext& context, const KeyChain& keys, TokenRange range,
                          const Information& information, Deadline deadline) {
  const std::vector<MinHashKey> min_hashes = MinHashesToSeek(keys, Widened(range, kSoughtAround, keys.size()));
  std::vector<BlockPath> listings(min_hashes.size());
  std::ranges::transform(min_hashes, listings.begin(), SimilarityRecordsAt, &MinHashKey::key);
  const LookupFanout fanout = SyncWait(LookupFanout::Take(*context.router, listings, Peek(), deadline));
  Candidates candidates;
  for (size_t index = 0; index < listings.size() && candidates.error.ok(); ++index)
    candidates.error = fanout.ErrorAt(index);
  std::vector<Lead> leads = LeadsIn(fanout, min_hashes);
  KeepLikeliest(leads);

  Gathering gathering;
  std::map<Link, std::optional<SimilarityRecord>> records;
  for (const Lead& lead : leads) {
    if (records.try_emplace(lead.name).second) gathering.paths.push_back(SimilarityRecordPath(lead.name));
  }
  gathering.take = [&](size_t path, ByteSpan frame) -> Result<bool> {
    const Link& name = gathering.paths[path].placement_key;
    Result<SimilarityRecord> record = SimilarityRecord::Parse(frame, name);
    KVTRIE_RETURN_IF_ERROR(record.status());
    records[name] = *std::move(record);
    return true;
  };
  const Gathered gathered = Gather(context, gathering, deadline);
  candidates.bytes = gathered.bytes;
  for (const Status& status : gathered.statuses) {
    if (candidates.error.ok() && !IsGone(status)) candidates.error = status;
  }

  for (Lead& lead : leads) {
    const std::optional<SimilarityRecord>& record = records[lead.name];
    if (!record) continue;
    const TokenRange around = Widened({lead.place, lead.place}, kAlignedAround, keys.size());
    Neighbour shared = information.Weigh(
        Align({around.begin, keys.tokens().subspan(around.begin, around.size())}, {record->begin, record->ids}));
    if (shared.tokens >= kFewestSharedTokens)
      candidates.found.push_back({*record, std::move(shared), std::move(lead.notes)});
  }
  std::ranges::stable_sort(candidates.found, std::greater(), [](const Candidate& one) { return one.shared.bits; });
  return candidates;
}

}  // namespace kvtrie::near
