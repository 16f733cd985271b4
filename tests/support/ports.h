#pragma once

#include <netinet/in.h>

#include <vector>

#include "common/base/descriptor.h"
#include "common/rpc/ip.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

// A port on which a server may listen, and which the kernel gives to nobody else for as long as this process lives.
// Until then it refuses connections. Zero if this machine does not have the address.
inline uint16_t ReservePort(const std::string& host = "127.0.0.1") {
  static std::vector<Descriptor> reserved;
  const Ip ip = Must(Ip::Resolve(host)).front();
  sockaddr_storage storage = ip.WithPort(0);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = ip.socket_bytes();
  const int held = reserved.emplace_back(socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
  const int on = 1;
  setsockopt(held, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return bind(held, address, size) == 0 && getsockname(held, address, &size) == 0 ? PortOf(storage) : 0;
}

}  // namespace kvtrie::test
