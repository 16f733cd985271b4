// Moves a profile to a node, and from one. Profiles always go by gRPC.
#pragma once

#include <functional>
#include <stop_token>

#include "common/base/bytes.h"
#include "common/rpc/channel.h"

namespace kvtrie {

// Gives the piece that starts at an offset, which must stay until the next call.
using PieceSource = std::function<Result<ByteSpan>(uint64_t offset)>;

// Does nothing if the node has it.
Status OfferProfile(Channel& node, const Digest& hash, uint64_t size, const PieceSource& pieces, Deadline deadline,
                    const std::stop_token& stop = {});
Status OfferProfile(Channel& node, const Digest& hash, ByteSpan bytes, Deadline deadline);

// Appends the rest of the profile to `bytes`. After a failure, `bytes` holds what arrived, to resume from.
Status FetchProfile(Channel& node, const Digest& hash, Bytes& bytes, Deadline deadline, const std::stop_token& stop);

}  // namespace kvtrie
