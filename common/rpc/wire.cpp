#include "common/rpc/wire.h"

#include <array>
#include <utility>

#include "common/keys/block_hashes.h"
#include "common/rpc/address.h"

namespace kvtrie {
namespace {

constexpr std::array<std::pair<Code, grpc::StatusCode>, 10> kCodes = {{
    {Code::kOk, grpc::StatusCode::OK},
    {Code::kInvalidArgument, grpc::StatusCode::INVALID_ARGUMENT},
    {Code::kNotFound, grpc::StatusCode::NOT_FOUND},
    {Code::kDamaged, grpc::StatusCode::DATA_LOSS},
    {Code::kUnavailable, grpc::StatusCode::UNAVAILABLE},
    {Code::kDeadlineExceeded, grpc::StatusCode::DEADLINE_EXCEEDED},
    {Code::kExhausted, grpc::StatusCode::RESOURCE_EXHAUSTED},
    {Code::kIncompatible, grpc::StatusCode::FAILED_PRECONDITION},
    {Code::kUnauthenticated, grpc::StatusCode::UNAUTHENTICATED},
    {Code::kDenied, grpc::StatusCode::PERMISSION_DENIED},
}};

std::string Field(ByteSpan bytes) { return std::string(AsText(bytes)); }

template <typename T>
Result<T> FixedFromWire(const std::string& bytes, std::string_view what) {
  if (bytes.size() != sizeof(T)) return Invalid(what, " has ", bytes.size(), " bytes, not ", sizeof(T));
  return FieldReader(AsBytes(bytes)).Read<T>();
}

}  // namespace

void AddToWire(const BlockPath& path, v1::Paths& out) {
  out.add_bounds(path.range.begin);
  out.add_bounds(path.range.end);
  out.mutable_links()
      ->append(AsText(path.placement_key))
      .append(AsText(path.anchor))
      .append(AsText(BytesOf(path.links())));
}

void AddToWire(const BlockMatch& match, v1::LookupResponse& out) {
  out.add_ends(match.end);
  if (match.branches == 0 && match.short_links.empty()) return;
  v1::Fork& fork = *out.add_forks();
  fork.set_path(static_cast<uint32_t>(out.ends_size() - 1));
  fork.set_branches(match.branches);
  fork.set_split(match.split);
  for (const ShortLink& link : match.short_links) {
    v1::ShortLink& added = *fork.add_short_links();
    added.set_end(link.end);
    added.set_link(Field(link.link));
  }
}

void ToWire(const Part& part, v1::Part& out) {
  out.set_layer_begin(part.layer_begin);
  out.set_layer_end(part.layer_end);
  out.set_head_begin(part.head_begin);
  out.set_head_end(part.head_end);
}

void ToWire(const SegmentKey& key, v1::Segment& out) {
  AddToWire(key.path, *out.mutable_path());
  out.set_begin(key.begin);
  out.set_parent(Field(key.parent));
  out.set_layers(key.whole.layer_end);
  out.set_heads(key.whole.head_end);
  if (key.profile) out.set_profile(Field(*key.profile));
  out.mutable_block_hashes()->Assign(key.block_hashes.begin(), key.block_hashes.end());
}

void ToWire(const Member& member, v1::Member& out) {
  out.set_name(member.name);
  out.set_address(member.address);
  out.set_weight(member.weight);
  out.set_draining(member.draining);
  out.set_unsettled(member.unsettled);
  out.set_joining(member.joining);
  out.set_zone(member.zone);
  out.set_host(member.host);
}

void ToWire(const View& view, v1::View& out) {
  out.set_cluster(view.cluster());
  out.set_replicas(view.replicas());
  for (const Member& member : view.members()) ToWire(member, *out.add_members());
}

grpc::Status ToWire(const Status& status) {
  for (const auto& [ours, theirs] : kCodes) {
    if (ours == status.code()) return {theirs, status.message()};
  }
  return {grpc::StatusCode::UNKNOWN, status.message()};
}

std::chrono::system_clock::time_point ToWire(Deadline deadline) {
  // The cap keeps Deadline::max() from overflowing.
  return std::chrono::system_clock::now() + std::min<Clock::duration>(deadline - Clock::now(), std::chrono::hours(24));
}

Result<std::vector<BlockPath>> FromWire(const v1::Paths& paths) {
  const auto count = static_cast<size_t>(paths.bounds_size() / 2);
  if (count > kMaxPaths) return Invalid("a request of ", count, " paths is past the limit of ", kMaxPaths);
  std::vector<BlockPath> out;
  out.reserve(count);
  FieldReader links(AsBytes(paths.links()));
  for (int index = 0; out.size() < count; index += 2) {
    const TokenRange range = {paths.bounds(index), paths.bounds(index + 1)};
    if (range.begin % kLinkTokens != 0 || range.end > kMaxPromptTokens || (range.size() > 0 && !range.IsSegment())) {
      return Invalid("tokens ", range.begin, " to ", range.end, " do not start at a link and stay in one block of ",
                     kBlockTokens, ", within the limit of ", kMaxPromptTokens);
    }
    out.push_back({range, links.Read<Link>(), links.Read<Link>()});
    const ByteSpan own = links.Take(range.links() * sizeof(Link));
    if (links.overran()) return Invalid(range.size(), " tokens have ", range.links(), " links, and some are missing");
    if (!own.empty()) std::memcpy(out.back().slots.data(), own.data(), own.size());
  }
  if (paths.bounds_size() % 2 != 0 || !links.rest().empty()) return Invalid("bounds or links belong to no path");
  return out;
}

Result<std::vector<BlockMatch>> FromWire(const v1::LookupResponse& response, size_t paths) {
  const auto outside = [paths](const v1::Fork& fork) { return fork.path() >= paths; };
  if (std::cmp_not_equal(response.ends_size(), paths) || std::ranges::any_of(response.forks(), outside)) {
    return Damaged("the node's answer does not fit the lookup");
  }
  std::vector<BlockMatch> matches(paths);
  for (size_t index = 0; index < paths; ++index) matches[index].end = response.ends(static_cast<int>(index));
  for (const v1::Fork& fork : response.forks()) {
    BlockMatch& match = matches[fork.path()];
    match.branches = fork.branches();
    match.split = fork.split();
    for (const v1::ShortLink& short_link : fork.short_links()) {
      const Result<Link> link = LinkFromWire(short_link.link());
      KVTRIE_RETURN_IF_ERROR(link.status());
      match.short_links.push_back({short_link.end(), *link});
    }
  }
  return matches;
}

Part FromWire(const v1::Part& part) {
  return {part.layer_begin(), part.layer_end(), part.head_begin(), part.head_end()};
}

Result<SegmentKey> FromWire(const v1::Segment& segment) {
  const Result<std::vector<BlockPath>> paths = FromWire(segment.path());
  KVTRIE_RETURN_IF_ERROR(paths.status());
  if (paths->size() != 1) return Invalid("a segment has one path, not ", paths->size());
  const BlockPath* path = paths->data();
  const Result<Link> parent = FixedFromWire<Link>(segment.parent(), "a segment's parent");
  KVTRIE_RETURN_IF_ERROR(parent.status());
  if (segment.begin() < path->range.begin || segment.begin() >= path->range.end) {
    return Invalid("a segment that begins at token ", segment.begin(), " lies outside its path");
  }
  if (segment.layers() == 0 || segment.layers() > kMaxLayers || segment.heads() == 0 || segment.heads() > kMaxHeads) {
    return Invalid("a segment has 1 to ", kMaxLayers, " layers and 1 to ", kMaxHeads, " heads");
  }
  SegmentKey key{*path, segment.begin(), *parent, {0, segment.layers(), 0, segment.heads()}, std::nullopt};
  if (!segment.profile().empty()) {
    const Result<Digest> profile = DigestFromWire(segment.profile());
    KVTRIE_RETURN_IF_ERROR(profile.status());
    key.profile = *profile;
  }
  if (std::cmp_greater(segment.block_hashes_size(), kBlockTokens / kMinHashedTokens))
    return Invalid("a segment is past the limit of ", kBlockTokens / kMinHashedTokens, " block hashes");
  key.block_hashes.assign(segment.block_hashes().begin(), segment.block_hashes().end());
  return key;
}

Result<Member> FromWire(const v1::Member& member) {
  if (!member.address().empty()) KVTRIE_RETURN_IF_ERROR(ParseAddress(member.address()).status());
  if (!std::isnormal(member.weight()) || member.weight() < 0) return Invalid("a node's weight must be positive");
  return Member{member.name(),      member.address(), member.weight(), member.draining(),
                member.unsettled(), member.joining(), member.zone(),   member.host()};
}

Result<View> FromWire(const v1::View& view) {
  if (view.replicas() == 0 || view.replicas() > kMaxReplicas || std::cmp_greater(view.members_size(), kMaxNodes)) {
    return Invalid("a cluster has 1 to ", kMaxReplicas, " replicas and up to ", kMaxNodes, " nodes");
  }
  std::vector<Member> members;
  for (const v1::Member& listed : view.members()) {
    Result<Member> member = FromWire(listed);
    KVTRIE_RETURN_IF_ERROR(member.status());
    members.push_back(*std::move(member));
  }
  return View(view.cluster(), std::move(members), view.replicas());
}

Status FromWire(const grpc::Status& status) {
  for (const auto& [ours, theirs] : kCodes) {
    if (theirs == status.error_code()) return {ours, status.error_message()};
  }
  return Error(Code::kUnavailable, "gRPC status ", status.error_code(), " ", status.error_message());
}

Result<Digest> DigestFromWire(const std::string& bytes) { return FixedFromWire<Digest>(bytes, "a profile's hash"); }

Result<Link> LinkFromWire(const std::string& bytes) { return FixedFromWire<Link>(bytes, "a link"); }

void ToWire(const ProposedStamp& proposed, v1::Stamp& wire) {
  wire.set_visit(proposed.visit);
  wire.set_known_tokens(proposed.stamp.known_tokens);
  wire.set_prompt_class(proposed.stamp.prompt_class);
  wire.set_hit_tokens(proposed.stamp.hit_tokens);
  wire.set_lru_tokens(proposed.stamp.lru_tokens);
}

ProposedStamp FromWire(const v1::Stamp& wire) {
  return {{wire.known_tokens(), wire.prompt_class(), wire.hit_tokens(), wire.lru_tokens()}, wire.visit()};
}

}  // namespace kvtrie
