#include "client/extensions/near_duplicates/ties.h"

#include <map>

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/gather.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "common/rpc/wire.h"

namespace kvtrie::near {
namespace {

constexpr std::string_view kTieMagic = "KVTT";
constexpr uint8_t kTieVersion = 1;

// As one node holds it.
struct Tie {
  SharedLink node;
  uint64_t segment_id = 0;
  uint32_t end = 0;              // Of what the prompt has of its segment.
  std::vector<Bytes> addresses;  // None if it is damaged.
};

struct Ties {
  std::vector<Tie> found;
  Status trouble;
};

std::vector<Bytes> UnpackTie(ByteSpan frame) {
  if (!IsTie(frame) || !CheckSeal(frame).ok()) return {};
  FieldReader reader(frame.first(frame.size() - sizeof(Checksum)));
  reader.Take(kTieMagic.size());
  if (reader.Read<uint8_t>() != kTieVersion) return {};
  std::vector<Bytes> addresses;
  while (!reader.rest().empty()) {
    if (!PathOf(addresses.emplace_back(reader.ReadArray<uint8_t>(ReadVarint(reader)))).ok()) return {};
  }
  return addresses;
}

Ties FetchTies(const SharedLink& node, std::span<const BlockPath> paths, const Part& part, Deadline deadline) {
  Ties ties;
  const auto keep = [&](const FetchedFrame& frame) {
    ties.found.push_back({node, frame.segment_id, frame.matched_end, UnpackTie(frame.bytes)});
    return Status();
  };
  for (size_t first = 0; first < paths.size() && ties.trouble.ok(); first += kMaxPaths) {
    v1::FetchRequest request;
    ToWire(part, *request.add_share());
    for (const BlockPath& path : paths.subspan(first, std::min(kMaxPaths, paths.size() - first)))
      AddToWire(path, *request.mutable_paths());
    ties.trouble = node->transport().Fetch(request, keep, deadline, {});
  }
  return ties;
}

// From every replica, since each has its own ids, and may have been written by another client.
void AddTies(const PipelineContext& context, const Strand& strand, const Trail& trail, Deadline deadline, Ties& ties) {
  std::map<SharedLink, std::vector<BlockPath>> paths;
  for (const Leg& leg : trail.legs) {
    for (const Holder& holder : leg.holders) {
      const uint32_t end = std::min({holder.end, leg.range.end, strand.keys->size()});
      if (end > leg.range.begin) paths[holder.node].push_back(leg.PathTo(*strand.keys, end));
    }
  }
  const Part part = PartOfTie(strand.InSegment(strand.layers));
  const Deadline until = std::min(deadline, After(context.router->lookup_timeout()));
  std::vector<std::future<Ties>> fetches;
  fetches.reserve(paths.size());
  for (auto& held : paths) {
    fetches.push_back(context.transfer_threads->Submit(
        [asked = std::move(held), part, until] { return FetchTies(asked.first, asked.second, part, until); }));
  }
  for (std::future<Ties>& fetch : fetches) {
    const Ties fetched = fetch.get();
    ties.found.insert(ties.found.end(), fetched.found.begin(), fetched.found.end());
    // A caller that may only write still pins, though not the bases.
    if (ties.trouble.ok() && fetched.trouble.code() != Code::kDenied) ties.trouble = fetched.trouble;
  }
}

void DropTied(const PipelineContext& context, std::span<const Tie> ties, Deadline deadline) {
  const Deadline until = std::min(deadline, After(context.router->lookup_timeout()));
  std::vector<std::future<Result<v1::ReportDamageResponse>>> answers;
  answers.reserve(ties.size());
  for (const Tie& tie : ties) {
    v1::ReportDamageRequest report;
    report.set_segment_id(tie.segment_id);
    report.set_orphaned(!tie.addresses.empty());
    answers.push_back(tie.node->channel().Ask<v1::ReportDamageResponse>(report, until));
  }
  for (const auto& answer : answers) answer.wait();
  Count(*context.counters->orphans, ties.size());
}

// Leaves only the ties that have lost a base. It peeks first, since a writer's lookup passes over earlier owners.
void ClaimBases(const PipelineContext& context, const Question& question, Deadline deadline, Ties& ties) {
  std::map<Bytes, size_t> places;
  std::vector<BlockPath> paths;
  for (const Tie& tie : ties.found) {
    for (const Bytes& address : tie.addresses) {
      if (places.try_emplace(address, paths.size()).second) paths.push_back(*PathOf(address));
    }
  }
  const Survey survey = Survey::Take(*context.router, paths, Peek(), deadline);
  const auto is_lost = [&](const Bytes& address) {
    const size_t place = places.at(address);
    return PresenceOf(LegAt(survey, place, paths[place]), paths[place]).code() == Code::kNotFound;
  };
  std::erase_if(ties.found,
                [&](const Tie& tie) { return !tie.addresses.empty() && std::ranges::none_of(tie.addresses, is_lost); });
  const Status claimed = Survey::Take(*context.router, paths, question, deadline).AnyTrouble();
  if (ties.trouble.ok()) ties.trouble = claimed;
}

}  // namespace

Bytes PackTie(const std::set<Bytes>& addresses) {
  Bytes frame(kTieMagic.begin(), kTieMagic.end());
  AppendField(frame, kTieVersion);
  for (const Bytes& address : addresses) {
    AppendVarint(frame, address.size());
    AppendBytes(frame, address);
  }
  SealFrame(frame);
  return frame;
}

bool IsTie(ByteSpan frame) { return AsText(frame).starts_with(kTieMagic); }

Findings ClaimWithBases(const PipelineContext& context, const PromptKeys& keys, const Question& question,
                        Deadline deadline) {
  Findings found = Claim(context, keys, question, deadline);
  if (!MayHaveTies(context)) return found;
  Ties ties;
  AddTies(context, Strand::Full(keys, *context.geometry), found.routes->full, deadline, ties);
  if (keys.windowed)
    AddTies(context, Strand::Windowed(*keys.windowed, *context.geometry), found.routes->windowed, deadline, ties);
  ClaimBases(context, question, deadline, ties);
  if (!ties.found.empty()) {
    DropTied(context, ties.found, deadline);
    found = Claim(context, keys, question, deadline);
  }
  if (ties.trouble.ok()) return found;
  Routes routes = *found.routes;
  routes.any_failure = ties.trouble;
  found.routes = std::make_shared<const Routes>(std::move(routes));
  return found;
}

void DropResidualsPast(const PipelineContext& context, const Strand& strand, const Trail& trail, uint32_t end,
                       Deadline deadline) {
  Ties ties;
  AddTies(context, strand, trail, deadline, ties);
  std::erase_if(ties.found, [end](const Tie& tie) { return tie.end <= end; });
  DropTied(context, ties.found, deadline);
}

}  // namespace kvtrie::near
