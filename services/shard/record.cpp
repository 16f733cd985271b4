#include "services/shard/record.h"

#include <algorithm>

#include "common/base/coverage.h"
#include "common/frame/checksum.h"
#include "common/keys/model_label.h"
#include "common/rpc/wire.h"
#include "kvtrie/records/v1/record.pb.h"

namespace kvtrie {
namespace {

void SetRetention(WallTime expires, std::span<const uint64_t> pins, records::v1::Record& message) {
  if (expires != kNever)
    message.set_expires_unix_milliseconds(static_cast<uint64_t>(expires.time_since_epoch().count()));
  message.mutable_pins()->Assign(pins.begin(), pins.end());
}

void GetRetention(const records::v1::Record& message, Record& record) {
  const std::chrono::milliseconds expires(message.expires_unix_milliseconds());
  record.expires = expires.count() == 0 ? kNever : WallTime(expires);
  record.pins.assign(message.pins().begin(), message.pins().end());
}

bool ParseInto(ByteSpan bytes, records::v1::Record& message) {
  return message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

}  // namespace

std::shared_ptr<const ModelLabel> ModelLabel::Of(const v1::Model& model) {
  return std::make_shared<const ModelLabel>(ModelLabel{ModelId(model), model, model.SerializeAsString()});
}

uint64_t Record::bytes() const {
  uint64_t total = 0;
  for (const StoredBlob& blob : blobs) total += blob.size;
  return total;
}

std::string Record::Serialise(Label with) const {
  records::v1::Record message;
  message.set_tenant(tenant);
  for (const StoredBlob& blob : blobs) message.add_blob_sizes(blob.size);
  if (const SegmentKey* key = segment()) {
    ToWire(*key, *message.mutable_segment());
    for (const StoredBlob& blob : blobs) ToWire(blob.part, *message.add_parts());
    if (with == Label::kIncluded) *message.mutable_model() = label->model;
    message.set_salt_tag(salt_tag);
    SetRetention(expires, pins, message);
  } else {
    message.set_profile(std::string(AsText(std::get<Digest>(subject))));
  }
  return message.SerializeAsString();
}

Result<Record> Record::Parse(ByteSpan bytes, const std::shared_ptr<const ModelLabel>& likely) {
  records::v1::Record message;
  if (!ParseInto(bytes, message) || (message.has_segment() && message.parts_size() != message.blob_sizes_size())) {
    return Damaged("a record does not parse");
  }
  Record record = {.tenant = message.tenant()};
  for (int index = 0; index < message.blob_sizes_size(); ++index) {
    const uint32_t size = message.blob_sizes(index);
    record.blobs.push_back(message.has_segment() ? StoredBlob::Frame(FromWire(message.parts(index)), size)
                                                 : StoredBlob{static_cast<uint32_t>(index), size});
  }
  if (message.has_segment()) {
    const Result<SegmentKey> key = FromWire(message.segment());
    KVTRIE_RETURN_IF_ERROR(key.status());
    Coverage coverage(key->whole);
    const auto fits = [&coverage](const StoredBlob& blob) { return coverage.Add(blob.part); };
    if (!std::ranges::all_of(record.blobs, fits) || !coverage.complete())
      return Damaged("a record's parts do not tile its segment");
    record.subject = *key;
    const bool is_likely = likely && likely->serialised == message.model().SerializeAsString();
    record.label = is_likely ? likely : ModelLabel::Of(message.model());
    GetRetention(message, record);
    record.salt_tag = message.salt_tag();
  } else {
    const Result<Digest> hash = DigestFromWire(message.profile());
    KVTRIE_RETURN_IF_ERROR(hash.status());
    record.subject = *hash;
  }
  return record;
}

std::string Record::SerialiseRetention(const std::string& tenant, WallTime expires, std::span<const uint64_t> pins) {
  records::v1::Record message;
  message.set_tenant(tenant);
  SetRetention(expires, pins, message);
  return message.SerializeAsString();
}

void Record::ApplyRetention(ByteSpan bytes) {
  records::v1::Record message;
  if (!bytes.empty() && segment() != nullptr && ParseInto(bytes, message)) GetRetention(message, *this);
}

uint64_t TagOfPlacementRange(const std::string& tenant, const Link& placement_key) {
  return FingerprintOf(tenant + std::string(AsText(placement_key)));
}

uint64_t TagOfPin(const std::string& tenant, uint64_t pin) {
  return FingerprintOf(tenant + std::string(AsText(BytesOf(std::span(&pin, 1)))));
}

std::vector<uint64_t> TagsOfRecord(ByteSpan bytes) {
  records::v1::Record message;
  if (!ParseInto(bytes, message)) return {};
  if (message.has_profile()) return {kTagOfProfiles};
  std::vector<uint64_t> tags;
  for (const uint64_t pin : message.pins()) tags.push_back(TagOfPin(message.tenant(), pin));
  if (!message.has_segment()) return tags;
  if (const Result<SegmentKey> key = FromWire(message.segment()); key.ok())
    tags.push_back(TagOfPlacementRange(message.tenant(), key->path.placement_key));
  return tags;
}

}  // namespace kvtrie
