#include "kernels/codecs/predictive.h"

#include <algorithm>

#include "kernels/codecs/predictive_frame.h"

namespace kvtrie {
namespace {

KvRows ExactRows(const KvSlice& slice) {
  return {*slice.geometry, *slice.view, slice.part, {slice.range.begin, PredictiveCodec::Coded(slice.range).begin}};
}

}  // namespace

std::vector<Part> PredictiveCodec::Parts(const Geometry& geometry) const {
  std::vector<Part> parts;
  for (const GroupModel& group : profile_->groups())
    parts.push_back(geometry.Layers(group.layer_begin, group.layer_end));
  return parts;
}

Status PredictiveCodec::Encode(const KvSlice& slice, Bytes& out) const {
  const Result<size_t> group = GroupOf(slice);
  KVTRIE_RETURN_IF_ERROR(group.status());
  predictive::Frame frame(*backend_, *profile_, quality_, *group, slice, Coded(slice.range));
  KVTRIE_RETURN_IF_ERROR(frame.Analyse());

  AppendField(out, predictive::kPayloadVersion);
  AppendField(out, quality_);
  ExactRows(slice).AppendTo(out);
  frame.WriteStream(out);
  return {};
}

Status PredictiveCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  const Result<size_t> group = GroupOf(slice);
  if (!group.ok()) return Damaged(group.status().message());
  FieldReader reader(payload);
  if (const int version = reader.Read<uint8_t>(); version != predictive::kPayloadVersion) {
    return Damaged("the predictive payload is of format ", version, ", and this release reads format ",
                   int{predictive::kPayloadVersion});
  }
  if (reader.Read<Quality>() != quality_) return Damaged("the frame is not of the quality ", QualityName(quality_));
  const KvRows exact = ExactRows(slice);
  const ByteSpan exact_bytes = reader.Take(exact.rows() * exact.row_bytes());
  if (reader.overran()) return Damaged("the predictive payload is cut short");

  predictive::Frame frame(*backend_, *profile_, quality_, *group, slice, Coded({slice.range.begin, stop}));
  KVTRIE_RETURN_IF_ERROR(frame.ReadStream(reader.rest(), Coded(slice.range).size()));
  if (const Status status = frame.Synthesise(); !status.ok()) return Damaged(status.message());
  exact.Unpack(exact_bytes.data(), exact.rows());
  return {};
}

Result<size_t> PredictiveCodec::GroupOf(const KvSlice& slice) const {
  const std::vector<Part> parts = Parts(*slice.geometry);
  const auto found = std::ranges::find(parts, slice.part);
  if (found == parts.end()) return Invalid("the part is not one of the profile's layer groups");
  return static_cast<size_t>(found - parts.begin());
}

}  // namespace kvtrie
