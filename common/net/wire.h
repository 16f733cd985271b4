// Conversions between our types and the gRPC messages. Everything that comes off the wire is checked here.
#pragma once

#include <grpcpp/support/status.h>

#include <algorithm>
#include <chrono>

#include "common/base/deadline.h"
#include "common/base/result.h"
#include "common/keys/segment_key.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

// Frames and profiles travel in pieces of this size.
inline constexpr size_t kPieceBytes = kMiB;

// Holds a lookup of kMaxLookupBlocks, which is more than the longest prompt has.
inline constexpr int kMaxMessageBytes = 8 * kMiB;
inline constexpr size_t kMaxLookupBlocks = 16384;

void ToWire(const BlockPath& path, v1::BlockPath& out);
void ToWire(const BlockMatch& match, v1::BlockMatch& out);
void ToWire(const Part& part, v1::Part& out);
void ToWire(const SegmentKey& key, v1::Segment& out);
grpc::Status ToWire(const Status& status);
std::chrono::system_clock::time_point ToWire(Deadline deadline);

Result<BlockPath> FromWire(const v1::BlockPath& path);
Result<BlockMatch> FromWire(const v1::BlockMatch& match);
Part FromWire(const v1::Part& part);
Result<SegmentKey> FromWire(const v1::Segment& segment);
Status FromWire(const grpc::Status& status);
Result<Digest> DigestFromWire(const std::string& bytes);

// Sends `bytes` as the `data` of one message or more. Only the first keeps the fields that `message` came with.
// False if the stream has ended.
template <typename Message, typename Stream>
bool WritePieces(ByteSpan bytes, Message& message, Stream& stream) {
  while (!bytes.empty()) {
    const ByteSpan piece = bytes.first(std::min(bytes.size(), kPieceBytes));
    bytes = bytes.subspan(piece.size());
    message.mutable_data()->assign(AsText(piece));
    if (!stream.Write(message)) return false;
    message.Clear();
  }
  return true;
}

}  // namespace kvtrie
