#include "services/store/record.h"

#include "common/net/wire.h"
#include "kvtrie/records/v1/record.pb.h"

namespace kvtrie {

std::string Record::Serialise() const {
  records::v1::Record message;
  message.set_tenant(tenant);
  if (const auto* key = std::get_if<SegmentKey>(&subject)) {
    ToWire(*key, *message.mutable_segment());
  } else {
    message.set_profile(std::string(AsText(std::get<Digest>(subject))));
  }
  message.mutable_blob_sizes()->Assign(blob_sizes.begin(), blob_sizes.end());
  for (const Part& part : parts) ToWire(part, *message.add_parts());
  return message.SerializeAsString();
}

Result<Record> Record::Parse(ByteSpan bytes) {
  records::v1::Record message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return Damaged("a record does not parse");
  Record record = {.tenant = message.tenant(),
                   .blob_sizes = {message.blob_sizes().begin(), message.blob_sizes().end()}};
  for (const v1::Part& part : message.parts()) record.parts.push_back(FromWire(part));
  if (message.has_segment()) {
    Result<SegmentKey> key = FromWire(message.segment());
    KVTRIE_RETURN_IF_ERROR(key.status());
    record.subject = *std::move(key);
  } else {
    const Result<Digest> hash = DigestFromWire(message.profile());
    KVTRIE_RETURN_IF_ERROR(hash.status());
    record.subject = *hash;
  }
  return record;
}

}  // namespace kvtrie
