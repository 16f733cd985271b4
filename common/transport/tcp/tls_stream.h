// TLS 1.3 over another stream. Its pre-shared key is a ticket's secret, which came by gRPC's TLS. So each end knows
// that the other is the one that the certificates showed there, and no certificate is checked twice.
#pragma once

#include "common/transport/ring_stream.h"

namespace kvtrie {

// The handshake runs inside the first reads and writes.
Result<std::unique_ptr<ByteStream>> MakeTlsStream(std::unique_ptr<ByteStream> plain, const Secret& key, Side side);

}  // namespace kvtrie
