// Conversions between our types and the gRPC messages. Everything that comes off the wire is checked here.
#pragma once

#include <grpcpp/support/status.h>

#include <algorithm>
#include <chrono>

#include "common/base/deadline.h"
#include "common/base/result.h"
#include "common/cluster/stamp.h"
#include "common/cluster/view.h"
#include "common/keys/segment_key.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

// Frames and profiles travel in pieces of this size.
inline constexpr size_t kPieceBytes = kMiB;

// Holds a request of kMaxPaths, and its answer with every list of short links full.
inline constexpr int kMaxMessageBytes = 8 * kMiB;
inline constexpr size_t kMaxPaths = 4096;

// The metadata of a call: "Bearer" and a token, and the tenant that a node acts for.
inline constexpr const char* kTokenHeader = "authorization";
inline constexpr const char* kTenantHeader = "kvtrie-tenant";

void AddToWire(const BlockPath& path, v1::Paths& out);
void AddToWire(const BlockMatch& match, v1::LookupResponse& out);
void ToWire(const Part& part, v1::Part& out);
void ToWire(const SegmentKey& key, v1::Segment& out);
void ToWire(const Member& member, v1::Member& out);
void ToWire(const View& view, v1::View& out);
grpc::Status ToWire(const Status& status);
std::chrono::system_clock::time_point ToWire(Deadline deadline);

Result<std::vector<BlockPath>> FromWire(const v1::Paths& paths);
Result<std::vector<BlockMatch>> FromWire(const v1::LookupResponse& response, size_t paths);
Part FromWire(const v1::Part& part);
Result<SegmentKey> FromWire(const v1::Segment& segment);
Result<Member> FromWire(const v1::Member& member);
Result<View> FromWire(const v1::View& view);
Status FromWire(const grpc::Status& status);
Result<Digest> DigestFromWire(const std::string& bytes);
Result<Link> LinkFromWire(const std::string& bytes);

// Sends `bytes` as the `data` of one message or more. Only the first keeps the fields that `message` came with.
// False if the stream has ended.
template <typename Message, typename Stream>
bool WritePieces(ByteSpan bytes, Message& message, Stream& stream) {
  do {
    const ByteSpan piece = bytes.first(std::min(bytes.size(), kPieceBytes));
    bytes = bytes.subspan(piece.size());
    message.mutable_data()->assign(AsText(piece));
    if (!stream.Write(message)) return false;
    message.Clear();
  } while (!bytes.empty());
  return true;
}

void ToWire(const ProposedStamp& proposed, v1::Stamp& wire);
ProposedStamp FromWire(const v1::Stamp& wire);

}  // namespace kvtrie
