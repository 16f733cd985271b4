#include "common/net/wire.h"

#include <array>
#include <utility>

namespace kvtrie {
namespace {

constexpr std::array<std::pair<Code, grpc::StatusCode>, 7> kCodes = {{
    {Code::kOk, grpc::StatusCode::OK},
    {Code::kInvalidArgument, grpc::StatusCode::INVALID_ARGUMENT},
    {Code::kNotFound, grpc::StatusCode::NOT_FOUND},
    {Code::kDamaged, grpc::StatusCode::DATA_LOSS},
    {Code::kUnavailable, grpc::StatusCode::UNAVAILABLE},
    {Code::kDeadlineExceeded, grpc::StatusCode::DEADLINE_EXCEEDED},
    {Code::kExhausted, grpc::StatusCode::RESOURCE_EXHAUSTED},
}};

std::string Field(ByteSpan bytes) { return std::string(AsText(bytes)); }

template <typename T>
Result<T> FixedFromWire(const std::string& bytes, std::string_view what) {
  if (bytes.size() != sizeof(T)) return Invalid(what, " has ", bytes.size(), " bytes, not ", sizeof(T));
  return FieldReader(AsBytes(bytes)).Read<T>();
}

}  // namespace

void ToWire(const BlockPath& path, v1::BlockPath& out) {
  out.set_begin(path.range.begin);
  out.set_end(path.range.end);
  out.set_anchor(Field(path.anchor));
  out.set_links(Field(BytesOf(std::span(path.links))));
}

void ToWire(const BlockMatch& match, v1::BlockMatch& out) {
  out.set_end(match.end);
  for (const ShortLink& link : match.short_links) {
    v1::ShortLink& added = *out.add_short_links();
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
  ToWire(key.path, *out.mutable_path());
  out.set_begin(key.begin);
  out.set_parent(Field(key.parent));
  out.set_layers(key.whole.layer_end);
  out.set_heads(key.whole.head_end);
  if (key.profile) out.set_profile(Field(*key.profile));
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

Result<BlockPath> FromWire(const v1::BlockPath& path) {
  const TokenRange range = {path.begin(), path.end()};
  if (!range.IsSegment() || range.begin % kBlockTokens != 0) {
    return Invalid("tokens ", range.begin, " to ", range.end, " are not the start of a block of ", kBlockTokens,
                   " within the limit of ", kMaxPromptTokens);
  }
  if (path.links().size() != range.links() * sizeof(Link)) {
    return Invalid(range.size(), " tokens have ", range.links(), " links of 16 bytes, not ", path.links().size(),
                   " bytes");
  }
  const Result<Link> anchor = FixedFromWire<Link>(path.anchor(), "a block's anchor");
  KVTRIE_RETURN_IF_ERROR(anchor.status());
  return BlockPath{range, *anchor, FieldReader(AsBytes(path.links())).ReadArray<Link>(range.links())};
}

Result<BlockMatch> FromWire(const v1::BlockMatch& match) {
  BlockMatch out{.end = match.end(), .short_links = {}};
  for (const v1::ShortLink& short_link : match.short_links()) {
    const Result<Link> link = FixedFromWire<Link>(short_link.link(), "a short link");
    KVTRIE_RETURN_IF_ERROR(link.status());
    out.short_links.push_back({short_link.end(), *link});
  }
  return out;
}

Part FromWire(const v1::Part& part) {
  return {part.layer_begin(), part.layer_end(), part.head_begin(), part.head_end()};
}

Result<SegmentKey> FromWire(const v1::Segment& segment) {
  Result<BlockPath> path = FromWire(segment.path());
  KVTRIE_RETURN_IF_ERROR(path.status());
  const Result<Link> parent = FixedFromWire<Link>(segment.parent(), "a segment's parent");
  KVTRIE_RETURN_IF_ERROR(parent.status());
  if (segment.begin() < path->range.begin || segment.begin() >= path->range.end) {
    return Invalid("a segment that begins at token ", segment.begin(), " lies outside its path");
  }
  if (segment.layers() == 0 || segment.layers() > kMaxLayers || segment.heads() == 0 || segment.heads() > kMaxHeads) {
    return Invalid("a segment has 1 to ", kMaxLayers, " layers and 1 to ", kMaxHeads, " heads");
  }
  SegmentKey key{*std::move(path), segment.begin(), *parent, {0, segment.layers(), 0, segment.heads()}, std::nullopt};
  if (!segment.profile().empty()) {
    const Result<Digest> profile = DigestFromWire(segment.profile());
    KVTRIE_RETURN_IF_ERROR(profile.status());
    key.profile = *profile;
  }
  return key;
}

Status FromWire(const grpc::Status& status) {
  for (const auto& [ours, theirs] : kCodes) {
    if (theirs == status.error_code()) return {ours, status.error_message()};
  }
  return Error(Code::kUnavailable, "gRPC status ", status.error_code(), " ", status.error_message());
}

Result<Digest> DigestFromWire(const std::string& bytes) { return FixedFromWire<Digest>(bytes, "a profile's hash"); }

}  // namespace kvtrie
