#include "common/rpc/ip.h"

#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstring>
#include <memory>

namespace kvtrie {

Ip::Ip(const sockaddr& address) {
  storage_.ss_family = address.sa_family;
  std::memcpy(&storage_, &address, socket_bytes());
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(&address, socket_bytes(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  text_ = text.data();
}

Result<std::vector<Ip>> Ip::Find(const std::string& host, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int failure = getaddrinfo(host.c_str(), nullptr, &hints, &first); failure != 0) {
    return Error(Code::kUnavailable, "cannot resolve ", Printable(host), ": ", gai_strerror(failure));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::vector<Ip> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family == family) found.push_back(Ip(*entry->ai_addr));
    }
  }
  return found;
}

Result<std::vector<Ip>> Ip::Resolve(const std::string& host) {
  return Find(host.starts_with('[') ? host.substr(1, host.size() - 2) : host, 0);
}

Result<Ip> Ip::Parse(const std::string& text) {
  const Result<std::vector<Ip>> found = Find(text, AI_NUMERICHOST);
  if (!found.ok()) return Invalid("'", Printable(text.substr(0, NI_MAXHOST)), "' is not an IP address");
  return found->front();
}

sockaddr_storage Ip::WithPort(uint16_t port) const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_storage address = storage_;
  const uint16_t wire = htons(port);
  std::memcpy(reinterpret_cast<char*>(&address) + offsetof(sockaddr_in, sin_port), &wire, sizeof(wire));
  return address;
}

socklen_t Ip::socket_bytes() const { return is_v6() ? sizeof(sockaddr_in6) : sizeof(sockaddr_in); }

uint16_t PortOf(const sockaddr_storage& address) {
  sockaddr_in start{};
  std::memcpy(&start, &address, sizeof(start));
  return ntohs(start.sin_port);
}

}  // namespace kvtrie
