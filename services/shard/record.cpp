#include "services/shard/record.h"

#include <algorithm>

#include "common/base/coverage.h"
#include "common/keys/model_label.h"
#include "common/rpc/wire.h"
#include "kvtrie/records/v1/record.pb.h"

namespace kvtrie {

std::shared_ptr<const ModelLabel> ModelLabel::Of(const v1::Model& model) {
  return std::make_shared<const ModelLabel>(ModelLabel{ModelId(model), model});
}

uint64_t Record::bytes() const {
  uint64_t total = 0;
  for (const StoredBlob& blob : blobs) total += blob.size;
  return total;
}

std::string Record::Serialise() const {
  records::v1::Record message;
  message.set_tenant(tenant);
  for (const StoredBlob& blob : blobs) message.add_blob_sizes(blob.size);
  if (const SegmentKey* key = segment()) {
    ToWire(*key, *message.mutable_segment());
    for (const StoredBlob& blob : blobs) ToWire(blob.part, *message.add_parts());
    *message.mutable_model() = label->model;
    message.set_salt_tag(salt_tag);
    if (expires != kNever)
      message.set_expires_unix_milliseconds(static_cast<uint64_t>(expires.time_since_epoch().count()));
    message.mutable_pins()->Assign(pins.begin(), pins.end());
  } else {
    message.set_profile(std::string(AsText(std::get<Digest>(subject))));
  }
  return message.SerializeAsString();
}

Result<Record> Record::Parse(ByteSpan bytes) {
  records::v1::Record message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      (message.has_segment() && message.parts_size() != message.blob_sizes_size())) {
    return Damaged("a record does not parse");
  }
  Record record = {.tenant = message.tenant(), .pins = {message.pins().begin(), message.pins().end()}};
  for (int index = 0; index < message.blob_sizes_size(); ++index) {
    const uint32_t size = message.blob_sizes(index);
    record.blobs.push_back(message.has_segment() ? StoredBlob::Frame(FromWire(message.parts(index)), size)
                                                 : StoredBlob{static_cast<uint32_t>(index), size});
  }
  if (message.expires_unix_milliseconds() != 0) {
    record.expires = WallTime(std::chrono::milliseconds(message.expires_unix_milliseconds()));
  }
  if (message.has_segment()) {
    const Result<SegmentKey> key = FromWire(message.segment());
    KVTRIE_RETURN_IF_ERROR(key.status());
    Coverage coverage(key->whole);
    const auto fits = [&coverage](const StoredBlob& blob) { return coverage.Add(blob.part); };
    if (!std::ranges::all_of(record.blobs, fits) || !coverage.complete())
      return Damaged("a record's parts do not tile its segment");
    record.subject = *key;
    record.label = ModelLabel::Of(message.model());
    record.salt_tag = message.salt_tag();
  } else {
    const Result<Digest> hash = DigestFromWire(message.profile());
    KVTRIE_RETURN_IF_ERROR(hash.status());
    record.subject = *hash;
  }
  return record;
}

}  // namespace kvtrie
