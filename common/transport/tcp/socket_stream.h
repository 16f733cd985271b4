// TCP sockets, on the calling event loop.
#pragma once

#include "common/async/event_loop.h"
#include "common/rpc/ip.h"
#include "common/transport/byte_stream.h"

namespace kvtrie {

// No delay for small packets, and an end to a connection whose other machine has vanished.
void TuneSocket(const Descriptor& socket);

// The socket must not block.
Result<std::unique_ptr<ByteStream>> MakeSocketStream(Descriptor socket);

// A failure to connect shows in the first read or write.
Result<std::unique_ptr<ByteStream>> ConnectSocket(const Ip& ip, uint16_t port);

}  // namespace kvtrie
